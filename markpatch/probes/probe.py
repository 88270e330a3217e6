"""The record that describes a probe, whichever source it comes from."""

from typing import TYPE_CHECKING

from markpatch import enums
from markpatch.arch.code import STUBS
from markpatch.classes import NamedTuple
from markpatch.layouts import probe as layout
from markpatch.model import IsaName
from markpatch.probes.fields import Field, Location

if TYPE_CHECKING:
    from markpatch.analysis.outlines import Outline


class UnpatchableError(Exception):
    """A probe cannot be switched on. The message says why."""


ENTRY, RETURN = ":entry", ":return"  # the endings of the names of a function's two probes


class ProbeKind(enums.IntEnum):
    """What a probe observes. c_src/shared/probe.h describes each."""

    MARKER = layout.PROBE_MARKER
    USDT = layout.PROBE_USDT
    HOOK = layout.PROBE_HOOK
    FUNCTION_ENTRY = layout.PROBE_FUNCTION_ENTRY
    FUNCTION_RETURN = layout.PROBE_FUNCTION_RETURN
    TAIL_TARGET_ENTRY = layout.PROBE_TAIL_TARGET_ENTRY
    TAIL_TARGET_RETURN = layout.PROBE_TAIL_TARGET_RETURN
    SOURCE_LINE = layout.PROBE_SOURCE_LINE

    def __init__(self, number: int) -> None:
        # whether its events are the entries or the returns of a function
        self.is_function = number in (layout.PROBE_FUNCTION_ENTRY, layout.PROBE_FUNCTION_RETURN)
        # whether it only serves to follow a tail call, and so gives no events
        self.is_tail_target = number in (layout.PROBE_TAIL_TARGET_ENTRY, layout.PROBE_TAIL_TARGET_RETURN)


class JumpCheck(NamedTuple):
    """Lets a hit at an indirect jump tell a computed goto, which gives no event, from a tail call."""

    target: Location
    labels: tuple[range, ...]  # the function's addresses other than its entry; a jump to any of those is a goto


class FunctionBoundary(NamedTuple):
    """Marks a point as an entry or an exit of a function. The stub of such a point runs at that very instruction."""

    is_entry: bool = False
    if_taken: bool = False  # it is a conditional jump, and counts only when it jumps
    loops: tuple[int, ...] = ()  # the function's own jumps to its entry, which are not calls
    jumps_from: int | None = None  # for a tail jump, the start of the function that it leaves
    jumps_to: int | None = None  # for a tail jump, its target if that is fixed, or the GOT slot that it jumps through
    check: JumpCheck | None = None  # for an indirect jump, how to tell whether it leaves the function
    is_to_wrapper: bool = False  # it is the tail jump by which a wrapped function is left
    or_to: tuple[int, ...] = ()  # the other targets which that may have: a wrapper can have thunks


class Report(NamedTuple):
    """What a point reports. It is the same at most entries, and at most exits."""

    fields: tuple[Field, ...]
    format: str  # a printf format that displays those of them that are arguments


class ValueGap(NamedTuple):
    """A value that was asked for, and is unknown at every hit of some point."""

    value: str
    why: str
    is_missing: bool = False  # The function has no such variable or member at all.


class ProbePoint(NamedTuple):
    """An instruction before which a probe fires, and the fields that it reports there.

    The points of one probe can differ in their fields, since the compiler chooses anew for each copy of the code.
    """

    address: int
    isa: IsaName
    fields: tuple[Field, ...]
    format: str  # a printf format that displays the fields
    semaphore: int | None = None  # the address of a count that must be raised for the program to come this way
    boundary: FunctionBoundary | None = None
    is_followed_jump: bool = False  # it is a tail jump whose target is patched too; see tail_calls.py
    if_followed: Report | None = None  # what a function's tail jump reports in that case

    @property
    def reads_link_register(self) -> bool:
        """Whether a field needs the register in which a call leaves its return address."""
        stubs = STUBS[self.isa]
        if stubs.link_register is None or (link := stubs.saved(stubs.link_register)) is None:
            return False
        locations = [field.location for field in self.fields if field.location]
        return any(link.offset in (location.base, location.scaled) for location in locations)


class Probe(NamedTuple):
    """Something to observe in one file. It fires at each of its points, which are patched together or not at all."""

    kind: ProbeKind
    name: str  # its events have this name
    points: tuple[ProbePoint, ...]
    notices: tuple[str, ...] = ()  # for each field that was asked for and cannot be read, the reason
    gaps: tuple[ValueGap, ...] = ()  # the same for a function
    is_essential: bool = False  # it is a tail target without which a wrapped function would have no results or times
    outline: "Outline | None" = None  # of its function, if its points are just the entry or the exits of that

    @property
    def semaphores(self) -> list[int]:
        """The addresses of its points' semaphores, each once."""
        if self.points and self.points[0].boundary:  # A function has none, and there may be thousands.
            return []
        return sorted({point.semaphore for point in self.points if point.semaphore})


def refusal_of(path: str, name: str, why: str) -> str:
    """Return the message for a probe that is left out."""
    return f"{path}: cannot switch '{name}': {why}"
