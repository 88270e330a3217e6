"""list, enable and disable, in a running process"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from markpatch.api.listing import listing_of
from markpatch.api.switching import idle_notices, wanted_state
from markpatch.errors import RefusedError
from markpatch.live.memory import Expectation, Transaction, expectations, hooks, memory_edits
from markpatch.live.process import Module, Process
from markpatch.live.ptrace import while_stopped
from markpatch.live.stopping import must_stop
from markpatch.model import Edit, Import, Listing, Marker, Outcome, Pointer
from markpatch.rewrite.plan import Planner, Wanted
from markpatch.rewrite.probes import find_probe
from markpatch.sites import NO_MARKERS, find_markers, records, select_to_switch

_HOPEFUL_TRIES = 3
_NO_EXECUTABLE = (
    "its executable is left out, as it is not in memory as its file lays it out; "
    "it may be starting, or have moved its code to huge pages"
)


class _Plan(NamedTuple):
    outcome: Outcome
    transaction: Transaction
    needs_stop: bool
    hooks: list[Expectation]


def list_process(pid: int) -> list[Listing]:
    """The markers of a process's executable, and of each library that has any, as they are now."""
    with Process(pid) as process:
        modules = process.modules()
        listings = [listing_of(module, origins=False) for module in modules]
        notices = _left_out(process, modules)
    marked = [listing for listing in listings if listing.markers]
    first, *others = marked or listings[:1] or [Listing(f"process {pid}", ())]
    return [dataclasses.replace(first, notices=(*notices, *first.notices)), *others]


def _left_out(process: Process, modules: Sequence[Module]) -> list[str]:
    """A notice, if the executable is not among the modules."""
    return [] if modules and modules[0].is_executable else [f"process {process.pid}: {_NO_EXECUTABLE}"]


def enable_process(
    pid: int, *patterns: str, inline: bool = False, probe: str | None = None, dry_run: bool = False
) -> Outcome:
    """Switch on the markers that match in a running process, all of them or none. Its files do not change."""
    return _switch(pid, patterns, wanted_state(f"process {pid}", inline, probe), probe, dry_run)


def disable_process(pid: int, *patterns: str, dry_run: bool = False) -> Outcome:
    """Switch them off. A marker with probes attached through the runtime stays on for those."""
    return _switch(pid, patterns, "off", None, dry_run)


def _switch(pid: int, patterns: Sequence[str], wanted: Wanted, probe: str | None, dry_run: bool) -> Outcome:
    # Planning takes far longer than writing, so it is done while the process runs, and checked before the writes.
    for _ in range(_HOPEFUL_TRIES):
        with Process(pid, writable=not dry_run) as process:
            plan = _plan(process, patterns, wanted, probe)
            if dry_run or not plan.outcome.edits or _commit(process, plan):
                return plan.outcome
    with Process(pid, writable=True) as process:
        return while_stopped(process.pid, functools.partial(_plan_and_commit, process, patterns, wanted, probe))


def _commit(process: Process, plan: _Plan) -> bool:
    """False if the plan is out of date, and another is needed."""
    if plan.needs_stop:
        return while_stopped(process.pid, plan.transaction.commit)
    # A runtime that was loaded just now has hooked nothing yet, or else may have been undone by our writes.
    return plan.transaction.commit() and all(process.read(at, len(word)) == word for at, word in plan.hooks)


def _plan_and_commit(stopped: Process, patterns: Sequence[str], wanted: Wanted, probe: str | None) -> Outcome:
    stopped.read_mappings()
    plan = _plan(stopped, patterns, wanted, probe)
    if not plan.transaction.commit():
        raise RefusedError(f"process {stopped.pid}: its markers change while it is stopped; does it share its memory?")
    return plan.outcome


def _plan(process: Process, patterns: Sequence[str], wanted: Wanted, probe: str | None) -> _Plan:
    modules = process.modules()
    found = [(module, find_markers(module)) for module in modules]
    everything = [marker for _, markers in found for marker in markers]
    notices = _left_out(process, modules)
    why_none = _NO_EXECUTABLE if notices else NO_MARKERS
    names = {marker.name for marker in select_to_switch(f"process {process.pid}", everything, patterns, why_none)}
    edits: list[tuple[Module, Edit]] = []
    expected: list[Expectation] = []
    hook_words: list[Expectation] = []
    changed: set[str] = set()
    for module, markers in found:
        if not (chosen := [marker for marker in markers if marker.name in names]):
            continue
        pointer = None if probe is None else _probe(module, modules[0], probe)
        planner = Planner(module, running=True)
        for marker in chosen:
            _check_relocated(module, marker)
            if own := list(memory_edits(module, planner.plan(marker, wanted, pointer))):
                edits += [(module, edit) for edit in own]
                changed.add(marker.name)
            expected += expectations(module, marker)
            hook_words += hooks(module, marker)
            if wanted == "off" and planner.runtime_wants(marker):
                notices.append(f"{module.path}: '{marker.name}' stays on for the probes that the runtime has attached")
        notices += _checked(module, chosen, wanted, pointer) if wanted != "off" else []
    outcome = Outcome(tuple(sorted(names)), tuple(edit for _, edit in edits), tuple(notices), tuple(sorted(changed)))
    return _Plan(outcome, Transaction(process, outcome.edits, expected), must_stop(process, modules, edits), hook_words)


def _probe(module: Module, executable: Module, name: str) -> Pointer:
    """The marker's own module's function, or the executable's. Another library could be closed under the site."""
    with contextlib.suppress(RefusedError):
        if isinstance(own := find_probe(module, name), int):
            return own
    if executable.is_executable and isinstance(theirs := find_probe(executable, name), int):
        return Import(hex(executable.bias + theirs))
    raise RefusedError(f"{module.path}: neither it nor the executable defines '{name}'")


def _check_relocated(module: Module, marker: Marker) -> None:
    for control in marker.controls:
        idle = module.pointer(control + records.marker_field("idle", module.word))
        if marker.layout != "usdt" and not (idle and isinstance(idle, int)):
            raise RefusedError(f"{module.path}: is still being loaded; try again")


def _checked(module: Module, chosen: list[Marker], wanted: Wanted, probe: Pointer | None) -> list[str]:
    """Other people's macros get the checks that they get in a file."""
    foreign = {marker.name for marker in chosen if not marker.controls}
    if not foreign or module.file is None:
        return []
    from markpatch.checks.gate import check_switchable

    stored = find_markers(module.file)
    notices = check_switchable(module.file, stored, [marker for marker in stored if marker.name in foreign], wanted)
    return notices + (list(idle_notices(module, chosen, probe)) if wanted == "call" else [])
