"""Reads USDT probes from the notes that sys/sdt.h puts in any binary."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator

from markpatch.arch.interface import InstructionSet
from markpatch.arch.operands import parse_operands
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import Section
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile
from markpatch.model import Marker, Site, Usdt
from markpatch.regexes import regex

SECTION, _BASE_SECTION = ".note.stapsdt", ".stapsdt.base"
_OWNER, _TYPE = b"stapsdt", 3
_HEADER = regex(rb"\x08\0\0\0(....)\x03\0\0\0stapsdt\0", re.DOTALL)
_HEADER_SIZE = 20
_ADDRESSES = {4: struct.Struct("<3I"), 8: struct.Struct("<3Q")}  # of the site, the base and the semaphore

_LONGEST_NOP = 15


class UsdtNotes(NamedTuple):
    """The contents of a file's USDT notes."""

    markers: list[Marker]
    discarded: list[tuple[str, int]]  # (name, address) of the notes that point at no code
    unreadable: list[int]  # the file offsets of the notes that are too damaged to have a name


class _ParsedNote(NamedTuple):
    """One USDT note, whose name is PROVIDER:PROBE."""

    name: str
    address: int  # with any mode bit; 0 if the linker discarded the code
    usdt: Usdt


def read_usdt(loaded: Image, places_only: bool = False) -> UsdtNotes:
    """Read the USDT probes of an image's file, as markers.

    `places_only` leaves out the sites' operands and functions, which take most of the time. It is for a caller that
    only has to keep out of the probes' way.
    """
    notes, image = UsdtNotes([], [], []), loaded.stored
    if not isinstance(image, ElfFile) or image.is_debug_file:  # the notes are not loaded
        return notes
    found: dict[str, dict[int, Site]] = defaultdict(dict)
    base = None if isinstance(image, ObjectFile) else image.section_named(_BASE_SECTION)
    for offset, contents in _descriptors(image):
        if (probe := _parse(image, offset, contents, base, places_only)) is None:
            notes.unreadable.append(offset)
        elif not (address := image.code_address(probe.address)) or not image.is_code(address):
            notes.discarded.append((probe.name, address))
        else:  # identical code folding can leave several notes for one site
            found[probe.name].setdefault(address, _site(image, probe, places_only))
    for name, sites in found.items():
        notes.markers.append(Marker(name, "usdt", tuple(sites[address] for address in sorted(sites))))
    return notes


def _descriptors(elf: ElfFile) -> Iterator[tuple[int, bytes]]:
    """Yield the file offset and the contents of each note. The contents of a damaged note are empty."""
    if isinstance(elf, ObjectFile):
        notes = elf.section_notes(SECTION)
        yield from ((n.position, n.contents if (n.owner, n.type) == (_OWNER, _TYPE) else b"") for n in notes)
        return
    for section in elf.sections:
        if section.name == SECTION:
            yield from ((section.offset + at, contents) for at, contents in _split(elf.contents(section)))


def _split(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the contents of each note in a section.

    Notes are found by their headers, not by following their sizes, so a wrong size loses at most one note.
    """
    headers = list(_HEADER.finditer(data))
    starts = [header.start() for header in headers] + [len(data)]
    if any(data[: starts[0]]):
        yield _HEADER_SIZE, b""
    for header, limit in zip(headers, starts[1:], strict=True):
        end = min(header.end() + int.from_bytes(header[1], "little"), limit)
        yield header.end(), data[header.end() : end]
        if limit - end > _HEADER_SIZE and any(data[end:limit]):
            yield (end + 3 & ~3) + _HEADER_SIZE, b""


def _parse(elf: ElfFile, offset: int, contents: bytes, base: Section | None, places_only: bool) -> _ParsedNote | None:
    """Parse the contents of a note, or return None if they are damaged."""
    pointer_size = elf.pointer_size
    texts = contents[3 * pointer_size :].decode(errors="replace").split("\0", 3)
    if len(texts) < 4 or not texts[0] or not texts[1]:
        return None
    address, linked_base, semaphore = _ADDRESSES[pointer_size].unpack_from(contents)
    # A tool that moves sections after linking, as prelink does, leaves the notes as they were.
    # Where objects define the base in different ways, the section has a byte for each, and nothing has moved.
    if base and linked_base and not base.address <= linked_base < base.address + base.size:
        shift = base.address - linked_base
        address, semaphore = (value and (value + shift) % (1 << 8 * pointer_size) for value in (address, semaphore))
    is_here = semaphore and elf.import_at(semaphore) is None
    operands = () if places_only else parse_operands(texts[2], elf.architecture)
    usdt = Usdt(semaphore if is_here else None, operands, offset)
    return _ParsedNote(f"{texts[0]}:{texts[1]}", address, usdt)


def _site(image: Image, probe: _ParsedNote, places_only: bool) -> Site:
    address = image.code_address(probe.address)
    isa = _isa(image, probe.address)
    function = None if places_only else image.symbols.function_at(address)
    is_nop = _is_nop(image, address, isa)
    return Site(
        address=address,
        isa=isa.name,
        state="off" if is_nop else None,
        symbol=function.name if function else None,
        has_operands=True,
        damage=None if is_nop else f"its note points at {image.read_up_to(address, 4).hex(' ')}, which is not a nop",
        image_address=address,
        usdt=probe.usdt,
    )


def _isa(image: Image, pointer: int) -> InstructionSet:
    """Return the instruction set of a probe's site.

    Where no symbol gives the mode, the nop does: one mode's nop never begins like another's.
    """
    architecture = image.architecture
    if len(architecture.instruction_sets) == 1:
        return architecture.instruction_sets[0]
    aligned = [isa for isa in architecture.instruction_sets if pointer % isa.alignment == 0]
    if len(aligned) < 2:
        return aligned[0] if aligned else architecture.isa_of_pointer(pointer)
    if image.symbols.mapping_at(pointer) in architecture.mappings or image.symbols.function_at(pointer):
        return next(isa for isa in aligned if isa.name == image.isa_at(pointer))
    return next((isa for isa in aligned if _is_nop(image, pointer, isa)), aligned[0])


def _is_nop(image: Image, address: int, isa: InstructionSet) -> bool:
    code = image.read_up_to(address, _LONGEST_NOP)
    is_nop = code.startswith(isa.nop) or (isa.other_nops is not None and re.match(isa.other_nops, code) is not None)
    return is_nop and not address % isa.alignment


def nop_addresses(markers: Iterable[Marker]) -> set[int]:
    """Return the addresses of the nops of the USDT probes that have not been patched."""
    return {site.address for marker in markers if marker.is_unpatched_probe for site in marker.sites}
