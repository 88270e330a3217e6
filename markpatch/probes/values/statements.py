"""Says what the probe of a source line reports: named values, as they are just before the line runs."""

import functools

from markpatch.arch.code import STUBS
from markpatch.dwarf.line_places import LineCopy
from markpatch.dwarf.lines import Statement
from markpatch.model import IsaName
from markpatch.probes.fields import MOST_ARGUMENTS, UNKNOWN, argument_name
from markpatch.probes.keys import ValueRequest
from markpatch.probes.probe import Report, ValueGap
from markpatch.probes.values.frames import FrameAtEntry, FrameInBody
from markpatch.probes.values.functions import MOST_PARTS, FileValues
from markpatch.probes.values.objects import NoSuchValueError, Object, PlainObject, through_references
from markpatch.probes.values.reports import ReportBuilder
from markpatch.probes.values.scopes import Scope
from markpatch.probes.values.storage import Lost, UnknownValueError
from markpatch.probes.values.syntax import Value, parse_value

_NO_OWNER = Lost("the debug information does not say which copy of its function this code belongs to")


class StatementValues:
    """The values at one copy of a line. Methods raise DebugInfoError, and UnpatchableError if there are too many."""

    def __init__(self, file: FileValues, copy: LineCopy, statement: Statement, isa: IsaName) -> None:
        assert file.lines is not None
        self._file, self._has_owner = file, copy.owner is not None
        thread_offset = functools.partial(file.globals.thread_offset, isa)
        place = STUBS[isa], thread_offset, file.lines, copy.function, statement.address
        frame = FrameInBody(*place)
        if statement.address == copy.function.ranges()[0].start:
            try:
                frame = FrameAtEntry(*place, frame.frame_address())
            except UnknownValueError:
                self._has_owner = False
        frame.view = statement.view
        blocks = file.lines.info.blocks_at(copy.owner, statement.address) if copy.owner else []
        self._scope = Scope(file.globals, frame, blocks, file.elf.pointer_size)

    def object_of(self, value: Value) -> Object:
        """Return what a VALUE means at the statement. Raises NoSuchValueError."""
        return self._scope.navigator.object_of(value) if self._has_owner else PlainObject(UNKNOWN, _NO_OWNER)

    def report(self, request: ValueRequest, gaps: list[ValueGap]) -> Report:
        """Return the report, and add to `gaps` why any value is unknown."""
        builder, scope = ReportBuilder(self._file.globals.complete, gaps), self._scope
        lost = PlainObject(UNKNOWN, Lost("the function has no such parameter") if self._has_owner else _NO_OWNER)
        for name in map(argument_name, range(min(request.argument_count, MOST_ARGUMENTS))):
            builder.add_argument(name, (self._has_owner and scope.parameter(name)) or lost)
        if request.has_all_parameters and self._has_owner:
            for name, parameter in scope.parameters.items():
                builder.add_named(name, through_references(parameter), most_parts=MOST_PARTS)
        for number, text in enumerate(request.values, 1):
            try:
                builder.add_named(text, self.object_of(parse_value(text)), number)
            except NoSuchValueError as why:
                builder.add_missing(text, str(why))
        return builder.finish(None)
