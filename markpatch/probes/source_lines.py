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
from markpatch.dwarf.lines import Statement
from markpatch.elf.debug_files import attach_debug_file
from markpatch.elf.file import ElfFile
from markpatch.markers import find_markers
from markpatch.probes.convention import Convention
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
    analysis = ProgramAnalysis(Program(elf), [])
    return [beginning.instruction.address for beginning in find_line(analysis, Locator(analysis), line).beginnings]


class _LineFinder:
    """Finds where a file's lines begin."""

    def __init__(self, analysis: ProgramAnalysis, locator: Locator) -> None:
        self._analysis, self._locator = analysis, locator
        self._file = FileValues(analysis.elf, Convention(locator), has_debug_info=True)
        assert self._file.lines is not None
        self._lines = self._file.lines
        self._go_code = GoCode(analysis.program) if is_go(analysis.elf) else None
        self._marker_sites = {
            site.address for marker in find_markers(analysis.elf) for site in marker.sites if site.switch
        }

    def find(self, line: str) -> LineCode:
        """Return the code of a line."""
        found, is_unsure = dict[int, LineBeginning](), False
        place = source_line(line)
        assert place is not None
        copies = copies_of_line(self._lines, *place)
        first_column = min(statement.column for copy in copies for statement in copy.statements)
        for copy in copies:
            body = self._body_of(copy)
            beginnings = BeginningFinder(self._lines, copy, body, self._analysis.switches).find(first_column)
            is_unsure |= beginnings.is_unsure
            for statement in beginnings.statements:
                instruction = self._instruction_for(statement, body)
                if statement.address in self._marker_sites:
                    statement = statement._replace(address=instruction.address, view=0)
                values = StatementValues(self._file, copy, statement, instruction.isa)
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

    def _instruction_for(self, statement: Statement, body: Body) -> Instruction:
        """Return the instruction before which a statement's stub is to run. Some must stay where they are."""
        instruction = body.instruction_at(statement.address)
        while instruction and (instruction.traits & Trait.LANDING_PAD or instruction.address in self._marker_sites):
            instruction = body.instruction_at(instruction.end)
        if instruction is None:
            raise UnpatchableError(f"at {statement.address:#x}, no instruction is known to start")
        if why := self._locator.obstacle_in(instruction.isa, body.listings):
            raise UnpatchableError(f"at {statement.address:#x}, {why}")
        return instruction
