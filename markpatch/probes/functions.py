"""A function as two probes: NAME:entry, and NAME:return at each return and tail jump.

No return address is touched, so exceptions, longjmp and shadow stacks work as before. Instead each event has the stack
pointer that its call began with, as a last value that is not shown.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from markpatch.analysis.exits import Body, UnknownExitsError, body_of
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.calling_convention import ArgumentKind
from markpatch.arch.code import ENCODERS, STUBS
from markpatch.arch.neutral import FLAGS, SP, Instruction, Trait, Transfer, bytes_pushed
from markpatch.elf.debug_files import attach_debug_file
from markpatch.elf.file import TRAMPOLINE_PREFIX, ElfFile
from markpatch.elf.symbols import STT_GNU_IFUNC, FunctionSymbol
from markpatch.model import Immediate, IsaName, Operand, Place, Register
from markpatch.names import traced_name, whole_name
from markpatch.patching.probes.planner import MOST_OPERANDS
from markpatch.printf import FLOAT_LETTERS, conversions
from markpatch.probes.formats import UnpatchableError
from markpatch.probes.probe import FunctionEdge, Probe, ProbePoint

ENTRY, RETURN = ":entry", ":return"
FRAME_MARK = "\x1f"  # in a format, before the conversion of the stack pointer
NO_RESULT = "?%.0s"  # which a trace records as null

# A format that starts with one of these gives no event. c_src/recorder/tails.c says what it does.
HANDING_OVER, ARRIVING, LEAVING, GOING_ON = (FRAME_MARK + sign for sign in ">+-=")

_NOT_FUNCTIONS = re.compile(rf"{TRAMPOLINE_PREFIX}|__markpatch1_|__mark_empty_function|__\w+\.get_pc_thunk\.")
_SIGNAL_RETURNS = re.compile(r"__restore(_rt)?|__default_\w+_restorer")


def functions_by_name(elf: ElfFile) -> dict[str, list[FunctionSymbol]]:
    """Those that the symbols give a size, without their cold parts. An alias is there under each of its names."""
    attach_debug_file(elf)
    found: dict[str, list[FunctionSymbol]] = defaultdict(list)
    for function in elf.symbols.functions():
        symbol = (function.name or "").partition("@")[0]
        if symbol and whole_name(symbol) == symbol and not _NOT_FUNCTIONS.match(symbol):
            found[traced_name(symbol)].append(function._replace(name=symbol))
    return dict(found)


def with_frame(format: str) -> str:
    """The format of a function's probe, from the one that is shown."""
    arguments = [argument for conversion in conversions(format) for argument in conversion.arguments]
    if any(argument.is_numbered for argument in arguments):
        return f"{format}{FRAME_MARK}%{max(argument.number for argument in arguments) + 2}$p"
    return f"{format}{FRAME_MARK}%p"


def is_unshown(format: str | None) -> bool:
    """Whether it is that of a probe which only serves to follow a tail call."""
    return (format or "").startswith((ARRIVING, LEAVING))


class FunctionEdges:
    """Finds those of one file's functions."""

    def __init__(self, analysis: ProgramAnalysis, nops: set[int]) -> None:
        """`nops` are those of USDT probes, which stay where they are."""
        self._known, self._elf, self._program, self._nops = analysis, analysis.elf, analysis.program, nops
        self._body = functools.lru_cache(maxsize=64)(functools.partial(body_of, analysis))

    @functools.cached_property
    def functions(self) -> dict[str, list[FunctionSymbol]]:
        """By the name that their events have."""
        return functions_by_name(self._elf)

    def probe(self, name: str, format: str) -> Probe:
        """`format` is from `with_frame`. Raises UnpatchableError."""
        function = name.rpartition(":")[0]
        points: list[ProbePoint] = []
        for routine in dict.fromkeys(map(self._routine_of, self._functions_for(function, format))):
            try:
                body = self._body(routine)
            except UnknownExitsError as why:
                raise UnpatchableError(str(why)) from None
            if is_unshown(format) and any(_calls_inside(routine, it) for it in body.instructions):
                raise UnpatchableError("its return may be a jump, as a retpoline's is")
            if name.endswith(ENTRY):
                points += self._entries(function, routine, body, format)
            else:
                points += (_exit_point(function, routine, instruction, format) for instruction in body.exits)
        return Probe(name, points, format)

    def entry_probe(self, name: str, pointer: int, format: str) -> Probe:
        """Return a probe at the entry of a function that is known to have no loop there. Raises UnpatchableError.

        The format's last conversion is of the stack pointer.
        """
        start, isa = self._elf.code_address(pointer), self._elf.architecture.isa_of_pointer(pointer).name
        instruction = self._program.instruction(isa, start)
        while instruction and instruction.traits & Trait.LANDING_PAD:
            instruction = self._program.instruction(isa, instruction.end)
        if instruction is None:
            raise UnpatchableError("its first instruction is not known")
        at, pushed = self._past_short_prologue(instruction, [])
        point = ProbePoint(at, isa, _arguments(isa, format, pushed), edge=FunctionEdge(name, is_entry=True))
        return Probe(name, [point], format)

    def _functions_for(self, function: str, format: str) -> list[FunctionSymbol]:
        """The target of a tail jump needs no symbol, and goes by its address."""
        if is_unshown(format):
            return [self._function_at(int(function, 16))]
        if function not in self.functions:
            raise UnpatchableError("the symbol by which another trace knows it is not found")
        return self.functions[function]

    def _function_at(self, start: int) -> FunctionSymbol:
        if any(it.name.startswith(".plt") and 0 <= start - it.address < it.size for it in self._elf.sections):
            raise UnpatchableError("it may lead to another file")
        function = self._elf.symbols.function_at(start) or FunctionSymbol(None, start, start, 0)
        return function._replace(start=start)

    def _routine_of(self, function: FunctionSymbol) -> Function:
        elf = self._elf
        isa = elf.architecture.isa_of_pointer(function.mode_bit).name
        routine = self._program.function_containing(function.start) if elf.is_code(function.start) else None
        if elf.section_named(".go.buildinfo"):
            raise UnpatchableError("Go's stacks have no room for a hit")
        if not self._program.can_sweep(isa):
            raise UnpatchableError("without the file's own symbols, its code cannot be told from its data")
        if routine is None or routine.entry != function.start or routine.isa != isa:
            raise UnpatchableError("its symbol is not at the start of a function")
        if function.start in self._resolvers:
            raise UnpatchableError("it only chooses one of several versions as the program starts; trace those")
        if _SIGNAL_RETURNS.fullmatch(function.name or ""):
            raise UnpatchableError("unwinders know it by its very instructions")
        return routine

    @functools.cached_property
    def _resolvers(self) -> set[int]:
        return {self._elf.code_address(it.value) for it in self._elf.symbols.of_type(STT_GNU_IFUNC)}

    def _entries(self, function: str, routine: Function, body: Body, format: str) -> Iterator[ProbePoint]:
        """What must stay at a function's start changes no argument. So the point is on each way on from there."""
        starts = [routine.entry]
        for address in starts:  # which grows
            instruction = self._program.instruction(routine.isa, address)
            jumps = (it for it in body.instructions if it.target == address and it.transfer is Transfer.JUMP)
            loops = tuple(it.address for it in jumps if it.address not in starts)
            if instruction is None or address not in routine:
                raise UnpatchableError("it has no instruction that can be moved")
            if not (onward := self._ways_past(instruction)):
                at, pushed = (address, 0) if loops else self._past_short_prologue(instruction, body.instructions)
                edge = FunctionEdge(function, is_entry=True, is_unshown=is_unshown(format), loops=loops)
                yield ProbePoint(at, routine.isa, _arguments(routine.isa, format, pushed), edge=edge)
            elif loops or set(onward) & set(starts):
                raise UnpatchableError(f"a loop begins at {address:#x}, with an instruction that must stay there")
            starts += onward

    def _past_short_prologue(self, first: Instruction, body: Sequence[Instruction]) -> tuple[int, int]:
        """Where the entry goes, and how many bytes have been pushed by then.

        A call moves only by itself. If too little comes before one to hold a jump, the entry goes at the call.
        """
        isa, instruction, pushed = ISAS[first.isa], first, 0
        while instruction.address - first.address < ENCODERS[first.isa].jump_size:
            if instruction.transfer is Transfer.CALL:
                targets = (it.target for it in body if it.transfer is Transfer.JUMP)
                is_entered = any(not isinstance(it, int) or first.address < it <= instruction.address for it in targets)
                return (first.address, 0) if is_entered else (instruction.address, pushed)
            following, sets = self._program.instruction(first.isa, instruction.end), dict(instruction.sets)
            is_plain = instruction.transfer is Transfer.NEXT and not instruction.traits and not instruction.condition
            if not following or not is_plain or not sets or not sets.keys() <= {*isa.preserved_registers, FLAGS}:
                break
            if SP in sets and bytes_pushed(instruction) <= 0:
                break
            instruction, pushed = following, pushed + bytes_pushed(instruction)
        return first.address, 0

    def _ways_past(self, instruction: Instruction) -> tuple[int, ...]:
        """Nothing for an instruction that can be moved."""
        if instruction.traits & Trait.LANDING_PAD or instruction.address in self._nops:
            return (instruction.end,)
        return self._known.switches.get(instruction.address, ())


def _calls_inside(routine: Function, instruction: Instruction) -> bool:
    return (
        instruction.transfer is Transfer.CALL and instruction.target in routine and instruction.target != routine.entry
    )


def _operand(place: Place, size: int, is_float: bool = False) -> Operand:
    return Operand("", size, False, is_float, place)


@functools.cache
def _arguments(isa: IsaName, format: str, pushed: int) -> tuple[Operand, ...]:
    """One that a format with numbered arguments skips is taken to be an integer of one word."""
    convention = STUBS[isa].convention
    kinds: dict[int, ArgumentKind] = {}
    for conversion in conversions(format):
        *stars, value = conversion.arguments
        is_float = conversion.letter in FLOAT_LETTERS
        size = (
            8
            if is_float
            else convention.pointer_size
            if conversion.letter == "s"
            else conversion.integer_size(convention.pointer_size)
        )
        kinds |= {star.number: ArgumentKind(4) for star in stars} | {value.number: ArgumentKind(size, is_float)}
    if max(kinds) >= MOST_OPERANDS:
        raise UnpatchableError(f"a function's format can take at most {MOST_OPERANDS - 1} arguments")
    in_order = [kinds.get(number, ArgumentKind(convention.pointer_size)) for number in range(max(kinds))]
    given = (_operand(place, *kind) for place, kind in zip(convention.places(in_order, pushed), in_order, strict=True))
    return *given, _operand(Register(convention.stack, pushed), convention.pointer_size)


def _exit_point(function: str, routine: Function, instruction: Instruction, format: str) -> ProbePoint:
    stubs, is_conditional = STUBS[instruction.isa], instruction.condition is not None
    convention = stubs.convention
    if is_conditional and not isinstance(instruction.target, int):
        raise UnpatchableError(f"it returns only on a condition at {instruction.address:#x}")
    frame = _operand(Register(convention.stack, _still_to_pop(instruction)), convention.pointer_size)
    edge = FunctionEdge(function, is_unshown=is_unshown(format), if_taken=is_conditional)
    if instruction.transfer is not Transfer.RETURN:
        target = instruction.target if isinstance(instruction.target, int) else None
        edge = edge._replace(home=routine.entry, leads_to=target)
    if instruction.transfer is Transfer.RETURN and not format.startswith(NO_RESULT):
        result = _operand(
            Register(convention.result),
            min(next(conversions(format)).integer_size(convention.pointer_size), convention.pointer_size),
        )
        return ProbePoint(instruction.address, instruction.isa, (result, frame), edge=edge)
    unknown = _operand(Immediate(0), convention.pointer_size)
    format = with_frame(LEAVING + NO_RESULT if is_unshown(format) else NO_RESULT)
    return ProbePoint(instruction.address, instruction.isa, (unknown, frame), format=format, edge=edge)


def _still_to_pop(instruction: Instruction) -> int:
    """Where no call pushes a return address, one instruction may both take the frame down and return."""
    if SP not in dict(instruction.sets) or ISAS[instruction.isa].pushes_return_address:
        return 0
    if not bytes_pushed(instruction):
        raise UnpatchableError(f"where its return at {instruction.address:#x} leaves the stack is not known")
    return -bytes_pushed(instruction)
