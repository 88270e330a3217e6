"""Follows the processes of one trace through dlopen and exec, and leaves them all at the end.

A forked child inherits all that it needs. For the rest a thread stops at a landmark and asks, and a thread of
ours answers. What happens without asking, as an exec by a Go program does, is noticed a little later.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from markpatch.errors import MarkpatchError
from markpatch.kernel import become_subreaper
from markpatch.layouts.buffers import (
    REQUEST_EXEC,
    REQUEST_KINDS,
    REQUEST_MAPPINGS,
    REQUEST_RING_FILE,
    TraceRequestStruct,
)
from markpatch.targets.process import lifecycle_hooks
from markpatch.targets.process.agent.state import Restrictions
from markpatch.targets.process.agent.tracing_agent import TracingAgent
from markpatch.targets.process.launch.command import Launch
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.family import (
    all_processes,
    borrows_memory,
    descendants,
    ids_in,
    program_key,
    reap_children,
    threads_in,
)
from markpatch.targets.process.procfs.maps import (
    DeniedError,
    MemoryMapping,
    check_seccomp,
    directory_of,
    has_ended,
    read_mappings,
    status_of,
    yama_scope,
)
from markpatch.targets.process.ptrace.exec_hold import Command, PrivilegedError, cross_exec, start_held
from markpatch.targets.process.ptrace.tracee import PATIENCE, BusyError, OutOfDateError, Tracee
from markpatch.targets.process.target import ProcessTarget, change_process
from markpatch.tracing.buffers.shared_file import Buffers, Notice
from markpatch.tracing.control import seccomp
from markpatch.tracing.control.attach import Attached, Attacher, detach_ended
from markpatch.tracing.control.matcher import ProbeMatcher
from markpatch.tracing.control.requests import Requests

_LOOK_AROUND = 0.1  # seconds between looks at the family, if they take no time
_SHARE_OF_TIME = 50  # and otherwise this many times as long as one takes
_LEAVING_ROUNDS = 20
_MISSED = "markpatch was stopped or too slow, so a process went on without it; some hits may be lost, and not counted"
_NOTICES = {
    Notice.FILTERED_HIT: "a process has a seccomp filter that may forbid what some of its hits need, so those are "
    "counted as dropped, or have no stack",
    Notice.NOT_FOLLOWED: "a process has a seccomp filter that keeps it from waiting for markpatch, so the libraries "
    "that it opens and the programs that it starts are not traced",
    Notice.NO_RING_FILE: "a process has dropped its privileges and could not get trace buffers of its own, so its "
    "hits are counted as dropped",
    Notice.RING_FILE_KEPT: "a process has dropped its privileges under a seccomp filter that keeps it from unmapping "
    "the trace buffers, so it can still read the events of those that it shares them with",
    Notice.LIMIT_RAISED: "a process has limited its memory; the limit is raised by the size of the trace for now",
}
_UNSEEN_FILTER = "it has got a seccomp filter in a way that markpatch does not see, so its hits now make no system call"


class _Sighting(NamedTuple):
    """What a process's status has shown of the ways in which it can confine itself."""

    filter_count: int
    ids: tuple[str, ...]


class Follower:
    """Its methods may be called from one thread, beside its own."""

    def __init__(
        self,
        buffers: Buffers,
        asking: Requests,
        wishes: ProbeMatcher,
        module_cache: ModuleCache,
        notices: list[str],
    ) -> None:
        self._buffers, self._requests, self._wishes = buffers, asking, wishes
        self._module_cache, self._notices, self._said = module_cache, notices, set[str]()
        self.attacher = Attacher(buffers, wishes, self.notice)
        self.roots: list[int] = []
        self.left_out: set[int] = set()  # with their descendants
        self._programs: dict[int, tuple[str, ...]] = {}  # what each process was running when it was last seen
        self._watches_libraries = False  # as some process cannot tell us of new ones
        self._adopts_orphans = False
        self._busy_since: dict[int, float] = {}  # by ticket
        self._missed = 0
        self._has_met_harsh_filter = False  # one under which no new program can join the trace
        self._sightings: dict[int, _Sighting] = {}  # the last of each process
        self._lock = threading.Lock()
        self._is_leaving = False
        self._thread = threading.Thread(target=self._serve, name="markpatch-follower", daemon=True)

    def notice(self, message: str) -> None:
        """Add to the trace's notices, unless it has this one."""
        if message not in self._said:
            self._said.add(message)
            self._notices.append(message)

    @contextlib.contextmanager
    def paused(self, timeout: float) -> Iterator[bool]:
        """Gives whether the follower is idle for the length of the block. Waiting for that spares it Python's lock."""
        is_idle = self._lock.acquire(timeout=timeout)
        try:
            yield is_idle
        finally:
            if is_idle:
                self._lock.release()

    def attach(self, pid: int, patience: float = PATIENCE) -> Attached:
        """Raises if the process cannot be traced at all."""
        return self._note(pid, change_process(pid, self.attacher.attach, self._module_cache, patience=patience))

    def attach_descendants(self) -> None:
        """One that has joined passes that on, so this ends."""
        tried: set[int] = set()
        while new := [pid for pid in self._family() if pid not in tried and pid not in self._programs]:
            tried.update(new)
            had_joined = all(map(self._has_joined, new))
            for pid in new:
                with self._explaining(pid):
                    if not borrows_memory(pid):
                        self.report(self.attach(pid))
            if had_joined:
                return

    def adopt_orphans(self) -> None:
        """Keep a command's daemons among our descendants, if Yama lets us trace no others. This reaps any child."""
        if yama_scope() == 1 and os.geteuid():
            become_subreaper()
            self._adopts_orphans = True

    def start(self, launch: Launch, check: Callable[[Attached], None]) -> Command:
        """Run a command that records from its first instruction. It never runs if this, or `check`, raises."""
        command = start_held(launch, lambda tracee: check(self._attach_held(tracee)))
        self.roots.append(command.pid)
        return command

    def report(self, attached: Attached) -> None:
        """Name what could not be switched on."""
        for refusal in attached.refusals.values():
            self.notice(refusal)

    def serve(self) -> None:
        """Answer the processes from now on."""
        self._thread.start()

    def _attach_held(self, tracee: Tracee, inherited: Restrictions | None = None) -> Attached:
        with Process(tracee.pid, writable=True, files=self._module_cache.files) as process:
            target = ProcessTarget(process, self._module_cache, stopped=[tracee])
            return self._note(tracee.pid, self.attacher.attach(target, inherited))

    def _note(self, pid: int, attached: Attached) -> Attached:
        self._watches_libraries |= (
            lifecycle_hooks.LIBRARIES not in attached.lifecycle_hooks and len(_code_files(pid)) > 1
        )
        self._programs[pid] = self._key_of(pid)
        self._wishes.recorded |= attached.names
        self._wishes.refused.update(attached.refusals)
        return attached

    def _key_of(self, pid: int) -> tuple[str, ...]:
        key = program_key(pid)
        return (*key, *_code_files(pid)) if key and self._watches_libraries else key

    @contextlib.contextmanager
    def _explaining(self, pid: int, consequence: str = "it is not traced") -> Iterator[None]:
        try:
            yield
        except OutOfDateError:
            pass  # it has ended, or will be seen again
        except (MarkpatchError, OSError) as error:
            if not has_ended(pid):
                self.notice(f"{'; '.join(str(error).splitlines())} ({consequence})")

    def _serve(self) -> None:
        next_look = time.monotonic() + _LOOK_AROUND
        while not self._is_leaving:
            for waiter in self._requests.waiting(max(next_look - time.monotonic(), 0.001)):
                with self._lock:
                    if not self._is_leaving:
                        self._answer(waiter)
            if (started := time.monotonic()) >= next_look:
                family = [*self.roots, *self._family()]
                if self._adopts_orphans:
                    reap_children(but=self.roots)
                next_look = time.monotonic() + max(_LOOK_AROUND, _SHARE_OF_TIME * min(time.monotonic() - started, 0.04))
                self._catch_up(family)
                self._look_for_changes(family)
            self._pass_on_notices()

    def _pass_on_notices(self) -> None:
        for notice in self._buffers.notices():
            self.notice(_NOTICES[notice])

    def _answer(self, waiter: TraceRequestStruct) -> None:
        is_ours = waiter.pid_space == self._buffers.pid_space
        thread = waiter.tid if is_ours else threads_in(waiter.pid_space).get(waiter.tid, 0)
        pid = int(status_of(thread).get("Tgid", 0))
        if pid and pid != os.getpid() and self._has_joined(thread):  # a process can ask only for itself and its like
            if waiter.kind % REQUEST_KINDS == REQUEST_RING_FILE:
                with contextlib.suppress(OSError):  # the process finds its file not ready, and reports what that costs
                    self._buffers.ring_files.adopt(thread, waiter.kind // REQUEST_KINDS)
            elif waiter.kind == REQUEST_MAPPINGS:
                with self._explaining(pid, "its mlockall may fail"), self._agent_of(thread) as agent:
                    if agent:
                        agent.state.set_mappings(_mappings(thread))
            elif waiter.kind == REQUEST_EXEC:
                self._follow_exec(pid, thread, waiter)
            elif not self._follow_libraries(pid, waiter):
                return
        self._requests.answer(waiter)

    def _follow_exec(self, pid: int, thread: int, waiter: TraceRequestStruct) -> None:
        with self._explaining(pid, "the program that it starts is traced only once that can be done"):
            try:
                let_go_on = functools.partial(self._requests.answer, waiter)
                attach = functools.partial(self._attach_new_program, self._restrictions_of(thread))
                cross_exec(pid, thread, let_go_on, attach)
            except PrivilegedError as path:
                self.left_out.add(pid)
                self.notice(f"{path}: it is setuid or setgid, or has file capabilities, so it runs untraced")

    @contextlib.contextmanager
    def _agent_of(self, pid: int) -> Iterator[TracingAgent | None]:
        with Process(pid, writable=True, files=self._module_cache.files) as process:
            yield TracingAgent.find(ProcessTarget(process, self._module_cache))

    def _restrictions_of(self, pid: int) -> Restrictions:
        with self._agent_of(pid) as agent:
            return (agent and agent.state.restrictions()) or Restrictions()

    def _attach_new_program(self, inherited: Restrictions, tracee: Tracee) -> None:
        self._programs[tracee.pid] = self._key_of(tracee.pid)
        self._has_met_harsh_filter |= bool(seccomp.forbidden_among(inherited, seccomp.JOINING_CALLS))
        with self._explaining(tracee.pid):
            self.report(self._attach_held(tracee, inherited))

    def _follow_libraries(self, pid: int, waiter: TraceRequestStruct) -> bool:
        """False to try again after the others: a thread that does not stop may wait for a child that waits for us."""
        with self._explaining(pid, "its new libraries are not traced"):
            try:
                self.report(self.attach(pid, patience=0))
            except BusyError:
                if time.monotonic() - self._busy_since.setdefault(waiter.ticket, time.monotonic()) < PATIENCE:
                    return False
                raise
        self._busy_since.pop(waiter.ticket, None)
        return True

    def _family(self) -> list[int]:
        return descendants([os.getpid()] if self._adopts_orphans else self.roots, without=self.left_out)

    def _catch_up(self, family: list[int]) -> None:
        has_missed, self._missed = self._requests.missed != self._missed, self._requests.missed
        if has_missed:
            self.notice(_MISSED)
        self._programs = {pid: self._programs[pid] for pid in family if pid in self._programs}
        for pid in family:
            key = self._key_of(pid)
            if self._is_leaving or pid in self.left_out or (self._programs.get(pid) == key and not has_missed):
                continue
            self._programs[pid] = key
            with self._lock, self._explaining(pid):
                if not self._has_joined(pid):
                    if self._has_met_harsh_filter or Notice.NOT_FOLLOWED in self._buffers.notices():
                        check_seccomp(pid)  # it may have inherited that filter, whatever the user has vouched for
                    self.report(self.attach(pid))
                    self.notice(f"process {pid}: its exec could not be followed, so any hits before now are lost")
                elif (has_missed or self._watches_libraries) and not borrows_memory(pid):
                    self.report(self.attach(pid))

    def _look_for_changes(self, family: list[int]) -> None:
        """Catch a seccomp filter or a change of user that has passed no landmark."""
        before, self._sightings = self._sightings, {}
        unseen = _Sighting(seccomp.filter_count(status_of(os.getpid())), ())
        for pid in family:
            status, last = status_of(pid), before.get(pid, unseen)
            now = self._sightings[pid] = _Sighting(seccomp.filter_count(status), ids_in(status))
            if now == last or self._is_leaving:
                continue
            mappings = _mappings(pid)
            if not any(map(self._buffers.is_mapped_by, mappings)) or borrows_memory(pid):
                continue
            if now.filter_count > last.filter_count:
                with self._lock, self._explaining(pid, "its seccomp filter may kill it for a hit"):
                    self._allow_for_filters(pid, status)
            if not self._buffers.ring_files.suit(mappings, now.ids):
                with self._lock, self._explaining(pid, "it gets no trace buffers of its own"):
                    if not change_process(pid, self.attacher.separate, self._module_cache):
                        self._sightings[pid] = now._replace(ids=())

    def _allow_for_filters(self, pid: int, status: dict[str, str]) -> None:
        # We could read its maps a moment ago, so a denial means that it is exiting.
        with contextlib.suppress(DeniedError), self._agent_of(pid) as agent:
            known = (agent and agent.state.restrictions()) or Restrictions()
            if agent and known.filter_count < seccomp.filter_count(status):
                forbidden = known.forbidden | seccomp.everything_forbidden(status)
                agent.state.set_restrictions(known._replace(forbidden=forbidden))
                self.notice(f"process {pid}: {_UNSEEN_FILTER}")

    def _has_joined(self, pid: int) -> bool:
        return any(map(self._buffers.is_mapped_by, _mappings(pid)))

    def leave(self) -> None:
        """Put every process back as it was. The buffers must be closed to hits already."""
        self._is_leaving = True
        self._requests.wake()
        if self._thread.is_alive():
            self._thread.join()
        self._pass_on_notices()
        done: set[int] = set()
        # A daemon is nobody's descendant, and a child that is forked meanwhile has what its parent had.
        for round in range(_LEAVING_ROUNDS):
            if not self._buffers.has_recorders():
                return
            candidates = all_processes() if round else [*self.roots, *descendants(self.roots)]
            members = [pid for pid in candidates if pid not in done and pid != os.getpid() and self._has_joined(pid)]
            for pid in (member for member in members if not borrows_memory(member)):
                done.add(pid)
                with self._explaining(pid, "its probes stay patched, and idle, until the next trace"):
                    change_process(pid, detach_ended, self._module_cache)
            if round and not members:
                return
            time.sleep(0.005 * round)


def _mappings(pid: int) -> list[MemoryMapping]:
    try:
        return read_mappings(directory_of(pid))
    except (MarkpatchError, OSError):
        return []


def _code_files(pid: int) -> list[str]:
    return sorted({mapping.path for mapping in _mappings(pid) if mapping.inode and "x" in mapping.permissions})
