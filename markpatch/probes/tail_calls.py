"""Follows tail calls, so that a function's time runs until its caller goes on.

The target of such a jump gets two probes that give no events. The jump then hands the function's return over to
the recorder, which writes it when the target is left. A jump whose target is unknown, or cannot be patched, stays
the return itself.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from markpatch.patching.probes.planner import PlannedPoint
from markpatch.probes.formats import UnpatchableError
from markpatch.probes.functions import (
    ARRIVING,
    ENTRY,
    GOING_ON,
    HANDING_OVER,
    LEAVING,
    RETURN,
    is_unshown,
    with_frame,
)
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import FunctionEdge
from markpatch.progress import tracked

Describer = Callable[[ProbeKey], Sequence[PlannedPoint]]  # raises UnpatchableError


def followers(keys: Sequence[ProbeKey], describe: Describer) -> list[ProbeKey]:
    """The probes of all that some functions can reach by tail jumps."""
    returns = [key for key in keys if key.function and key.name.endswith(RETURN)]
    targets = [target for key in tracked(returns, "reading functions") for target in _targets(_points(key, describe))]
    found: dict[int, tuple[ProbeKey, ...]] = {}
    for target in targets:  # which grows
        if target not in found:
            found[target] = _keys_at(target)
            targets += _targets(_points(_leaving(target), describe))
    return [key for pair in found.values() for key in pair]


def ends_at_a_jump(key: ProbeKey, describe: Describer) -> bool:
    """Whether a call of this key's function, or one that it leads to, may be lost sight of."""
    edges, seen = list(_jumps(_points(key, describe))), set[int]()
    for edge in edges:  # which grows
        if edge.leads_to is None or not (points := _points(_leaving(edge.leads_to), describe)):
            return True
        if edge.leads_to not in seen:
            seen.add(edge.leads_to)
            edges += _jumps(points)
    return False


def handed_over(described: Mapping[ProbeKey, list[PlannedPoint]]) -> dict[ProbeKey, list[PlannedPoint]]:
    """The same, with another format at each tail jump whose target is among them."""

    def changed(key: ProbeKey, planned: PlannedPoint) -> PlannedPoint:
        edge = planned.point.edge
        if edge is None or edge.leads_to is None or _leaving(edge.leads_to) not in described:
            return planned
        if is_unshown(key.format):
            return planned._replace(format=planned.format._replace(text=f"{GOING_ON}%p%p"))
        # Calls in a circle share one stack pointer, by which they could not be told apart.
        if _reaches(edge.leads_to, edge.home, described):
            return planned
        return planned._replace(format=planned.format._replace(text=f"{HANDING_OVER}{key.format}"))

    return {key: [changed(key, planned) for planned in points] for key, points in described.items()}


def _reaches(start: int, goal: int, described: Mapping[ProbeKey, list[PlannedPoint]]) -> bool:
    reached = [start]
    for address in reached:  # which grows
        reached += (it for it in set(_targets(described.get(_leaving(address), ()))) if it not in reached)
    return goal in reached


def _leaving(address: int) -> ProbeKey:
    return ProbeKey(f"{address:#x}{RETURN}", with_frame(f"{LEAVING}%lu"))


def _keys_at(address: int) -> tuple[ProbeKey, ProbeKey]:
    return ProbeKey(f"{address:#x}{ENTRY}", with_frame(ARRIVING)), _leaving(address)


def _points(key: ProbeKey, describe: Describer) -> Sequence[PlannedPoint]:
    try:
        return describe(key)
    except UnpatchableError:
        return ()


def _jumps(points: Iterable[PlannedPoint]) -> Iterator[FunctionEdge]:
    return (it.point.edge for it in points if it.point.edge and it.point.edge.home)


def _targets(points: Iterable[PlannedPoint]) -> Iterator[int]:
    return (edge.leads_to for edge in _jumps(points) if edge.leads_to is not None)
