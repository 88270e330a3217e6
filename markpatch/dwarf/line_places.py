"""Finds the code of a source line, such as `store.c:42`. Anything here raises DebugInfoError if that is damaged."""

import os
import sys
from collections import defaultdict

from markpatch.classes import NamedTuple
from markpatch.dwarf.constants import FUNCTION_TAGS, At, Tag
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.lines import LineTable, Statement, declared_at
from markpatch.names import printable

_MOST_LISTED = 5  # files in a message


class NoSuchLineError(Exception):
    """A file has no code for a source line, or for several of its name. The message says which."""


class LineCopy(NamedTuple):
    """The statements of a line in one copy of its function, which may be an inlined one."""

    function: Entry  # the function whose code they are in
    owner: Entry | None  # the function or the inlined copy that has the line's variables, if that is known
    statements: list[Statement]  # in order of address
    own_lines: range  # of the source file, from the start of the line's function to that of the next


def has_source(lines: LineTable, file: str) -> bool:
    """Return whether some code may come from a source file, which is given by the end of its path."""
    return any(_paths_like(lines, unit, file) for unit in lines.info.units)


def copies_of_line(lines: LineTable, file: str, line: int) -> list[LineCopy]:
    """Return every copy of a line. That of a function's name stands for its first. Raises NoSuchLineError."""
    units = [(unit, paths) for unit in lines.info.units if (paths := _paths_like(lines, unit, file))]
    copies: dict[tuple[Entry, Entry | None, range], list[Statement]] = defaultdict(list)
    sources, is_heading = set(), False
    for unit, paths in units:
        statements = [each for each in lines.of_unit(unit).statements_of(line) if each.source.file in paths]
        finder = _OwnerFinder(lines, unit, paths, line)
        is_heading |= finder.own_lines.start == line
        for statement in statements:
            function = lines.info.function_at(statement.address)
            if function and lines.info.unit_at(statement.address) == unit:  # or else the linker has discarded it
                copies[function, finder.owner_at(function, statement.address), finder.own_lines].append(statement)
                sources.add(paths[statement.source.file])
    if len(sources) > 1:
        listed = ", ".join(sorted(sources)[:_MOST_LISTED])
        raise NoSuchLineError(printable(f"several files are named so, and more of the path must be given: {listed}"))
    if copies:
        return [LineCopy(function, owner, found, own_lines) for (function, owner, own_lines), found in copies.items()]
    if not units:
        raise NoSuchLineError(f"its debug information names no source file '{file}'")
    before, after = _nearest_with_code(lines, units, line)
    if is_heading and after and not any(_OwnerFinder(lines, *unit, after).own_lines.start > line for unit in units):
        return copies_of_line(lines, file, after)
    nearest = ", ".join(str(number) for number in (before, after) if number)
    raise NoSuchLineError(
        "the line has no code of its own" + (f"; the nearest with code: {nearest}" if nearest else "")
    )


def _paths_like(lines: LineTable, unit: Entry, file: str) -> dict[str, str]:
    """Return those source files of a unit whose paths end in `file`, each with its full path."""
    ending, directory = os.path.join("/", os.path.normpath(file)), unit.text(At.COMP_DIR) or ""
    paths = [path for path in lines.paths_of(unit) if os.path.basename(path) == os.path.basename(file)]
    full_paths = {path: os.path.normpath(os.path.join(directory, path)) for path in paths}
    return {path: full for path, full in full_paths.items() if path == file or f"/{full}".endswith(ending)}


def _nearest_with_code(lines: LineTable, units: list[tuple[Entry, dict[str, str]]], line: int) -> tuple[int, int]:
    """Return the nearest lines before and after one that have statements. 0 stands for none."""
    rows = (row for unit, paths in units for row in lines.of_unit(unit).rows() if row.source.file in paths)
    numbers = {row.source.line for row in rows if row.is_statement and not row.ends_sequence}
    before, after = (number for number in numbers if number < line), (number for number in numbers if number > line)
    return max(before, default=0), min(after, default=0)


class _OwnerFinder:
    """Tells which function's variables a line sees, in one unit.

    The address does not settle that. A statement that needs no instruction shares its address with the next, which may
    be in another inlined function.
    """

    def __init__(self, lines: LineTable, unit: Entry, paths: dict[str, str], line: int) -> None:
        self._info, self._paths, self._line = lines.info, paths, line
        functions = [each for each in self._info.contents_of(unit).functions() if not _is_lambda(each)]
        starts = [source.line for source in map(declared_at, functions) if source and source.file in paths]
        first = max((start for start in starts if start <= line), default=0)
        self.own_lines = range(first, min((start for start in starts if start > line), default=sys.maxsize))

    def owner_at(self, function: Entry, address: int) -> Entry | None:
        """Return the copy of the line's function that a statement at an address belongs to."""
        around = [scope for scope in reversed(self._info.scopes_at(address)) if scope.tag in FUNCTION_TAGS]
        if owners := [scope for scope in around if self._may_hold_line(scope)]:
            return max(owners, key=self._start_of)
        owners = [copy for copy in _inlined_in(function) if self._may_hold_line(copy) and _touches(copy, address)]
        return owners[0] if len(owners) == 1 else None

    def _may_hold_line(self, function: Entry) -> bool:
        return self._start_of(function) >= max(self.own_lines.start, 1)

    def _start_of(self, function: Entry) -> int:
        """Return a function's first line, or 0 if it starts after the line or in another file."""
        source = declared_at(function) if (function.number(At.DECL_LINE) or 0) <= self._line else None
        return source.line if source and source.file in self._paths else 0


def _is_lambda(function: Entry) -> bool:
    """Return whether a function may be written inside another, so that the lines after it are not its own."""
    return function.name == "operator()" or function.flag(At.ARTIFICIAL)


def _inlined_in(function: Entry) -> list[Entry]:
    scopes = [function]
    for scope in scopes:  # The list grows as it is walked.
        scopes += (child for child in scope.children() if child.tag in (Tag.LEXICAL_BLOCK, Tag.INLINED_SUBROUTINE))
    return [scope for scope in scopes if scope.tag == Tag.INLINED_SUBROUTINE]


def _touches(copy: Entry, address: int) -> bool:
    return copy.entry_address() == address or any(span.stop == address for span in copy.ranges())
