"""Readers that turn an image into markers, one for each way of describing them."""

import dataclasses
from collections.abc import Sequence

from markpatch.elf.file import DEBUG_FILE, ElfFile
from markpatch.elf.image import Image
from markpatch.errors import NoSuchMarkerError
from markpatch.globs import matching
from markpatch.model import Marker
from markpatch.sites.convention import read_convention
from markpatch.sites.table import Table, read_table
from markpatch.sites.usdt import Notes, read_usdt

NO_MARKERS = "it has no markers and no USDT probes"


def find_markers(image: Image, table: Table | None = None, notes: Notes | None = None) -> list[Marker]:
    """Every marker, by name. Source lines are those of the table; see with_lines."""
    table = table or read_table(image)
    markers = _with_notes(table.markers, (notes or read_usdt(image)).markers) + read_convention(image, table.places)
    return sorted(markers, key=lambda marker: (marker.name, marker.layout))


def _with_notes(described: list[Marker], probes: list[Marker]) -> list[Marker]:
    """A patched probe is in both a table and a note, whose nop comes just before the table's site."""
    unpatched = {probe.name: probe for probe in probes}
    joined = []
    for marker in described:
        probe = unpatched.pop(marker.name, None) if marker.layout == "usdt" else None
        if probe and len(probe.sites) == len(marker.sites):
            sites = (
                dataclasses.replace(site, usdt=noted.usdt)
                for site, noted in zip(marker.sites, probe.sites, strict=True)
            )
            marker = dataclasses.replace(marker, sites=tuple(sites))
        joined.append(marker)
    return joined + list(unpatched.values())


def with_lines(image: Image, marker: Marker) -> Marker:
    """Fill in from DWARF the source lines that no table gives. This can be slow."""
    if all(site.file for site in marker.sites):
        return marker
    sites = []
    for site in marker.sites:
        found = None if site.file else image.source_line(site.address)
        sites.append(dataclasses.replace(site, file=found[0], line=found[1]) if found else site)
    return dataclasses.replace(marker, sites=tuple(sites))


def why_no_markers(image: Image) -> str:
    """What to say of an image in which `find_markers` found none. This may read the whole file."""
    if not isinstance(image, ElfFile):
        return NO_MARKERS
    if image.is_debug_file:
        return DEBUG_FILE
    if any(section.name.startswith(".gnu.lto_") for section in image.sections):
        return "it is an LTO object, which has no code until it is linked"
    if image.has_symbol_table:
        return NO_MARKERS
    if image.data.find(b"__mark_") >= 0:
        return (
            f"{NO_MARKERS}, but it is stripped and names symbols of the 2006 convention; "
            "such markers are found by their symbols, so use an unstripped copy"
        )
    return f"{NO_MARKERS}; it is stripped, so any that only symbols describe cannot be seen"


def select(where: str, markers: Sequence[Marker], patterns: Sequence[str], why_none: str) -> list[Marker]:
    """The markers that match any of the shell patterns. Each pattern must match one."""
    names = {marker.name for marker in markers}
    chosen = set()
    if not patterns:
        raise NoSuchMarkerError(f"{where}: no pattern was given; '*' matches every marker")
    for pattern in patterns:
        matches = matching(names, pattern)
        if not matches:
            raise NoSuchMarkerError(f"{where}: no marker matches '{pattern}'{_advice(pattern, names, why_none)}")
        chosen.update(matches)
    return [marker for marker in markers if marker.name in chosen]


def select_to_switch(where: str, markers: Sequence[Marker], patterns: Sequence[str], why_none: str) -> list[Marker]:
    """As `select`, but in a file with markers of its own, USDT probes match only patterns that have a colon.

    Such probes are MARK_USDT's twins of those markers, or came with a library that was linked in.
    """
    others = [marker for marker in markers if not marker.is_unpatched_probe]
    others = others if any(marker.layout != "usdt" for marker in markers) else list(markers)
    if not patterns:
        return select(where, markers, patterns, why_none)
    names = {
        marker.name
        for pattern in patterns
        for marker in select(where, markers if ":" in pattern else others, [pattern], why_none)
    }
    return [marker for marker in markers if marker.name in names]


def _advice(pattern: str, names: set[str], why_none: str) -> str:
    if "=" in pattern:
        return "; a format can follow a pattern only where `enable` patches a file"
    if not names:
        return f": {why_none}"
    import difflib

    bare = pattern.strip("*?")
    near = difflib.get_close_matches(bare, sorted(names)) or sorted(name for name in names if bare in name)[:3]
    if not near:
        return "; `markpatch list` shows those it has"
    return " (did you mean " + " or ".join(f"'{name}'" for name in near) + "?)"
