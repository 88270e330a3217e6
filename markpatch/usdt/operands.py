"""From what a note says of an operand to the struct operand that the added code reads."""

import struct
from typing import NamedTuple

from markpatch.elf.headers import PT_TLS
from markpatch.flow.knowledge import Knowledge
from markpatch.model import Immediate, Memory, Operand, Register
from markpatch.usdt.formats import Use
from markpatch.usdt.machine import NO_REGISTER, ProbeMachine
from markpatch.usdt.naming import UnknownOperandError, Variables

OPERAND = struct.Struct("<QhhBBBxHH4x")
MEMORY, SIGNED, FLOAT, RELATIVE, STRING, INDEX_SIGNED, INDEX_UNSIGNED, THREAD = (1 << bit for bit in range(8))

_EXTENSIONS = {"sxtw": INDEX_SIGNED, "uxtw": INDEX_UNSIGNED}
# The modifiers of thread-local symbols: offsets from the thread pointer, and from the module's own block.
_FROM_THREAD = ("tpoff", "tprel_lo12", "tprel_lo12_nc")
_FROM_BLOCK = ("dtpoff", "dtprel_lo12", "dtprel_lo12_nc")
_RELAXED_CALL = bytes.fromhex("666666 64488b0425 00000000")  # x86-64's `mov %fs:0, %rax`, padded to the call's size


class Resolved(NamedTuple):
    displacement: int  # with RELATIVE, a link-time address
    base: int
    scaled: int
    scale: int
    size: int
    flags: int


NULL = Resolved(0, NO_REGISTER, NO_REGISTER, 0, 8, 0)


def pack_operand(operand: Resolved, use: Use | None, at: int) -> bytes:
    """The struct operand for an address. One that has no use is passed as a null pointer."""
    if use is None:
        operand, use = NULL, Use()
    displacement = operand.displacement - (at if operand.flags & RELATIVE else 0)
    flags = operand.flags | STRING * use.is_string | FLOAT * use.is_float
    registers = operand.base, operand.scaled, operand.scale
    limiters = sum(1 << index for index in use.limiters)
    return OPERAND.pack(displacement % (1 << 64), *registers, operand.size, flags, use.limit, limiters)


class Resolver:
    """Resolves the operands of one file."""

    def __init__(self, knowledge: Knowledge, machine: ProbeMachine) -> None:
        self._elf, self._program, self._machine = knowledge.elf, knowledge.program, machine
        self._variables = Variables(knowledge)

    def resolve(self, operand: Operand, site: int) -> Resolved:
        """Raises UnknownOperandError unless the operand of the site at an address can be read for certain."""
        place, size = operand.place, operand.size
        if size is None:
            raise UnknownOperandError("its size is not given")
        if size not in ((4, 8) if operand.is_float else (1, 2, 4, 8)):
            raise UnknownOperandError(f"it is {size} bytes wide")
        if place is None:
            raise UnknownOperandError("its form is not understood")
        flags = FLOAT if operand.is_float else SIGNED * bool(operand.signed)
        if isinstance(place, Register):
            return Resolved(0, self._register(place.name, size), NO_REGISTER, 0, size, flags)
        if isinstance(place, Immediate):
            return Resolved(place.value, NO_REGISTER, NO_REGISTER, 0, size, flags)
        if place.segment not in (None, "fs"):
            raise UnknownOperandError(f"where %{place.segment} points is not known")
        displacement, is_address = self._displacement(place, site)
        flags |= (
            MEMORY | RELATIVE * is_address | THREAD * bool(place.segment) | _EXTENSIONS.get(place.extension or "", 0)
        )
        base = NO_REGISTER if place.base == "rip" else self._register(place.base, 8)
        index = self._register(place.index, 4 if place.extension else 8)
        return Resolved(displacement, base, index, place.scale, size, flags)

    def _register(self, name: str | None, size: int) -> int:
        if name is None:
            return NO_REGISTER
        saved = self._machine.saved(name)
        if saved is None or saved.size < size:
            raise UnknownOperandError(f"{size} bytes of {name} cannot be read")
        return saved.offset

    def _displacement(self, place: Memory, site: int) -> tuple[int, bool]:
        """And whether it is an address in the file."""
        if place.symbol is None:
            return place.displacement, False
        modifier = (place.modifier or "").lower()
        is_thread_local = modifier in (*_FROM_THREAD, *_FROM_BLOCK)
        if not is_thread_local and (place.segment or modifier not in ("", "lo12")):
            raise UnknownOperandError("it is not at an address in the file")
        value = self._variables.named(place.symbol, site, is_thread_local).value
        if is_thread_local:
            value = self._thread_offset(value, place, site)
        value += place.displacement
        if "lo12" in modifier:
            return value & 0xFFF, False
        is_fixed = place.index is None and place.base in (None, "rip")
        if is_fixed and not is_thread_local and self._elf.segment_at(value) is None:
            raise UnknownOperandError("it is not at an address in the file")
        return value, not is_thread_local

    def _thread_offset(self, offset: int, place: Memory, site: int) -> int:
        """What the linker put in the code for a thread-local variable at this offset in its block."""
        elf, is_from_thread = self._elf, (place.modifier or "").lower() in _FROM_THREAD
        block = next((segment for segment in elf.segments if segment.type == PT_TLS), None)
        if block is None or (is_from_thread and not elf.is_program):
            raise UnknownOperandError("its place among the thread's variables is not known")
        if not is_from_thread and not elf.is_program:
            return offset
        if not is_from_thread and (place.segment or not self._takes_thread_pointer_for_block(site)):
            raise UnknownOperandError("the linker may have changed how the code finds it")
        return self._machine.thread_offset(offset, block.size, block.align or 1)

    def _takes_thread_pointer_for_block(self, site: int) -> bool:
        """Whether the linker has replaced the function's call for its module's block, and so changed the offsets."""
        routine = self._program.routine_at(site)
        return (
            any(_RELAXED_CALL in self._elf.read_up_to(start, end - start) for start, end in routine.ranges)
            if routine
            else False
        )
