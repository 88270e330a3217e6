"""A trace together with its tally, and what the user should know of the figures."""

from collections.abc import Sequence

from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.fields import EventField
from markpatch.tracing.events.spans import MOST_OPEN
from markpatch.tracing.statistics.tally import Statistics, Tally
from markpatch.tracing.trace import Trace


class Summary:
    """Give it each batch of its trace."""

    def __init__(self, trace: Trace, by: Sequence[EventField], top: int | None) -> None:
        self.trace, self._by, self._top = trace, tuple(field.name for field in by), top
        self._tally = Tally(by, trace.recorded_names)

    def add(self, batch: Batch) -> None:
        """Count these too."""
        self._tally.add(batch)

    def so_far(self, most_rows: int | None = None) -> Statistics:
        """A span that is still open is in none of its figures."""
        tally, trace = self._tally, self.trace
        rows = tally.rows(min(filter(None, (self._top, most_rows)), default=None))
        omitted = len(tally) - len(rows)
        return Statistics(rows, self._by, trace.dropped, tally.folded, omitted, trace.notices, trace.status)

    def finish(self) -> Statistics:
        """Call this once, after the last batch."""
        tally, notices = self._tally, self.trace.notices
        tally.finish()
        if tally.folded:
            notices.append(
                f"there were too many keys, so {tally.folded} hits of later ones are folded into one row a name"
            )
        if tally.forgotten:
            notices.append(
                f"over {MOST_OPEN} spans were open at once, so the oldest {tally.forgotten} count as unfinished"
            )
        if tally.unbegun:
            notices.append(f"spans that ended with no beginning in the trace are not counted: {tally.unbegun}")
        return self.so_far()
