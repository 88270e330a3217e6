"""Functions as a source of probes: NAME:entry at the start, and NAME:return at each return and tail jump.

No return address is touched, so exceptions, longjmp and shadow stacks work as before. Instead, the last field of both
probes is the frame, which is the stack pointer that the call began with. An entry and a return are paired by that.
"""

import functools

from markpatch.analysis.exits import Body, UnknownExitsError, body_of
from markpatch.analysis.go_code import GoCode, is_go
from markpatch.analysis.listing import JUMPS, Role
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.calling_convention import ArgumentKind
from markpatch.arch.code import ENCODERS, STUBS
from markpatch.arch.neutral import FLAGS, SP, Instruction, Trait, Transfer, bytes_pushed
from markpatch.classes import NamedTuple
from markpatch.dwarf.prologues import PrologueEnds
from markpatch.elf.symbols import STT_GNU_IFUNC, FunctionSymbol
from markpatch.model import IsaName, Operand, Place, Register
from markpatch.probes.fields import FRAME, MOST_FIELDS, RESULT, UNKNOWN, Field, FieldType, TypeKind, argument_name
from markpatch.probes.formats import TypedFormat, fit_format, read_format
from markpatch.probes.function_names import FunctionNames
from markpatch.probes.keys import ProbeKey
from markpatch.probes.locations import Locator
from markpatch.probes.probe import FunctionBoundary, JumpCheck, Probe, ProbeKind, ProbePoint, UnpatchableError
from markpatch.regexes import regex

MOST_ARGUMENTS = MOST_FIELDS - 1  # the frame takes one field
UNKNOWN_RESULT = TypedFormat("?%.0s", (UNKNOWN,))

_ENTRY_KINDS = ProbeKind.FUNCTION_ENTRY, ProbeKind.TAIL_TARGET_ENTRY
_PLAIN_ENTRY, _PLAIN_RETURN = FunctionBoundary(is_entry=True), FunctionBoundary()
_SMALLEST_PAGE = 4096
_SIGNAL_RETURNS = regex(r"__restore(_rt)?|__default_\w+_restorer")


class _Point(NamedTuple):
    """An entry or exit point whose values have not been located yet."""

    address: int
    isa: IsaName
    boundary: FunctionBoundary
    values: TypedFormat  # the arguments, or the result
    pushed: int  # the bytes from the stack pointer at this point to the frame


class _Report(NamedTuple):
    """What a point reports. It is the same at most entries, and at most exits."""

    fields: tuple[Field, ...]
    format: str


class _Traceable(NamedTuple):
    """A function that may be traced, and its code."""

    function: Function
    body: Body
    obstacle: str | None  # why no stub can run in it


class FunctionProbes:
    """Describes the entry and return probes of one file's functions."""

    def __init__(self, analysis: ProgramAnalysis, names: FunctionNames, locator: Locator, usdt_nops: set[int]) -> None:
        """`usdt_nops` are the addresses of the file's USDT probes, which must stay where they are."""
        self._analysis, self._elf, self._program = analysis, analysis.elf, analysis.program
        self._names, self._locator, self._usdt_nops = names, locator, usdt_nops
        self._go_code = GoCode(self._program) if is_go(self._elf) else None
        self._traceables: dict[int, _Traceable] = {}  # by pointer
        self._reports: dict[tuple[IsaName, TypedFormat, int, bool], _Report] = {}  # by all that each depends on
        sections = (section for section in self._elf.sections if section.name.startswith(".plt"))
        self._plt = [range(section.address, section.address + section.size) for section in sections]

    @functools.cached_property
    def _prologue_ends(self) -> PrologueEnds:
        return PrologueEnds(self._elf)

    def probe(self, key: ProbeKey) -> Probe:
        """Return the entry or the return probe of a function or of a tail target. Raises UnpatchableError."""
        points: list[ProbePoint] = []
        notices: list[str] = []
        seen: list[int] = []
        kind, values = key.kind, self._values_of(key)
        for symbol in self._symbols_at(key.place):
            function, body, obstacle = self._traceable(symbol)
            if function.entry in seen:
                continue
            seen.append(function.entry)
            if kind in _ENTRY_KINDS:
                found = self._entry_points(function, body, values)
            else:
                found = [self._exit_point(function, body, exit, values) for exit in body.exits]
            for point in found:
                if obstacle:
                    raise UnpatchableError(f"at {point.address:#x}, {obstacle}")
                points.append(self._located(key, point, notices))
        return Probe(key.kind, key.name, tuple(points), tuple(dict.fromkeys(notices)) if notices else ())

    def forget(self) -> None:
        """Drop the code that has been cached, to free memory."""
        self._traceables.clear()

    def hook_at_entry(self, key: ProbeKey, pointer: int) -> Probe:
        """Return a hook at the entry of a function that is known to have no loop there. Raises UnpatchableError."""
        start, isa = self._elf.code_address(pointer), self._elf.architecture.isa_of_pointer(pointer).name
        instruction = self._program.instruction(isa, start)
        while instruction and instruction.traits & Trait.LANDING_PAD:
            instruction = self._program.instruction(isa, instruction.end)
        if instruction is None:
            raise UnpatchableError("its first instruction is not known")
        address, pushed = self._past_short_prologue(instruction, Body([], [], ()))
        if why := self._locator.obstacle(address, isa):
            raise UnpatchableError(f"at {address:#x}, {why}")
        notices: list[str] = []
        point = self._located(key, _Point(address, isa, _PLAIN_ENTRY, self._values_of(key), pushed), notices)
        return Probe(key.kind, key.name, (point,), tuple(dict.fromkeys(notices)))

    def _values_of(self, key: ProbeKey) -> TypedFormat:
        """Return the format and the types of the arguments or the result that a key asks for."""
        if key.types is not None:
            return TypedFormat(key.format or "", key.types)
        if (values := _read_format(key.format or "", self._elf.pointer_size, MOST_ARGUMENTS)) is None:
            raise UnpatchableError(f"a function's format can take at most {MOST_ARGUMENTS} arguments")
        return values

    def _located(self, key: ProbeKey, point: _Point, notices: list[str]) -> ProbePoint:
        """Return a point with a field for each value and one for the frame. Unreadable values add to `notices`."""
        address, isa, boundary, values, pushed = point
        inputs = isa, values, pushed, boundary.is_entry
        if (report := self._reports.get(inputs)) is None:
            report, own_notices = self._report(key, point)
            notices += own_notices
            if not own_notices:  # A notice names its probe.
                self._reports[inputs] = report
        return ProbePoint(address, isa, report.fields, report.format, None, boundary)

    def _report(self, key: ProbeKey, point: _Point) -> tuple[_Report, list[str]]:
        """Locate a point's values where the calling convention puts them. Also returns why any cannot be read."""
        address, isa, boundary, values, pushed = point
        convention, pointer_size = STUBS[isa].convention, self._elf.pointer_size
        if boundary.is_entry:
            operands = _argument_operands(isa, values.types, pushed)
        else:
            operands = (_operand(Register(convention.result), values.types[0].size or convention.pointer_size),)
        frame = _operand(Register(convention.stack, pushed), pointer_size)
        locations, unknown = self._locator.locate_all(key.name, address, isa, (*operands, frame))
        notices = [notice for index, notice in unknown.items() if values.types[index] != UNKNOWN]
        if unknown:
            values = fit_format(values.text, operands, pointer_size, unknown)
        fields = []
        for index, value_type in enumerate(values.types):
            name = argument_name(index) if boundary.is_entry else RESULT
            fields.append(Field(name, value_type, None if value_type == UNKNOWN else locations[index]))
        fields.append(Field(FRAME, FieldType(TypeKind.POINTER, pointer_size), locations[len(operands)]))
        return _Report(tuple(fields), values.text), notices

    def _symbols_at(self, place: str | int | None) -> list[FunctionSymbol]:
        """Return the functions of a name, or the one at an address. The target of a tail jump needs no symbol."""
        if isinstance(place, int):
            if any(place in span for span in self._plt):
                raise UnpatchableError("it may lead to another file")
            mode_bit = ISAS[self._elf.isa_at(place)].mode_bit
            symbol = self._elf.symbols.function_at(place) or FunctionSymbol(None, place, place, mode_bit)
            return [FunctionSymbol(symbol.name, place, symbol.end, symbol.mode_bit)]
        if place is None or not (symbols := self._names.named(place)):
            raise UnpatchableError("the symbol by which another trace knows it is not found")
        return symbols

    def _traceable(self, symbol: FunctionSymbol) -> _Traceable:
        """Return the function that a symbol names, with its code. Raises UnpatchableError."""
        if symbol.name and _SIGNAL_RETURNS.fullmatch(symbol.name):
            raise UnpatchableError("it returns from signal handlers, and unwinders recognise it by its bytes")
        pointer = symbol.start | symbol.mode_bit
        if pointer not in self._traceables:
            function = self._traceable_function(symbol)
            try:
                body = body_of(self._analysis, function)
            except UnknownExitsError as why:
                raise UnpatchableError(str(why)) from None
            obstacle = self._locator.obstacle_in(function.isa, body.listings)
            self._traceables[pointer] = _Traceable(function, body, obstacle)
        return self._traceables[pointer]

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
        return function

    @functools.cached_property
    def _ifunc_resolvers(self) -> set[int]:
        return {self._elf.code_address(symbol.value) for symbol in self._elf.symbols.of_type(STT_GNU_IFUNC)}

    def _exit_point(self, function: Function, body: Body, exit: Instruction, result: TypedFormat) -> _Point:
        """Return the point at a return or a tail jump. At a jump, the result is not known yet."""
        is_conditional = exit.condition is not None
        target = exit.target if isinstance(exit.target, int) else None
        if is_conditional and target is None:
            raise UnpatchableError(f"it returns only on a condition at {exit.address:#x}")
        if exit.transfer is Transfer.RETURN:
            return _Point(exit.address, exit.isa, _PLAIN_RETURN, result, _still_to_pop(exit))
        check = self._jump_check(function, body, exit)
        boundary = FunctionBoundary(if_taken=is_conditional, jumps_from=function.entry, jumps_to=target, check=check)
        return _Point(exit.address, exit.isa, boundary, UNKNOWN_RESULT, _still_to_pop(exit))

    def _jump_check(self, function: Function, body: Body, exit: Instruction) -> JumpCheck | None:
        """Return the check for an exit that is an indirect jump. One whose target cannot be read counts as a call."""
        if exit.transfer is not Transfer.JUMP or isinstance(exit.target, int):
            return None
        if (target := self._locator.jump_target(exit)) is None:
            return None
        after_entry = function.entry + ISAS[function.isa].alignment
        labels = (range(after_entry if start == function.entry else start, end) for start, end in body.ranges)
        return JumpCheck(target, tuple(labels))

    def _entry_points(self, function: Function, body: Body, arguments: TypedFormat) -> list[_Point]:
        """Return a point at the first movable instruction on each path from a function's start.

        The instructions that must stay, such as a landing pad, change no argument.
        """
        points, starts = [], [function.entry]
        for address in starts:  # the list grows as it is walked
            instruction = body.instruction_at(address)
            if instruction is None:
                raise UnpatchableError("it has no instruction that can be moved")
            jumps = body.jumps_to(address)
            loops = tuple(jump.address for jump in jumps if jump.address not in starts) if jumps else ()
            if not (onward := self._successors_if_fixed(instruction)):
                at, pushed = (address, 0) if loops else self._past_short_prologue(instruction, body)
                entry = FunctionBoundary(is_entry=True, loops=loops) if loops else _PLAIN_ENTRY
                points.append(_Point(at, function.isa, entry, arguments, pushed))
            elif loops or set(onward) & set(starts):
                raise UnpatchableError(f"a loop begins at {address:#x}, with an instruction that must stay there")
            starts += onward
        return points

    def _past_short_prologue(self, first: Instruction, body: Body) -> tuple[int, int]:
        """Return the address for an entry point, and how many bytes have been pushed by then.

        There are three reasons to put it after instructions that change no argument, if those are too short to hold
        a jump. A call that follows the set-up of the frame can only be displaced by itself. gdb's breakpoint at the end
        of the prologue would land inside the jump, whereas it does no harm at the jump's start. And no jump can be
        written safely at the last byte of a page.
        """
        if body.listings and not self._has_reason_to_skip(first, body):
            return first.address, 0
        convention = STUBS[first.isa].convention
        frame_registers = {*ISAS[first.isa].preserved_registers, FLAGS}
        harmless = frame_registers | ({convention.result} - set(convention.integers))
        instruction, pushed, is_frame_setup, chosen = first, 0, True, (first.address, 0)
        while instruction.address - first.address < ENCODERS[first.isa].jump_size:
            is_first_call = instruction.transfer is Transfer.CALL and is_frame_setup and _is_easier(instruction, first)
            is_better = is_first_call or instruction.address in self._prologue_ends or _ends_a_page(chosen[0])
            if instruction is not first and is_better:
                targets = (jump.target for jump in body.select(JUMPS) if jump.transfer is Transfer.JUMP)
                if any(
                    not isinstance(target, int) or first.address < target <= instruction.address for target in targets
                ):
                    break
                chosen = instruction.address, pushed
            following = body.instruction_at(instruction.end) or self._program.instruction(first.isa, instruction.end)
            sets = dict(instruction.sets)
            is_plain = instruction.transfer is Transfer.NEXT and not instruction.traits and not instruction.condition
            if not following or not is_plain or not sets or not sets.keys() <= harmless:
                break
            if SP in sets and bytes_pushed(instruction) <= 0:
                break
            is_frame_setup &= sets.keys() <= frame_registers
            instruction, pushed = following, pushed + bytes_pushed(instruction)
        return chosen

    def _has_reason_to_skip(self, first: Instruction, body: Body) -> bool:
        """Return whether one of those reasons may hold for a jump that starts at an instruction."""
        if _ends_a_page(first.address):
            return True
        inside = range(first.end, first.address + ENCODERS[first.isa].jump_size)
        for listing in body.listings:
            positions = listing.positions_in(inside)
            if listing.has(Role.CALL, positions.start, positions.stop):
                return True
        return self._prologue_ends.has_any(inside)

    def _successors_if_fixed(self, instruction: Instruction) -> tuple[int, ...]:
        """Return where control goes after an instruction that must stay in place, or nothing if it can be moved."""
        if instruction.traits & Trait.LANDING_PAD or instruction.address in self._usdt_nops:
            return (instruction.end,)
        return self._analysis.switches.get(instruction.address, ())


_read_format = functools.lru_cache(maxsize=1024)(read_format)


def _is_easier(call: Instruction, first: Instruction) -> bool:
    """Return whether a call makes a better patch site than the instructions before it, from `first` on.

    A short call, or one across two pages, would have to be emulated, which a shadow stack does not allow.
    """
    encoder = ENCODERS[call.isa]
    is_in_one_page = call.address // _SMALLEST_PAGE == (call.end - 1) // _SMALLEST_PAGE
    is_replaceable = len(call.code) >= encoder.jump_size and is_in_one_page
    return is_replaceable or call.address - first.address < (encoder.short_jump_size or encoder.jump_size)


def _ends_a_page(address: int) -> bool:
    """Return whether an address is the last of a page, for the smallest size of page."""
    return (address + 1) % _SMALLEST_PAGE == 0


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


def _still_to_pop(exit: Instruction) -> int:
    """Return how many bytes of its own an exit takes off the stack, as `pop {r4, pc}` does."""
    if ISAS[exit.isa].pushes_return_address or SP not in dict(exit.sets):
        return 0
    if not bytes_pushed(exit):
        raise UnpatchableError(f"where its return at {exit.address:#x} leaves the stack is not known")
    return -bytes_pushed(exit)
