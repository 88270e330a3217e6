"""list, enable and disable, in a running process"""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from markpatch.api.listing import listing_of
from markpatch.api.switching import idle_notices, wanted_state
from markpatch.errors import RefusedError
from markpatch.model import Edit, Import, Listing, Marker, Outcome, Pointer
from markpatch.rewrite.plan import Planner, Wanted
from markpatch.rewrite.probes import find_probe
from markpatch.sites import find_markers, records, select_to_switch

if TYPE_CHECKING:
    from markpatch.live.memory import Transaction
    from markpatch.live.process import Module, Process

_HOPEFUL_TRIES = 3


def list_process(pid: int) -> list[Listing]:
    """The markers of a process's executable, and of each library that has any, as they are now."""
    from markpatch.live.process import Process

    with Process(pid) as process:
        listings = [listing_of(module, origins=False) for module in process.modules()]
    marked = [listing for listing in listings if listing.markers]
    return marked or listings[:1]


def enable_process(
    pid: int, *patterns: str, inline: bool = False, probe: str | None = None, dry_run: bool = False
) -> Outcome:
    """Switch on the markers that match in a running process, all of them or none. Its files do not change."""
    return _switch(pid, patterns, wanted_state(f"process {pid}", inline, probe), probe, dry_run)


def disable_process(pid: int, *patterns: str, dry_run: bool = False) -> Outcome:
    """Switch them off. A marker with probes attached through the runtime stays on for those."""
    return _switch(pid, patterns, "off", None, dry_run)


def _switch(pid: int, patterns: Sequence[str], wanted: Wanted, probe: str | None, dry_run: bool) -> Outcome:
    from markpatch.live.process import Process
    from markpatch.live.ptrace import while_stopped

    # Planning takes far longer than writing, so it is done while the process runs, and checked once it stops.
    for _ in range(_HOPEFUL_TRIES):
        with Process(pid, writable=not dry_run) as process:
            outcome, transaction = _plan(process, patterns, wanted, probe)
            if dry_run or not outcome.edits or while_stopped(process.pid, transaction.commit):
                return outcome

    def plan_and_commit() -> Outcome:
        with Process(pid, writable=True) as stopped:
            outcome, transaction = _plan(stopped, patterns, wanted, probe)
            if not transaction.commit():
                raise RefusedError(f"process {pid}: its markers change while it is stopped; does it share its memory?")
            return outcome

    return while_stopped(process.pid, plan_and_commit)


def _plan(
    process: "Process", patterns: Sequence[str], wanted: Wanted, probe: str | None
) -> tuple[Outcome, "Transaction"]:
    from markpatch.live.memory import Transaction, expectations, memory_edits

    modules = process.modules()
    found = [(module, find_markers(module)) for module in modules]
    everything = [marker for _, markers in found for marker in markers]
    names = {m.name for m in select_to_switch(f"process {process.pid}", everything, patterns, "it has no markers")}
    edits: list[Edit] = []
    expected: list[tuple[int, bytes]] = []
    notices: list[str] = []
    for module, markers in found:
        if not (chosen := [marker for marker in markers if marker.name in names]):
            continue
        pointer = None if probe is None else _probe(module, modules[0], probe)
        planner = Planner(module, running=True)
        for marker in chosen:
            _check_relocated(module, marker)
            edits += memory_edits(module, planner.plan(marker, wanted, pointer))
            expected += expectations(module, marker)
            if wanted == "off" and planner.runtime_wants(marker):
                notices.append(f"{module.path}: '{marker.name}' stays on for the probes that the runtime has attached")
        notices += _checked(module, chosen, wanted, pointer) if wanted != "off" else []
    return Outcome(tuple(sorted(names)), tuple(edits), tuple(notices)), Transaction(process, edits, expected)


def _probe(module: "Module", executable: "Module", name: str) -> Pointer:
    """The marker's own module's function, or the executable's. Another library could be closed under the site."""
    with contextlib.suppress(RefusedError):
        if isinstance(own := find_probe(module, name), int):
            return own
    if isinstance(theirs := find_probe(executable, name), int):
        return Import(hex(executable.bias + theirs))
    raise RefusedError(f"{module.path}: neither it nor the executable defines '{name}'")


def _check_relocated(module: "Module", marker: Marker) -> None:
    for control in marker.controls:
        idle = module.pointer(control + records.marker_field("idle", module.word))
        if marker.layout != "usdt" and not (idle and isinstance(idle, int)):
            raise RefusedError(f"{module.path}: is still being loaded; try again")


def _checked(module: "Module", chosen: list[Marker], wanted: Wanted, probe: Pointer | None) -> list[str]:
    """Other people's macros get the checks that they get in a file."""
    foreign = {marker.name for marker in chosen if not marker.controls}
    if not foreign or module.file is None:
        return []
    from markpatch.checks.gate import check_switchable

    stored = find_markers(module.file)
    notices = check_switchable(module.file, stored, [marker for marker in stored if marker.name in foreign], wanted)
    return notices + (list(idle_notices(module, chosen, probe)) if wanted == "call" else [])
