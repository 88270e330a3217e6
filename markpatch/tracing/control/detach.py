"""Takes traces that are over out of processes, and puts their code back as it was."""

import functools
import os
import time
from collections.abc import Sequence

from markpatch.errors import BadFileError
from markpatch.markers.table import read_table
from markpatch.patching.target import Patch
from markpatch.targets.process.agent.state import AgentSession, Restrictions
from markpatch.targets.process.agent.tracing_agent import TracingAgent
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.procfs.family import all_processes, borrows_memory, descendants
from markpatch.targets.process.ptrace.helper import in_helper
from markpatch.targets.process.target import ProcessTarget, change_process
from markpatch.tracing.buffers.shared_file import Buffers, is_over
from markpatch.tracing.control import seccomp
from markpatch.tracing.control.family import TracedFamily
from markpatch.tracing.control.notices import Notices

_MOST_ROUNDS = 20


def detach_all(family: TracedFamily, buffers: Buffers, module_cache: ModuleCache, notices: Notices) -> None:
    """Detach from every process that has joined a trace. The buffers must have stopped recording already.

    The first round visits the roots and their descendants. Later ones search all processes, since a daemon is no
    longer a descendant, and a child that is forked meanwhile inherits its parent's probes.
    """
    done = {os.getpid()}
    for round in range(_MOST_ROUNDS):
        if not buffers.has_recorders():
            return
        candidates = all_processes() if round else [*family.roots, *descendants(family.roots)]
        members = [pid for pid in candidates if pid not in done and family.has_joined(pid)]
        ready = [pid for pid in members if not borrows_memory(pid)]
        done.update(ready)
        notices.add_all(in_helper(ready, functools.partial(_detach_each, ready, module_cache)))
        if round and not members:
            return
        time.sleep(0.005 * round)


def _detach_each(pids: Sequence[int], module_cache: ModuleCache) -> list[str]:
    """Take the traces that are over out of some processes, and return a notice for each failure."""
    notices = Notices([])
    for pid in pids:
        with notices.on_failure(pid, "its probes stay patched, and idle, until the next trace"):
            change_process(pid, detach_ended, module_cache)
    return notices.messages


def detach_ended(target: ProcessTarget) -> None:
    """Take out all that a process has for traces that are over, whichever markpatch made them."""
    current = TracingAgent.find(target)
    callers_check = target.check_remote_calls
    seccomp.guard_remote_calls(target, current, seccomp.LEAVING_CALLS)
    try:
        for agent in filter(None, [*TracingAgent.of_earlier_releases(target), current]):
            _detach_from(target, agent, seccomp.restrictions_of(current))
    finally:
        target.check_remote_calls = callers_check


def ended_sessions(target: ProcessTarget, agent: TracingAgent) -> list[AgentSession]:
    """Return those of an agent's sessions whose trace has ended, or whose markpatch has died."""
    return [session for session in agent.state.sessions() if is_over(target.process.read, session.shared)]


def _detach_from(target: ProcessTarget, agent: TracingAgent, restrictions: Restrictions) -> None:
    """Switch off the probes of one agent's ended sessions, and then have it unmap their buffers."""
    ended = ended_sessions(target, agent)
    patches = _plan_removal(target, sum(1 << session.slot for session in ended)) if ended else []
    if any(patch.steps for patch in patches):
        seccomp.check_stop(target, restrictions)
    target.commit(patches)
    if ended or agent.state.has_retired_sessions():
        agent.leave(ended)


def _plan_removal(target: ProcessTarget, slots: int) -> list[Patch]:
    """Plan taking some traces off every marker and probe. `slots` has a bit for each of those traces."""
    from markpatch.tracing.control.marker_hooks import MarkerHooks

    patches: list[Patch] = []
    for module in target.process.modules():
        try:
            hooks = MarkerHooks(module)
            patches += [hooks.remove(marker, slots) for marker in read_table(module).markers]
        except BadFileError:
            continue  # A module that cannot be read was never hooked.
        probes = target.probes_of(module)
        wanted = {key: old._replace(traces=old.traces & ~slots) for key, old in probes.listeners.items()}
        patches.append(probes.plan(wanted).patch)
    return patches
