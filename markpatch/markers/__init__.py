"""Finds the markers, flags and USDT probes in an image. Each is a `Marker`, and each format has a reader:

table.py         the table of markpatch.h, which table_bounds.py finds and whose records are in records.py
usdt.py          the notes of sys/sdt.h
convention.py    the symbols of the 2006 convention, with slots.py and saved_slots.py
static_keys.py   a kernel module's jump table

selection.py and flag_selection.py choose among them by the patterns of a command.
"""

import os
import re

from markpatch.classes import replace
from markpatch.elf.file import DEBUG_FILE, ElfFile
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile
from markpatch.markers.convention import read_convention
from markpatch.markers.static_keys import read_static_keys
from markpatch.markers.table import MarkerTable, read_table
from markpatch.markers.usdt import UsdtNotes, read_usdt
from markpatch.model import Marker

NO_MARKERS = "it has no markers and no USDT probes"
EMULATOR = (
    "it is an emulator, and the program inside it is out of reach; for that program's events, "
    "run a copy from `markpatch enable PROGRAM PATTERN -o COPY`, which prints them"
)


def find_markers(image: Image, table: MarkerTable | None = None, notes: UsdtNotes | None = None) -> list[Marker]:
    """Return every marker of an image, sorted by name. Source lines come only from the table, not from DWARF.

    A caller that has already read the table or the notes can pass them in.
    """
    table = table or read_table(image)
    markers = _with_notes(table.markers, (notes or read_usdt(image)).markers) + read_convention(image, table.places)
    markers += read_static_keys(image)
    return sorted(markers, key=lambda marker: (marker.name, marker.layout))


def _with_notes(described: list[Marker], probes: list[Marker]) -> list[Marker]:
    """Merge the table's markers with the USDT probes.

    A patched probe is in both, and its note's nop comes just before the table's site.
    """
    unpatched = {probe.name: probe for probe in probes}
    joined = []
    for marker in described:
        probe = unpatched.pop(marker.name, None) if marker.layout == "usdt" else None
        if probe and len(probe.sites) == len(marker.sites):
            sites = (replace(site, usdt=noted.usdt) for site, noted in zip(marker.sites, probe.sites, strict=True))
            marker = replace(marker, sites=tuple(sites))
        joined.append(marker)
    return joined + list(unpatched.values())


def is_emulator(path: str) -> bool:
    """Return whether a path names one of qemu's user-mode emulators, which are called qemu-MACHINE."""
    name = os.path.basename(path)
    return name.startswith("qemu-") and bool(
        re.fullmatch(r"qemu-(?!(img|io|nbd|ga|kvm|edid)$)[a-z0-9_]+(-static)?", name)
    )


def why_no_markers(image: Image) -> str:
    """Explain why `find_markers` found nothing in an image. This may read the whole file."""
    if not isinstance(image, ElfFile):
        return NO_MARKERS
    if is_emulator(image.path):
        return EMULATOR
    if image.is_debug_file:
        return DEBUG_FILE
    if isinstance(image, ObjectFile) and image.is_for_lto:
        return "it is an LTO object, which has no code until it is linked"
    if image.has_symbol_table:
        return NO_MARKERS
    if image.data.find(b"__mark_") >= 0:
        return (
            f"{NO_MARKERS}, but it is stripped and names symbols of the 2006 convention; "
            "such markers are found by their symbols, so use an unstripped copy"
        )
    return f"{NO_MARKERS}; it is stripped, so any that only symbols describe cannot be seen"
