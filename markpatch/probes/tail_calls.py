"""Follows tail calls, so that a function's time runs until its caller goes on.

A tail target is the code that a tail jump leads to. It gets an entry and a return probe, which give no events. At the
jump, the recorder holds back the function's return event, and writes it when the target returns
(c_src/recorder/tails.c). If a jump's target is unknown or cannot be patched, the jump itself counts as the return.

A jump to a PLT entry, or through a GOT slot, has its target in another module. If that is patched, the jump's own
module gets an import mark.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from markpatch.layouts.dispatcher import FIRST_VECTOR, OPERAND_MEMORY
from markpatch.probes.fields import UNKNOWN, Field, FieldType, Location, TypeKind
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


def address_of_mark(mark: ProbeKey) -> int:
    """Return the address that `import_mark` was given."""
    return int(mark.name.removesuffix("@plt"), 16)


def ends_at_a_jump(key: ProbeKey, describe: Describer, marks: Collection[ProbeKey]) -> bool:
    """Return whether a call of this key's function can come to a tail jump that cannot be followed."""
    jumps, seen = _jumps(_points(key, describe)), set[int]()
    for jump in jumps:  # the list grows as it is walked
        if jump.jumps_to is not None and import_mark(jump.jumps_to) in marks:
            continue
        for target in (jump.jumps_to, *jump.or_to):
            if target is None or not (points := _points(_return_key(target), describe)):
                return True
            if target not in seen:
                seen.add(target)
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
        if jump.or_to and not all(_return_key(target) in self._patched for target in jump.or_to):
            return point
        if key.kind.is_tail_target:
            return point if self._is_back_to_wrapped(key, jump.jumps_to) else point._replace(is_followed_jump=True)
        # Functions that tail-call each other in a cycle share a stack pointer, so their calls could not be told apart.
        if not jump.is_to_wrapper and jump.jumps_from in self._reachable(jump.jumps_to):
            return point
        assert point.if_followed is not None
        return point._replace(fields=point.if_followed.fields, format=point.if_followed.format, is_followed_jump=True)

    def _is_back_to_wrapped(self, key: ProbeKey, target: int) -> bool:
        """Return whether a tail target's jump closes a cycle at a wrapped function.

        Such a cycle is cut here, since cutting it on the way to the wrapper would cut every call short.
        """
        probe = self._patched.get(_return_key(target))
        jump = probe.points[0].boundary if probe and probe.points else None
        return bool(jump and jump.is_to_wrapper and key.place in self._reachable(target))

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


def at_tail_jump(at_return: Report, result_register: int, has_floats: bool = False) -> tuple[Report, Report]:
    """Return what a tail jump reports if it is not followed, and if it is, given what a return would.

    Once the target has returned, the recorder has just its result register and errno. With `has_floats` it has the
    first floating-point register too, as the target reports `with_float_results`.
    """

    def is_had_later(field: Field) -> bool:
        location = field.location
        is_float = has_floats and field.type.kind is TypeKind.DOUBLE
        register = Location(0, FIRST_VECTOR if is_float else result_register)
        is_in_register = location is not None and location._replace(size=0, flags=0) == register
        is_whole = location is not None and location.size == field.type.size and not location.flags & OPERAND_MEMORY
        return field.type.kind is TypeKind.ERRNO or (
            (field.type.is_integer or is_float) and is_in_register and is_whole
        )

    *own, frame = at_return.fields
    unknown = [field._replace(type=UNKNOWN, location=None) for field in own]
    later = [
        field._replace(location=None) if is_had_later(field) else lost for field, lost in zip(own, unknown, strict=True)
    ]
    return Report((*unknown, frame), at_return.format), Report((*later, frame), at_return.format)


def with_float_results(point: ProbePoint) -> ProbePoint:
    """Have a tail target's return report the first floating-point register too, as a `double` and as a `float`."""
    result, frame = point.fields
    floats = (Field(result.name, FieldType(TypeKind.DOUBLE, size), Location(size, FIRST_VECTOR)) for size in (8, 4))
    return point._replace(fields=(result, *floats, frame))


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
    return [target for jump in _jumps(points) if jump.jumps_to is not None for target in (jump.jumps_to, *jump.or_to)]
