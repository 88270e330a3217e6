"""Probes that sys/sdt.h describes in notes, in anybody's binary."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from markpatch.arch import ISAS
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import Machine
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile
from markpatch.model import IsaName, Marker, Site, Usdt
from markpatch.sites.operands import parse_operands

_SECTION, _BASE_SECTION = ".note.stapsdt", ".stapsdt.base"
_OWNER, _TYPE = b"stapsdt", 3
_HEADER = re.compile(rb"\x08\0\0\0(....)\x03\0\0\0stapsdt\0", re.DOTALL)
_HEADER_SIZE = 20

# What else a nop can be: x86's longer forms, among them i386's `lea` and `mov` of %esi to itself; a move of
# a register to itself before ARMv6K; and Thumb's wide form.
_LONG_NOP = rb"[\x66\x2e]*(?:\x90|\x0f\x1f)"
_OTHER_NOPS: dict[IsaName, re.Pattern[bytes]] = {
    "x86-64": re.compile(_LONG_NOP),
    "i386": re.compile(_LONG_NOP + rb"|\x89\xf6|\x2e?\x8d(?:\x76|\x74\x26|\xb6\0\0\0|\xb4\x26\0\0\0)\0"),
    "arm": re.compile(rb"\0\0\xa0\xe1"),
    "thumb": re.compile(rb"\xc0\x46|\xaf\xf3\0\x80"),
}
_LONGEST_NOP = 15


class Notes(NamedTuple):
    markers: list[Marker]
    discarded: list[tuple[str, int]]  # (name, address) of those that point at no code
    unreadable: list[int]  # the file offsets of those too damaged to have a name


class _Probe(NamedTuple):
    name: str
    address: int  # with any Thumb bit; 0 if the linker discarded the code
    usdt: Usdt


def read_usdt(loaded: Image) -> Notes:
    notes, image = Notes([], [], []), loaded.stored
    if not isinstance(image, ElfFile) or image.is_debug_file:  # the notes are not loaded
        return notes
    found: dict[str, dict[int, Site]] = defaultdict(dict)
    base = None if isinstance(image, ObjectFile) else image.section_named(_BASE_SECTION)
    for offset, contents in _descriptors(image):
        if (probe := _parse(image, offset, contents, base.address if base else None)) is None:
            notes.unreadable.append(offset)
        elif not (address := image.code_address(probe.address)) or not image.is_code(address):
            notes.discarded.append((probe.name, address))
        else:  # identical code folding can leave several notes for one site
            found[probe.name].setdefault(address, _site(image, probe))
    for name, sites in found.items():
        notes.markers.append(Marker(name, "usdt", tuple(sites[address] for address in sorted(sites))))
    return notes


def _descriptors(elf: ElfFile) -> Iterator[tuple[int, bytes]]:
    """The file offset and contents of each note."""
    if isinstance(elf, ObjectFile):
        notes = elf.section_notes(_SECTION)
        yield from ((n.position, n.contents if (n.owner, n.type) == (_OWNER, _TYPE) else b"") for n in notes)
        return
    for section in elf.sections:
        if section.name == _SECTION:
            yield from ((section.offset + at, contents) for at, contents in _split(elf.contents(section)))


def _split(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Notes are found by their headers, not by following sizes, so a wrong size costs one note at most."""
    headers = list(_HEADER.finditer(data))
    starts = [header.start() for header in headers] + [len(data)]
    if any(data[: starts[0]]):
        yield _HEADER_SIZE, b""
    for header, limit in zip(headers, starts[1:], strict=True):
        end = min(header.end() + int.from_bytes(header[1], "little"), limit)
        yield header.end(), data[header.end() : end]
        if limit - end > _HEADER_SIZE and any(data[end:limit]):
            yield (end + 3 & ~3) + _HEADER_SIZE, b""


def _parse(elf: ElfFile, offset: int, contents: bytes, base: int | None) -> _Probe | None:
    word = elf.word
    texts = [text.decode(errors="replace") for text in contents[3 * word :].split(b"\0", 3)]
    if len(texts) < 4 or not texts[0] or not texts[1]:
        return None
    address, linked_base, semaphore = (int.from_bytes(contents[n * word :][:word], "little") for n in range(3))
    # A tool that moves sections after linking, as prelink does, leaves the notes as they were.
    shift = base - linked_base if base is not None and linked_base else 0
    address, semaphore = (value and (value + shift) % (1 << 8 * word) for value in (address, semaphore))
    usdt = Usdt(elf.public_address(semaphore) if semaphore else None, parse_operands(texts[2], elf.machine), offset)
    return _Probe(f"{texts[0]}:{texts[1]}", address, usdt)


def _site(image: Image, probe: _Probe) -> Site:
    address = image.code_address(probe.address)
    isa = _isa(image, probe.address)
    function = image.symbols.function_at(address)
    is_nop = _is_nop(image, address, isa)
    return Site(
        address=image.public_address(address),
        isa=isa,
        state="off" if is_nop else None,
        symbol=function.name if function else None,
        has_operands=True,
        damage=None if is_nop else f"its note points at {image.read_up_to(address, 4).hex(' ')}, which is not a nop",
        image_address=address,
        usdt=probe.usdt,
    )


def _isa(image: Image, pointer: int) -> IsaName:
    """Where no symbol gives the Arm mode, the nop does: no Arm nop begins like a Thumb one."""
    if image.machine != Machine.ARM:
        return image.isa_at(pointer)
    if pointer % 4:
        return "thumb"
    if image.symbols.mapping_at(pointer) in ("a", "t") or image.symbols.function_at(pointer):
        return image.isa_at(pointer)
    return "thumb" if _is_nop(image, pointer, "thumb") else "arm"


def _is_nop(image: Image, address: int, name: IsaName) -> bool:
    isa, code = ISAS[name], image.read_up_to(address, _LONGEST_NOP)
    is_other = name in _OTHER_NOPS and _OTHER_NOPS[name].match(code) is not None
    return not address % isa.alignment and (code.startswith(isa.nop) or is_other)
