"""Gives a changed file back byte for byte: after `revert`, and after `disable` has no more use for the print guard.

The undo record is appended to the changed file (docs/formats.md). It lists the pieces of the earlier file that the
changed one still has, and holds all the other bytes. An undo record of the earlier file is among those.

A piece may be *carried*: it is taken as it is now, so that a marker which has been switched since stays switched. A
checksum covers every byte that is not carried. Once one of those has changed, the record is of no use.
"""

import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence

from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.compression import signature_size
from markpatch.elf.file import Contents, ElfFile
from markpatch.model import Edit
from markpatch.regexes import regex

_MAGIC = b"markpatch undo 2"
_END = struct.Struct("<IQ16s")  # the CRC-32 of the rest of the record, the record's whole size, and the magic
_HEAD = struct.Struct("<QQIII")  # the earlier and the changed file's sizes, the checksum, pieces, the name's size
_PIECE = struct.Struct("<QQQ?")
_BLOCK, _SMALL_BLOCK = 1 << 16, 1 << 12  # the sizes in which two files are compared
_MOST_RUNS = 32  # A small block with more runs of equal bytes than this is stored whole.
_MOST_GROWTH = 1 << 26  # An earlier file is never so much larger than the changed one. A damaged record may say so.
_ZEROS = regex(rb"\0+")


class _KeptPiece(NamedTuple):
    """Some bytes that both files have."""

    earlier: int  # their offset in each
    changed: int
    size: int
    is_carried: bool


class EarlierFile(NamedTuple):
    """What an undo record gives back."""

    data: bytes
    patch: str  # the name of the patch that is undone; empty for the print guard


def undo_record(earlier: ElfFile, changed: ElfFile, patch: str = "", edits: Iterable[Edit] | None = None) -> bytes:
    """Return the record from which `restored` makes the one file out of the other.

    Without the name of a patch nothing is carried, nor if the earlier file has a signature. The record then holds only
    while the whole file is as it is now. If the changed file is a copy of the earlier one, the `edits` of that copy
    save comparing the rest.
    """
    may_carry = patch and not signature_size(earlier.data)
    pieces: list[_KeptPiece] = []
    own_bytes, end = [], 0
    for piece in sorted(_kept_pieces(earlier, changed, _FileComparison(earlier.data, changed.data, edits))):
        if piece.earlier >= end:  # Only in an odd file do the parts overlap.
            pieces.append(piece if may_carry else piece._replace(is_carried=False))
            own_bytes.append(earlier.data[end : piece.earlier])
            end = piece.earlier + piece.size
    name = patch.encode("utf-8", "surrogatepass")
    head = _HEAD.pack(len(earlier.data), len(changed.data), _checksum(changed.data, pieces), len(pieces), len(name))
    table = b"".join(_PIECE.pack(*piece) for piece in pieces)
    body = zlib.compress(b"".join([head, name, table, *own_bytes, earlier.data[end:]]), 1)
    return body + _END.pack(zlib.crc32(body), len(body) + _END.size, _MAGIC)


def split_off_record(data: Contents) -> tuple[Contents, bytes]:
    """Return a file without its undo record, and that record, which has no bytes if it is missing or damaged."""
    if len(data) < _END.size:
        return data, b""
    checksum, size, magic = _END.unpack(data[-_END.size :])
    if magic != _MAGIC or not _END.size <= size < len(data) or zlib.crc32(data[-size : -_END.size]) != checksum:
        return data, b""
    return data[:-size], data[-size:]


def restored(changed: Contents, record: bytes) -> EarlierFile | None:
    """Return the earlier file, or None if the record is damaged or no longer fits the changed file."""
    if not record:
        return None
    try:
        stream = zlib.decompressobj()
        body = stream.decompress(record[: -_END.size], len(changed) + _MOST_GROWTH)
        size, changed_size, checksum, count, name_size = _HEAD.unpack_from(body)
        table_at = _HEAD.size + name_size
        at = table_at + count * _PIECE.size
        name = body[_HEAD.size : table_at].decode("utf-8", "surrogatepass")
        pieces = [_KeptPiece(*fields) for fields in _PIECE.iter_unpack(body[table_at:at])]
    except (struct.error, zlib.error, UnicodeError):
        return None
    if not stream.eof or changed_size != len(changed) or sum(piece.size for piece in pieces) > 2 * len(changed):
        return None
    if _checksum(changed, pieces) != checksum:
        return None
    parts: list[bytes | memoryview] = []
    end = 0
    for piece in pieces:
        if piece.earlier < end:
            return None
        parts += body[at : at + piece.earlier - end], memoryview(changed)[piece.changed : piece.changed + piece.size]
        at, end = at + piece.earlier - end, piece.earlier + piece.size
    data = b"".join([*parts, body[at:]])
    return EarlierFile(data, name) if len(data) == size else None


def without_guard(data: Contents) -> bytes | None:
    """Return a file as it was before it got the print guard, or None if it has none or has changed since."""
    earlier = restored(*split_off_record(data))
    return earlier.data if earlier and not earlier.patch else None


def _checksum(changed: Contents, pieces: Sequence[_KeptPiece]) -> int:
    """Return the CRC-32 of all the bytes that are not carried."""
    checksum, end, view = 0, 0, memoryview(changed)
    for start, size in sorted((piece.changed, piece.size) for piece in pieces if piece.is_carried):
        checksum = zlib.crc32(view[end:start], checksum)
        end = max(end, start + size)
    return zlib.crc32(view[end:], checksum)


def _kept_pieces(earlier: ElfFile, changed: ElfFile, comparison: "_FileComparison") -> Iterator[_KeptPiece]:
    """Yield the equal bytes of each loaded segment, and of each section that is in none.

    The headers are never kept. Nor is the space that sections have left for them.
    """
    headers_end = max(file.header.phoff + file.header.phnum * file.header.phentsize for file in (earlier, changed))
    for moved in _moved_sections(earlier, changed):
        yield moved
        if moved.earlier < headers_end + _SMALL_BLOCK:
            headers_end = max(headers_end, moved.earlier + moved.size)
    loads = {load.address: load for load in changed.loads}
    for old in earlier.loads:
        if new := loads.get(old.address):
            skipped = max(headers_end - min(old.offset, new.offset), 0)
            size = min(old.file_size, new.file_size) - skipped
            yield from comparison.equal_runs(old.offset + skipped, new.offset + skipped, size)
    for before, after in zip(earlier.sections, changed.sections, strict=False):
        is_loaded = before.flags & headers.SHF_ALLOC
        if (is_loaded and earlier.loads) or not {before.type, after.type}.isdisjoint([0, headers.SHT_NOBITS]):
            continue
        size = min(before.size, after.size)
        runs = list(comparison.equal_runs(before.offset, after.offset, size))
        # In a table that has changed, the same offset may be that of another entry.
        is_carried = bool(is_loaded) or sum(run.size for run in runs) == before.size
        yield from (run._replace(is_carried=is_carried) for run in runs)


def _moved_sections(earlier: ElfFile, changed: ElfFile) -> Iterator[_KeptPiece]:
    """Yield the loaded sections that have made way for a program header. A large hash table is slow to compress."""
    for before, after in zip(earlier.sections, changed.sections, strict=False):
        if before.flags & headers.SHF_ALLOC and before.size and not after.size:
            successor, contents = changed.section_named(before.name), earlier.contents(before)
            if successor and contents and changed.contents(successor) == contents:
                yield _KeptPiece(before.offset, successor.offset, before.size, False)


class _FileComparison:
    """Finds the equal bytes of two files."""

    def __init__(self, earlier: Contents, changed: Contents, edits: Iterable[Edit] | None) -> None:
        self._earlier, self._changed = earlier, changed
        self._unedited: set[int] = set()  # the numbers of the blocks that are known to be the same in both
        if edits is not None:
            self._unedited.update(range(min(len(earlier), len(changed)) // _BLOCK))
            for edit in edits:
                self._unedited.difference_update(_blocks_of(edit.offset, edit.offset + len(edit.new)))

    def equal_runs(self, old: int, new: int, size: int) -> Iterator[_KeptPiece]:
        """Yield the longest runs of equal bytes in a part that has the offsets `old` and `new` in the two files."""
        start = end = 0
        for span in self._equal_spans(old, new, range(size), _BLOCK):
            if span.start > end:
                if end > start:
                    yield _KeptPiece(old + start, new + start, end - start, True)
                start = span.start
            end = span.stop
        if end > start:
            yield _KeptPiece(old + start, new + start, end - start, True)

    def _equal_spans(self, old: int, new: int, span: range, step: int) -> Iterator[range]:
        """Yield in order some spans of equal bytes, which count from `old` and `new`, comparing `step` at once."""
        for start in span[::step]:
            end = min(start + step, span.stop)
            if old == new and self._unedited.issuperset(_blocks_of(old + start, old + end)):
                yield range(start, end)
                continue
            left, right = self._earlier[old + start : old + end], self._changed[new + start : new + end]
            if left == right:
                yield range(start, end)
            elif step > _SMALL_BLOCK:
                yield from self._equal_spans(old, new, range(start, end), _SMALL_BLOCK)
            else:
                difference = int.from_bytes(left, "little") ^ int.from_bytes(right, "little")
                zeros = _ZEROS.finditer(difference.to_bytes(end - start, "little"))
                if len(runs := list(itertools.islice(zeros, _MOST_RUNS + 1))) <= _MOST_RUNS:
                    yield from (range(start + run.start(), start + run.end()) for run in runs)


def _blocks_of(start: int, end: int) -> range:
    """Return the numbers of the blocks that hold the bytes between two offsets."""
    return range(start // _BLOCK, -(-end // _BLOCK))
