"""From what a note says of an operand to the struct operand that the added code reads."""

import struct
from typing import NamedTuple

from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import STT_TLS
from markpatch.model import Immediate, Memory, Operand, Register
from markpatch.usdt.formats import UnpatchableError
from markpatch.usdt.machine import NO_REGISTER, ProbeMachine

OPERAND = struct.Struct("<QhhBBBx")
MEMORY, SIGNED, FLOAT, RELATIVE, STRING, INDEX_SIGNED, INDEX_UNSIGNED = (1 << bit for bit in range(7))


class Resolved(NamedTuple):
    displacement: int  # with RELATIVE, a link-time address
    base: int
    scaled: int
    scale: int
    size: int
    flags: int

    def pack(self, at: int, is_string: bool) -> bytes:
        displacement = self.displacement - (at if self.flags & RELATIVE else 0)
        return OPERAND.pack(
            displacement % (1 << 64), self.base, self.scaled, self.scale, self.size, self.flags | STRING * is_string
        )


def resolve(elf: ElfFile, machine: ProbeMachine, operand: Operand) -> Resolved:
    def uncertain(why: str) -> UnpatchableError:
        return UnpatchableError(f"its operand '{operand.text}' {why}")

    def register(name: str | None, least: int) -> int:
        saved = None if name is None else machine.saved(name)
        if name is not None and (saved is None or saved.size < least):
            raise uncertain(f"needs {least} bytes of {name}, which cannot be read")
        return saved.offset if saved else NO_REGISTER

    place, size = operand.place, operand.size
    if place is None or size not in ((4, 8) if operand.is_float else (1, 2, 4, 8)):
        raise uncertain("is in a form that is not understood for certain" if place is None else "has no usable size")
    assert size is not None
    flags = FLOAT if operand.is_float else SIGNED * bool(operand.signed)
    if isinstance(place, Register):
        return Resolved(0, register(place.name, size), NO_REGISTER, 0, size, flags)
    if isinstance(place, Immediate):
        return Resolved(place.value, NO_REGISTER, NO_REGISTER, 0, size, flags)
    try:
        displacement, is_address = _displacement(elf, place)
    except UnpatchableError as why:
        raise uncertain(str(why)) from None
    flags |= (
        MEMORY | RELATIVE * is_address | {"sxtw": INDEX_SIGNED, "uxtw": INDEX_UNSIGNED}.get(place.extension or "", 0)
    )
    base = NO_REGISTER if place.base == "rip" else register(place.base, 8)
    return Resolved(displacement, base, register(place.index, 4 if place.extension else 8), place.scale, size, flags)


def _displacement(elf: ElfFile, place: Memory) -> tuple[int, bool]:
    """And whether it is an address in the file."""
    if place.symbol is None:
        if place.base == "rip" or place.modifier:
            raise UnpatchableError("counts from a place that is not known")
        return place.displacement, False
    values = {s.value for s in elf.symbols.named(place.symbol) if s.is_defined and s.type != STT_TLS}
    if len(values) != 1:
        raise UnpatchableError(
            f"names {place.symbol}, which {'several symbols do' if values else 'no symbol in the file does'}"
        )
    address = values.pop() + place.displacement
    if place.modifier == "lo12":
        return address & 0xFFF, False
    if place.modifier or (place.index is None and place.base in (None, "rip") and elf.segment_at(address) is None):
        raise UnpatchableError("is not at an address in the file")
    return address, True
