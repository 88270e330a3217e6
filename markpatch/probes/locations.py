"""Turns an operand, as a USDT note or a calling convention gives it, into the location that the dispatcher reads."""

import functools
from collections.abc import Iterable, Iterator, Sequence

from markpatch.analysis.indirect_jumps import terms_of
from markpatch.analysis.listing import CodeListing, Role
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.code import STUBS
from markpatch.arch.neutral import SP, Instruction, Load, Op
from markpatch.arch.stubs import Modifier, ProbeStubs, SavedRegister
from markpatch.classes import NamedTuple
from markpatch.elf.headers import PT_TLS
from markpatch.layouts import dispatcher
from markpatch.model import Immediate, IsaName, Memory, Operand, Register
from markpatch.probes.fields import Location
from markpatch.probes.variables import UnknownOperandError, Variables

_INDEX_EXTENSIONS = {"sxtw": dispatcher.OPERAND_INDEX_SIGNED, "uxtw": dispatcher.OPERAND_INDEX_UNSIGNED}


class Located(NamedTuple):
    """The operands of one point, by index. Each is in one of the two tables."""

    locations: dict[int, Location]
    unknown: dict[int, str]  # a notice that says why the operand cannot be read


class Locator:
    """Locates the operands of one file."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        self.elf, self._analysis = analysis.elf, analysis
        self._variables = Variables(analysis)
        self._saved = functools.cache(lambda stubs, register: stubs.saved(register))
        # This gives the obstacle to a stub of some instruction set anywhere in the file, or None.
        self.file_obstacle = functools.cache(lambda isa: STUBS[isa].file_refusal(analysis.elf.contents_named))

    def obstacle(self, address: int, isa: IsaName) -> str | None:
        """Return why a stub cannot save and restore the machine's state at an address, or None if it can."""
        return self.obstacle_in(isa, self._listings_around(address, isa))

    def _listings_around(self, address: int, isa: IsaName) -> Iterator[CodeListing]:
        program = self._analysis.program
        if function := program.function_containing(address):
            yield from (program.listing(isa, *span) for span in function.ranges)

    def obstacle_in(self, isa: IsaName, function: Iterable[CodeListing]) -> str | None:
        """Do as `obstacle` for any point in a function."""
        fragile = (instruction for listing in function for instruction in listing.select(Role.FRAGILE))
        return self.file_obstacle(isa) or STUBS[isa].function_refusal(fragile)

    def locate_all(self, probe_name: str, address: int, isa: IsaName, operands: Sequence[Operand]) -> Located:
        """Locate the operands of a probe's point, as far as they can be read for certain."""
        located = Located({}, {})
        for index, operand in enumerate(operands):
            try:
                located.locations[index] = self._locate(operand, address, STUBS[isa])
            except UnknownOperandError as why:
                located.unknown[index] = (
                    f"{self.elf.path}: operand {index + 1} of '{probe_name}', {operand.text}, prints as ?: {why}"
                )
        return located

    def jump_target(self, jump: Instruction) -> Location | None:
        """Return where the target of an indirect jump is just before the jump, or None if it cannot be read."""
        assert jump.target is not None
        stubs, size = STUBS[jump.isa], self.elf.pointer_size
        flags = dispatcher.OPERAND_MEMORY if isinstance(jump.target, Load) else 0
        terms = terms_of(jump.target.address if isinstance(jump.target, Load) else jump.target)
        displacement = sum(term for term in terms if isinstance(term, int))
        bases = [stubs.convention.stack if term == SP else term for term in terms if isinstance(term, str)]
        index, scale = bases.pop() if len(bases) > 1 else None, 1
        for term in terms:
            if isinstance(term, int | str):
                continue
            match term:
                case Op("shl", (str(register), int(bits))) if index is None and bits < 8:
                    index, scale = register, 1 << bits
                case _:
                    return None
        if not bases and index is None:
            flags |= dispatcher.OPERAND_RELATIVE
        try:
            base, scaled = (self._register(stubs, name, size) for name in (bases[0] if bases else None, index))
        except UnknownOperandError:
            return None
        return Location(size, base, scaled, scale, displacement, flags)

    def _locate(self, operand: Operand, address: int, stubs: ProbeStubs) -> Location:
        """Return where an operand is at the instruction at `address`. Raises UnknownOperandError."""
        place, size = operand.place, operand.size
        if size is None:
            raise UnknownOperandError("its size is not given")
        if size not in ((4, 8) if operand.is_float else (1, 2, 4, 8)):
            raise UnknownOperandError(f"it is {size} bytes wide")
        if place is None:
            raise UnknownOperandError("its form is not understood")
        flags = dispatcher.OPERAND_SIGNED if operand.signed and not operand.is_float else 0
        if isinstance(place, Register):
            return Location(size, self._register(stubs, place.name, size), displacement=place.displacement, flags=flags)
        if isinstance(place, Immediate):
            return Location(size, displacement=place.value, flags=flags)
        if place.segment not in (None, stubs.thread_segment):
            raise UnknownOperandError(f"where %{place.segment} points is not known")
        displacement, is_address = self._displacement(place, address, stubs)
        flags |= dispatcher.OPERAND_MEMORY | _INDEX_EXTENSIONS.get(place.extension or "", 0)
        if is_address:
            flags |= dispatcher.OPERAND_RELATIVE
        if place.segment:
            flags |= dispatcher.OPERAND_THREAD
        base = self._register(stubs, None if place.base == stubs.pc_register else place.base, self.elf.pointer_size)
        index = self._register(stubs, place.index, 4 if place.extension else self.elf.pointer_size)
        return Location(size, base, index, place.scale, displacement, flags)

    def _register(self, stubs: ProbeStubs, name: str | None, size: int) -> int:
        """Return where the dispatcher saves a register, of which `size` bytes are needed."""
        if name is None:
            return dispatcher.NO_REGISTER
        saved: SavedRegister | None = self._saved(stubs, name)
        if saved is None or saved.size < size:
            raise UnknownOperandError(f"{size} bytes of {name} cannot be read")
        is_pair = size > self.elf.pointer_size and saved.offset < dispatcher.FIRST_VECTOR
        if is_pair and not stubs.knows_pairs(self.elf.contents_named):
            raise UnknownOperandError(f"which register goes with {name} is not known")
        return saved.offset

    def _displacement(self, place: Memory, address: int, stubs: ProbeStubs) -> tuple[int, bool]:
        """Return the displacement of an operand in memory, and whether that is an address in the file."""
        if place.symbol is None:
            return place.displacement, False
        modifier = stubs.modifiers.get((place.modifier or "").lower())
        is_thread_local = modifier is not None and modifier.origin in ("thread", "block")
        if modifier is None or (place.segment and not is_thread_local):
            raise UnknownOperandError("it is not at an address in the file")
        value = self._variables.named(place.symbol, address, is_thread_local).value
        if is_thread_local:
            value = self._thread_offset(value, place, modifier, address, stubs)
        elif modifier.origin == "got":
            if self._analysis.got is None:
                raise UnknownOperandError("where the GOT starts is not known")
            value -= self._analysis.got
        value += place.displacement
        if modifier.mask is not None:
            return value & modifier.mask, False
        is_fixed = place.index is None and place.base in (None, stubs.pc_register)
        if is_fixed and modifier.origin == "file" and self.elf.segment_at(value) is None:
            raise UnknownOperandError("it is not at an address in the file")
        return value, modifier.origin == "file"

    def _thread_offset(self, offset: int, place: Memory, modifier: Modifier, address: int, stubs: ProbeStubs) -> int:
        """Return what the linker put in the code for a thread-local variable at this offset in its block."""
        elf, is_from_thread = self.elf, modifier.origin == "thread"
        block = elf.segment_of_type(PT_TLS)
        if block is None or (is_from_thread and not elf.is_program):
            raise UnknownOperandError("its place among the thread's variables is not known")
        if not is_from_thread and not elf.is_program:
            return offset
        if not is_from_thread and (place.segment or not self._has_relaxed_block_lookup(address, stubs)):
            raise UnknownOperandError("the linker may have changed how the code finds it")
        return stubs.thread_offset(offset, block.size, block.align or 1)

    def _has_relaxed_block_lookup(self, address: int, stubs: ProbeStubs) -> bool:
        """Return whether the linker has relaxed the function's local-dynamic TLS access, which changes its offsets."""
        function = self._analysis.program.function_containing(address)
        if function is None:
            return False
        parts = [self.elf.read_up_to(start, end - start) for start, end in function.ranges]
        return any(lookup in code for code in parts for lookup in stubs.relaxed_block_lookups)
