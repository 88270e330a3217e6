"""`Image`: a program's memory at its link-time addresses, whether it is read from a file or from a process."""

import abc
import functools
import struct
from collections.abc import Iterator

from markpatch.arch.interface import Architecture
from markpatch.classes import NamedTuple
from markpatch.elf import added
from markpatch.elf.headers import LONGEST_STRING, PF_R, PF_X, PT_LOAD, PT_NOTE, Segment
from markpatch.elf.symbols import SymbolTable
from markpatch.errors import BadFileError
from markpatch.layouts.abi import MarkpatchAddedStruct
from markpatch.model import IsaName, Pointer

NT_GNU_PROPERTY = 5


class Note(NamedTuple):
    """An ELF note."""

    owner: bytes
    type: int
    contents: bytes
    position: int  # where the contents are: an address or a file offset, like the `start` given to `parse_notes`


def overlap(first: range, second: range) -> bool:
    """Return whether two spans share an address."""
    return first.start < second.stop and second.start < first.stop


def parse_notes(data: bytes, start: int) -> Iterator[Note]:
    """Yield the notes in some bytes that lie at `start`. A note that runs past the end is cut short.

    The block's alignment is not consulted: mold puts 4-aligned notes in an 8-aligned segment, and the notes that are
    8-aligned need no padding.
    """
    at = 0
    while at + 12 <= len(data):
        owner_size, size, kind = struct.unpack_from("<III", data, at)
        contents = at + 12 + (owner_size + 3 & ~3)
        owner = data[at + 12 : at + 12 + owner_size].rstrip(b"\0")
        yield Note(owner, kind, data[contents : contents + size], start + contents)
        at = contents + (size + 3 & ~3)


class Image(abc.ABC):
    """An executable or a library, read by link-time address. Subclasses read it from a file or from a process."""

    path: str
    architecture: Architecture
    segments: list[Segment]

    @abc.abstractmethod
    def read(self, address: int, size: int) -> bytes:
        """Return exactly `size` bytes at an address, or raise BadFileError."""

    @abc.abstractmethod
    def pointer(self, address: int) -> Pointer:
        """Return the value of the pointer at an address, as it is once the program is loaded."""

    @property
    @abc.abstractmethod
    def symbols(self) -> SymbolTable:
        """The full symbol table, else the dynamic one, else an empty one."""

    @abc.abstractmethod
    def stored_pointer(self, address: int) -> Pointer | None:
        """Return the pointer that the file has at an address, whatever a running program has; None if unknown."""

    @abc.abstractmethod
    def symbol_pointer(self, index: int) -> Pointer | None:
        """Return the pointer that a relocation against a dynamic symbol gives; None if unknown."""

    @property
    def stored(self) -> "Image | None":
        """The image's file, which also has the parts that are not loaded; None if a process's file is gone."""
        return self

    def public_address(self, address: int) -> int:
        """Return an address as other tools show it. In an object file that is an offset in a section."""
        return address

    @property
    def pointer_size(self) -> int:
        """The size of a pointer, in bytes."""
        return self.architecture.pointer_size

    @functools.cached_property
    def loads(self) -> list[Segment]:
        """The PT_LOAD segments."""
        return [segment for segment in self.segments if segment.type == PT_LOAD]

    def segment_of_type(self, type: int) -> Segment | None:
        """Return the first program header of this type."""
        return next((segment for segment in self.segments if segment.type == type), None)

    def segment_at(self, address: int) -> Segment | None:
        """Return the loaded segment that an address is in."""
        for segment in self.loads:
            if 0 <= address - segment.address < segment.size:
                return segment
        return None

    def holds(self, address: int, size: int = 1, flags: int = 0) -> bool:
        """Return whether the file supplies `size` bytes at an address, in a segment with these permission flags."""
        segment = self.segment_at(address)
        return (
            segment is not None
            and address + size <= segment.address + segment.file_size
            and segment.flags & flags == flags
        )

    def is_code(self, address: int, size: int = 1) -> bool:
        """Return whether `size` bytes at an address can be instructions."""
        return self.holds(address, size, PF_X)

    def read_up_to(self, address: int, size: int) -> bytes:
        """Return `size` bytes at an address, or fewer if their segment ends first."""
        segment = self.segment_at(address)
        available = segment.address + segment.file_size - address if segment else 0
        return self.read(address, min(size, available)) if available > 0 else b""

    def string(self, address: int) -> bytes:
        """Return the NUL-terminated string at an address, or raise BadFileError."""
        for size in (128, LONGEST_STRING):
            text, terminator, _ = self.read_up_to(address, size).partition(b"\0")
            if terminator:
                return text
        raise self.corrupt(f"there is no string of at most {LONGEST_STRING} bytes at {address:#x}")

    def loaded_notes(self) -> Iterator[Note]:
        """Yield the notes that are in memory at run time. Their positions are addresses."""
        for segment in self.segments:
            if segment.type == PT_NOTE and self.holds(segment.address, segment.file_size):
                data = self.read(segment.address, segment.file_size)
                yield from parse_notes(data, segment.address)
        yield from reversed(list(self._added_notes()))

    @functools.cached_property
    def added_header(self) -> added.AddedHeader | None:
        """The header of the segment that markpatch has added, or None if there is no such segment."""
        for segment in self.loads:
            if segment.flags != PF_R | PF_X or not segment.offset or segment.file_size < added.HEADER_SIZE:
                continue
            header = MarkpatchAddedStruct.from_buffer_copy(self.read(segment.address, added.HEADER_SIZE))
            if bytes(header.magic) != added.MAGIC:
                continue
            if header.format != added.FORMAT:
                raise BadFileError(
                    f"{self.path}: its added segment has format {header.format}, and this markpatch reads "
                    f"format {added.FORMAT}; upgrade markpatch"
                )
            return added.AddedHeader(segment, header.last_note, header.ranges, header.range_count)
        return None

    def _added_notes(self) -> Iterator[Note]:
        """Yield the notes in the added segment, newest first.

        They form a linked list. Each note must end before the one that links to it, so the walk always ends.
        """
        if self.added_header is None:
            return
        segment = self.added_header.segment
        base, at, limit = segment.address, self.added_header.last_note, segment.file_size
        while at:
            link = self.read_up_to(base + at, added.NOTE_LINK.size).ljust(added.NOTE_LINK.size, b"\0")
            previous, owner_size, size, _ = added.NOTE_LINK.unpack(link)
            end = at + added.NOTE_LINK.size + (owner_size + 3 & ~3) + size
            if end > limit:
                raise self.corrupt(f"the added note at {base + at:#x} is out of bounds")
            yield from parse_notes(self.read(base + at + 4, end - at - 4), base + at + 4)
            at, limit = previous, at

    @functools.cached_property
    def needs_landing_pads(self) -> bool:
        """Whether the file is marked to have its indirect branches checked, by IBT or BTI."""
        pads = self.architecture.landing_pads
        return pads is not None and bool(self._feature_bits(pads.property) & 1)

    @functools.cached_property
    def allows_shadow_stack(self) -> bool:
        """Whether the file is marked as fit to run with a shadow stack, which checks each return against its call."""
        feature = self.architecture.shadow_stack
        return feature is not None and bool(self._feature_bits(feature.property) & feature.mask)

    def _feature_bits(self, wanted: int) -> int:
        """Return the value of a GNU property that is a set of features, or 0 if the file does not have it."""
        for note in self.loaded_notes():
            at = 0
            while (note.owner, note.type) == (b"GNU", NT_GNU_PROPERTY) and at + 12 <= len(note.contents):
                kind, size, features = struct.unpack_from("<III", note.contents, at)
                if kind == wanted:
                    return int(features)
                at += 8 + -(-size // self.pointer_size) * self.pointer_size
        return 0

    def isa_at(self, address: int) -> IsaName:
        """Return the instruction set at an address according to the symbols, or else the architecture's default."""
        architecture = self.architecture
        if not architecture.mode_mask:
            return architecture.instruction_sets[0].name
        if mapped := architecture.mappings.get(self.symbols.mapping_at(address) or ""):
            return mapped
        function = self.symbols.function_at(address)
        return architecture.isa_of_pointer(function.mode_bit if function else 0).name

    def code_address(self, pointer: int) -> int:
        """Return a code pointer without its mode bit: bit 0, where that chooses between two instruction sets."""
        return pointer & ~self.architecture.mode_mask

    def corrupt(self, why: str) -> BadFileError:
        """Return the error to raise for a damaged image."""
        return BadFileError(f"{self.path}: corrupt: {why}")
