"""Joins a trace with its tally, and adds notices about what the figures leave out."""

from collections.abc import Sequence

from markpatch.layouts.drain import MOST_SPANS_AT_ONCE
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.fields import EventField
from markpatch.tracing.statistics.tally import Statistics, Tally
from markpatch.tracing.trace import Trace


class Summary:
    """The growing result of `stat`. The caller adds each batch of the trace."""

    def __init__(self, trace: Trace, by: Sequence[EventField], top: int | None, summed: EventField | None) -> None:
        self.trace, self._by, self._top = trace, tuple(field.name for field in by), top
        self._tally = Tally(by, trace.recorded_names, summed, trace.is_in_order)
        self._sum = summed.name if summed else None
        trace.keeps_gaps = True

    def add(self, batch: Batch) -> None:
        """Count the next events of the trace."""
        self._tally.add(batch)

    def so_far(self, most_rows: int | None = None) -> Statistics:
        """Return the figures up to now. They leave out spans that are still open."""
        tally, trace = self._tally, self.trace
        rows = tally.rows(min(filter(None, (self._top, most_rows)), default=None))
        omitted = len(tally) - len(rows)
        return Statistics(rows, self._by, trace.dropped, tally.folded, omitted, trace.notices, trace.status, self._sum)

    def finish(self) -> Statistics:
        """Return the final figures. Call this once, after the last batch."""
        tally, notices = self._tally, self.trace.notices
        tally.finish()
        if tally.folded:
            notices.append(
                f"there were too many keys, so {tally.folded} hits of later ones are folded into one row a name"
            )
        if tally.forgotten:
            notices.append(
                f"over {MOST_SPANS_AT_ONCE} spans were open at once, "
                f"so the oldest {tally.forgotten} count as unfinished"
            )
        if tally.unbegun:
            notices.append(f"spans that ended with no beginning in the trace are not counted: {tally.unbegun}")
        if self._sum and tally.unsummed:
            notices.append(f"hits at which {self._sum} was not known are not in the sum: {tally.unsummed}")
        statistics = self.so_far()
        if self._sum and statistics.rows and all(row.sum is None for row in statistics.rows):
            notices.append(f"{self._sum} was never a known number, so there is no sum")
        return statistics
