"""enable and disable, in files"""

import os
from collections.abc import Iterator, Sequence

from markpatch.api import PathLike
from markpatch.elf.image import Image
from markpatch.elf.opening import open_linked
from markpatch.errors import MarkpatchError, RefusedError
from markpatch.model import Marker, Outcome, Pointer
from markpatch.rewrite.edits import file_edits
from markpatch.rewrite.output import Source, choose_destination, write_copy
from markpatch.rewrite.plan import Planner, Wanted
from markpatch.rewrite.probes import find_probe
from markpatch.sites import find_markers, select_to_switch, why_no_markers
from markpatch.sites.convention import is_empty_function
from markpatch.sites.table import read_table


def enable(
    path: PathLike,
    *patterns: str,
    output: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
    inline: bool = False,
    probe: str | None = None,
) -> Outcome:
    """Switch on the markers that match, all of them or none.

    Give one of `output`, `in_place` and `dry_run`. The markers call the built-in probe, unless
    `inline` chooses the one compiled into each site, or `probe` names a function of the file.
    """
    where = os.fspath(path)
    wanted = wanted_state(where, inline, probe)
    return _switch(where, patterns, choose_destination(where, output, in_place, dry_run), wanted, probe)


def disable(
    path: PathLike,
    *patterns: str,
    output: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
) -> Outcome:
    """Switch off the markers that match, undoing every edit that `enable` made for them."""
    where = os.fspath(path)
    return _switch(where, patterns, choose_destination(where, output, in_place, dry_run), "off", None)


def wanted_state(where: str, inline: bool, probe: str | None) -> Wanted:
    if inline and probe is not None:
        raise MarkpatchError(f"{where}: a marker runs either its inline probe or a named one, not both")
    return "inline" if inline else "call"


def _switch(path: str, patterns: Sequence[str], destination: str | None, wanted: Wanted, probe: str | None) -> Outcome:
    elf, status = open_linked(path)
    table = read_table(elf)
    if table.unreadable:
        raise elf.corrupt(f"the record at {table.unreadable[0].address:#x} of its marker table is damaged")
    everything = find_markers(elf, table)
    markers = select_to_switch(path, everything, patterns, why_no_markers(elf))
    if wanted != "off" and (usdt := next((marker for marker in markers if marker.layout == "usdt"), None)):
        raise RefusedError(
            f"{path}: cannot switch '{usdt.name}': markpatch reads USDT probes but cannot switch them; "
            "attach to it with gdb, bpftrace or perf, or give a pattern that leaves it out"
        )
    pointer = None if probe is None else find_probe(elf, probe)
    planner = Planner(elf)
    edits = file_edits(elf, [step for marker in markers for step in planner.plan(marker, wanted, pointer)])
    notices = list(idle_notices(elf, markers, pointer)) if wanted == "call" else []
    if wanted != "off":
        from markpatch.checks.gate import check_switchable

        notices += check_switchable(elf, everything, markers, wanted)
    if destination is not None:
        notices += write_copy(Source(path, elf.data, status), edits, destination)
    return Outcome(tuple(dict.fromkeys(marker.name for marker in markers)), tuple(edits), tuple(notices))


def idle_notices(image: Image, markers: Sequence[Marker], probe: Pointer | None) -> Iterator[str]:
    """A word on each marker that is on, but to no effect."""
    for marker in markers:
        pointers = {image.pointer(slot) for slot in marker.call_slots} if probe is None else {probe}
        if not marker.controls and all(is_empty_function(image, pointer) for pointer in pointers):
            yield (
                f"{image.path}: '{marker.name}' is on but still calls the empty function, "
                "so nothing will be seen; name a probe with --probe"
            )
