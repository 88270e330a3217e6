"""enable and disable, in files"""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from markpatch.api import PathLike
from markpatch.api.choosing import Choice, choose
from markpatch.elf.file import ElfFile
from markpatch.elf.image import Image
from markpatch.elf.opening import open_linked
from markpatch.errors import MarkpatchError, RefusedError
from markpatch.model import Edit, Import, Marker, Outcome, Pointer
from markpatch.rewrite.edits import file_edits
from markpatch.rewrite.output import Source, choose_destination, write_copy
from markpatch.rewrite.plan import Planner, Wanted
from markpatch.rewrite.probes import find_probe
from markpatch.sites import find_markers, why_no_markers
from markpatch.sites.convention import is_empty_function
from markpatch.sites.table import read_table
from markpatch.usdt.formats import was_patched_with

if TYPE_CHECKING:
    from markpatch.usdt.planning import ProbePlan


class _Request(NamedTuple):
    wanted: Wanted
    probe: str | None = None
    format: str | None = None
    libraries: Sequence[str] = ()


def enable(
    path: PathLike,
    *patterns: str,
    output: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
    inline: bool = False,
    probe: str | None = None,
    format: str | None = None,
    load: Sequence[PathLike] = (),
) -> Outcome:
    """Switch on the markers that match, all of them or none.

    Give one of `output`, `in_place` and `dry_run`. The markers call the built-in probe, unless
    `inline` chooses the one compiled into each site, or `probe` names a function of the file.

    USDT probes print their operands with the format of a `PATTERN=FORMAT`, else with `format`, or
    else as numbers. Of those that only a glob matches, any that cannot be patched are left off and
    named in the notices. `load` are libraries that the file is to load at start.
    """
    where = os.fspath(path)
    wanted = wanted_state(where, inline, probe)
    libraries = [_library_name(where, library) for library in ([load] if isinstance(load, str | os.PathLike) else load)]
    return _switch(
        where,
        patterns,
        choose_destination(where, output, in_place, dry_run),
        _Request(wanted, probe, format, libraries),
    )


def disable(
    path: PathLike,
    *patterns: str,
    output: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
) -> Outcome:
    """Switch off the markers that match, undoing every edit that `enable` made for them."""
    where = os.fspath(path)
    return _switch(where, patterns, choose_destination(where, output, in_place, dry_run), _Request("off"))


def wanted_state(where: str, inline: bool, probe: str | None) -> Wanted:
    if inline and probe is not None:
        raise MarkpatchError(f"{where}: a marker runs either its inline probe or a named one, not both")
    return "inline" if inline else "call"


def _library_name(where: str, library: PathLike) -> str:
    """A file is recorded by its full path. Anything else without a slash is left for the dynamic linker to find."""
    name = os.fspath(library)
    if name.startswith(("$ORIGIN", "${ORIGIN}")) or ("/" not in name and not os.path.exists(name) and ".so" in name):
        return name
    target, loaded = open_linked(where)[0], open_linked(name)[0]
    if loaded.machine != target.machine or loaded.is_program:
        raise RefusedError(f"{name}: is not a shared library for the machine of {where}")
    return os.path.abspath(name)


def _switch(path: str, patterns: Sequence[str], destination: str | None, request: _Request) -> Outcome:
    elf, status = open_linked(path)
    table = read_table(elf)
    if table.unreadable:
        raise elf.corrupt(f"the record at {table.unreadable[0].address:#x} of its marker table is damaged")
    everything = find_markers(elf, table)
    choice = Choice([], {}, set())
    if patterns or not request.libraries:
        why_none = "" if everything else why_no_markers(elf)
        choice = choose(path, everything, patterns, request.format, why_none)
    _check_formats(path, choice)
    pointer = None if request.probe is None else find_probe(elf, request.probe)
    new = [marker for marker in choice.markers if marker.is_unpatched_probe and request.wanted == "call"]
    markers = [marker for marker in choice.markers if not (marker.is_unpatched_probe and request.wanted == "call")]
    edits_by_name, notices = _switch_in_place(elf, everything, markers, request.wanted, pointer)
    edits = [edit for own in edits_by_name.values() for edit in own]
    plan = _plan_probes(elf, everything, new, choice, bool(markers)) if new else None
    patched = set(plan.markers if plan else ())
    notices += plan.notices if plan else ()
    libraries = [library for library in dict.fromkeys(request.libraries) if library not in elf.needed]
    shown, check = edits, None
    if patched or libraries:
        from markpatch.rewrite.verification import check_extended
        from markpatch.usdt.additions import Additions

        if plan and isinstance(pointer, Import):
            raise RefusedError(f"{path}: '{request.probe}' is defined in another file; a USDT probe cannot call it")
        added = Additions(elf, plan if patched else None, pointer if isinstance(pointer, int) else None, libraries)
        shown, edits = edits + added.edits + added.shown, added.extension.edits(edits + added.edits)
        notices += added.notices + added.extension.notices
        check = functools.partial(check_extended, elf)
    if destination is not None:
        notices += write_copy(Source(path, elf.data, status), edits, destination, check)
    names = sorted(patched | {marker.name for marker in markers})
    changed = sorted(patched | {name for name, own in edits_by_name.items() if own})
    return Outcome(tuple(names), tuple(shown), tuple(notices), tuple(changed), tuple(libraries))


def _check_formats(path: str, choice: Choice) -> None:
    for marker in choice.markers:
        if (format := choice.formats.get(marker.name)) is None:
            continue
        if marker.layout != "usdt":
            raise RefusedError(f"{path}: '{marker.name}' has a format of its own; --format and = are for USDT probes")
        if marker.is_patched_probe and not all(was_patched_with(site, format) for site in marker.sites):
            raise RefusedError(
                f"{path}: '{marker.name}' was patched with the format {marker.format!r}; start from the original file"
            )


def _switch_in_place(
    elf: ElfFile, everything: Sequence[Marker], markers: Sequence[Marker], wanted: Wanted, probe: Pointer | None
) -> tuple[dict[str, list[Edit]], list[str]]:
    """The edits by marker name, and any notices."""
    planner = Planner(elf)
    edits: dict[str, list[Edit]] = defaultdict(list)
    for marker in markers:
        edits[marker.name] += file_edits(elf, planner.plan(marker, wanted, probe))
    notices = list(idle_notices(elf, markers, probe)) if wanted == "call" else []
    if wanted != "off" and any(marker.layout != "usdt" for marker in markers):
        from markpatch.checks.gate import check_switchable

        notices += check_switchable(elf, everything, markers, wanted)
    return edits, notices


def _plan_probes(
    elf: ElfFile, everything: Sequence[Marker], probes: Sequence[Marker], choice: Choice, has_others: bool
) -> "ProbePlan":
    from markpatch.usdt.planning import ProbePlan

    plan = ProbePlan(elf, everything, probes, choice.formats)
    if plan.refusals.keys() & choice.named or not (plan.markers or has_others):
        raise RefusedError(*plan.refusals.values())
    return plan


def idle_notices(image: Image, markers: Sequence[Marker], probe: Pointer | None) -> Iterator[str]:
    """Notices for markers that are on but still call the empty function."""
    for marker in markers:
        pointers = {image.pointer(slot) for slot in marker.call_slots} if probe is None else {probe}
        if not marker.controls and all(is_empty_function(image, pointer) for pointer in pointers):
            yield (
                f"{image.path}: '{marker.name}' is on but still calls the empty function, "
                "so nothing will be seen; name a probe with --probe"
            )
