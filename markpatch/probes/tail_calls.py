"""Follows tail calls, so that a function's time runs until its caller goes on.

A tail target is the code that a tail jump leads to. It gets an entry and a return probe, which give no events. At the
jump, the recorder holds back the function's return event, and writes it when the target returns
(c_src/recorder/tails.c). If a jump's target is unknown or cannot be patched, the jump itself counts as the return.

A jump to a PLT entry, or through a GOT slot, has its target in another module. If that is patched, the jump's own
module gets an import mark.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from markpatch.layouts.dispatcher import OPERAND_MEMORY
from markpatch.probes.fields import UNKNOWN, Field, Location, TypeKind
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import (
    ENTRY,
    RETURN,
    FunctionBoundary,
    Probe,
    ProbeKind,
    ProbePoint,
    Report,
    UnpatchableError,
)
from markpatch.progress import tracked

Describer = Callable[[ProbeKey], Probe]  # raises UnpatchableError

_RETURN_KINDS = ProbeKind.FUNCTION_RETURN, ProbeKind.TAIL_TARGET_RETURN


def tail_target_keys(keys: Sequence[ProbeKey], describe: Describer) -> list[ProbeKey]:
    """Return the probes of all the code that some functions or tail targets can reach by tail jumps."""
    returns = [key for key in keys if key.kind in _RETURN_KINDS]
    targets = _targets([point for key in tracked(returns, "reading functions") for point in _points(key, describe)])
    found: dict[int, tuple[ProbeKey, ProbeKey]] = {}
    for target in targets:  # the list grows as it is walked
        if target not in found:
            found[target] = target_keys(target)
            targets += _targets(_points(_return_key(target), describe))
    return [key for target in sorted(found) for key in found[target]]


def target_keys(address: int) -> tuple[ProbeKey, ProbeKey]:
    """Return the probes of the tail target at an address."""
    return _entry_key(address), _return_key(address)


def import_mark(address: int) -> ProbeKey:
    """Return the key which says that the function behind a PLT entry is patched as a tail target, wherever it is."""
    name = f"{address:#x}@plt"
    return ProbeKey(ProbeKind.TAIL_TARGET_RETURN, name, None, name)


def ends_at_a_jump(key: ProbeKey, describe: Describer, marks: Collection[ProbeKey]) -> bool:
    """Return whether a call of this key's function can come to a tail jump that cannot be followed."""
    jumps, seen = _jumps(_points(key, describe)), set[int]()
    for jump in jumps:  # the list grows as it is walked
        if jump.jumps_to is not None and import_mark(jump.jumps_to) in marks:
            continue
        if jump.jumps_to is None or not (points := _points(_return_key(jump.jumps_to), describe)):
            return True
        if jump.jumps_to not in seen:
            seen.add(jump.jumps_to)
            jumps += _jumps(points)
    return False


class TailJumps:
    """Decides which tail jumps are followed, among some probes that are patched together."""

    def __init__(self, patched: Mapping[ProbeKey, Probe]) -> None:
        self._patched = patched
        self._reached: dict[int, set[int]] = {}  # by the address of a tail target

    def followed(self, key: ProbeKey, point: ProbePoint) -> ProbePoint:
        """Return a probe's point as it is to be patched.

        A tail jump whose target is patched too is marked as followed. It then has the type and the format of the
        function's result, which the recorder needs once the target has returned.
        """
        jump = point.boundary
        if jump is None or jump.jumps_to is None:
            return point
        if _return_key(jump.jumps_to) not in self._patched and import_mark(jump.jumps_to) not in self._patched:
            return point
        if key.kind.is_tail_target:
            return point._replace(is_followed_jump=True)
        # Functions that tail-call each other in a cycle share a stack pointer, so their calls could not be told apart.
        if jump.jumps_from in self._reachable(jump.jumps_to):
            return point
        assert point.if_followed is not None
        return point._replace(fields=point.if_followed.fields, format=point.if_followed.format, is_followed_jump=True)

    def _reachable(self, start: int) -> set[int]:
        """Return a tail target's address, and those of all that it can reach by further tail jumps."""
        if start not in self._reached:
            reached, waiting = {start}, [start]
            while waiting:
                if probe := self._patched.get(_return_key(waiting.pop())):
                    new = set(_targets(probe.points)) - reached
                    reached |= new
                    waiting += new
            self._reached[start] = reached
        return self._reached[start]


def at_tail_jump(at_return: Report, result_register: int) -> tuple[Report, Report]:
    """Return what a tail jump reports if it is not followed, and if it is, given what a return would.

    Once the target has returned, the recorder has just its result register and errno.
    """

    def is_had_later(field: Field) -> bool:
        location = field.location
        is_in_register = location is not None and location._replace(size=0, flags=0) == Location(0, result_register)
        is_whole = location is not None and location.size == field.type.size and not location.flags & OPERAND_MEMORY
        return field.type.kind is TypeKind.ERRNO or (field.type.is_integer and is_in_register and is_whole)

    *own, frame = at_return.fields
    unknown = [field._replace(type=UNKNOWN, location=None) for field in own]
    later = [
        field._replace(location=None) if is_had_later(field) else lost for field, lost in zip(own, unknown, strict=True)
    ]
    return Report((*unknown, frame), at_return.format), Report((*later, frame), at_return.format)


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


def _jumps(points: Iterable[ProbePoint]) -> list[FunctionBoundary]:
    return [jump for point in points if (jump := point.boundary) and jump.jumps_from is not None]


def _targets(points: Iterable[ProbePoint]) -> list[int]:
    return [jump.jumps_to for point in points if (jump := point.boundary) and jump.jumps_to is not None]
