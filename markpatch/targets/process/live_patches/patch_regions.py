"""The scratch region of one part of a named patch.

A region is never unmapped or written over, since the program may keep a pointer to one of its strings or functions.
So that a patch can go in and out any number of times, it is built again at the address that it had before. If that
gives the same bytes, the old region serves again.
"""

import functools
import hashlib
import zlib
from collections.abc import Sequence

from markpatch.patching.fixes.space import LinkNeeds
from markpatch.targets.process.live_patches.binding import ModuleBinder
from markpatch.targets.process.live_patches.link_space import PartRegion
from markpatch.targets.process.live_patches.records import STATE_SIZE, LivePart, PartRecord, PartState
from markpatch.targets.process.live_patches.vacancy import may_be_pointed_at, vacate
from markpatch.targets.process.modules import Module
from markpatch.targets.process.records import record_text
from markpatch.targets.process.scratch_regions import CODE_OFFSET, GRAIN, OVERHEAD
from markpatch.targets.process.target import ProcessTarget


class NotIdenticalError(Exception):
    """A part differs from the earlier one whose region it was built for, and must be built for another."""

    def __init__(self, earlier: LivePart) -> None:
        self.region_start = earlier.region.start


class PartSpace:
    """Holds the added code and data of one part, while that is built."""

    def __init__(
        self, target: ProcessTarget, module: Module, binder: ModuleBinder, needs: LinkNeeds, earlier: Sequence[LivePart]
    ) -> None:
        """`earlier` are parts that are out and were made by the same request, whose regions may serve again."""
        self._target = target
        self._earlier = next(filter(self._can_serve_again, sorted(earlier, key=lambda it: it.may_be_in_use)), None)
        data_size = STATE_SIZE + needs.data_size + 16
        data_size += -data_size % GRAIN
        size = data_size + OVERHEAD + needs.code_size
        if self._earlier is None:
            self.region = PartRegion(module, binder, target.free_span(size, module), data_size)
            target.regions.append(self.region)
        elif data_size == self._earlier.region.data_size:
            start = self._earlier.region.span.start
            self.region = PartRegion(module, binder, range(start, start + size), data_size)
        else:
            raise NotIdenticalError(self._earlier)
        self.region.allot_data(STATE_SIZE)
        self.region.allot_data(needs.data_size)

    def _can_serve_again(self, part: LivePart) -> bool:
        """Return whether a part's variables may start afresh. They may not while the program could be using them."""
        target, variables = self._target, part.variables
        is_left = functools.partial(vacate, target.process, target.call_resumer, [part])
        if variables and part.may_be_in_use and (target.is_dry_run or not target.in_helper(is_left)):
            return False
        if zlib.crc32(target.process.read(variables.start, len(variables))) == part.record.data_checksum:
            return True
        return not part.record.may_run_at_exit and not may_be_pointed_at(target.process, variables)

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
        return self.region.span.start + STATE_SIZE

    def finish(self, record: PartRecord) -> LivePart:
        """Add the part's record, and return the part as it is before the commit. Raises NotIdenticalError."""
        contents = hashlib.sha256(record_text(record.stored()) + self.code + self.data).hexdigest()
        if self._earlier is None:
            record = record._replace(contents=contents)
            self.region.add_record(record.stored())
            return LivePart(record, self.region, PartState.VACANT, None, is_in_place=False)
        if self._earlier.record.contents != contents:
            raise NotIdenticalError(self._earlier)
        return self._earlier

    def reset_data(self) -> None:
        """Give the variables their first values again, if the region has served before."""
        if self._earlier and self.data:
            with self._target.process.writing("markpatch's own data"):
                self._target.process.write(self._data_start, self.data)
