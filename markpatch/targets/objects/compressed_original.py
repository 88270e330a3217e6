"""Lets `revert` give a compressed module back byte for byte, although another program has compressed it.

If compressing the contents again gives other bytes, the compressed file itself is appended to the contents that the
patch's undo record restores.
"""

import struct

from markpatch.elf.compression import Compression
from markpatch.elf.file import Contents

_MAGIC = b"markpatch packed"
_END = struct.Struct("<Q16s")  # the size of the compressed file, and the magic


def appendix_for(stored: Contents, contents: Contents, compression: Compression) -> bytes:
    """Return what to append to a compressed file's contents. That is nothing if they compress to the same file."""
    if compression.compress(bytes(contents)) == stored[:]:
        return b""
    return bytes(stored) + _END.pack(len(stored), _MAGIC)


def split_off_original(data: bytes) -> tuple[bytes, bytes | None]:
    """Return some restored contents, and the compressed file that they came from if that was appended."""
    if not data.endswith(_MAGIC) or len(data) < _END.size:
        return data, None
    start = max(len(data) - _END.size - _END.unpack(data[-_END.size :])[0], 0)
    return data[:start], data[start : -_END.size]
