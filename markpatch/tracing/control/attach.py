"""The ptrace backend: maps the tracing agent into a process, and patches the probes that match."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from markpatch.classes import dataclass, field
from markpatch.elf.file import ElfFile
from markpatch.errors import MarkpatchError, RefusedError
from markpatch.markers.table import read_table
from markpatch.patching.target import Patch
from markpatch.printf import conversions
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import ProbeKind
from markpatch.probes.tail_calls import ends_at_a_jump, tail_target_keys
from markpatch.progress import working
from markpatch.targets.process import lifecycle_hooks
from markpatch.targets.process.agent.module_tables import unwind_tables
from markpatch.targets.process.agent.state import Restrictions
from markpatch.targets.process.agent.tracing_agent import TracingAgent
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import FileVersion, Module, Process
from markpatch.targets.process.patch_sets import Listeners
from markpatch.targets.process.procfs.family import borrows_memory, privileges_of
from markpatch.targets.process.ptrace.helper import in_helper, started_in_helper
from markpatch.targets.process.ptrace.own_filter import require_ptrace
from markpatch.targets.process.ptrace.tracee import PATIENCE, BusyError, OutOfDateError, Tracee
from markpatch.targets.process.target import ProcessTarget, change_process
from markpatch.targets.process.transaction import Expectation
from markpatch.tracing.buffers.shared_file import Buffers
from markpatch.tracing.control import seccomp
from markpatch.tracing.control.detach import detach_ended, ended_sessions
from markpatch.tracing.control.family import TracedFamily
from markpatch.tracing.control.library_tails import LibraryTails
from markpatch.tracing.control.matcher import FileMatches, ProbeMatcher
from markpatch.tracing.control.memory_limits import check_headroom
from markpatch.tracing.control.notices import Notices
from markpatch.tracing.control.preflight import CheckedCommand
from markpatch.tracing.events.stacks import StackNames, number_of
from markpatch.tracing.query import Query

if TYPE_CHECKING:
    from markpatch.targets.process.ptrace.exec_hold import Command

# This is the agent's function for each kind of lifecycle hook. Every other probe calls "probe_hit".
_HOOK_FUNCTIONS = {
    lifecycle_hooks.LIBRARIES: "libraries_hit",
    lifecycle_hooks.EXEC: "exec_hit",
    lifecycle_hooks.VFORK: "vfork_hit",
    lifecycle_hooks.USER_CHANGE: "user_change_hit",
    lifecycle_hooks.ID_CHANGE: "id_change_hit",
    lifecycle_hooks.SYSTEM_CALL: "system_call_hit",
    lifecycle_hooks.SYSCALL_FUNCTION: "syscall_function_hit",
}
_MOST_TOGETHER = 16  # So many descendants share a helper. Each takes three descriptors meanwhile.
_NOT_TRACED = "it is not traced"
_UNWATCHED = "a seccomp filter or a change of user that is made there is noticed only afterwards"
# This is what the user loses if a kind of lifecycle hook cannot be patched.
_LOSSES = {
    lifecycle_hooks.LIBRARIES: "the libraries that it opens are traced only once they are noticed",
    lifecycle_hooks.EXEC: (
        "the programs that it starts are traced only once they are noticed, and brief ones are missed"
    ),
    lifecycle_hooks.USER_CHANGE: "a change of user is noticed only afterwards",
    lifecycle_hooks.SYSTEM_CALL: _UNWATCHED,
    lifecycle_hooks.SYSCALL_FUNCTION: _UNWATCHED,
}
_TIMED_IN_PART = (
    "has a tail call that cannot be followed, such as one through a pointer; "
    "a call that takes it is timed only up to there"
)


@dataclass
class _Attachment:
    """One attempt to attach to a process: what it works with, and what it has switched on so far."""

    target: ProcessTarget
    agent: TracingAgent
    slot: int  # This is the trace's place among the agent's sessions, and its bit in a marker's `traces`.
    names: set[str] = field(default_factory=set)  # The process will record these.
    refusals: dict[str, str] = field(default_factory=dict)  # These match, and cannot be recorded.
    lifecycle_hooks: set[str] = field(default_factory=set)  # These have been patched.
    changes: list[Callable[[], object]] = field(default_factory=list)  # These are to be made, in order.
    stops_threads: bool = False  # Some of those changes do.

    def carry_out(self) -> None:
        """Make the planned changes to the process. A helper process can do so, as they change nothing else."""
        for change in self.changes:
            change()


@dataclass
class _ModuleOutcome:
    """What has come of planning some probes for a module."""

    keys: list[ProbeKey]
    refusals: dict[str, str]
    names: set[str]
    lifecycle_hooks: set[str]
    evidence: list[Expectation]  # A process has these bytes only while that plan is in place in it.

    def holds_in(self, process: Process, keys: list[ProbeKey]) -> bool:
        """Return whether planning some probes for a process would only come to the same, and change nothing."""
        is_in_place = all(process.read(address, len(data)) == data for address, data in self.evidence)
        return bool(self.evidence) and is_in_place and keys == self.keys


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
        self._query = query
        self._buffers = buffers
        self._matcher = matcher
        self._library_tails = LibraryTails(matcher, module_cache)
        self._family = family
        self._stack_names = stack_names
        self._module_cache = module_cache
        self._notices = notices
        self._outcomes: dict[tuple[FileVersion, int, int], _ModuleOutcome] = {}  # by module, bias and slot
        self.recorded_names: set[str] = set()  # These have been switched on in some process.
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
        self, first: _Attachment, choose: Callable[[], int | None], opened: contextlib.ExitStack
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

    def _note(self, pid: int, attachment: _Attachment, is_root: bool = False) -> None:
        """Take note of an attachment that has been carried out."""
        self._family.note_attached(pid, reports_libraries=lifecycle_hooks.LIBRARIES in attachment.lifecycle_hooks)
        self.recorded_names |= attachment.names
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

    def _try_planning(self, pid: int, opened: contextlib.ExitStack) -> _Attachment | None:
        """Plan for a process, which stays locked for as long as `opened`. Return None if that fails."""
        with contextlib.suppress(MarkpatchError, OSError):
            process = opened.enter_context(Process(pid, writable=True, files=self._module_cache.files))
            return self._plan(ProcessTarget(process, self._module_cache), opened)
        return None

    def separate_ring_file(self, target: ProcessTarget) -> bool:
        """Give a process of this trace a ring file of its own. Return False if that is to be tried again."""
        agent = TracingAgent.find(target)
        if agent is None or (slot := self._slot_in(target, agent)) is None:
            return True
        seccomp.guard_remote_calls(target, agent, seccomp.JOINING_CALLS)
        with contextlib.ExitStack() as opened:
            opened.callback(os.close, rings := self._buffers.ring_files.open_new())
            return agent.change_ring_file(slot, rings)

    def _install(self, target: ProcessTarget, inherited: Restrictions | None = None) -> _Attachment:
        """Plan an attachment, and carry it out. `change_process` may run this more than once."""
        with contextlib.ExitStack() as opened:
            attachment = self._plan(target, opened, inherited)
            if attachment.stops_threads:
                target.in_helper(attachment.carry_out)
            else:
                attachment.carry_out()
        attachment.changes.clear()  # They refer back to it, so their patches would wait for the garbage collector.
        return attachment

    def _plan(
        self, target: ProcessTarget, opened: contextlib.ExitStack, inherited: Restrictions | None = None
    ) -> _Attachment:
        """Match, and plan how the process joins the trace and is patched. `opened` gets the files that this needs."""
        found = self._matcher.match_process(target.process)
        agent = TracingAgent.find_or_add(target)
        if _remove_ended_traces(target, agent):
            found = self._matcher.match_process(target.process)
        joined_slot = self._slot_in(target, agent)
        calls = seccomp.JOINING_CALLS if joined_slot is None else seccomp.PATCHING_CALLS
        seccomp.guard_remote_calls(target, agent, calls, inherited)

        attachment = _Attachment(target, agent, agent.free_slot() if joined_slot is None else joined_slot)
        patches: list[Patch] = []
        modules = target.modules if self._query.functions else []
        for module, matches in self._library_tails.added_to(found, modules, attachment.refusals):
            attachment.refusals.update(matches.refusals)
            self._notices.add_all(matches.notices)
            patches += _plan_markers(attachment, module, matches)
            patches += self._plan_probes(attachment, module, matches)
            self._buffers.ring_files.start_allocating()  # The executable's scan has had the other processor until now.

        has_steps = any(patch.steps for patch in patches)

        def commit() -> None:
            if inherited is None and has_steps:
                seccomp.check_stop(target, seccomp.restrictions_of(agent))
            target.commit(patches)
            agent.state.set_regions(target.regions)

        if joined_slot is None:
            self._plan_joining(attachment, opened, inherited)
        self._supply_errno(attachment, found)
        if self._query.stack:
            self._supply_unwind_tables(attachment)
        attachment.changes.append(commit)
        attachment.stops_threads = has_steps or joined_slot is None
        return attachment

    def _slot_in(self, target: ProcessTarget, agent: TracingAgent) -> int | None:
        """Return the slot of this trace in a process's agent, or None if the process has not joined it."""
        for session in agent.state.sessions():
            mapping = target.process.mapping_at(session.shared)
            if mapping and self._buffers.is_mapped_by(mapping):
                return session.slot
        return None

    def _plan_probes(self, attachment: _Attachment, module: Module, matches: FileMatches) -> list[Patch]:
        """Have the planner place a module's USDT probes, functions and lifecycle hooks, beside those that it has."""
        keys = [*matches.probes, *matches.lifecycle_hooks, *matches.tail_probes]
        if not keys or module.file is None:
            return []
        if self._query.uses_durations:
            describe = functools.partial(self._module_cache.describe, module.file)
            for key in filter(self._is_timed_by_name, matches.probes):
                if ends_at_a_jump(key, describe, [*matches.tail_probes, *matches.awaited_marks]):
                    self._notices.add(f"'{key.function}' {_TIMED_IN_PART}")
        # This follows each dlopen, so a module that has its probes already must cost little.
        place, patches = (module.version, module.bias, attachment.slot), []
        outcome = self._outcomes.get(place)
        if outcome is None or not outcome.holds_in(attachment.target.process, keys):
            patch, outcome = self._plan_anew(attachment, module, module.file, matches)
            self._outcomes[place], patches = outcome, [patch]
        attachment.refusals.update(outcome.refusals)
        attachment.names |= outcome.names
        attachment.lifecycle_hooks |= outcome.lifecycle_hooks
        return patches

    def _plan_anew(
        self, attachment: _Attachment, module: Module, file: ElfFile, matches: FileMatches
    ) -> tuple[Patch, _ModuleOutcome]:
        """Return the patch that adds this trace to the listeners of a module's matches, and what will come of it."""
        asked = [*matches.probes, *matches.lifecycle_hooks, *matches.tail_probes]
        describe = functools.partial(self._module_cache.describe, file)
        keys = asked + tail_target_keys(asked, describe)
        probes, bit = attachment.target.probes_of(module), 1 << attachment.slot
        wanted = probes.listeners | dict.fromkeys(keys, Listeners(bit))
        for key, listeners in probes.listeners.items():
            if wanted[key] is not listeners:
                wanted[key] = listeners._replace(traces=listeners.traces | bit)
        try:
            patch, refusals, notices = probes.plan(wanted, functools.partial(_agent_function, attachment.agent))
            evidence = probes.evidence_of(asked, wanted)
        except RefusedError as error:
            refusals = {key.function or key.name: str(error) for key in keys}
            patch, notices, evidence = Patch(module, []), [], []
        self._notices.add_all(notices)
        for name, why in refusals.items():
            if (kind := lifecycle_hooks.kind_of(name) or "") in _LOSSES:
                self._notices.add(f"{why}; {_LOSSES[kind]}")
        return patch, _ModuleOutcome(
            asked,
            {name: why for name, why in refusals.items() if lifecycle_hooks.kind_of(name) is None},
            {key.name for key in matches.probes if (key.function or key.name) not in refusals},
            {key.name for key in matches.lifecycle_hooks if key.name not in refusals},
            evidence,
        )

    def _is_timed_by_name(self, key: ProbeKey) -> bool:
        """Return whether a probe is the return of a function that was named in full."""
        if key.kind != ProbeKind.FUNCTION_RETURN:
            return False
        return any(selector.pattern == key.function for selector in self._query.functions)

    def _plan_joining(
        self, attachment: _Attachment, opened: contextlib.ExitStack, inherited: Restrictions | None
    ) -> None:
        """Plan for the process to map the agent, the trace's shared file, and the ring file for its privileges."""
        pid, agent = attachment.target.process.pid, attachment.agent
        known = seccomp.restrictions_of(agent, inherited)
        if not any(known.address_space_limit + known.data_limit):  # A raised limit has space for the trace already.
            check_headroom(pid)
        privileges = privileges_of(pid)

        def restrictions() -> Restrictions:
            return seccomp.with_present_filters(pid, seccomp.restrictions_of(agent, inherited))

        def join() -> None:
            if privileges_of(pid) != privileges:
                raise OutOfDateError
            agent.join(attachment.slot, [shared, rings], restrictions, privileges.can_be_dropped)

        opened.callback(os.close, shared := self._buffers.open_for_recorders())
        opened.callback(os.close, rings := self._buffers.ring_files.open_for(privileges))
        # Mapping and joining take milliseconds each, so a running thread gets on with its own work between them.
        target = attachment.target
        if not target.is_stopped and not all(region.is_mapped for region in target.regions):
            attachment.changes.append(target.fill_regions)
        attachment.changes.append(join)

    def _supply_unwind_tables(self, attachment: _Attachment) -> None:
        """Plan to tell the agent how to unwind through each module, and keep the modules to name the frames with."""
        modules = [*attachment.target.modules, *attachment.target.process.vdso_modules()]
        for module in modules:
            self._stack_names.add(module)
        tables = [unwind_tables(module, number_of(module)) for module in modules]
        attachment.changes.append(functools.partial(attachment.agent.state.add_modules, tables))

    def _supply_errno(self, attachment: _Attachment, found: Mapping[Module, FileMatches]) -> None:
        """Plan to tell the agent where errno is, for --show or a %m. The C library is in `found` for its hooks."""
        if "errno" not in self._query.request.values and not any(map(_prints_errno, found.values())):
            return
        for module in found:
            if module.file and (function := lifecycle_hooks.function_named(module.file, "__errno_location")):
                supply = functools.partial(attachment.agent.state.set_errno_function, module.bias + function)
                attachment.changes.append(supply)
                return
        for module in found:
            if module.is_executable and module.file and module.file.interpreter is None:
                self._notices.add(f"{module.path}: it is static and stripped, so errno is not found, and %m shows 0")


def _error_of_carrying_out(attachment: _Attachment) -> Exception | None:
    """Carry out an attachment, and return the error if that fails."""
    try:
        attachment.carry_out()
    except (MarkpatchError, OSError) as error:
        return error
    attachment.target.introduce_stubs()
    return None


def _remove_ended_traces(target: ProcessTarget, agent: TracingAgent) -> bool:
    """Take out what killed traces have left in a process, and return whether there was any."""
    earlier = TracingAgent.of_earlier_releases(target)
    if any(len(old.state.sessions()) > len(ended_sessions(target, old)) for old in earlier):
        raise RefusedError(f"{target.name}: an older markpatch is tracing it; end that trace first")
    if not any(ended_sessions(target, each) or each.state.has_retired_sessions() for each in (*earlier, agent)):
        return False
    detach_ended(target)
    target.process.read_mappings()
    return True


def _plan_markers(attachment: _Attachment, module: Module, matches: FileMatches) -> list[Patch]:
    """Plan the switching of a module's own markers, which have sites and so need no trampolines."""
    if not matches.markers:
        return []
    from markpatch.tracing.control.marker_hooks import MarkerHooks

    names = {marker.name for marker in matches.markers}
    hooks = MarkerHooks(module)
    if all(hooks.is_added(marker, attachment.slot) for marker in matches.markers):  # This spares reading the table.
        attachment.names.update(names)
        return []
    patches = []
    for marker in read_table(module).markers:
        if marker.name not in names:
            continue
        try:
            patches.append(hooks.add(marker, attachment.slot, attachment.agent.functions["marker_hit"]))
            attachment.names.add(marker.name)
        except RefusedError as error:
            attachment.refusals[marker.name] = str(error)
    return patches


def _agent_function(agent: TracingAgent, key: ProbeKey) -> int:
    """Return the address of the agent's function that a probe is to call."""
    kind = lifecycle_hooks.kind_of(key.name) if key.place is None else None
    return agent.functions[_HOOK_FUNCTIONS.get(kind or "", "probe_hit")]


def _prints_errno(matches: FileMatches) -> bool:
    formats = (site.format or "" for marker in matches.markers for site in marker.sites)
    return any(conversion.letter == "m" for format in formats if "m" in format for conversion in conversions(format))
