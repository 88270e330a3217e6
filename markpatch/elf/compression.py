"""Handles what may be wrapped around an ELF file: compression, and a kernel module's signature."""

import importlib
import struct
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from markpatch.classes import NamedTuple
from markpatch.elf.file import Contents
from markpatch.errors import BadFileError

MOST_UNPACKED = 1 << 30

_PIECE = 4096  # bytes to decompress at a time, which cannot give much more than the limit
_SIGNATURE_MARK = b"~Module signature appended~\n"
_SIGNATURE_END = struct.Struct(f">8xI{len(_SIGNATURE_MARK)}x")  # the size of what precedes it, and the mark
_PLAIN_SUFFIXES = (".ko", ".o", ".a")


class Compression(NamedTuple):
    """A compression format that kernel modules use."""

    name: str
    suffix: str
    magic: bytes
    decompressor: Callable[[], Any]  # for one stream, with the interface of zlib's
    compress: Callable[[bytes], bytes]


def _xz_for_kernels(data: bytes) -> bytes:
    """Compress with xz as the kernel's build does. The kernel's decompressor knows no checksum but CRC32."""
    import lzma

    return lzma.compress(data, check=lzma.CHECK_CRC32, filters=[{"id": lzma.FILTER_LZMA2, "dict_size": 1 << 20}])


def _xz_decompressor() -> Any:
    import lzma

    return lzma.LZMADecompressor()


def _gzipped(data: bytes) -> bytes:
    import gzip

    return gzip.compress(data, mtime=0)


def _zstandard() -> ModuleType:
    """Import zstandard on first use. The import takes 15 ms, which is a tenth of what `list` takes."""
    return importlib.import_module("zstandard")


_COMPRESSIONS = (
    Compression("xz", ".xz", b"\xfd7zXZ\0", _xz_decompressor, _xz_for_kernels),
    Compression("gzip", ".gz", b"\x1f\x8b", lambda: zlib.decompressobj(wbits=31), _gzipped),
    Compression(
        "zstd",
        ".zst",
        b"\x28\xb5\x2f\xfd",
        lambda: _zstandard().ZstdDecompressor().decompressobj(),
        lambda data: _zstandard().compress(data),
    ),
)


def compression_of(data: Contents) -> Compression | None:
    """Return the compression format whose magic number starts some bytes, if any."""
    return next((known for known in _COMPRESSIONS if data[: len(known.magic)] == known.magic), None)


def compression_for(path: str, default: Compression | None) -> Compression | None:
    """Return the compression format that a file name calls for, or `default` if the name does not say."""
    if path.endswith(_PLAIN_SUFFIXES):
        return None
    return next((known for known in _COMPRESSIONS if path.endswith(known.suffix)), default)


def unpacked(path: str, data: Contents) -> Contents:
    """Return a file's bytes, decompressed if they are compressed. Raises BadFileError."""
    compression = compression_of(data)
    if compression is None:
        return data
    import lzma

    whole, stream = bytearray(), compression.decompressor()
    try:
        for start in range(0, len(data), _PIECE):
            piece = data[start : start + _PIECE]
            while piece:
                if stream.eof:  # Another stream may follow, after padding.
                    piece = piece.lstrip(b"\0")
                    if not piece:
                        break
                    stream = compression.decompressor()
                whole += stream.decompress(piece)
                piece = stream.unused_data
            if len(whole) > MOST_UNPACKED:
                raise BadFileError(f"{path}: is over the limit of {MOST_UNPACKED >> 20} MiB once decompressed")
    except (lzma.LZMAError, zlib.error, _zstandard().ZstdError) as error:
        raise BadFileError(f"{path}: corrupt {compression.name} data: {error}") from error
    if not stream.eof:
        raise BadFileError(f"{path}: truncated: the file ends inside its {compression.name} data")
    return bytes(whole)


def signature_size(data: Contents) -> int:
    """Return the size of the kernel module signature at the end of some bytes, or 0 if there is none."""
    if data[-len(_SIGNATURE_MARK) :] != _SIGNATURE_MARK or len(data) < _SIGNATURE_END.size:
        return 0
    size: int = _SIGNATURE_END.unpack(data[-_SIGNATURE_END.size :])[0]
    return size + _SIGNATURE_END.size
