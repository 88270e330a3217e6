"""What `patch` and `revert` do for running processes and their descendants."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Sequence

from markpatch.api.common.process_switches import remove_ended_traces
from markpatch.classes import NamedTuple
from markpatch.elf.patch_records import patch_records
from markpatch.errors import BadFileError, MarkpatchError, RefusedError
from markpatch.model import NamedPatch, Outcome
from markpatch.patching.named_patch import PatchRequest, outcome_of
from markpatch.targets.file.reverting import no_such_patch
from markpatch.targets.process.live_patches.module_choice import matching_modules
from markpatch.targets.process.live_patches.records import LivePart, read_parts
from markpatch.targets.process.live_patches.switching import plan_revert
from markpatch.targets.process.live_patches.target import AbsentError, AlreadyPatchedError, patch_process
from markpatch.targets.process.live_patches.vacancy import vacate_reverted
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.family import borrows_memory, descendants
from markpatch.targets.process.procfs.maps import is_ending, status_of
from markpatch.targets.process.ptrace.tracee import OutOfDateError
from markpatch.targets.process.target import ProcessTarget

_TRIES = 5
_BETWEEN_TRIES = 0.02  # seconds

# Changes one process. If its second argument is true, it only refuses what it would refuse.
_Job = Callable[[ProcessTarget, bool], Outcome]


class LiveOptions(NamedTuple):
    """Which processes to change, and how."""

    pids: Sequence[int]
    children: bool
    module: str | None
    waits: bool
    dry_run: bool
    despite_seccomp: bool


def process_ids(path: object, pid: int | Iterable[int] | None, has_destination: bool) -> list[int]:
    """Return the processes that some ids stand for. Raises MarkpatchError if the caller has also named a file."""
    pids = [pid] if isinstance(pid, int) else list(pid or ())
    if path is not None or not pids:
        raise MarkpatchError("give either a file, or `pid` and the options that go with that")
    if has_destination:
        raise MarkpatchError("--pid changes a process's memory, and takes neither -o nor --in-place")
    return list(dict.fromkeys(int(status_of(each).get("Tgid", each)) for each in pids))


def patch_processes(request: PatchRequest, options: LiveOptions) -> Outcome:
    """Put a patch in some processes. If one refuses it after others have taken it, it is taken out of those again."""

    def job(target: ProcessTarget, only_checks: bool) -> Outcome:
        parts, committed = patch_process(target, request, options.module, options.waits, only_checks)
        return outcome_of(request.name, parts, committed)

    undo = functools.partial(_revert, request.name, options._replace(module=None))
    return _FamilyChange(options, job, undo).run()


def revert_processes(name: str, options: LiveOptions) -> Outcome:
    """Take a patch out of some processes. If one refuses after the check of all, the others still lose the patch."""
    return _FamilyChange(options, functools.partial(_revert, name, options), None).run()


def _revert(name: str, options: LiveOptions, target: ProcessTarget, only_checks: bool) -> Outcome:
    in_place = [part for part in read_parts(target.process, target.modules, target.regions) if part.is_in_place]
    parts = [part for part in in_place if part.record.name == name]
    if not parts:
        if not options.dry_run and not only_checks and target.regions:
            target.release_unwinders()  # A revert that was killed may have left their hooks.
        raise AbsentError(_why_not_revertible(name, target, in_place))
    allowed = matching_modules(target.name, target.modules, options.module)
    if not any(part.module in allowed for part in parts):
        raise AbsentError(f"{target.name}: its patch '{name}' is in no module that matches '{options.module}'")
    switch, notices = plan_revert(target, parts, options.waits)
    summary = NamedPatch(name, tuple(place for part in parts for place in part.record.places))
    outcome = Outcome((), tuple(switch.edits()), tuple(notices), patch=summary)

    def take_out() -> None:
        switch.commit()
        with contextlib.suppress(RefusedError, BadFileError):  # The patch is out, and the hooks do no harm.
            if vacate_reverted(target.process, target.call_resumer):
                ProcessTarget(target.process, target.module_cache).release_unwinders()

    if only_checks:
        switch.check_threads()
    elif not options.dry_run:
        target.in_helper(take_out)
    return outcome


def _why_not_revertible(name: str, target: ProcessTarget, in_place: Sequence[LivePart]) -> str:
    for module in target.modules:
        if module.file and any(record.name == name for record in patch_records(module.file)):
            return f"{target.name}: its patch '{name}' is in the file {module.path}; revert it there, and restart"
    return str(no_such_patch(target.name, name, [part.record.name for part in in_place]))


class _FamilyChange:
    """Makes one change to several processes: to all of them or to none, as far as that can be done."""

    def __init__(self, options: LiveOptions, job: _Job, undo: _Job | None) -> None:
        self._options, self._job, self._undo = options, job, undo
        self._cache = ModuleCache(options.despite_seccomp)
        self._done: dict[int, Outcome] = {}
        self._passed_over: list[MarkpatchError] = []  # for each process that has nothing to change, why
        self._failures: list[str] = []

    def run(self) -> Outcome:
        """Check all the processes, and then change each in turn. Raises MarkpatchError."""
        members = self._members()
        if len(members) == 1:
            self._done[members[0]] = self._in_process(members[0], self._job)
        else:
            willing = [pid for pid in members if self._try(pid, only_checks=not self._options.dry_run)]
            if self._failures:
                raise RefusedError(*self._failures, "no process was changed")
            if not willing:
                raise self._passed_over[0] if self._passed_over else OutOfDateError()
            if not self._options.dry_run:
                self._change(willing)
        if self._options.children and not self._options.dry_run:
            self._change_newcomers(set(members))
        if self._failures:
            self._report_failure()
        notices = [notice for outcome in self._done.values() for notice in outcome.notices]
        notices += (f"left as it is: {error.lines()[0]}" for error in self._passed_over)
        edits = tuple(edit for outcome in self._done.values() for edit in outcome.edits)
        patch = next((outcome.patch for outcome in self._done.values()), None)
        return Outcome((), edits, tuple(dict.fromkeys(notices)), processes=tuple(self._done), patch=patch)

    def _members(self) -> list[int]:
        pids = self._options.pids
        found = descendants(pids) if self._options.children else []
        return list(dict.fromkeys([*pids, *(pid for pid in found if not borrows_memory(pid))]))

    def _change(self, pids: Iterable[int]) -> None:
        for pid in pids:
            if not (self._failures and self._undo):
                self._try(pid, only_checks=False)

    def _change_newcomers(self, seen: set[int]) -> None:
        """Change the children that were forked meanwhile. Those that were forked after the change have it already."""
        while not self._failures and (new := [pid for pid in self._members() if pid not in seen]):
            seen.update(new)
            done, passed_over = len(self._done), len(self._passed_over)
            self._change(new)
            del self._passed_over[passed_over:]
            if len(self._done) == done:
                return

    def _try(self, pid: int, only_checks: bool) -> bool:
        """Run the job for one process, take note of what comes of it, and return whether it has succeeded."""
        try:
            outcome = self._in_process(pid, self._job, only_checks)
        except MarkpatchError as error:
            if isinstance(error, AlreadyPatchedError) or (isinstance(error, AbsentError) and self._options.children):
                self._passed_over.append(error)
            elif pid in self._options.pids or not is_ending(pid):
                self._failures += (it if f"process {pid}" in it else f"process {pid}: {it}" for it in error.lines())
            return False
        if not only_checks:
            self._done[pid] = outcome
        return True

    def _report_failure(self) -> None:
        """Undo what can be undone, and raise the error that says what has become of each process."""
        lines = list(self._failures)
        for pid in self._done:
            if self._undo is None:
                lines.append(f"process {pid}: the patch has been taken out")
                continue
            try:
                self._in_process(pid, self._undo)
                lines.append(f"process {pid}: the patch was in for a moment, and has been taken out again")
            except MarkpatchError as error:
                lines += [*error.lines(), f"process {pid}: the patch is still in it"]
        raise RefusedError(*lines)

    def _in_process(self, pid: int, job: _Job, only_checks: bool = False) -> Outcome:
        """Run a job, and run it again if the process changes meanwhile. It is never stopped for the planning."""
        dry_run, tries_left = self._options.dry_run, _TRIES
        while True:
            tries_left -= 1
            try:
                with Process(pid, not dry_run, self._cache.files) as process:
                    if not dry_run:
                        remove_ended_traces(ProcessTarget(process, self._cache))
                        process.read_mappings()
                    target = ProcessTarget(process, self._cache, dry_run=dry_run)
                    try:
                        return job(target, only_checks)
                    finally:
                        target.introduce_stubs()
            except (OutOfDateError, BadFileError):  # A library looks damaged while it is being mapped.
                if not tries_left:
                    raise
                time.sleep(_BETWEEN_TRIES)
