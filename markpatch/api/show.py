"""`show` gives the annotated code of markers, and their slots: the pointers by which they are switched."""

import os
from collections import defaultdict
from collections.abc import Iterator

from markpatch.analysis.object_text import instruction_text, relocation_text
from markpatch.api import PathLike
from markpatch.api.common.sources import Sources, published
from markpatch.arch.code import disassemble
from markpatch.classes import dataclass
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile
from markpatch.elf.opening import open_all
from markpatch.markers import find_markers, why_no_markers
from markpatch.markers.pointer_text import describe_pointer
from markpatch.markers.selection import select
from markpatch.model import IsaName, Marker, Site, Slots
from markpatch.progress import working

_SITE_LINES, _PATH_LINES = 6, 16


@dataclass(frozen=True, slots=True)
class SlotView:
    """A pointer of a marker, with a description of what it points to."""

    role: str
    address: int
    value: str


@dataclass(frozen=True, slots=True)
class CodeLine:
    """An instruction, with a note if it is a site or a site's target."""

    address: int
    code: bytes
    text: str
    note: str | None


@dataclass(frozen=True, slots=True)
class SiteView:
    """A site with its slots and its code."""

    site: Site
    slots: tuple[SlotView, ...]
    code: tuple[tuple[CodeLine, ...], ...]  # These are runs of instructions: the site, then the paths from it.


@dataclass(frozen=True, slots=True)
class MarkerView:
    """All that `show` prints of one marker."""

    path: str
    marker: Marker
    probes: tuple[SlotView, ...]
    sites: tuple[SiteView, ...]


@working("reading markers")
def show(path: PathLike, *patterns: str) -> list[MarkerView]:
    """Return the slots and the annotated code of the markers that match."""
    where = os.fspath(path)
    found = {image: find_markers(image) for image in open_all(where)}
    everything = [marker for markers in found.values() for marker in markers]
    why_none = "" if everything else next(map(why_no_markers, found), "it is empty")
    names = {marker.name for marker in select(where, everything, patterns, why_none)}
    views = []
    for image, markers in found.items():
        chosen = Sources(image).completed([marker for marker in markers if marker.name in names])
        views += [_view(image, marker) for marker in chosen]
    return views


def _view(image: Image, marker: Marker) -> MarkerView:
    probes = tuple(_slot(image, "call", address) for address in marker.call_slots)
    marker = published(image, marker)
    return MarkerView(image.path, marker, probes, tuple(_site_view(image, marker, site) for site in marker.sites))


def _slot(image: Image, role: str, address: int) -> SlotView:
    return SlotView(role, image.public_address(address), describe_pointer(image, image.pointer(address)))


def _site_view(image: Image, marker: Marker, site: Site) -> SiteView:
    """Return a site's slots, and the code at the site and at each place that it can lead to."""
    start = site.address if site.image_address is None else site.image_address
    notes: dict[int, list[str]] = defaultdict(list)
    notes[start].append(f"site ({site.state or 'damaged'})")
    slots = []
    if isinstance(switch := site.switch, Slots):
        roles = switch.by_role()
        slots = [_slot(image, role, address) for role, address in roles.items()]
        targets = {role: image.pointer(at) for role, at in roles.items() if role != "jump_over"}
        for role, value in {**targets, "off": switch.off_value}.items():
            if isinstance(value, int):
                notes[image.code_address(value)].append(f"{role.removeprefix('jump_')} target")
    if site.call_path is not None:
        notes[site.call_path].append("path when on" if marker.is_flag else "call path")
    runs: list[tuple[CodeLine, ...]] = []
    shown: set[int] = set()
    for address in notes.copy():
        if address not in shown and image.is_code(address):
            count = _PATH_LINES if address == site.call_path else _SITE_LINES
            runs.append(tuple(_code(image, site.isa, address, count, notes, shown)))
    return SiteView(site, tuple(slots), tuple(run for run in runs if run))


def _code(
    image: Image, isa: IsaName, address: int, count: int, notes: dict[int, list[str]], shown: set[int]
) -> Iterator[CodeLine]:
    """Yield up to `count` lines from an address, and add them to `shown`. It stops at a line that is there already."""
    function = image.symbols.function_at(address)
    while count > 0 and address not in shown and (function is None or address < function.end):
        is_data = image.symbols.mapping_at(address) == "d"
        lines = [] if is_data else disassemble(isa, image.read_up_to(address, 15), address)
        code = image.read_up_to(address, lines[0].size if lines else 2 if address % 4 else 4)
        if not code or not (lines or is_data):
            return
        text = str(lines[0]) if lines else "(data)"
        if isinstance(image, ObjectFile):
            code = image.read_stored(address, len(code))
            names = (
                f" <{relocation_text(image, relocation, None)}>"
                for relocation in image.relocations_in(address, address + len(code))
            )
            text = instruction_text(image, isa, address, len(code)) if lines else text + "".join(names)
        yield CodeLine(image.public_address(address), code, text, ", ".join(notes.get(address, ())) or None)
        shown.add(address)
        address, count = address + len(code), count - 1
