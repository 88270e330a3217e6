"""Source lines as a source of probes: one event each time that the program begins a line, in any copy of it.

A line table has many rows for one line, and they mean different things. Optimizing gcc marks just the start of each
statement, in each copy that it makes. Other tables mark every return to the line, so there only the first row on each
way through the function counts.
"""

from markpatch.analysis.exits import Body, UnknownExitsError, body_of
from markpatch.analysis.go_code import GoCode, is_go
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.dwarf.functions import is_by_gcc
from markpatch.dwarf.libdw import DebugInfoError
from markpatch.dwarf.line_names import source_line
from markpatch.dwarf.line_places import LineCopy, NoSuchLineError, copies_of_line
from markpatch.dwarf.lines import Statement
from markpatch.dwarf.prologues import prologue_end
from markpatch.elf.debug_files import attach_debug_file
from markpatch.probes.convention import Convention
from markpatch.probes.keys import ProbeKey, ValueRequest
from markpatch.probes.locations import Locator
from markpatch.probes.probe import Probe, ProbePoint, UnpatchableError, ValueGap
from markpatch.probes.values.functions import FileValues
from markpatch.probes.values.signatures import is_unoptimized
from markpatch.probes.values.statements import StatementValues

_UNSURE = "the optimizer has mixed its code with that of other lines, so its events may be too many or too few"


def line_probe(analysis: ProgramAnalysis, locator: Locator, key: ProbeKey) -> Probe:
    """Return the probe of a source line. Raises UnpatchableError."""
    attach_debug_file(analysis.elf)
    try:
        return _LineProbe(analysis, locator, key).describe()
    except (NoSuchLineError, UnknownExitsError) as why:
        raise UnpatchableError(str(why)) from None
    except DebugInfoError as why:
        raise UnpatchableError(f"its debug information cannot be read: {why}") from None


class _LineProbe:
    """Collects the points of one line."""

    def __init__(self, analysis: ProgramAnalysis, locator: Locator, key: ProbeKey) -> None:
        self._analysis, self._locator, self._key = analysis, locator, key
        self._file = FileValues(analysis.elf, Convention(locator), has_debug_info=True)
        assert self._file.lines is not None
        self._lines = self._file.lines
        self._go_code = GoCode(analysis.program) if is_go(analysis.elf) else None
        self._is_unsure = False

    def describe(self) -> Probe:
        """Return the probe."""
        key, points, gaps = self._key, dict[int, ProbePoint](), list[ValueGap]()
        place = source_line(key.name)
        assert place is not None
        copies = copies_of_line(self._lines, *place)
        for copy in copies:
            body = self._body_of(copy)
            for statement in self._beginnings(copy, body, copies):
                instruction = self._instruction_for(statement, body)
                values = StatementValues(self._file, copy, statement, instruction.isa)
                report = values.report(key.request or ValueRequest(), gaps)
                self._is_unsure |= instruction.address in points
                points.setdefault(instruction.address, ProbePoint(instruction.address, instruction.isa, *report))
        notices = (f"{self._analysis.elf.path}: '{key.name}': {_UNSURE}",) if self._is_unsure else ()
        return Probe(key.kind, key.name, tuple(points.values()), notices, tuple(dict.fromkeys(gaps)))

    def _body_of(self, copy: LineCopy) -> Body:
        start = copy.function.ranges()[0].start
        if self._go_code and self._go_code.holds(start):
            raise UnpatchableError("Go's stacks are too small for the tracing code")
        if (function := self._analysis.program.function_containing(start)) is None:
            raise UnpatchableError(f"at {start:#x}, the bounds of its function are not known")
        if not self._analysis.program.can_sweep(function.isa):
            raise UnpatchableError("without the file's own symbols, its code cannot be told from its data")
        return body_of(self._analysis, function)

    def _beginnings(self, copy: LineCopy, body: Body, all_copies: list[LineCopy]) -> list[Statement]:
        """Return those statements of a copy at which the line begins."""
        start, is_optimized = copy.function.ranges()[0].start, not is_unoptimized(copy.function)
        if is_optimized and is_by_gcc(copy.function):
            column = min(statement.column for each in all_copies for statement in each.statements)
            firsts = [statement for statement in copy.statements if statement.column == column]
            # Such a statement may lie just before the label, and then the jumps to that do not pass it.
            self._is_unsure |= any(not each.is_last_at_address and body.jumps_to(each.address) for each in firsts)
            return firsts
        by_address = {statement.address: statement for statement in reversed(copy.statements)}
        firsts = [by_address[address] for address in self._first_arrivals(body, start, set(by_address))]
        columns = {statement.column for statement in firsts}
        self._is_unsure |= is_optimized and sum(each.column in columns for each in by_address.values()) > len(firsts)
        if not is_optimized and firsts[0].address == start:  # The parameters have not been stored yet.
            return [firsts[0]._replace(address=prologue_end(self._lines, copy.function) or start)]
        return firsts

    def _first_arrivals(self, body: Body, start: int, addresses: set[int]) -> list[int]:
        """Return those of some addresses that a call can come to without passing another of them.

        If no jump leads to any, as in an exception handler, that is the lowest.
        """
        seen, waiting = {start}, [start]
        while waiting:
            instruction = body.instruction_at(waiting.pop())
            if instruction and instruction.address not in addresses:
                new = set(self._successors(instruction)) - seen
                seen |= new
                waiting += new
        return sorted(addresses & seen) or [min(addresses)]

    def _successors(self, instruction: Instruction) -> list[int]:
        found = [instruction.end] if instruction.falls_through else []
        if instruction.transfer is Transfer.JUMP and isinstance(instruction.target, int):
            found.append(instruction.target)
        return [*found, *self._analysis.switches.get(instruction.address, ())]

    def _instruction_for(self, statement: Statement, body: Body) -> Instruction:
        """Return the instruction before which a statement's stub is to run."""
        instruction = body.instruction_at(statement.address)
        if instruction and instruction.traits & Trait.LANDING_PAD:
            instruction = body.instruction_at(instruction.end)
        if instruction is None:
            raise UnpatchableError(f"at {statement.address:#x}, no instruction is known to start")
        if why := self._locator.obstacle_in(instruction.isa, body.listings):
            raise UnpatchableError(f"at {statement.address:#x}, {why}")
        return instruction
