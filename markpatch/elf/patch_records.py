"""The record that a named patch leaves in a stored file, from which `list` shows it and `revert` takes it out.

A record is an ELF note (docs/formats.md). It speaks of addresses and of sections' names, never of file offsets or
indexes, so it still holds after `strip`.
"""

import binascii
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.image import Note, parse_notes
from markpatch.elf.objects import ObjectFile
from markpatch.errors import BadFileError
from markpatch.layouts.abi import MARKPATCH_NOTE_OWNER

WRAP_PREFIX, REAL_PREFIX = "__wrap_", "__real_"  # of a wrapper's symbol, and of the name for its original
RECORD_SECTION = ".note.markpatch.patch"
NOTE_PATCH, NOTE_REVERTED = 3, 4  # the note's type while the patch is in, and once it has been taken out
_FORMAT = 1
_HEAD = struct.Struct("<II")  # the format, and the CRC-32 of the JSON that follows
_NOTE_HEAD = struct.Struct("<III12s")  # the sizes of the owner and of the contents, the type, and the owner
_TYPE_AT = 8


class SavedRelocation(NamedTuple):
    """A relocation that some bytes of an object file had before they were patched."""

    address: int
    type: int
    symbol: str  # empty for a section's own symbol
    symbol_address: int | None  # None unless the symbol is a local one
    addend: int


class PatchWrite(NamedTuple):
    """Some bytes that a patch has changed, as the file stores them."""

    address: int
    old: bytes
    new: bytes
    old_relocations: Sequence[SavedRelocation] = ()

    @property
    def span(self) -> range:
        """The addresses of the bytes."""
        return range(self.address, self.address + len(self.new))


class PatchRecord(NamedTuple):
    """What a named patch has done to one file."""

    name: str
    number: int  # later patches have higher ones
    places: Sequence[str]  # as the user wrote them
    writes: Sequence[PatchWrite]
    branch_targets: frozenset[int]  # where its code, or the code that it replaced, leads in the file's own
    added: range = range(0)  # the addresses of its added code, in a linked file
    layout: Any = None  # of that code, as JSON data for patch_layout.py
    wrapped_imports: Sequence[str] = ()  # in an object file, the names whose relocations lead to its wrappers instead

    def branch_target_in(self, address: int, size: int) -> int | None:
        """Return one of the branch targets that lies among some bytes, and after the first."""
        return min(self.branch_targets.intersection(range(address + 1, address + size)), default=None)


class RecordNote(NamedTuple):
    """A record, and where its note is in the file."""

    record: PatchRecord
    offset: int
    size: int
    is_in_padding: bool

    def erased(self, elf: ElfFile) -> bytes:
        """Return the bytes that the note has once its patch is out."""
        note = elf.bytes_at(self.offset, self.size)
        reverted = note[:_TYPE_AT] + NOTE_REVERTED.to_bytes(4, "little") + note[_TYPE_AT + 4 :]
        return bytes(self.size) if self.is_in_padding else reverted


def stored_records(elf: ElfFile) -> list[RecordNote]:
    """Return the records of the patches that are in a file, oldest first. Raises BadFileError for a damaged one."""
    found = []
    for note, offset, is_in_padding in _notes(elf):
        if (note.owner, note.type) == (MARKPATCH_NOTE_OWNER, NOTE_PATCH):
            start, size = offset - _NOTE_HEAD.size, _NOTE_HEAD.size + len(note.contents)
            found.append(RecordNote(_unpack(elf, note.contents), start, size, is_in_padding))
    return sorted(found, key=lambda stored: stored.record.number)


def patch_records(elf: ElfFile) -> list[PatchRecord]:
    """Return the same as `stored_records`, without where they are stored."""
    return [stored.record for stored in stored_records(elf)]


def import_wrappers(elf: ObjectFile, records: Sequence[PatchRecord]) -> dict[str, int]:
    """Return the index of the wrapper's symbol for each import that some patches wrap. The newest of a name counts."""
    names = (name for record in records for name in record.wrapped_imports)
    return {name: each.position for name in names for each in elf.symbols.named(WRAP_PREFIX + name) if each.is_local}


def record_contents(elf: ElfFile, record: PatchRecord) -> bytes:
    """Return the contents of a record's note."""
    import json

    addresses = _StoredAddresses(elf)
    document = {
        "name": record.name,
        "number": record.number,
        "places": record.places,
        "writes": [addresses.pack_write(write) for write in record.writes],
        "branch_targets": [addresses.pack(address) for address in sorted(record.branch_targets)],
        "added": [record.added.start, record.added.stop],
        **({"layout": record.layout} if record.layout else {}),
        "wrapped_imports": record.wrapped_imports,
    }
    text = json.dumps(document, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 4)
    return _HEAD.pack(_FORMAT, binascii.crc32(text)) + text


def as_note(contents: bytes) -> bytes:
    """Return the whole note with the contents that `record_contents` has made."""
    return _NOTE_HEAD.pack(len(MARKPATCH_NOTE_OWNER) + 1, len(contents), NOTE_PATCH, MARKPATCH_NOTE_OWNER) + contents


def padding_of(elf: ElfFile) -> Iterator[range]:
    """Yield the file offsets of each gap between the parts that a file's headers describe."""
    header = elf.header
    parts = [(0, header.ehsize), (header.phoff, header.phnum * header.phentsize)]
    parts.append((header.shoff, len(elf.sections) * header.shentsize))
    parts += [(segment.offset, segment.file_size) for segment in elf.segments]
    parts += [(each.offset, each.size) for each in elf.sections if each.type not in (0, headers.SHT_NOBITS)]
    end = 0
    for start, size in sorted(part for part in parts if part[1]):
        if start > end:
            yield range(end, min(start, len(elf.data)))
        end = max(end, start + size)


def _notes(elf: ElfFile) -> Iterator[tuple[Note, int, bool]]:
    """Yield each note that may be a record, the file offset of its contents, and whether it lies in padding."""
    for note in elf.section_notes(RECORD_SECTION):
        yield note, note.position, False
    if isinstance(elf, ObjectFile):
        return
    if elf.added_header:
        for note in elf.loaded_notes():
            if note.type == NOTE_PATCH and note.contents:
                yield note, elf.offset_of(note.position), False
    mark = as_note(b"")[_TYPE_AT:]
    for gap in padding_of(elf):
        at = gap.start + _TYPE_AT
        while (at := elf.data.find(mark, at, gap.stop)) >= 0:
            note = next(parse_notes(elf.data[at - _TYPE_AT : gap.stop], at - _TYPE_AT))
            yield note, note.position, True
            at = max(note.position + len(note.contents), at + len(mark))


def _unpack(elf: ElfFile, contents: bytes) -> PatchRecord:
    """Return the record in a note's contents. Raises BadFileError."""
    import json

    damaged = elf.corrupt("the record of one of its patches is damaged")
    if len(contents) < _HEAD.size:
        raise damaged
    (version, checksum), text = _HEAD.unpack_from(contents), contents[_HEAD.size :]
    if version > _FORMAT:
        raise BadFileError(
            f"{elf.path}: the record of one of its patches has format {version}, and this markpatch reads "
            f"format {_FORMAT}; upgrade markpatch"
        )
    if version != _FORMAT or binascii.crc32(text) != checksum:
        raise damaged
    addresses = _StoredAddresses(elf)
    try:
        document = json.loads(text)
        return PatchRecord(
            _text(document["name"]),
            _number(document["number"]),
            [_text(place) for place in document["places"]],
            [addresses.unpack_write(*write) for write in document["writes"]],
            frozenset(map(addresses.unpack, document["branch_targets"])),
            range(*map(_number, document["added"])),
            document.get("layout"),
            wrapped_imports=[_text(name) for name in document.get("wrapped_imports", ())],
        )
    except (ValueError, TypeError, LookupError, RecursionError):
        raise damaged from None


class _StoredAddresses:
    """Converts between addresses and their stored form.

    An object file's addresses are made up. There the form is a section's name, how many earlier sections have that name
    too, and an offset.
    """

    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf
        self._namesakes: dict[str, list[int]] = {}  # the indexes of the sections with each name
        for index, section in enumerate(elf.sections):
            self._namesakes.setdefault(section.name, []).append(index)

    def pack(self, address: int) -> object:
        elf = self._elf
        if not isinstance(elf, ObjectFile) or not (index := elf.section_at(address) or elf.section_at(address - 1)):
            return address
        section = elf.sections[index]
        return [section.name, self._namesakes[section.name].index(index), address - section.address]

    def unpack(self, stored: Any) -> int:
        if not isinstance(stored, list):
            return _number(stored)
        name, rank, offset = stored
        return self._elf.sections[self._namesakes[name][rank]].address + _number(offset)

    def pack_write(self, write: PatchWrite) -> object:
        relocations = [
            [address - write.address, type, symbol, None if home is None else self.pack(home), addend]
            for address, type, symbol, home, addend in write.old_relocations
        ]
        return [self.pack(write.address), write.old.hex(), write.new.hex(), relocations]

    def unpack_write(self, stored: Any, old: Any, new: Any, relocations: Any) -> PatchWrite:
        write = PatchWrite(self.unpack(stored), bytes.fromhex(old), bytes.fromhex(new))
        if not 0 < len(write.old) == len(write.new):
            raise ValueError(write)
        saved = [
            SavedRelocation(
                write.span[_number(offset)],
                _number(type),
                _text(symbol),
                None if home is None else self.unpack(home),
                _number(addend),
            )
            for offset, type, symbol, home, addend in relocations
        ]
        return write._replace(old_relocations=saved)


def _number(value: object) -> int:
    if not isinstance(value, int) or abs(value) >> 64:
        raise TypeError(value)
    return value


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value
