"""Functions as a source of probes: NAME:entry at the start, and NAME:return at each return and tail jump.

No return address is touched, so exceptions, longjmp and shadow stacks work as before. Instead, the last field of both
probes is the frame, which is the stack pointer that the call began with. An entry and a return are paired by that.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from markpatch.analysis.exits import Body, UnknownExitsError, body_of
from markpatch.analysis.go_code import GoCode, is_go
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.calling_convention import ArgumentKind
from markpatch.arch.code import ENCODERS, STUBS
from markpatch.arch.neutral import FLAGS, SP, Instruction, Trait, Transfer, bytes_pushed
from markpatch.dwarf.prologues import PrologueEnds
from markpatch.elf.symbols import STT_GNU_IFUNC, FunctionSymbol
from markpatch.model import IsaName, Operand, Place, Register
from markpatch.probes.fields import FRAME, MOST_FIELDS, RESULT, UNKNOWN, Field, FieldType, TypeKind, argument_name
from markpatch.probes.formats import TypedFormat, fit_format, read_format
from markpatch.probes.function_names import FunctionNames
from markpatch.probes.keys import ProbeKey
from markpatch.probes.locations import Locator
from markpatch.probes.probe import FunctionBoundary, JumpCheck, Probe, ProbeKind, ProbePoint, UnpatchableError

MOST_ARGUMENTS = MOST_FIELDS - 1  # the frame takes one field
UNKNOWN_RESULT = TypedFormat("?%.0s", (UNKNOWN,))

_SIGNAL_RETURNS = re.compile(r"__restore(_rt)?|__default_\w+_restorer")


class _Point(NamedTuple):
    """An entry or exit point whose values have not been located yet."""

    address: int
    isa: IsaName
    boundary: FunctionBoundary
    values: TypedFormat  # the arguments, or the result
    operands: tuple[Operand, ...]  # where the calling convention puts each of those
    frame_offset: int  # from the stack pointer at this point to the frame


class FunctionProbes:
    """Describes the entry and return probes of one file's functions."""

    def __init__(self, analysis: ProgramAnalysis, names: FunctionNames, locator: Locator, usdt_nops: set[int]) -> None:
        """`usdt_nops` are the addresses of the file's USDT probes, which must stay where they are."""
        self._analysis, self._elf, self._program = analysis, analysis.elf, analysis.program
        self._names, self._locator, self._usdt_nops = names, locator, usdt_nops
        self._go_code = GoCode(self._program) if is_go(self._elf) else None
        self._body = functools.lru_cache(maxsize=64)(functools.partial(body_of, analysis))

    @functools.cached_property
    def _prologue_ends(self) -> PrologueEnds:
        return PrologueEnds(self._elf)

    def probe(self, key: ProbeKey) -> Probe:
        """Return the entry or the return probe of a function or of a tail target. Raises UnpatchableError."""
        assert key.function
        points: list[_Point] = []
        for function in dict.fromkeys(map(self._traceable_function, self._symbols_at(key.place))):
            try:
                body = self._body(function)
            except UnknownExitsError as why:
                raise UnpatchableError(str(why)) from None
            if key.kind.is_tail_target and any(
                _calls_inside(function, instruction) for instruction in body.instructions
            ):
                raise UnpatchableError("its return may be a jump, as a retpoline's is")
            values = self._values_of(key)
            if key.kind in (ProbeKind.FUNCTION_ENTRY, ProbeKind.TAIL_TARGET_ENTRY):
                points += self._entry_points(function, body, values)
            else:
                for exit in body.exits:
                    boundary = FunctionBoundary(check=self._jump_check(function, body, exit))
                    points.append(_exit_point(function, exit, boundary, values))
        return self._located(key, points)

    def hook_at_entry(self, key: ProbeKey, pointer: int) -> Probe:
        """Return a hook at the entry of a function that is known to have no loop there. Raises UnpatchableError."""
        start, isa = self._elf.code_address(pointer), self._elf.architecture.isa_of_pointer(pointer).name
        instruction = self._program.instruction(isa, start)
        while instruction and instruction.traits & Trait.LANDING_PAD:
            instruction = self._program.instruction(isa, instruction.end)
        if instruction is None:
            raise UnpatchableError("its first instruction is not known")
        address, pushed = self._past_short_prologue(instruction, [])
        boundary, arguments = FunctionBoundary(is_entry=True), self._values_of(key)
        operands = _argument_operands(isa, arguments.types, pushed)
        return self._located(key, [_Point(address, isa, boundary, arguments, operands, pushed)])

    def _values_of(self, key: ProbeKey) -> TypedFormat:
        """Return the format and the types of the arguments or the result that a key asks for."""
        if key.types is not None:
            return TypedFormat(key.format or "", key.types)
        if (values := _read_format(key.format or "", self._elf.pointer_size, MOST_ARGUMENTS)) is None:
            raise UnpatchableError(f"a function's format can take at most {MOST_ARGUMENTS} arguments")
        return values

    def _located(self, key: ProbeKey, points: Sequence[_Point]) -> Probe:
        """Return the probe, with a field for each value and one for the frame at every point."""
        located, notices = [], list[str]()
        for address, isa, boundary, values, operands, frame_offset in points:
            if why := self._locator.obstacle(address, isa):
                raise UnpatchableError(f"at {address:#x}, {why}")
            pointer_size = self._elf.pointer_size
            frame = _operand(Register(STUBS[isa].convention.stack, frame_offset), pointer_size)
            locations, unknown = self._locator.locate_all(key.name, address, isa, (*operands, frame))
            if unknown:
                notices += [notice for index, notice in unknown.items() if values.types[index] != UNKNOWN]
                values = fit_format(values.text, operands, pointer_size, unknown)
            fields = []
            for index, value_type in enumerate(values.types):
                name = argument_name(index) if boundary.is_entry else RESULT
                fields.append(Field(name, value_type, None if value_type == UNKNOWN else locations[index]))
            fields.append(Field(FRAME, FieldType(TypeKind.POINTER, pointer_size), locations[len(operands)]))
            located.append(ProbePoint(address, isa, tuple(fields), values.text, boundary=boundary))
        return Probe(key.kind, key.name, tuple(located), tuple(dict.fromkeys(notices)))

    def _symbols_at(self, place: str | int | None) -> list[FunctionSymbol]:
        """Return the functions of a name, or the one at an address. The target of a tail jump needs no symbol."""
        if isinstance(place, int):
            if any(
                section.name.startswith(".plt") and 0 <= place - section.address < section.size
                for section in self._elf.sections
            ):
                raise UnpatchableError("it may lead to another file")
            mode_bit = ISAS[self._elf.isa_at(place)].mode_bit
            symbol = self._elf.symbols.function_at(place) or FunctionSymbol(None, place, place, mode_bit)
            return [symbol._replace(start=place)]
        if place is None or not (symbols := self._names.named(place)):
            raise UnpatchableError("the symbol by which another trace knows it is not found")
        return symbols

    def _traceable_function(self, symbol: FunctionSymbol) -> Function:
        """Return the code that a symbol names, or raise UnpatchableError if that must not be traced."""
        elf = self._elf
        isa = elf.architecture.isa_of_pointer(symbol.mode_bit).name
        function = self._program.function_containing(symbol.start) if elf.is_code(symbol.start) else None
        if self._go_code and self._go_code.holds(symbol.start):
            raise UnpatchableError("Go's stacks are too small for the tracing code")
        if not self._program.can_sweep(isa):
            raise UnpatchableError("without the file's own symbols, its code cannot be told from its data")
        if function is None or function.entry != symbol.start or function.isa != isa:
            raise UnpatchableError("its symbol is not at the start of a function")
        if symbol.start in self._ifunc_resolvers:
            raise UnpatchableError("it only chooses one of several versions as the program starts; trace those")
        if _SIGNAL_RETURNS.fullmatch(symbol.name or ""):
            raise UnpatchableError("it returns from signal handlers, and unwinders recognise it by its bytes")
        return function

    @functools.cached_property
    def _ifunc_resolvers(self) -> set[int]:
        return {self._elf.code_address(symbol.value) for symbol in self._elf.symbols.of_type(STT_GNU_IFUNC)}

    def _jump_check(self, function: Function, body: Body, exit: Instruction) -> JumpCheck | None:
        """Return the check for an exit that is an indirect jump. One whose target cannot be read counts as a call."""
        if exit.transfer is not Transfer.JUMP or isinstance(exit.target, int):
            return None
        if (target := self._locator.jump_target(exit)) is None:
            return None
        after_entry = function.entry + ISAS[function.isa].alignment
        labels = (range(after_entry if start == function.entry else start, end) for start, end in body.ranges)
        return JumpCheck(target, tuple(labels))

    def _entry_points(self, function: Function, body: Body, arguments: TypedFormat) -> Iterator[_Point]:
        """Yield a point at the first movable instruction on each path from a function's start.

        The instructions that must stay, such as a landing pad, change no argument.
        """
        starts = [function.entry]
        for address in starts:  # the list grows as it is walked
            instruction = self._program.instruction(function.isa, address)
            jumps = (
                instruction
                for instruction in body.instructions
                if instruction.target == address and instruction.transfer is Transfer.JUMP
            )
            loops = tuple(jump.address for jump in jumps if jump.address not in starts)
            if instruction is None or address not in function:
                raise UnpatchableError("it has no instruction that can be moved")
            if not (onward := self._successors_if_fixed(instruction)):
                at, pushed = (address, 0) if loops else self._past_short_prologue(instruction, body.instructions)
                operands = _argument_operands(function.isa, arguments.types, pushed)
                entry = FunctionBoundary(is_entry=True, loops=loops)
                yield _Point(at, function.isa, entry, arguments, operands, pushed)
            elif loops or set(onward) & set(starts):
                raise UnpatchableError(f"a loop begins at {address:#x}, with an instruction that must stay there")
            starts += onward

    def _past_short_prologue(self, first: Instruction, body: Sequence[Instruction]) -> tuple[int, int]:
        """Return the address for an entry point, and how many bytes have been pushed by then.

        There are two reasons to put it after some instructions that change no argument, if those are too short to hold
        a jump. A call that follows the set-up of the frame can only be displaced by itself. And gdb's breakpoint at the
        end of the prologue would land inside the jump, whereas it does no harm at the jump's start.
        """
        convention = STUBS[first.isa].convention
        frame_registers = {*ISAS[first.isa].preserved_registers, FLAGS}
        harmless = frame_registers | ({convention.result} - set(convention.integers))
        instruction, pushed, is_frame_setup, chosen = first, 0, True, (first.address, 0)
        while instruction.address - first.address < ENCODERS[first.isa].jump_size:
            is_first_call = instruction.transfer is Transfer.CALL and is_frame_setup
            if instruction is not first and (is_first_call or instruction.address in self._prologue_ends):
                targets = (jump.target for jump in body if jump.transfer is Transfer.JUMP)
                if any(
                    not isinstance(target, int) or first.address < target <= instruction.address for target in targets
                ):
                    break
                chosen = instruction.address, pushed
            following, sets = self._program.instruction(first.isa, instruction.end), dict(instruction.sets)
            is_plain = instruction.transfer is Transfer.NEXT and not instruction.traits and not instruction.condition
            if not following or not is_plain or not sets or not sets.keys() <= harmless:
                break
            if SP in sets and bytes_pushed(instruction) <= 0:
                break
            is_frame_setup &= sets.keys() <= frame_registers
            instruction, pushed = following, pushed + bytes_pushed(instruction)
        return chosen

    def _successors_if_fixed(self, instruction: Instruction) -> tuple[int, ...]:
        """Return where control goes after an instruction that must stay in place, or nothing if it can be moved."""
        if instruction.traits & Trait.LANDING_PAD or instruction.address in self._usdt_nops:
            return (instruction.end,)
        return self._analysis.switches.get(instruction.address, ())


_read_format = functools.lru_cache(maxsize=1024)(read_format)


def _calls_inside(function: Function, instruction: Instruction) -> bool:
    """Return whether an instruction calls into the middle of its own function."""
    target = instruction.target
    return instruction.transfer is Transfer.CALL and target in function and target != function.entry


def _operand(place: Place, size: int, is_float: bool = False) -> Operand:
    return Operand("", size, False, is_float, place)


@functools.cache
def _argument_operands(isa: IsaName, types: tuple[FieldType, ...], pushed: int) -> tuple[Operand, ...]:
    """Return where a function finds arguments of these types. One of unknown type is taken to be like a pointer."""
    convention = STUBS[isa].convention
    kinds = [
        ArgumentKind(field_type.size or convention.pointer_size, field_type.kind == TypeKind.DOUBLE)
        for field_type in types
    ]
    return tuple(_operand(place, *kind) for place, kind in zip(convention.places(kinds, pushed), kinds, strict=True))


def _exit_point(function: Function, exit: Instruction, boundary: FunctionBoundary, result: TypedFormat) -> _Point:
    """Return the point at a return or a tail jump. At a jump, the result is not known yet."""
    convention, is_conditional = STUBS[exit.isa].convention, exit.condition is not None
    target = exit.target if isinstance(exit.target, int) else None
    if is_conditional and target is None:
        raise UnpatchableError(f"it returns only on a condition at {exit.address:#x}")
    boundary = boundary._replace(if_taken=is_conditional)
    if exit.transfer is not Transfer.RETURN:
        boundary, result = boundary._replace(jumps_from=function.entry, jumps_to=target), UNKNOWN_RESULT
    operand = _operand(Register(convention.result), result.types[0].size or convention.pointer_size)
    return _Point(exit.address, exit.isa, boundary, result, (operand,), _still_to_pop(exit))


def _still_to_pop(exit: Instruction) -> int:
    """Return how many bytes of its own an exit takes off the stack, as `pop {r4, pc}` does."""
    if SP not in dict(exit.sets) or ISAS[exit.isa].pushes_return_address:
        return 0
    if not bytes_pushed(exit):
        raise UnpatchableError(f"where its return at {exit.address:#x} leaves the stack is not known")
    return -bytes_pushed(exit)
