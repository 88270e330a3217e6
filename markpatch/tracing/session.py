"""One live trace, from attaching to the last event. tracing/control has the parts that it puts together."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from markpatch.errors import RefusedError
from markpatch.layouts.buffers import TRACE_MAX_STEPS
from markpatch.progress import working
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.procfs.family import descendants
from markpatch.targets.process.procfs.maps import DeniedError, has_ended, status_of
from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.buffers.ring_source import RingSource
from markpatch.tracing.buffers.shared_file import DEFAULT_SIZE, Buffers
from markpatch.tracing.control.attach import PtraceBackend
from markpatch.tracing.control.descendants import BusiestFirst
from markpatch.tracing.control.detach import detach_all
from markpatch.tracing.control.family import TracedFamily
from markpatch.tracing.control.matcher import ProbeMatcher
from markpatch.tracing.control.monitor import Monitor
from markpatch.tracing.control.notices import Notices
from markpatch.tracing.control.preflight import Preflight
from markpatch.tracing.control.screening import Screening
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import TracedNames
from markpatch.tracing.events.rounds import Round
from markpatch.tracing.events.stacks import StackNames
from markpatch.tracing.live_reader import LiveReader
from markpatch.tracing.query import Query
from markpatch.tracing.trace import Backlog, Trace

if TYPE_CHECKING:
    from markpatch.tracing.control.channel_backend import ChannelBackend

_SECONDS_FOR_MONITOR = 0.05  # Reading waits this long for a busy monitor, which has a process waiting.
_SECONDS_FOR_RUNTIMES = 1.5  # A runtime gets this long to leave the trace. It checks for the end twice a second.
# Unless the backlog is small, the first rings have this size. It lasts 0.2 s at ten million events a second, and a busy
# machine can hold the tool up for half that.
_LARGE_RING_SIZE = 64 << 20
_MOST_NAMES_SHOWN = 4
_DAMAGE = "the program has overwritten part of the trace buffers; the events there are lost, and not counted"


class LiveTrace(Trace):
    """Traces a command or running processes. Call `start_command` or `start_processes` once, and then iterate."""

    def __init__(
        self,
        query: Query,
        buffer_size: int | None,
        threads: int,
        module_cache: ModuleCache,
        screening: Screening,
        backlog: Backlog,
    ) -> None:
        buffers = _new_buffers(query, buffer_size, threads, backlog)
        stack_names = StackNames(query.shows_lines)
        self.query = query
        self.catalog = Catalog(buffers, stack_names)
        super().__init__(self.catalog.problems, query.selection(self.recorded_names), query.count)
        self.has_stacks = query.stack
        self._buffers = buffers
        self._rings = RingSource(buffers, has_condition=query.condition is not None)
        self._spooled = backlog is Backlog.SPOOLED
        self._module_cache = module_cache

        notices = self._notices = Notices(self.notices)
        stack_names.notify = notices.add
        self._family = TracedFamily(buffers)
        self._matcher = ProbeMatcher(query, module_cache, screening, notices)
        self._preflight = Preflight(self._matcher, module_cache, notices)
        self._ptrace = PtraceBackend(query, buffers, self._matcher, self._family, stack_names, module_cache, notices)
        self._channel: ChannelBackend | None = None  # Only a process that cannot be ptraced needs this.
        self._monitor = Monitor(self._ptrace, self._family, buffers, module_cache, notices)

        self._began = time.monotonic()
        self._detached = False
        self._ended_ns = 0
        self._final_dropped: int | None = None  # This is set once the trace is closed.
        self._names = TracedNames()
        self._name_counts = 0, 0  # `_names` has this many of the catalog's names, and of the backend's.

    def start_command(
        self, command: Sequence[str], cc: str | None, environment: Mapping[str, str], adopt_orphans: bool
    ) -> None:
        """Start a command, traced from before its constructors. Raises OSError if the kernel will not run it."""
        if adopt_orphans:
            self._family.adopt_orphans()
        self._buffers.ring_files.start_allocating()
        checked = self._preflight.check_command(command, environment)
        try:
            self.process = self._ptrace.start_command(checked)
        except DeniedError as denial:
            self.process = self._new_channel().start_command(checked, cc, denial)
        self._begin([self.process.pid])

    @working("attaching")
    def start_processes(self, pids: Sequence[int], children: bool, waits_for_children: bool = True) -> None:
        """Have running processes record, and with `children` the descendants that they have now.

        Without `waits_for_children`, those are attached to while the first events are being read.
        """
        roots = list(dict.fromkeys(int(status_of(pid).get("Tgid", pid)) for pid in pids))  # An id may be a thread's.
        existing = descendants(roots)
        included = existing if children else []
        is_gradual = included and not waits_for_children
        later = BusiestFirst(self._ptrace, self._family, self._notices, included) if is_gradual else None
        denials = self._preflight.check_processes(roots, included)
        for pid in roots:
            if pid not in denials:
                try:
                    if later and len(roots) == 1:
                        self._ptrace.attach_with_descendant(pid, later.busiest)
                    else:
                        self._ptrace.attach(pid, is_root=True)
                except DeniedError as denial:
                    denials[pid] = denial
        if denials:
            others = [pid for pid in included if not self._family.is_known(pid)]
            self._new_channel().connect_all(denials, [*roots, *others], children)
        if children and later is None:
            self._ptrace.add_descendants()
        elif existing and not children:
            self._family.left_out.update(existing)
            count = f"{len(existing)} existing descendant{'s are' if len(existing) > 1 else ' is'}"
            self._notices.add(f"process {', '.join(map(str, roots))}: {count} left out; --children adds them")
        self._begin(roots, later)

    def _new_channel(self) -> "ChannelBackend":
        from markpatch.tracing.control.channel_backend import ChannelBackend

        despite_seccomp = self._module_cache.despite_seccomp
        self._channel = ChannelBackend(self.query, self._buffers, self.catalog, self._notices, despite_seccomp)
        return self._channel

    def _begin(self, pids: list[int], later: BusiestFirst | None = None) -> None:
        self.pids = pids
        self._began = time.monotonic()
        if self._family.roots:
            self._monitor.start(later)

    @property
    def markers(self) -> set[str]:
        return set(self.recorded_names()) | self._ptrace.refused_names

    def check_refusals(self) -> None:
        if names := self._matcher.fatal_refusals(set(self._ptrace.refused_names), bool(self.recorded_names())):
            shown = ", ".join(f"'{name}'" for name in names[:_MOST_NAMES_SHOWN])
            more = f" and {len(names) - _MOST_NAMES_SHOWN} more" if len(names) > _MOST_NAMES_SHOWN else ""
            raise RefusedError(f"the trace is incomplete: {shown}{more} could not be traced in a file that came later")

    def recorded_names(self) -> Sequence[str]:
        counts = len(self.catalog.names), len(self._ptrace.recorded_names)
        if counts != self._name_counts:
            self._names.add_new(self.catalog.names[self._name_counts[0] :])
            self._names.add_new(self._ptrace.recorded_names[self._name_counts[1] :])
            self._name_counts = counts
        return self._names

    @property
    def dropped(self) -> int:
        return self._buffers.dropped() if self._final_dropped is None else self._final_dropped

    @property
    def ended_ns(self) -> int:
        return self._ended_ns

    def close(self) -> None:
        if self._final_dropped is None:
            try:
                self._end_early()
            finally:
                self._final_dropped = self._buffers.dropped()
                self._monitor.close()
                self._buffers.close()

    @property
    def _is_attaching(self) -> bool:
        """Whether the monitor is still attaching to descendants, each of which may have the first event."""
        return bool(self._family.roots) and self._monitor.ready_at is None

    def _is_over(self) -> bool:
        """Return whether the trace has been stopped, its time is up, or no process is left to record."""
        if self._stopping:
            return True
        began = self._monitor.ready_at if self._family.roots else self._began
        if began is None:  # The time starts once the last descendant has been attached to.
            return False
        if time.monotonic() - began >= (self.query.duration or math.inf):
            return True
        is_running = self.status is None if self.process else not all(map(has_ended, self._family.roots))
        if is_running:
            return False
        with self._monitor.paused(0) as is_idle:  # A process that it is taking through an exec has no buffers yet.
            return is_idle and not self._buffers.has_recorders()

    def _end_early(self) -> None:
        """Stop the recording and detach from every process. What has been recorded can still be read."""
        if self._detached:
            return
        self._detached = True
        if self._buffers.seems_over():
            self._notice(_DAMAGE)
        self._buffers.stop_recording()
        self._ended_ns = time.monotonic_ns()
        if self._channel:
            self._channel.close()
        self._monitor.stop()
        with working("detaching"):
            detach_all(self._family, self._buffers, self._module_cache, self._notices)
        if self.pids != self._family.roots:  # Some processes are recorded by their runtimes, not through ptrace.
            deadline = time.monotonic() + _SECONDS_FOR_RUNTIMES
            while self._buffers.has_recorders() and time.monotonic() < deadline:
                time.sleep(0.001)
        self.catalog.refresh()
        if self.pids:
            self._report_unmatched(f"process {self.pid}")

    def _report_unmatched(self, where: str) -> None:
        for errors in (self._matcher.pattern_errors(where, self.markers), self._matcher.function_errors(where)):
            self._notices.add_all(f"'{pattern}' never matched: {error}" for pattern, error in errors.items())

    def _detach_if_over(self) -> bool:
        """Stop recording if the trace has come to its end. Return whether recording has stopped."""
        if not self._detached and self._is_over():
            self._end_early()
        return self._detached

    def _all_batches(self) -> Iterator[Batch]:
        with contextlib.closing(LiveReader(self._rings, self.catalog, self._spooled, self.clamps_times)) as reader:
            while self._final_dropped is None and not reader.is_finished:
                reader.poll(self._detach_if_over)
                with self._monitor.paused(_SECONDS_FOR_MONITOR):
                    batch = reader.next_batch()
                if reader.has_found_damage:
                    self._notice(_DAMAGE)
                yield batch
                reader.rest(expects_events=self._is_attaching)

    def rounds(self) -> Iterator[Round]:
        """Yield the rings' records as they come, for a caller that copies them instead of taking events."""
        while self._final_dropped is None:
            is_final = self._detach_if_over()
            yield self._rings.next_round(is_final)
            if self._rings.has_found_damage:
                self._notice(_DAMAGE)
            if is_final:
                return
            self._rings.rest()


def _new_buffers(query: Query, size: int | None, threads: int, backlog: Backlog) -> Buffers:
    """Make a trace's shared file, with the configuration that recorders read from it."""
    if size is None:
        first_size = DEFAULT_SIZE if backlog is Backlog.SMALL else _LARGE_RING_SIZE
        buffers = Buffers(query.patterns, first_size, threads, DEFAULT_SIZE)
    else:
        buffers = Buffers(query.patterns, size, threads)
    steps = list(query.condition.steps(query.value_numbers)) if query.condition else []
    buffers.ask_for(steps if len(steps) <= TRACE_MAX_STEPS else [], query.stack)  # The tool applies --where too.
    return buffers
