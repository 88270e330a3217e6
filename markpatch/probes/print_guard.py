"""Describes the print guard: a hook that takes each line from the built-in probe of an earlier release.

That probe writes to whatever descriptor 2 is. The guard runs before its call of `syscall`, prints the line by today's
rules, and makes the call fail. c_src/dispatcher/print.c has its code.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from markpatch.analysis.program import Program
from markpatch.arch.calling_convention import ArgumentKind
from markpatch.arch.code import STUBS
from markpatch.arch.neutral import Instruction
from markpatch.elf.file import ElfFile
from markpatch.layouts.probe import GUARD_SIGNATURE
from markpatch.markers import records
from markpatch.model import Marker, Operand
from markpatch.native.byte_search import find_all
from markpatch.probes.keys import ProbeKey
from markpatch.probes.locations import Locator
from markpatch.probes.probe import FunctionBoundary, Probe, ProbeKind, UnpatchableError
from markpatch.probes.usdt import Declaration, DeclaredProbes, DeclaredSite

if TYPE_CHECKING:
    from markpatch.analysis.earlier_probe import EarlierProbe

# Its operands are the arguments of `syscall`. No marker or USDT probe has a space in its name.
PRINT_GUARD = ProbeKey(ProbeKind.HOOK, "earlier built-in probe", "%p%p%p%p")
GUARD_DECLARATION = Declaration(PRINT_GUARD.name, (), PRINT_GUARD.format, PRINT_GUARD.kind)
_ARGUMENT_COUNT = 4
_MOST_SITES = 3  # The probe is sought from this many sites, each of which should lead to it.


def is_linked_with_guard(file: ElfFile) -> bool:
    """Return whether a file is, or was linked from, an object that got the guard. That serves all of its markers."""
    return next(find_all(file.data, GUARD_SIGNATURE), None) is not None


def unguarded_writes(file: ElfFile, markers: Sequence[Marker]) -> list[Instruction]:
    """Return the calls that need the guard, or none if the file has it already. Raises UnpatchableError."""
    if is_linked_with_guard(file):
        return []
    probe = _earlier_probe(Program(file), [marker for marker in markers if marker.layout != "usdt"])
    if probe is None:
        raise UnpatchableError("its code is not recognized")
    return [] if probe.is_patched else probe.writes


def _earlier_probe(program: Program, markers: Sequence[Marker]) -> EarlierProbe | None:
    """Seek the probe from the sites, and then beside the empty function, which an idle marker points at."""
    from markpatch.analysis.earlier_probe import find_earlier_probe, find_earlier_probe_near

    sites = [site for marker in markers for site in marker.sites if site.prints_unchecked]
    for site in sites[:_MOST_SITES]:
        if probe := find_earlier_probe(program, site):
            return probe
    file = program.elf
    control = next((control for marker in markers for control in marker.controls), None)
    idle = control and file.pointer(control + records.marker_field("idle", file.pointer_size))
    return find_earlier_probe_near(program, idle) if idle and isinstance(idle, int) else None


def print_guard(locator: Locator, markers: Sequence[Marker]) -> Probe:
    """Return the guard for a file that has these markers. Raises UnpatchableError."""
    sites = [_site_before(call) for call in unguarded_writes(locator.elf, markers)]
    probe = DeclaredProbes(locator).probe(GUARD_DECLARATION._replace(sites=sites))
    # As at a function's entry, the stub must run at that very instruction.
    points = tuple(point._replace(boundary=FunctionBoundary(is_entry=True)) for point in probe.points)
    return probe._replace(points=points)


def _site_before(call: Instruction) -> DeclaredSite:
    convention = STUBS[call.isa].convention
    size = convention.pointer_size
    kinds = _ARGUMENT_COUNT * [ArgumentKind(size)]
    places = [place for (place,) in convention.places(kinds, pushed=-convention.first_on_stack)]
    return DeclaredSite(call.address, call.isa, [Operand("", size, False, False, place) for place in places])
