"""The scratch region of one part of a named patch.

A region is never unmapped or written over, since the program may keep a pointer to one of its strings or functions.
So that a patch can go in and out any number of times, it is built again at the address that it had before. If that
gives the same bytes, the old region serves again.
"""

import hashlib
from collections.abc import Sequence

from markpatch.targets.process.live_patches.records import LivePart, PartRecord, PartState
from markpatch.targets.process.live_patches.vacancy import vacate
from markpatch.targets.process.modules import Module
from markpatch.targets.process.records import record_text
from markpatch.targets.process.scratch_regions import CODE_OFFSET, OVERHEAD, ProcessRegion
from markpatch.targets.process.target import ProcessTarget

_STATE_SIZE = 16  # the first byte of the data is a PartState


class NotIdenticalError(Exception):
    """A part differs from the earlier one whose region it was built for, and must be built for a new one."""


class PartSpace:
    """Holds the added code and data of one part, while that is built."""

    def __init__(
        self, target: ProcessTarget, module: Module, data_size: int, code_size: int, namesakes: Sequence[LivePart]
    ) -> None:
        """`namesakes` are parts that are out and were made by the same request, whose regions may serve again."""
        self._target = target
        self._earlier = next(filter(self._can_serve_again, namesakes), None)
        if self._earlier is None:
            self.region = target.new_region(_STATE_SIZE + data_size, code_size, module)
        elif _STATE_SIZE + data_size > self._earlier.region.data_size:
            raise NotIdenticalError
        else:
            old = self._earlier.region
            self.region = ProcessRegion(module.architecture, old.start, old.data_size, OVERHEAD + code_size)
        self.region.bias = module.bias
        self.region.allot_data(_STATE_SIZE)

    def _can_serve_again(self, part: LivePart) -> bool:
        """Return whether a part's variables may start afresh. They may not while a thread could be using them."""
        if not part.record.has_data or not part.may_be_in_use:
            return True
        target = self._target
        return not target.is_dry_run and target.in_helper(lambda: vacate(target.process, target.call_resumer, [part]))

    @property
    def code(self) -> bytes:
        """All the code that has been added."""
        return self.region.code_at(self.region.start + CODE_OFFSET - self.region.bias, self.region.code_size)

    @property
    def data(self) -> bytes:
        """The first values of the part's own variables."""
        return self.region.unwritten(self._data_start - self.region.bias, self.region.data_size) or b""

    @property
    def _data_start(self) -> int:
        return self.region.span.start + _STATE_SIZE

    def finish(self, record: PartRecord) -> LivePart:
        """Add the part's record, and return the part as it is before the commit. Raises NotIdenticalError."""
        contents = hashlib.sha256(record_text(record.stored()) + self.code + self.data).hexdigest()
        if self._earlier is None:
            record = record._replace(contents=contents)
            self.region.add_record(record.stored())
            return LivePart(record, self.region, PartState.VACANT, None, is_in_place=False)
        if self._earlier.record.contents != contents:
            raise NotIdenticalError
        return self._earlier

    def reset_data(self) -> None:
        """Give the variables their first values again, if the region has served before."""
        if self._earlier and self.data:
            with self._target.process.writing("markpatch's own data"):
                self._target.process.write(self._data_start, self.data)
