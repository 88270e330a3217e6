"""From what a note says of an operand to the struct operand that the added code reads."""

import struct
from typing import NamedTuple

from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.code import STUBS
from markpatch.arch.stubs import FIRST_VECTOR, NO_REGISTER, Modifier, ProbeStubs
from markpatch.elf.headers import PT_TLS
from markpatch.model import Immediate, Memory, Operand, Register
from markpatch.probes.formats import OperandUse
from markpatch.probes.probe import ProbePoint
from markpatch.probes.variables import UnknownOperandError, Variables

OPERAND = struct.Struct("<QhhBBHHH4x")
MEMORY, SIGNED, FLOAT, RELATIVE, STRING, INDEX_SIGNED, INDEX_UNSIGNED, THREAD, WIDE, WHOLE = (
    1 << bit for bit in range(10)
)
SITE_PLAIN, SITE_QUICK = 1, 2

_EXTENSIONS = {"sxtw": INDEX_SIGNED, "uxtw": INDEX_UNSIGNED}


class Resolved(NamedTuple):
    """An operand as the agent computes it: base + scaled * scale + displacement."""

    displacement: int  # with RELATIVE, a link-time address
    base: int
    scaled: int
    scale: int
    size: int
    flags: int


NULL = Resolved(0, NO_REGISTER, NO_REGISTER, 0, 8, 0)


def pack_operand(operand: Resolved, use: OperandUse | None, at: int) -> bytes:
    """The struct operand for an address. One that has no use is passed as a null pointer."""
    if use is None:
        operand, use = NULL, OperandUse()
    displacement = operand.displacement - (at if operand.flags & RELATIVE else 0)
    flags = operand.flags | STRING * use.is_string | FLOAT * use.is_float | WIDE * use.is_wide
    is_register = is_plain(operand, use) and operand.base >= 0 and not operand.displacement
    flags |= WHOLE * (is_register and operand.size == 8)
    registers = operand.base, operand.scaled, operand.scale
    limiters = sum(1 << index for index in use.limiters)
    return OPERAND.pack(displacement % (1 << 64), *registers, operand.size, flags, use.limit, limiters)


def is_plain(operand: Resolved, use: OperandUse | None) -> bool:
    """Whether it is an integer that the general registers give, so that a hit may take the short way."""
    if use is None:
        return True
    return not (operand.flags & (MEMORY | FLOAT) or use.is_float or use.is_string) and operand.base < FIRST_VECTOR


class Resolver:
    """Resolves the operands of one file."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        self._known, self._elf = analysis, analysis.elf
        self._variables = Variables(analysis)

    def resolve(self, operand: Operand, point: ProbePoint) -> Resolved:
        """Raises UnknownOperandError unless the operand can be read for certain at its point."""
        place, size, stubs = operand.place, operand.size, STUBS[point.isa]
        if size is None:
            raise UnknownOperandError("its size is not given")
        if size not in ((4, 8) if operand.is_float else (1, 2, 4, 8)):
            raise UnknownOperandError(f"it is {size} bytes wide")
        if place is None:
            raise UnknownOperandError("its form is not understood")
        flags = FLOAT if operand.is_float else SIGNED * bool(operand.signed)
        if isinstance(place, Register):
            return Resolved(place.displacement, self._register(stubs, place.name, size), NO_REGISTER, 0, size, flags)
        if isinstance(place, Immediate):
            return Resolved(place.value, NO_REGISTER, NO_REGISTER, 0, size, flags)
        if place.segment not in (None, stubs.thread_segment):
            raise UnknownOperandError(f"where %{place.segment} points is not known")
        displacement, is_address = self._displacement(place, point)
        flags |= MEMORY | RELATIVE * is_address | THREAD * bool(place.segment)
        flags |= _EXTENSIONS.get(place.extension or "", 0)
        base = self._register(stubs, None if place.base == stubs.pc_register else place.base, self._elf.pointer_size)
        index = self._register(stubs, place.index, 4 if place.extension else self._elf.pointer_size)
        return Resolved(displacement, base, index, place.scale, size, flags)

    def _register(self, stubs: ProbeStubs, name: str | None, size: int) -> int:
        if name is None:
            return NO_REGISTER
        saved = stubs.saved(name)
        if saved is None or saved.size < size:
            raise UnknownOperandError(f"{size} bytes of {name} cannot be read")
        is_pair = size > self._elf.pointer_size and saved.offset < FIRST_VECTOR
        if is_pair and not stubs.knows_pairs(self._elf.contents_named):
            raise UnknownOperandError(f"which register goes with {name} is not known")
        return saved.offset

    def _displacement(self, place: Memory, point: ProbePoint) -> tuple[int, bool]:
        """And whether it is an address in the file."""
        if place.symbol is None:
            return place.displacement, False
        stubs = STUBS[point.isa]
        modifier = stubs.modifiers.get((place.modifier or "").lower())
        is_thread_local = modifier is not None and modifier.origin in ("thread", "block")
        if modifier is None or (place.segment and not is_thread_local):
            raise UnknownOperandError("it is not at an address in the file")
        value = self._variables.named(place.symbol, point.address, is_thread_local).value
        if is_thread_local:
            value = self._thread_offset(value, place, modifier, point)
        elif modifier.origin == "got":
            if self._known.got is None:
                raise UnknownOperandError("where the GOT starts is not known")
            value -= self._known.got
        value += place.displacement
        if modifier.mask is not None:
            return value & modifier.mask, False
        is_fixed = place.index is None and place.base in (None, stubs.pc_register)
        if is_fixed and modifier.origin == "file" and self._elf.segment_at(value) is None:
            raise UnknownOperandError("it is not at an address in the file")
        return value, modifier.origin == "file"

    def _thread_offset(self, offset: int, place: Memory, modifier: Modifier, point: ProbePoint) -> int:
        """What the linker put in the code for a thread-local variable at this offset in its block."""
        elf, is_from_thread = self._elf, modifier.origin == "thread"
        block = elf.segment_of_type(PT_TLS)
        if block is None or (is_from_thread and not elf.is_program):
            raise UnknownOperandError("its place among the thread's variables is not known")
        if not is_from_thread and not elf.is_program:
            return offset
        if not is_from_thread and (place.segment or not self._takes_thread_pointer_for_block(point)):
            raise UnknownOperandError("the linker may have changed how the code finds it")
        return STUBS[point.isa].thread_offset(offset, block.size, block.align or 1)

    def _takes_thread_pointer_for_block(self, point: ProbePoint) -> bool:
        """Whether the linker has replaced the function's call for its module's block, and so changed the offsets."""
        routine = self._known.program.function_containing(point.address)
        if routine is None:
            return False
        parts = [self._elf.read_up_to(start, end - start) for start, end in routine.ranges]
        return any(lookup in code for code in parts for lookup in STUBS[point.isa].relaxed_block_lookups)
