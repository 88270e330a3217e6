"""Picks those rows of a line table at which the program begins a source line, as opposed to going on with it.

Optimizing gcc marks the start of each statement, in each copy that it makes. There a line begins at a statement that
comes after another line's. Other tables mark every return to a line, so only the first row on each way counts.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from markpatch.analysis.exits import Body
from markpatch.arch.neutral import Transfer
from markpatch.classes import NamedTuple
from markpatch.dwarf.constants import At
from markpatch.dwarf.functions import is_by_gcc
from markpatch.dwarf.line_places import LineCopy
from markpatch.dwarf.lines import LineTable, Statement
from markpatch.dwarf.prologues import prologue_end
from markpatch.probes.values.signatures import is_unoptimized

_Steps = Mapping[int, Sequence[Statement | None]]  # by address, the line's statements in order; None ends the line


class Beginnings(NamedTuple):
    """Where one copy of a line begins."""

    statements: list[Statement]
    is_unsure: bool  # A pass through the line may come to none of them, or to several.


class BeginningFinder:
    """Follows the control flow of the function that holds one copy of a line. Raises DebugInfoError."""

    def __init__(self, lines: LineTable, copy: LineCopy, body: Body, switches: Mapping[int, Sequence[int]]) -> None:
        self._lines, self._copy, self._body, self._switches = lines, copy, body, switches
        self._start = copy.function.ranges()[0].start

    def find(self, first_column: int) -> Beginnings:
        """Return the beginnings. `first_column` is that of the line's first statement, in any copy."""
        copy = self._copy
        is_optimized = not is_unoptimized(copy.function)
        if is_optimized and is_by_gcc(copy.function):
            firsts, later = self._walk(self._steps_among_other_lines(first_column))
            # A statement that needs no instruction may lie just before a label, whose jumps then do not pass it.
            is_at_label = any(not each.is_last_at_address and self._body.jumps_to(each.address) for each in firsts)
            return Beginnings(firsts, is_at_label or not later.isdisjoint(firsts))
        by_address = {statement.address: [statement] for statement in reversed(copy.statements)}
        firsts, _ = self._walk(by_address)
        if not is_optimized and firsts[0].address == self._start:  # The parameters have not been stored yet.
            firsts = [firsts[0]._replace(address=prologue_end(self._lines, copy.function) or self._start)]
        columns = {statement.column for statement in firsts}
        may_be_unrolled = sum(each.column in columns for (each,) in by_address.values()) > len(firsts)
        return Beginnings(firsts, is_optimized and may_be_unrolled)

    def _steps_among_other_lines(self, column: int) -> _Steps:
        """Return the statements that start in a column, of which a macro makes many, and those that end the line.

        The statements of a function that the line calls inline do not end it.
        """
        copy, source = self._copy, self._copy.statements[0].source
        own = {(each.address, each.view): each for each in copy.statements if each.column == column}
        call_line = copy.owner.number(At.CALL_LINE) if copy.owner else None
        steps, views = defaultdict[int, list[Statement | None]](list), defaultdict[int, int](int)
        rows = (row for span in copy.function.ranges() for row in self._lines.rows_in(span) if not row.ends_sequence)
        for row in rows:
            is_near = row.source.file == source.file and row.source.line in copy.own_lines
            if statement := own.get((row.address, views[row.address])):
                steps[row.address].append(statement)
            elif row.is_statement and row.source != source and (is_near or row.source.line == call_line):
                steps[row.address].append(None)
            views[row.address] += 1
        return steps

    def _walk(self, steps: _Steps) -> tuple[list[Statement], set[Statement]]:
        """Return the statements that a call can come to from another line, and those that it can from this one.

        If no jump leads to any, as in an exception handler, the line begins at the lowest.
        """
        firsts, later = set[Statement](), set[Statement]()
        seen, waiting = {(self._start, False)}, [(self._start, False)]
        while waiting:
            address, is_in_line = waiting.pop()
            for statement in steps.get(address, ()):
                if statement:
                    (later if is_in_line else firsts).add(statement)
                is_in_line = statement is not None
            new = {(successor, is_in_line) for successor in self._successors(address)} - seen
            seen |= new
            waiting += new
        return sorted(firsts) or sorted(each for own in steps.values() for each in own if each)[:1], later

    def _successors(self, address: int) -> list[int]:
        if (instruction := self._body.instruction_at(address)) is None:
            return []
        found = [instruction.end] if instruction.falls_through else []
        if instruction.transfer is Transfer.JUMP and isinstance(instruction.target, int):
            found.append(instruction.target)
        return [*found, *self._switches.get(address, ())]
