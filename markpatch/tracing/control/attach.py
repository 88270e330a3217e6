"""Brings one process into a trace, keeps it so as its libraries change, and takes it out again."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from markpatch.errors import BadFileError, RefusedError
from markpatch.markers import EMULATOR, find_markers, is_emulator
from markpatch.markers.runtimes import why_runtime_is_outdated
from markpatch.markers.table import read_table
from markpatch.model import Marker
from markpatch.patching.target import Patch
from markpatch.printf import conversions
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import ProbeKind
from markpatch.probes.tail_calls import ends_at_a_jump, tail_target_keys
from markpatch.targets.process import lifecycle_hooks
from markpatch.targets.process.agent.module_tables import unwind_tables
from markpatch.targets.process.agent.state import AgentSession, Restrictions
from markpatch.targets.process.agent.tracing_agent import TracingAgent
from markpatch.targets.process.modules import FileVersion, Module
from markpatch.targets.process.patch_sets import Listeners
from markpatch.targets.process.procfs.family import privileges_of
from markpatch.targets.process.target import ProcessTarget
from markpatch.tracing.buffers.shared_file import Buffers, is_over
from markpatch.tracing.control import seccomp
from markpatch.tracing.control.marker_hooks import MarkerHooks
from markpatch.tracing.control.matcher import FileMatches, ProbeMatcher
from markpatch.tracing.control.memory_limits import check_headroom
from markpatch.tracing.events.stacks import number_of

_HOOKS = {
    lifecycle_hooks.LIBRARIES: "libraries_hit",
    lifecycle_hooks.EXEC: "exec_hit",
    lifecycle_hooks.VFORK: "vfork_hit",
    lifecycle_hooks.USER_CHANGE: "user_change_hit",
    lifecycle_hooks.ID_CHANGE: "id_change_hit",
    lifecycle_hooks.SYSTEM_CALL: "system_call_hit",
    lifecycle_hooks.SYSCALL_FUNCTION: "syscall_function_hit",
}
_UNWATCHED = "a seccomp filter or a change of user that is made there is noticed only afterwards"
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
    "has a tail call through a pointer or into another file; a call that takes it is timed only up to there"
)


class _FileSurvey(NamedTuple):
    """What a file has, for any process that loads it."""

    has_markers: bool  # of markpatch.h
    runtime_refusal: str | None  # why no marker can be traced in a process that has this file
    lifecycle_hooks: list[ProbeKey]
    wishes: Callable[[bool], FileMatches]  # given `needs_colon`

    @property
    def matters(self) -> bool:
        return bool(self.lifecycle_hooks) or any(self.wishes(False))


class Attached(NamedTuple):
    """The result for one process."""

    names: set[str]  # those that it records
    refusals: dict[str, str]  # by name
    lifecycle_hooks: set[str]  # those at which it will tell us


class Attacher:
    """For one trace, and any number of processes."""

    def __init__(self, buffers: Buffers, wishes: ProbeMatcher, notice: Callable[[str], None]) -> None:
        self._buffers, self._wishes, self._notice = buffers, wishes, notice
        self._surveys: dict[FileVersion, _FileSurvey] = {}

    def wishes_of(self, target: ProcessTarget) -> dict[Module, FileMatches]:
        """For each module that matters to the trace. This only reads."""
        versions: list[FileVersion] = []

        def may_matter(version: FileVersion) -> bool:
            versions.append(version)
            return self._wishes.needs_resident or version not in self._surveys or self._surveys[version].matters

        modules = [it for it in target.process.modules(may_matter) if it.architecture is target.process.architecture]
        functions = self._functions_of(modules)  # first, as this may bring a debug file's symbols
        for module in modules:
            if module.version not in self._surveys:
                self._surveys[module.version] = self._survey(target, module)
        surveys = [self._surveys[version] for version in versions if version in self._surveys]
        needs_colon = any(survey.has_markers for survey in surveys)
        found = {
            it: self._surveys[it.version].wishes(needs_colon) for it in modules if self._surveys[it.version].matters
        }
        for module, keys in functions.items():
            wishes = self._surveys[module.version].wishes(needs_colon)
            found[module] = wishes._replace(probes=[*wishes.probes, *keys])
        for survey in surveys:
            if survey.runtime_refusal and any(matches.markers for matches in found.values()):
                raise RefusedError(survey.runtime_refusal)
        return found

    def _functions_of(self, modules: list[Module]) -> dict[Module, list[ProbeKey]]:
        if not self._wishes.functions.selectors:
            return {}
        for module in modules:
            if module.file is None:
                self._notice(f"{module.path}: its file cannot be opened any more, so its functions are not seen")
        executable = next((module.file for module in modules if module.is_executable), None)
        libraries = [module.file for module in modules if module.file and not module.is_executable]
        keys = self._wishes.functions.keys(executable, libraries)
        return {module: keys[module.file] for module in modules if module.file in keys}

    def _survey(self, target: ProcessTarget, module: Module) -> _FileSurvey:
        markers: list[Marker] = []
        keys = []
        try:
            markers = target.module_cache.markers(module.file) if module.file else find_markers(module)
            points = target.module_cache.points(module.file) if module.file else {}
            keys = [ProbeKey(ProbeKind.HOOK, name) for name in points if lifecycle_hooks.kind_of(name)]
        except BadFileError as error:
            self._notice(f"{error}; it is not traced")
        if module.file is None and any(":" in pattern for pattern in self._wishes.patterns):
            self._notice(f"{module.path}: its file cannot be opened any more, so any USDT probes in it are not seen")
        if module.is_executable and is_emulator(module.path):
            self._notice(f"{module.path}: {EMULATOR}")
        if module.file and lifecycle_hooks.has_own_exec(module.file):
            self._notice(f"{module.path}: Go does without the C library's exec; {_LOSSES[lifecycle_hooks.EXEC]}")
        wishes = functools.cache(functools.partial(self._wishes.of_file, module.path, markers, module.pointer_size))
        return _FileSurvey(any(it.layout != "usdt" for it in markers), why_runtime_is_outdated(module), keys, wishes)

    def attach(self, target: ProcessTarget, inherited: Restrictions | None = None) -> Attached:
        """Whatever is in place already stays as it is. `inherited` is from before an exec."""
        found = self.wishes_of(target)
        earlier = TracingAgent.of_earlier_releases(target)
        if any(len(it.state.sessions()) > len(_ended_sessions(target, it)) for it in earlier):
            raise RefusedError(f"{target.name}: an older markpatch is tracing it; end that trace first")
        agent = TracingAgent.find_or_add(target)
        if any(_ended_sessions(target, it) or it.state.has_retired_sessions() for it in (*earlier, agent)):
            detach_ended(target)
            target.process.read_mappings()
            found = self.wishes_of(target)
        own = self._slot_in(target, agent)
        known = functools.partial(_restrictions, agent, inherited)
        calls = seccomp.JOINING_CALLS if own is None else seccomp.PATCHING_CALLS
        target.check_remote_calls = lambda: seccomp.check_calls(target, known(), calls)
        slot = agent.free_slot() if own is None else own
        attached = Attached(set(), {}, set())
        patches: list[Patch] = []
        for module, wishes in found.items():
            attached.refusals.update(wishes.refusals)
            for notice in wishes.notices:
                self._notice(notice)
            patches += self._hook_markers(module, wishes, slot, agent, attached)
            patches += self._patch_probes(target, module, wishes, slot, agent, attached)
        if own is None:
            self._join(target, agent, slot, known)
        self._tell_of_errno(agent, found)
        if self._wishes.wants_stacks:
            self._tell_of_modules(target, agent)
        if inherited is None and any(patch.steps for patch in patches):
            seccomp.check_stop(target, known())
        target.commit(patches)
        agent.state.set_regions(target.rooms)
        return attached

    def _join(self, target: ProcessTarget, agent: TracingAgent, slot: int, known: Callable[[], Restrictions]) -> None:
        pid = target.process.pid
        if not any(known().address_space_limit + known().data_limit):
            check_headroom(pid)
        privileges = privileges_of(pid)
        with contextlib.ExitStack() as opened:
            opened.callback(os.close, shared := self._buffers.open_for_recorders())
            opened.callback(os.close, rings := self._buffers.ring_files.open_for(privileges))
            agent.join(
                slot, [shared, rings], lambda: seccomp.with_present_filters(pid, known()), privileges.can_be_dropped
            )

    def separate(self, target: ProcessTarget) -> bool:
        """Give a process of this trace a ring file of its own. False if that is to be tried again."""
        agent = TracingAgent.find(target)
        if agent is None or (slot := self._slot_in(target, agent)) is None:
            return True
        known = functools.partial(_restrictions, agent)
        target.check_remote_calls = lambda: seccomp.check_calls(target, known(), seccomp.JOINING_CALLS)
        with contextlib.ExitStack() as opened:
            opened.callback(os.close, rings := self._buffers.ring_files.open_new())
            return agent.change_ring_file(slot, rings)

    def _lifecycle_hooks(self, module: Module) -> list[ProbeKey]:
        return self._surveys[module.version].lifecycle_hooks

    def _slot_in(self, target: ProcessTarget, agent: TracingAgent) -> int | None:
        for session in agent.state.sessions():
            mapping = target.process.mapping_at(session.shared)
            if mapping and self._buffers.is_mapped_by(mapping):
                return session.slot
        return None

    def _hook_markers(
        self, module: Module, wishes: FileMatches, slot: int, agent: TracingAgent, attached: Attached
    ) -> list[Patch]:
        names, hooks, patches = {marker.name for marker in wishes.markers}, MarkerHooks(module), []
        if all(hooks.is_added(marker, slot) for marker in wishes.markers):  # which is far quicker than the table
            attached.names.update(names)
            return []
        for marker in read_table(module).markers:
            try:
                if marker.name in names:
                    patches.append(hooks.add(marker, slot, agent.functions["marker_hit"]))
                    attached.names.add(marker.name)
            except RefusedError as error:
                attached.refusals[marker.name] = str(error)
        return patches

    def _patch_probes(
        self,
        target: ProcessTarget,
        module: Module,
        wishes: FileMatches,
        slot: int,
        agent: TracingAgent,
        attached: Attached,
    ) -> list[Patch]:
        keys = [*wishes.probes, *self._lifecycle_hooks(module)]
        if not keys or module.file is None:
            return []
        describe = functools.partial(target.module_cache.describe, module.file)
        keys += tail_target_keys(keys, describe)
        for key in wishes.probes:
            if self._wishes.times(key) and ends_at_a_jump(key, describe):
                self._notice(f"'{key.function}' {_TIMED_IN_PART}")
        probes = target.probes_of(module)
        wanted = dict(probes.listeners)
        for key in keys:
            listeners = wanted.get(key, Listeners())
            wanted[key] = listeners._replace(traces=listeners.traces | 1 << slot)
        try:
            patch, refusals, notices = probes.plan(wanted, functools.partial(_hook_for, agent))
        except RefusedError as error:
            patch, refusals, notices = Patch(module, []), {key.function or key.name: str(error) for key in keys}, []
        for notice in notices:
            self._notice(notice)
        for name, why in refusals.items():
            if (kind := lifecycle_hooks.kind_of(name)) is None:
                attached.refusals[name] = why
            elif kind in _LOSSES:
                self._notice(f"{why}; {_LOSSES[kind]}")
        attached.names.update(key.name for key in wishes.probes if (key.function or key.name) not in refusals)
        attached.lifecycle_hooks.update(key.name for key in self._lifecycle_hooks(module) if key.name not in refusals)
        return [patch]

    def _tell_of_modules(self, target: ProcessTarget, agent: TracingAgent) -> None:
        modules = [*target.modules, *target.process.kernel_modules()]
        for module in modules:
            self._wishes.stacks.add(module)
        agent.state.add_modules(unwind_tables(module, number_of(module)) for module in modules)

    def _tell_of_errno(self, agent: TracingAgent, found: dict[Module, FileMatches]) -> None:
        """Only %m needs it. The C library is among the modules, for its landmarks."""
        formats = (site.format or "" for wishes in found.values() for it in wishes.markers for site in it.sites)
        if not any(
            conversion.letter == "m" for format in formats if "m" in format for conversion in conversions(format)
        ):
            return
        for module in found:
            if module.file and (function := lifecycle_hooks.function_named(module.file, "__errno_location")):
                agent.state.set_errno_function(module.bias + function)
                return
        for module in found:
            if module.is_executable and module.file and module.file.interpreter is None:
                self._notice(f"{module.path}: it is static and stripped, so errno is not found, and %m shows 0")


def _restrictions(agent: TracingAgent | None, inherited: Restrictions | None = None) -> Restrictions:
    return (agent and agent.state.restrictions()) or inherited or Restrictions()


def _hook_for(agent: TracingAgent, name: str) -> int:
    return agent.functions[_HOOKS.get(lifecycle_hooks.kind_of(name) or "", "probe_hit")]


def _ended_sessions(target: ProcessTarget, agent: TracingAgent) -> list[AgentSession]:
    return [session for session in agent.state.sessions() if is_over(target.process.read, session.shared)]


def detach_ended(target: ProcessTarget) -> None:
    """Take out all that is there for traces that are over, whosever they were."""
    current, check = TracingAgent.find(target), target.check_remote_calls
    known = functools.partial(_restrictions, current)
    target.check_remote_calls = lambda: seccomp.check_calls(target, known(), seccomp.LEAVING_CALLS)
    try:
        for agent in filter(None, [*TracingAgent.of_earlier_releases(target), current]):
            _detach_from(target, agent, known())
    finally:
        target.check_remote_calls = check


def _detach_from(target: ProcessTarget, agent: TracingAgent, known: Restrictions) -> None:
    ended = _ended_sessions(target, agent)
    slots = sum(1 << session.slot for session in ended)
    patches: list[Patch] = []
    for module in target.process.modules() if ended else ():
        try:
            hooks = MarkerHooks(module)
            patches += [hooks.remove(marker, slots) for marker in read_table(module).markers]
        except BadFileError:
            continue  # then it was never hooked
        probes = target.probes_of(module)
        wanted = {key: it._replace(traces=it.traces & ~slots) for key, it in probes.listeners.items()}
        patches.append(probes.plan(wanted).patch)
    if any(patch.steps for patch in patches):
        seccomp.check_stop(target, known)
    target.commit(patches)
    if ended or agent.state.has_retired_sessions():
        agent.leave(ended)
