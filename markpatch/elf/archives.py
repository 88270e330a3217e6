"""Reads and rewrites archives of object files, as `ar` writes them."""

import itertools
import os
from collections.abc import Iterator, Mapping

from markpatch.classes import NamedTuple
from markpatch.elf.file import Contents, map_file
from markpatch.errors import BadFileError

_ARCHIVE, THIN_ARCHIVE = b"!<arch>\n", b"!<thin>\n"
_HEADER_SIZE = 60
_SIZE_FIELD = slice(48, 58)
_GNU_INDEXES = {b"/": 4, b"/SYM64/": 8}  # the names of the symbol index, each with the size of its numbers
_BSD_INDEXES = (b"__.SYMDEF", b"__.SYMDEF SORTED")
_LONG_NAMES = b"//"


class Member(NamedTuple):
    """A file in an archive."""

    name: str
    offset: int  # the offset of its contents in the archive; in a thin archive, where they would be
    contents: Contents


class _Stored(NamedTuple):
    """A member, or one of the archive's own tables."""

    name: bytes
    header: int  # the offset of its header
    start: int  # the offset of its contents, after any BSD-style name
    end: int  # the offset of the end of its contents


def is_archive(data: Contents) -> bool:
    """Return whether some bytes start with an archive's magic number."""
    return data[: len(_ARCHIVE)] in (_ARCHIVE, THIN_ARCHIVE)


def members(path: str, data: Contents) -> Iterator[Member]:
    """Yield the files in an archive. A thin archive holds only their paths, so those are read from disk."""
    long_names = b""
    for name, _, start, end in _entries(path, data):
        if name == _LONG_NAMES:
            long_names = data[start:end]
        if _is_table(name):
            continue
        if name.startswith(b"/") and name[1:].isdigit():
            name = long_names[int(name[1:]) :].partition(b"\n")[0]
        text = os.fsdecode(name.partition(b"\0")[0].removesuffix(b"/"))
        if data[: len(THIN_ARCHIVE)] == THIN_ARCHIVE:
            yield Member(text, start, map_file(os.path.join(os.path.dirname(path), text))[0])
        else:
            yield Member(text, start, data[start:end])


def with_members(path: str, data: Contents, replaced: Mapping[int, bytes]) -> bytes:
    """Return a copy of an archive with some members replaced, and its symbol index updated.

    `replaced` maps the offset of a member to its new contents. The archive must not be thin.
    """
    entries = list(_entries(path, data))
    pieces = [_entry_bytes(data, entry, replaced.get(entry.start)) for entry in entries]
    places = itertools.accumulate(map(len, pieces), initial=len(_ARCHIVE))
    moves = {entry.header: place for entry, place in zip(entries, places, strict=False)}
    for position, entry in enumerate(entries):
        if entry.name in _GNU_INDEXES or entry.name in _BSD_INDEXES:
            pieces[position] = _entry_bytes(data, entry, _moved_index(entry.name, data[entry.start : entry.end], moves))
    return _ARCHIVE + b"".join(pieces)


def _is_table(name: bytes) -> bool:
    return name in (*_GNU_INDEXES, *_BSD_INDEXES, _LONG_NAMES)


def _entries(path: str, data: Contents) -> Iterator[_Stored]:
    """Yield every entry of an archive in order, including its own tables."""
    at = len(_ARCHIVE)
    while at < len(data):
        header = data[at : at + _HEADER_SIZE]
        if header[_SIZE_FIELD.stop :] != b"`\n" or not header[_SIZE_FIELD].strip().isdigit():
            raise BadFileError(f"{path}: truncated or corrupt: no archive member at offset {at}")
        name, start = header[:16].rstrip(), at + _HEADER_SIZE
        is_stored = _is_table(name) or data[: len(_ARCHIVE)] == _ARCHIVE
        end = start + (int(header[_SIZE_FIELD]) if is_stored else 0)
        if end > len(data):
            raise BadFileError(f"{path}: truncated: the file ends inside an archive member")
        if name.startswith(b"#1/") and name[3:].isdigit():  # BSD: the name precedes the contents
            name_end = min(start + int(name[3:]), end)
            name, start = data[start:name_end].rstrip(b"\0"), name_end
        yield _Stored(name, at, start, end)
        at = end + end % 2


def _entry_bytes(data: Contents, entry: _Stored, contents: bytes | None) -> bytes:
    """Return an entry's header, contents and padding. `contents` replaces the stored ones unless it is None."""
    if contents is None:
        return data[entry.header : entry.end + entry.end % 2]
    head = bytearray(data[entry.header : entry.start])
    size = len(head) - _HEADER_SIZE + len(contents)
    head[_SIZE_FIELD] = b"%-10d" % size
    return bytes(head) + contents + b"\n" * (size % 2)


def _moved_index(name: bytes, index: bytes, moves: Mapping[int, int]) -> bytes:
    """Update a symbol index for members that have moved. `moves` maps old header offsets to new ones.

    The index gives, for each symbol, the offset of the header of the member that defines it.
    """
    width = _GNU_INDEXES.get(name, 4)
    is_gnu = name in _GNU_INDEXES
    count = int.from_bytes(index[:width], "big" if is_gnu else "little")
    # GNU counts its offsets. BSD counts the bytes of its pairs, of which each has a name's offset first.
    fields = range(width, width + count * width, width) if is_gnu else range(8, 4 + count, 8)
    moved = bytearray(index)
    for at in itertools.takewhile(lambda at: at + width <= len(index), fields):
        old = int.from_bytes(index[at : at + width], "big" if is_gnu else "little")
        moved[at : at + width] = moves.get(old, old).to_bytes(width, "big" if is_gnu else "little")
    return bytes(moved)
