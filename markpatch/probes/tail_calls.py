"""Follows tail calls, so that a function's time runs until its caller goes on.

A tail target is the code that a tail jump leads to. It gets an entry and a return probe, which give no events. At the
jump, the recorder holds back the function's return event, and writes it when the target returns
(c_src/recorder/tails.c). If a jump's target is unknown or cannot be patched, the jump itself counts as the return.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from markpatch.probes.fields import RESULT, Field
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import ENTRY, RETURN, FunctionBoundary, Probe, ProbeKind, ProbePoint, UnpatchableError
from markpatch.progress import tracked

Describer = Callable[[ProbeKey], Probe]  # raises UnpatchableError


def tail_target_keys(keys: Sequence[ProbeKey], describe: Describer) -> list[ProbeKey]:
    """Return the probes of all the code that some functions can reach by tail jumps."""
    returns = [key for key in keys if key.kind == ProbeKind.FUNCTION_RETURN]
    targets = list(_targets(point for key in tracked(returns, "reading functions") for point in _points(key, describe)))
    found: dict[int, tuple[ProbeKey, ProbeKey]] = {}
    for target in targets:  # the list grows as it is walked
        if target not in found:
            found[target] = _entry_key(target), _return_key(target)
            targets += _targets(_points(_return_key(target), describe))
    return [key for target in sorted(found) for key in found[target]]


def ends_at_a_jump(key: ProbeKey, describe: Describer) -> bool:
    """Return whether a call of this key's function can come to a tail jump that cannot be followed."""
    jumps, seen = list(_jumps(_points(key, describe))), set[int]()
    for jump in jumps:  # the list grows as it is walked
        if jump.jumps_to is None or not (points := _points(_return_key(jump.jumps_to), describe)):
            return True
        if jump.jumps_to not in seen:
            seen.add(jump.jumps_to)
            jumps += _jumps(points)
    return False


def followed(key: ProbeKey, point: ProbePoint, patched: Mapping[ProbeKey, Probe]) -> ProbePoint:
    """Return a probe's point as it is to be patched, given all the probes that are patched with it.

    A tail jump whose target is among those is marked as followed. It then has the type and the format of the
    function's result, which the recorder needs once the target has returned.
    """
    jump = point.boundary
    if jump is None or jump.jumps_to is None or _return_key(jump.jumps_to) not in patched:
        return point
    if key.kind.is_tail_target:
        return point._replace(is_followed_jump=True)
    # Functions that tail-call each other in a cycle share one stack pointer, so their calls could not be told apart.
    if jump.jumps_from in _reachable(jump.jumps_to, patched):
        return point
    assert key.types and key.format
    fields = Field(RESULT, key.types[0]), point.fields[-1]
    return point._replace(fields=fields, format=key.format, is_followed_jump=True)


def _reachable(start: int, patched: Mapping[ProbeKey, Probe]) -> list[int]:
    """Return a tail target's address, and those of all that it can reach by further tail jumps."""
    reached = [start]
    for address in reached:  # the list grows as it is walked
        if probe := patched.get(_return_key(address)):
            reached += [target for target in set(_targets(probe.points)) if target not in reached]
    return reached


def _entry_key(address: int) -> ProbeKey:
    return ProbeKey(ProbeKind.TAIL_TARGET_ENTRY, f"{address:#x}{ENTRY}", "", address)


@functools.lru_cache(maxsize=1 << 12)
def _return_key(address: int) -> ProbeKey:
    """Return the key of a tail target's return, which reports the whole result register."""
    return ProbeKey(ProbeKind.TAIL_TARGET_RETURN, f"{address:#x}{RETURN}", "%lu", address)


def _points(key: ProbeKey, describe: Describer) -> Sequence[ProbePoint]:
    """Return a probe's points, or none if it cannot be patched."""
    try:
        return describe(key).points
    except UnpatchableError:
        return ()


def _jumps(points: Iterable[ProbePoint]) -> Iterator[FunctionBoundary]:
    return (point.boundary for point in points if point.boundary and point.boundary.jumps_from is not None)


def _targets(points: Iterable[ProbePoint]) -> Iterator[int]:
    return (jump.jumps_to for jump in _jumps(points) if jump.jumps_to is not None)
