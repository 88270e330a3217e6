"""What is to be patched, wherever it was learnt from."""

from collections.abc import Sequence
from typing import NamedTuple

from markpatch.model import IsaName, Marker, Operand


class FunctionEdge(NamedTuple):
    """What makes a point a way into a function, or out of it. Its stub runs at that very instruction."""

    function: str  # whose points are patched together or not at all
    is_entry: bool = False
    is_unshown: bool = False  # it only serves to follow a tail call, and so gets what room is left
    if_taken: bool = False  # it is a conditional jump, and counts only when it jumps
    loops: tuple[int, ...] = ()  # the function's own jumps to it, which are no calls
    home: int = 0  # for a tail jump: where the function that it leaves starts
    leads_to: int | None = None  # and where it goes, if that is fixed


class ProbePoint(NamedTuple):
    """An instruction, before which some values are to be reported. It need not be a nop."""

    address: int
    isa: IsaName
    operands: Sequence[Operand] = ()
    semaphore: int | None = None  # a count that must be raised for the program to come this way
    damage: str | None = None  # why its description is not to be trusted
    format: str | None = None  # in place of its probe's
    edge: FunctionEdge | None = None


class Probe(NamedTuple):
    """A name and its points, which are patched together or not at all."""

    name: str
    points: Sequence[ProbePoint]
    format: str | None = None  # None prints the operands as numbers


def probe_of(marker: Marker, format: str | None) -> Probe:
    """The probe that a marker's USDT notes describe."""
    points = [
        ProbePoint(site.address, site.isa, site.usdt.operands, site.usdt.semaphore, site.damage)
        for site in marker.sites
        if site.usdt
    ]
    return Probe(marker.name, points, format)
