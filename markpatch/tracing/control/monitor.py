"""Follows the processes of a trace through dlopen and exec, and through changes of their privileges.

A forked child inherits all that it needs. For the rest, a thread of the process waits at a lifecycle hook, and the
monitor's thread deals with it. What passes no hook, such as an exec by a Go program, is found later by polling /proc.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator

from markpatch.classes import NamedTuple
from markpatch.layouts.buffers import (
    REQUEST_EXEC,
    REQUEST_FILTER_CHECKS,
    REQUEST_KINDS,
    REQUEST_MAPPINGS,
    REQUEST_RING_FILE,
    TraceRequestStruct,
)
from markpatch.targets.process.agent.state import Restrictions
from markpatch.targets.process.agent.tracing_agent import TracingAgent
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.family import borrows_memory, ids_in, threads_in
from markpatch.targets.process.procfs.maps import DeniedError, check_seccomp, status_of, threads_of
from markpatch.targets.process.ptrace.tracee import PATIENCE, BusyError, Tracee
from markpatch.targets.process.target import ProcessTarget, change_process
from markpatch.tracing.buffers.shared_file import Buffers, Notice
from markpatch.tracing.control import seccomp
from markpatch.tracing.control.attach import PtraceBackend
from markpatch.tracing.control.descendants import BusiestFirst
from markpatch.tracing.control.family import TracedFamily, mappings_of
from markpatch.tracing.control.filter_checks import FilterChecks
from markpatch.tracing.control.notices import Notices
from markpatch.tracing.control.requests import RequestQueue

# Polling takes about a fiftieth of the time, with pauses that stay between these bounds, in seconds.
_PAUSE_PER_POLL_TIME = 50
_SHORTEST_POLL_PAUSE, _LONGEST_POLL_PAUSE = 0.1, 2.0

_MISSED = "markpatch was stopped or too slow, so a process went on without it; some hits may be lost, and not counted"
_AGENT_NOTICES = {
    Notice.FILTERED_HIT: "a process has a seccomp filter that may forbid what some of its hits need, so those are "
    "counted as dropped, or have no stack",
    Notice.NOT_FOLLOWED: "a process has a seccomp filter that keeps it from waiting for markpatch, so the libraries "
    "that it opens and the programs that it starts are not traced",
    Notice.NO_RING_FILE: "a process has dropped its privileges and could not get trace buffers of its own, so its "
    "hits are counted as dropped",
    Notice.RING_FILE_KEPT: "a process has dropped its privileges under a seccomp filter that keeps it from unmapping "
    "the trace buffers, so it can still read the events of those that it shares them with",
    Notice.USER_LEFT: "a process gave up its user, and is not traced from then on; without ptrace, it could otherwise "
    "read the events of the others",
    Notice.LIMIT_RAISED: "a process has limited its memory; the limit is raised by the size of the trace for now",
}
_UNSEEN_FILTER = "it has got a seccomp filter in a way that markpatch does not see, so its hits now make no system call"


class _Confinement(NamedTuple):
    """What a process's status shows of its seccomp filters and its privileges."""

    filter_count: int
    ids: tuple[str, ...]


class Monitor:
    """Keeps the processes of one trace attached, from a thread of its own."""

    def __init__(
        self,
        backend: PtraceBackend,
        family: TracedFamily,
        buffers: Buffers,
        module_cache: ModuleCache,
        notices: Notices,
    ) -> None:
        self._backend = backend
        self._family = family
        self._buffers = buffers
        self._module_cache = module_cache
        self._notices = notices
        self._requests = RequestQueue(buffers)
        self._filter_checks = FilterChecks(buffers, self._check_filters)
        self._checked_counts: dict[int, int] = {}  # This has each process's number of filters at the last such check.
        self._busy_since: dict[int, float] = {}  # This has the time of the first try for each ticket that is put off.
        self._missed_count = 0
        self._has_met_harsh_filter = False  # Some process has a seccomp filter under which it cannot join.
        self._confinements: dict[int, _Confinement] = {}  # This is what the last poll saw of each process.
        self._working = threading.Lock()
        self._is_stopping = False
        self._descendants: BusiestFirst | None = None
        self.ready_at: float | None = None  # By this time, all the processes that were asked for were attached to.
        self._thread = threading.Thread(target=self._run, name="markpatch-monitor", daemon=True)

    def start(self, descendants: BusiestFirst | None = None) -> None:
        """Answer the processes, and poll them, from now on. The thread first attaches to any `descendants`."""
        self._descendants = descendants
        self.ready_at = None if descendants else time.monotonic()
        self._thread.start()

    def stop(self) -> None:
        """Finish the work in hand, and do no more."""
        self._is_stopping = True
        self._requests.wake()
        if self._thread.is_alive():
            self._thread.join()
        self._filter_checks.stop()
        self._pass_on_notices()

    def close(self) -> None:
        """Let go of the buffers. Call this after `stop`, and before those are closed."""
        self._requests.close()

    @contextlib.contextmanager
    def paused(self, timeout: float) -> Iterator[bool]:
        """Wait up to `timeout` for the monitor to be idle, and keep it so. The block is told whether that worked.

        Work in the block then does not compete for Python's lock with the monitor, which has a process waiting.
        """
        is_idle = self._working.acquire(timeout=timeout)
        try:
            yield is_idle
        finally:
            if is_idle:
                self._working.release()

    def _run(self) -> None:
        if self._descendants:
            try:
                self._descendants.attach(lambda: self._is_stopping)
            finally:
                self.ready_at = time.monotonic()
        next_poll = time.monotonic() + _SHORTEST_POLL_PAUSE
        while not self._is_stopping:
            for request in self._requests.waiting(max(next_poll - time.monotonic(), 0.001)):
                with self._working:
                    if not self._is_stopping:
                        self._serve(request)
            if (started := time.monotonic()) >= next_poll:
                pids = [*self._family.roots, *self._family.descendants()]
                self._family.reap_orphans()
                pause = _PAUSE_PER_POLL_TIME * (time.monotonic() - started)
                next_poll = time.monotonic() + min(max(pause, _SHORTEST_POLL_PAUSE), _LONGEST_POLL_PAUSE)
                self._poll_programs(pids)
                self._poll_confinements(pids)
            self._pass_on_notices()

    def _pass_on_notices(self) -> None:
        self._notices.add_all(_AGENT_NOTICES[notice] for notice in self._buffers.notices())

    def _serve(self, request: TraceRequestStruct) -> None:
        """Do what a waiting thread asks for, and let it go on."""
        is_our_namespace = request.pid_space == self._buffers.pid_space
        thread = request.tid if is_our_namespace else threads_in(request.pid_space).get(request.tid, 0)
        pid = int(status_of(thread).get("Tgid", 0))
        # Any traced process can forge a request, so only one for another process of this trace is acted on.
        if pid and pid != os.getpid() and self._family.has_joined(thread):
            if request.kind % REQUEST_KINDS == REQUEST_RING_FILE:
                with contextlib.suppress(OSError):  # The process finds its file not ready, and reports what that costs.
                    self._buffers.ring_files.adopt(thread, request.kind // REQUEST_KINDS)
            elif request.kind == REQUEST_MAPPINGS:
                with self._notices.on_failure(pid, "its mlockall may fail"), self._agent_of(thread) as agent:
                    if agent:
                        agent.state.set_mappings(mappings_of(thread))
            elif request.kind == REQUEST_FILTER_CHECKS:
                self._filter_checks.begin()
            elif request.kind == REQUEST_EXEC:
                self._follow_exec(pid, thread, request)
            elif not self._follow_libraries(pid, request):
                return
        self._requests.answer(request)

    def _follow_libraries(self, pid: int, request: TraceRequestStruct) -> bool:
        """Attach to a process's new libraries. Return False to try again after the other requests.

        A thread that does not stop may be waiting for a child, which in turn is waiting for us.
        """
        with self._notices.on_failure(pid, "its new libraries are not traced"):
            try:
                self._backend.attach(pid, patience=0)
            except BusyError:
                if time.monotonic() - self._busy_since.setdefault(request.ticket, time.monotonic()) < PATIENCE:
                    return False
                raise
        self._busy_since.pop(request.ticket, None)
        return True

    def _follow_exec(self, pid: int, thread: int, request: TraceRequestStruct) -> None:
        """Hold a thread through its exec, and attach to the new program before its first instruction."""
        from markpatch.targets.process.ptrace.exec_hold import PrivilegedError, cross_exec

        with self._notices.on_failure(pid, "the program that it starts is traced only once that can be done"):
            with self._agent_of(thread) as agent:
                inherited = seccomp.restrictions_of(agent)
            let_go_on = functools.partial(self._requests.answer, request)
            try:
                cross_exec(pid, thread, let_go_on, functools.partial(self._take_new_program, inherited))
            except PrivilegedError as path:
                self._family.left_out.add(pid)
                self._notices.add(f"{path}: it is setuid or setgid, or has file capabilities, so it runs untraced")

    def _take_new_program(self, inherited: Restrictions, tracee: Tracee) -> None:
        """Attach to a program that is held just after its exec. `inherited` are the restrictions from before that."""
        self._family.note_program(tracee.pid)
        if seccomp.forbidden_among(inherited, seccomp.JOINING_CALLS):
            self._has_met_harsh_filter = True
        with self._notices.on_failure(tracee.pid, "it is not traced"):
            self._backend.attach(tracee.pid, held=tracee, inherited=inherited)

    def _poll_programs(self, pids: list[int]) -> None:
        """Attach to the programs and libraries that have come without a request, or whose request we have missed."""
        missed_count = self._requests.missed
        has_missed, self._missed_count = missed_count != self._missed_count, missed_count
        if has_missed:
            self._notices.add(_MISSED)
        self._family.forget_all_but(pids)
        for pid in pids:
            if self._is_stopping or pid in self._family.left_out:
                continue
            if not self._family.note_program(pid) and not has_missed:
                continue
            with self._working, self._notices.on_failure(pid, "it is not traced"):
                if not self._family.has_joined(pid):
                    if self._has_met_harsh_filter or Notice.NOT_FOLLOWED in self._buffers.notices():
                        check_seccomp(pid)  # It may have inherited that filter, whatever the user has vouched for.
                    self._backend.attach(pid)
                    self._notices.add(f"process {pid}: its exec could not be followed, so any hits before now are lost")
                elif (has_missed or self._family.polls_libraries) and not borrows_memory(pid):
                    self._backend.attach(pid)

    def _poll_confinements(self, pids: list[int]) -> None:
        """Catch a seccomp filter or a change of user that has passed no lifecycle hook."""
        before, self._confinements = self._confinements, {}
        ours = _Confinement(seccomp.filter_count(status_of(os.getpid())), ())
        for pid in pids:
            status, last = status_of(pid), before.get(pid, ours)
            now = self._confinements[pid] = _Confinement(seccomp.filter_count(status), ids_in(status))
            if now == last or self._is_stopping:
                continue
            mappings = mappings_of(pid)
            if not any(map(self._buffers.is_mapped_by, mappings)) or borrows_memory(pid):
                continue
            if now.filter_count > last.filter_count:
                with self._working, self._notices.on_failure(pid, "its seccomp filter may kill it for a hit"):
                    self._allow_for_unseen_filter(pid, status)
            if not self._buffers.ring_files.suit(mappings, now.ids):
                with self._working, self._notices.on_failure(pid, "it gets no trace buffers of its own"):
                    if not change_process(pid, self._backend.separate_ring_file, self._module_cache, keeps_state=True):
                        self._confinements[pid] = now._replace(ids=())  # The next poll tries again.

    def _check_filters(self) -> None:
        """Catch a new seccomp filter of any thread, before a thread that is waiting makes a system call for us."""
        before, self._checked_counts = self._checked_counts, {}
        own_count = seccomp.filter_count(status_of(os.getpid()))
        for pid in [*self._family.roots, *self._family.descendants()]:
            statuses = (status_of(pid, thread) for thread in threads_of(pid))
            status = max(statuses, key=seccomp.filter_count, default={})
            count = self._checked_counts[pid] = seccomp.filter_count(status)
            if count > before.get(pid, own_count) and self._family.has_joined(pid):
                with self._notices.on_failure(pid, "its seccomp filter may kill it for a hit"):
                    self._allow_for_unseen_filter(pid, status)

    def _allow_for_unseen_filter(self, pid: int, status: dict[str, str]) -> None:
        """Forbid the agent every system call, if the process has a filter that the agent has not judged."""
        # We could read its maps a moment ago, so a denial means that it is exiting.
        with contextlib.suppress(DeniedError), self._agent_of(pid) as agent:
            known = seccomp.restrictions_of(agent)
            if agent and known.filter_count < seccomp.filter_count(status):
                forbidden = known.forbidden | seccomp.everything_forbidden(status)
                agent.state.set_restrictions(known._replace(forbidden=forbidden))
                self._notices.add(f"process {pid}: {_UNSEEN_FILTER}")

    @contextlib.contextmanager
    def _agent_of(self, pid: int) -> Iterator[TracingAgent | None]:
        with Process(pid, writable=True, files=self._module_cache.files) as process:
            yield TracingAgent.find(ProcessTarget(process, self._module_cache))
