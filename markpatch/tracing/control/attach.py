"""The ptrace backend: attaches to commands, processes and their descendants, by the plans of attachments.py."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from markpatch.errors import MarkpatchError
from markpatch.progress import working
from markpatch.targets.process import lifecycle_hooks
from markpatch.targets.process.agent.state import Restrictions
from markpatch.targets.process.agent.tracing_agent import TracingAgent
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.family import borrows_memory
from markpatch.targets.process.ptrace.helper import in_helper, started_in_helper
from markpatch.targets.process.ptrace.own_filter import require_ptrace
from markpatch.targets.process.ptrace.tracee import PATIENCE, BusyError, Tracee
from markpatch.targets.process.target import ProcessTarget, change_process
from markpatch.tracing.buffers.shared_file import Buffers
from markpatch.tracing.control import seccomp
from markpatch.tracing.control.attachments import Attachment, AttachmentPlanner
from markpatch.tracing.control.family import TracedFamily
from markpatch.tracing.control.matcher import ProbeMatcher
from markpatch.tracing.control.notices import Notices
from markpatch.tracing.control.preflight import CheckedCommand
from markpatch.tracing.events.event_types import TracedNames
from markpatch.tracing.events.stacks import StackNames
from markpatch.tracing.query import Query

if TYPE_CHECKING:
    from markpatch.targets.process.ptrace.exec_hold import Command

_MOST_TOGETHER = 16  # So many descendants share a helper. Each takes three descriptors meanwhile.
_NOT_TRACED = "it is not traced"


class PtraceBackend:
    """Brings any number of processes into one trace."""

    def __init__(
        self,
        query: Query,
        buffers: Buffers,
        matcher: ProbeMatcher,
        family: TracedFamily,
        stack_names: StackNames,
        module_cache: ModuleCache,
        notices: Notices,
    ) -> None:
        self._buffers = buffers
        self._matcher = matcher
        self._planner = AttachmentPlanner(query, buffers, matcher, stack_names, module_cache, notices)
        self._family = family
        self._module_cache = module_cache
        self._notices = notices
        self.recorded_names = TracedNames()  # These have been switched on in some process.
        self.refused_names: set[str] = set()  # These have matched in some process, and could not be.

    def attach(
        self,
        pid: int,
        *,
        is_root: bool = False,
        held: Tracee | None = None,
        inherited: Restrictions | None = None,
        patience: float = PATIENCE,
    ) -> None:
        """Have a process record all that matches in it. What is in place stays, so this may follow each dlopen.

        It raises if the process cannot be traced at all. A probe that cannot be switched on is only a notice. But if
        `is_root` says that the user gave this pid or command, a probe that is named without wildcards must work.
        `held` is the process's only thread, if we hold that at an exec, and `inherited` are its restrictions from
        before the exec. The ptrace calls themselves are in targets/process/ptrace/tracee.py.
        """
        if held is None:
            attachment = change_process(pid, self._install, self._module_cache, patience=patience, keeps_state=True)
        else:
            with Process(pid, writable=True, files=self._module_cache.files) as process:
                attachment = self._install(ProcessTarget(process, self._module_cache, stopped=[held]), inherited)
            if is_root:  # Its children inherit its patches, so the bytes of those would be kept for nobody.
                self._module_cache.patch_sets.clear()
        self._note(pid, attachment, is_root)

    def attach_with_descendant(self, root: int, choose: Callable[[], int | None]) -> None:
        """Attach to a process that the user has named, and at the same time to the descendant that `choose` gives.

        The descendant is changed only once the root has been. If it fails, it is left for a later try.
        """
        with contextlib.ExitStack() as opened:
            first = self._try_planning(root, opened)
            error = self._carry_out_with_descendant(first, choose, opened) if first and not first.refusals else None
        if isinstance(error, BusyError):  # It has been waited for already.
            raise error
        if first and not first.refusals and error is None:
            self._note(root, first, is_root=True)
        else:
            self.attach(root, is_root=True)

    def _carry_out_with_descendant(
        self, first: Attachment, choose: Callable[[], int | None], opened: contextlib.ExitStack
    ) -> Exception | None:
        """Plan for a descendant, and have a helper each change it and the root. Return the root's error."""
        root, pid = first.target.process.pid, choose()
        second = self._try_planning(pid, opened) if pid and pid > root else None  # every markpatch locks in this order
        if pid is None or second is None:
            return in_helper([root], lambda: _error_of_carrying_out(first))
        has_begun, tell = os.pipe()
        opened.callback(os.close, has_begun)
        with open(tell, "wb", buffering=0) as told:
            first.changes.insert(1, lambda: told.closed or told.write(b"!"))
            root_error = opened.enter_context(started_in_helper([root], lambda: _error_of_carrying_out(first)))

        def follow_root() -> bool:
            return bool(os.read(has_begun, 1)) and _error_of_carrying_out(second) is None

        if opened.enter_context(started_in_helper([pid], follow_root))():
            self._note(pid, second)
        return root_error()

    def _note(self, pid: int, attachment: Attachment, is_root: bool = False) -> None:
        """Take note of an attachment that has been carried out."""
        self._family.note_attached(pid, reports_libraries=lifecycle_hooks.LIBRARIES in attachment.lifecycle_hooks)
        self.recorded_names.add_new(attachment.names)
        self.refused_names.update(attachment.refusals)
        if is_root:
            self._matcher.check_refusals(attachment.refusals, has_others=bool(attachment.names))
            self._family.roots.append(pid)
        self._notices.add_all(attachment.refusals.values())

    def start_command(self, command: CheckedCommand) -> "Command":
        """Start a command, and attach before its first instruction. If that fails, the command never runs."""
        from markpatch.targets.process.launch.command import Launch
        from markpatch.targets.process.launch.libraries import refuse_missing_library
        from markpatch.targets.process.launch.signals import LAUNCHERS_NOTE
        from markpatch.targets.process.ptrace.exec_hold import start_held

        require_ptrace(command.link_map.program.path)
        environment = {name: value for name, value in command.environment.items() if name != LAUNCHERS_NOTE}
        refuse_missing_library(command.link_map, environment)
        launch = Launch(command.executable, tuple(command.arguments), environment, ())

        @working("attaching")  # This ends before the command runs, as that may print to the same terminal.
        def prepare(tracee: Tracee) -> None:
            self.attach(tracee.pid, is_root=True, held=tracee)

        return start_held(launch, prepare)

    def add_descendants(self) -> None:
        """Attach to the descendants of the processes that the user has named.

        The loop ends because a child that is forked after its parent was attached to is traced already.
        """
        family, tried = self._family, set[int]()
        while new := [pid for pid in family.descendants() if pid not in tried and not family.is_known(pid)]:
            tried.update(new)
            had_all_joined = all(map(family.has_joined, new))
            ready = sorted(pid for pid in new if not borrows_memory(pid))  # every markpatch locks them in this order
            for start in range(0, len(ready), _MOST_TOGETHER):
                for pid in self._attach_together(ready[start : start + _MOST_TOGETHER]):
                    with self._notices.on_failure(pid, _NOT_TRACED):
                        self.attach(pid)
            if had_all_joined:
                return

    def _attach_together(self, pids: Sequence[int]) -> list[int]:
        """Plan for several processes, and have one helper stop them in turn. Return those that need another try."""
        with contextlib.ExitStack() as opened:
            planned = {pid: attachment for pid in pids if (attachment := self._try_planning(pid, opened))}
            errors = in_helper(list(planned), lambda: list(map(_error_of_carrying_out, planned.values())))
        again = [pid for pid in pids if pid not in planned]
        for (pid, attachment), error in zip(planned.items(), errors, strict=True):
            if error is None:
                self._note(pid, attachment)
            elif isinstance(error, BusyError):  # it has been waited for already
                with self._notices.on_failure(pid, _NOT_TRACED):
                    raise error
            else:
                again.append(pid)
        return again

    def _try_planning(self, pid: int, opened: contextlib.ExitStack) -> Attachment | None:
        """Plan for a process, which stays locked for as long as `opened`. Return None if that fails."""
        with contextlib.suppress(MarkpatchError, OSError):
            process = opened.enter_context(Process(pid, writable=True, files=self._module_cache.files))
            return self._planner.plan(ProcessTarget(process, self._module_cache), opened)
        return None

    def separate_ring_file(self, target: ProcessTarget) -> bool:
        """Give a process of this trace a ring file of its own. Return False if that is to be tried again."""
        agent = TracingAgent.find(target)
        if agent is None or (slot := self._planner.slot_in(target, agent)) is None:
            return True
        seccomp.guard_remote_calls(target, agent, seccomp.JOINING_CALLS)
        with contextlib.ExitStack() as opened:
            opened.callback(os.close, rings := self._buffers.ring_files.open_new())
            return agent.change_ring_file(slot, rings)

    def _install(self, target: ProcessTarget, inherited: Restrictions | None = None) -> Attachment:
        """Plan an attachment, and carry it out. `change_process` may run this more than once."""
        with contextlib.ExitStack() as opened:
            attachment = self._planner.plan(target, opened, inherited)
            if attachment.stops_threads:
                target.in_helper(attachment.carry_out)
            else:
                attachment.carry_out()
        attachment.changes.clear()  # They refer back to it, so their patches would wait for the garbage collector.
        return attachment


def _error_of_carrying_out(attachment: Attachment) -> Exception | None:
    """Carry out an attachment, and return the error if that fails."""
    try:
        attachment.carry_out()
    except (MarkpatchError, OSError) as error:
        return error
    attachment.target.introduce_stubs()
    return None
