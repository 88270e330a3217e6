"""Source lines as a source of probes: one event each time that the program begins a line, in any copy of it."""

from markpatch.analysis.exits import Body, UnknownExitsError, body_of
from markpatch.analysis.go_code import GoCode, is_go
from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.neutral import Instruction, Trait
from markpatch.classes import NamedTuple
from markpatch.dwarf.libdw import DebugInfoError
from markpatch.dwarf.line_names import source_line
from markpatch.dwarf.line_places import LineCopy, NoSuchLineError, copies_of_line
from markpatch.elf.debug_files import attach_debug_file
from markpatch.elf.file import ElfFile
from markpatch.markers import find_markers
from markpatch.probes.convention import Convention
from markpatch.probes.flag_lines import places_after
from markpatch.probes.keys import ProbeKey, ValueRequest
from markpatch.probes.line_beginnings import BeginningFinder
from markpatch.probes.locations import Locator
from markpatch.probes.probe import Probe, ProbePoint, UnpatchableError, ValueGap
from markpatch.probes.values.functions import FileValues
from markpatch.probes.values.statements import StatementValues

_UNSURE = "the optimizer has mixed its code with that of other lines, so its events may be too many or too few"
_UNREADABLE = "its debug information cannot be read"


class LineBeginning(NamedTuple):
    """Where one copy of a line begins."""

    instruction: Instruction
    copy: LineCopy
    values: StatementValues


class LineCode(NamedTuple):
    """All the places at which a program begins a line."""

    beginnings: list[LineBeginning]
    is_unsure: bool  # The optimizer has mixed the line with others, so they may be passed too often or too seldom.


def find_line(analysis: ProgramAnalysis, locator: Locator, line: str) -> LineCode:
    """Return the code of a line, such as `store.c:42`. Raises UnpatchableError."""
    attach_debug_file(analysis.elf)
    if not analysis.elf.dwarf_file.has_debug_information:
        raise UnpatchableError("it has no debug information")
    try:
        return _LineFinder(analysis, locator).find(line)
    except (NoSuchLineError, UnknownExitsError) as why:
        raise UnpatchableError(str(why)) from None
    except DebugInfoError as why:
        raise UnpatchableError(f"{_UNREADABLE}: {why}") from None


def line_probe(analysis: ProgramAnalysis, locator: Locator, key: ProbeKey) -> Probe:
    """Return the probe of a source line. Raises UnpatchableError."""
    code, points, gaps = find_line(analysis, locator, key.name), list[ProbePoint](), list[ValueGap]()
    for instruction, _, values in code.beginnings:
        try:
            report = values.report(key.request or ValueRequest(), gaps)
        except DebugInfoError as why:
            raise UnpatchableError(f"{_UNREADABLE}: {why}") from None
        points.append(ProbePoint(instruction.address, instruction.isa, *report))
    notices = (f"{analysis.elf.path}: '{key.name}': {_UNSURE}",) if code.is_unsure else ()
    return Probe(key.kind, key.name, tuple(points), notices, tuple(dict.fromkeys(gaps)))


def line_addresses(elf: ElfFile, line: str) -> list[int]:
    """Return the instruction at which each copy of a line, such as `store.c:42`, begins. Raises UnpatchableError."""
    analysis = ProgramAnalysis(Program(elf), find_markers(elf))
    return [beginning.instruction.address for beginning in find_line(analysis, Locator(analysis), line).beginnings]


class _LineFinder:
    """Finds where a file's lines begin."""

    def __init__(self, analysis: ProgramAnalysis, locator: Locator) -> None:
        self._analysis, self._locator = analysis, locator
        self._file = FileValues(analysis.elf, Convention(locator), has_debug_info=True)
        assert self._file.lines is not None
        self._lines = self._file.lines
        self._go_code = GoCode(analysis.program) if is_go(analysis.elf) else None
        self._ways = {**analysis.switches, **analysis.program.flag_ways}

    def find(self, line: str) -> LineCode:
        """Return the code of a line."""
        found, is_unsure = dict[int, LineBeginning](), False
        place = source_line(line)
        assert place is not None
        copies = copies_of_line(self._lines, *place)
        first_column = min(statement.column for copy in copies for statement in copy.statements)
        for copy in copies:
            body = self._body_of(copy)
            beginnings = BeginningFinder(self._lines, copy, body, self._ways).find(first_column)
            is_unsure |= beginnings.is_unsure
            for statement in beginnings.statements:
                for instruction in self._instructions_for(statement.address, body):
                    is_moved = statement.address in self._analysis.switches
                    probed = statement._replace(address=instruction.address, view=0) if is_moved else statement
                    values = StatementValues(self._file, copy, probed, instruction.isa)
                    is_unsure |= instruction.address in found
                    found.setdefault(instruction.address, LineBeginning(instruction, copy, values))
        return LineCode(list(found.values()), is_unsure)

    def _body_of(self, copy: LineCopy) -> Body:
        start = copy.function.ranges()[0].start
        if self._go_code and self._go_code.holds(start):
            raise UnpatchableError("Go's stacks are too small for the tracing code")
        if (function := self._analysis.program.function_containing(start)) is None:
            raise UnpatchableError(f"at {start:#x}, the bounds of its function are not known")
        if not self._analysis.program.can_sweep(function.isa):
            raise UnpatchableError("without the file's own symbols, its code cannot be told from its data")
        return body_of(self._analysis, function)

    def _instructions_for(self, start: int, body: Body) -> list[Instruction]:
        """Return the instructions before which a statement's stub is to run. Some must stay where they are.

        There is one, unless the statement begins with a flag's site, which leads two ways.
        """
        found, addresses, switches = [], [start], self._analysis.switches
        for address in addresses:  # The list grows as it is walked.
            if (instruction := body.instruction_at(address)) is None or addresses.count(address) > 1:
                raise UnpatchableError(f"at {start:#x}, no instruction is known to start")
            if address in switches:
                is_flag = address in self._analysis.program.flag_ways
                addresses += places_after(address, body, switches) if is_flag else switches[address][:1]
            elif instruction.traits & Trait.LANDING_PAD:
                addresses.append(instruction.end)
            else:
                found.append(instruction)
        if why := self._locator.obstacle_in(found[0].isa, body.listings):
            raise UnpatchableError(f"at {start:#x}, {why}")
        return found
