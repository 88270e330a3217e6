"""Plans how one process joins a trace: the tracing agent that it maps, and the probes that are patched in it."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping

from markpatch.classes import dataclass, field
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.markers.table import read_table
from markpatch.patching.target import Patch
from markpatch.printf import conversions
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import ProbeKind
from markpatch.probes.tail_calls import ends_at_a_jump, tail_target_keys
from markpatch.targets.process import lifecycle_hooks
from markpatch.targets.process.agent.module_tables import unwind_tables
from markpatch.targets.process.agent.state import Restrictions
from markpatch.targets.process.agent.tracing_agent import TracingAgent
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import Module, Process
from markpatch.targets.process.open_files import FileVersion
from markpatch.targets.process.patch_sets import Listeners
from markpatch.targets.process.procfs.family import privileges_of
from markpatch.targets.process.ptrace.tracee import OutOfDateError
from markpatch.targets.process.target import ProcessTarget
from markpatch.targets.process.transaction import Expectation
from markpatch.tracing.buffers.shared_file import Buffers
from markpatch.tracing.control import seccomp
from markpatch.tracing.control.detach import detach_ended, ended_sessions
from markpatch.tracing.control.library_tails import LibraryTails
from markpatch.tracing.control.matcher import FileMatches, ProbeMatcher
from markpatch.tracing.control.memory_limits import check_headroom
from markpatch.tracing.control.notices import Notices
from markpatch.tracing.events.stacks import StackNames, number_of
from markpatch.tracing.query import Query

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
_MOST_BIASES = 32  # Each run of a program loads a module elsewhere, so only so many outcomes are kept for it.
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
class Attachment:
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


class AttachmentPlanner:
    """Plans the attachments of one trace."""

    def __init__(
        self,
        query: Query,
        buffers: Buffers,
        matcher: ProbeMatcher,
        stack_names: StackNames,
        module_cache: ModuleCache,
        notices: Notices,
    ) -> None:
        self._query = query
        self._buffers = buffers
        self._matcher = matcher
        self._library_tails = LibraryTails(matcher, module_cache)
        self._stack_names = stack_names
        self._module_cache = module_cache
        self._notices = notices
        self._outcomes: dict[tuple[FileVersion, int], dict[int, _ModuleOutcome]] = {}  # by module and slot, then bias

    def plan(
        self, target: ProcessTarget, opened: contextlib.ExitStack, inherited: Restrictions | None = None
    ) -> Attachment:
        """Match, and plan how the process joins the trace and is patched. `opened` gets the files that this needs."""
        found = self._matcher.match_process(target.process)
        agent = TracingAgent.find_or_add(target)
        if _remove_ended_traces(target, agent):
            found = self._matcher.match_process(target.process)
        joined_slot = self.slot_in(target, agent)
        calls = seccomp.JOINING_CALLS if joined_slot is None else seccomp.PATCHING_CALLS
        seccomp.guard_remote_calls(target, agent, calls, inherited)

        attachment = Attachment(target, agent, agent.free_slot() if joined_slot is None else joined_slot)
        patches: list[Patch] = []
        modules = target.modules if self._query.functions else []
        files = self._module_cache.files_as_patched([*found, *modules])
        for module, matches in self._library_tails.added_to(found, modules, files, attachment.refusals):
            attachment.refusals.update(matches.refusals)
            self._notices.add_all(matches.notices)
            patches += _plan_markers(attachment, module, matches)
            patches += self._plan_probes(attachment, module, files.get(module), matches)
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

    def slot_in(self, target: ProcessTarget, agent: TracingAgent) -> int | None:
        """Return the slot of this trace in a process's agent, or None if the process has not joined it."""
        for session in agent.state.sessions():
            mapping = target.process.mapping_at(session.shared)
            if mapping and self._buffers.is_mapped_by(mapping):
                return session.slot
        return None

    def _plan_probes(
        self, attachment: Attachment, module: Module, file: ElfFile | None, matches: FileMatches
    ) -> list[Patch]:
        """Have the planner place a module's USDT probes, functions and lifecycle hooks, beside those that it has."""
        keys = [*matches.probes, *matches.lifecycle_hooks, *matches.tail_probes]
        if not keys or file is None:
            return []
        if self._query.uses_durations:
            describe = functools.partial(self._module_cache.describe, file)
            for key in filter(self._is_timed_by_name, matches.probes):
                if ends_at_a_jump(key, describe, [*matches.tail_probes, *matches.awaited_marks]):
                    self._notices.add(f"'{key.function}' {_TIMED_IN_PART}")
        # This follows each dlopen, so a module that has its probes already must cost little.
        by_bias, patches = self._outcomes.setdefault((module.version, attachment.slot), {}), []
        outcome = by_bias.pop(module.bias, None)
        if outcome is None or not outcome.holds_in(attachment.target.process, keys):
            patch, outcome = self._plan_anew(attachment, module, file, matches)
            patches = [patch]
        by_bias[module.bias] = outcome
        if len(by_bias) > _MOST_BIASES:
            del by_bias[next(iter(by_bias))]  # This one has gone unused for longest.
        attachment.refusals.update(outcome.refusals)
        attachment.names |= outcome.names
        attachment.lifecycle_hooks |= outcome.lifecycle_hooks
        return patches

    def _plan_anew(
        self, attachment: Attachment, module: Module, file: ElfFile, matches: FileMatches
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
            {key.name for key in matches.probes if not refusals or (key.function or key.name) not in refusals},
            {key.name for key in matches.lifecycle_hooks if key.name not in refusals},
            evidence,
        )

    def _is_timed_by_name(self, key: ProbeKey) -> bool:
        """Return whether a probe is the return of a function that was named in full."""
        if key.kind != ProbeKind.FUNCTION_RETURN:
            return False
        return any(selector.pattern == key.function for selector in self._query.functions)

    def _plan_joining(
        self, attachment: Attachment, opened: contextlib.ExitStack, inherited: Restrictions | None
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

    def _supply_unwind_tables(self, attachment: Attachment) -> None:
        """Plan to tell the agent how to unwind through each module, and keep the modules to name the frames with."""
        modules = [*attachment.target.modules, *attachment.target.process.vdso_modules()]
        for module in modules:
            self._stack_names.add(module)
        tables = [unwind_tables(module, number_of(module)) for module in modules]
        if any(region.holds_patch for region in attachment.target.regions):
            from markpatch.tracing.control.patch_stacks import patch_tables

            tables += patch_tables(attachment.target, self._stack_names)
        attachment.changes.append(functools.partial(attachment.agent.state.add_modules, tables))

    def _supply_errno(self, attachment: Attachment, found: Mapping[Module, FileMatches]) -> None:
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


def _plan_markers(attachment: Attachment, module: Module, matches: FileMatches) -> list[Patch]:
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
    if key.place is not None:
        return agent.functions["probe_hit"]
    return agent.functions[_HOOK_FUNCTIONS.get(lifecycle_hooks.kind_of(key.name) or "", "probe_hit")]


def _prints_errno(matches: FileMatches) -> bool:
    formats = (site.format or "" for marker in matches.markers for site in marker.sites)
    return any(conversion.letter == "m" for format in formats if "m" in format for conversion in conversions(format))
