"""`list` gives the markers and the named patches of files or of a running process.

The code for processes is imported only where it is needed, so that listing a file starts quickly.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from markpatch.api import PathLike
from markpatch.api.common.sources import Sources, published
from markpatch.classes import replace
from markpatch.elf.file import ElfFile
from markpatch.elf.image import Image
from markpatch.elf.opening import open_all
from markpatch.elf.patch_records import patch_records
from markpatch.errors import BadFileError
from markpatch.markers import find_markers, why_no_markers
from markpatch.markers.defined_functions import defined_functions
from markpatch.markers.table import read_table
from markpatch.markers.usdt import read_usdt
from markpatch.model import Listing, NamedPatch
from markpatch.progress import tracked, working

if TYPE_CHECKING:
    from markpatch.targets.process.live_patches.records import LivePart
    from markpatch.targets.process.patch_sets import PatchSets


@working("listing")
def list_markers(*paths: PathLike, origins: bool = True, libs: bool = False) -> list[Listing]:
    """Return the markers of executables, libraries and object files. An archive gives a Listing for each member.

    `origins=False` saves the time of finding `Site.inlined_from` and `Listing.functions`. With `libs`, a path
    may be a command's name, and each library that it needs and that has markers gives a Listing too.
    """
    if libs:
        return [listing for path in paths for listing in _with_libraries(os.fspath(path), origins)]
    return [_listing_of(image, origins) for path in tracked(paths, "listing") for image in open_all(os.fspath(path))]


@working("listing")
def list_process(pid: int) -> list[Listing]:
    """Return the markers and the patches of a process's executable, and of each library that has any, as they are."""
    from markpatch.targets.process.live_patches.records import read_parts
    from markpatch.targets.process.modules import Process, left_out
    from markpatch.targets.process.patch_sets import PatchSets
    from markpatch.targets.process.scratch_regions import read_regions

    with Process(pid) as process:
        modules = process.modules()
        regions = read_regions(process)
        parts = [part for part in read_parts(process, modules, regions) if part.is_in_place]
        listings = []
        for module in modules:
            listing = _listing_of(module, origins=False, live=[part for part in parts if part.module is module])
            listings.append(_with_patched_probes(listing, PatchSets(module, regions)))
        notices = left_out(process, modules)
    marked = [listing for listing in listings if listing.markers or listing.patches]
    first, *others = marked or listings[:1] or [Listing(f"process {pid}", ())]
    return [replace(first, notices=(*notices, *first.notices)), *others]


def _with_patched_probes(listing: Listing, patch_sets: "PatchSets") -> Listing:
    """Show the USDT probes that are patched in memory as on, though their notes and nops are as they were."""
    formats = {key.name: key.format for key in patch_sets.listeners()}
    markers = []
    for marker in listing.markers:
        if marker.is_unpatched_probe and marker.name in formats:
            sites = (replace(site, state="call", format=formats[marker.name]) for site in marker.sites)
            marker = replace(marker, sites=tuple(sites))
        markers.append(marker)
    return replace(listing, markers=tuple(markers))


def _with_libraries(name: str, origins: bool) -> list[Listing]:
    """List a program and those of its libraries that have markers."""
    from markpatch.targets.process.launch.libraries import program_and_libraries

    own, *others = (_listing_of(file, origins) for file in program_and_libraries(name))
    marked = [listing for listing in others if listing.markers or listing.patches]
    if own.markers or own.patches:
        return [own, *marked]
    return marked or [replace(own, notices=(f"{own.path}: neither it nor its libraries have markers or USDT probes",))]


def _listing_of(image: Image, origins: bool = True, live: Sequence["LivePart"] = ()) -> Listing:
    """Return what one file or loaded module has, with notices of what could not be read. `live` are its patches."""
    table, notes = read_table(image), read_usdt(image)
    sources = Sources(image)
    found = sources.completed(find_markers(image, table, notes), origins)
    markers = tuple(published(image, marker) for marker in found)
    patches, notices = _stored_patches(image)
    patches += tuple(NamedPatch(part.record.name, tuple(part.record.places)) for part in live)
    notices += (
        f"{image.path}: only a part of the patch '{part.record.name}' is in place; revert it"
        for part in live
        if part.is_partial
    )
    if not markers and not patches:
        notices.append(f"{image.path}: {why_no_markers(image)}")
    if isinstance(file := image.stored, ElfFile) and file.symbol_file is file.dwarf_file is file:
        notices += (f"{image.path}: its debug file is not used: {why}" for why in file.rejected_debug_files)
    notices += sources.notices
    if table.unreadable:
        notices.append(f"{image.path}: {len(table.unreadable)} damaged records of its marker table are left out")
    if notes.unreadable:
        notices.append(f"{image.path}: {len(notes.unreadable)} damaged USDT notes are left out")
    functions = defined_functions(image, markers) if origins and markers else None
    return Listing(image.path, markers, tuple(notices), functions, patches)


def _stored_patches(image: Image) -> tuple[tuple[NamedPatch, ...], list[str]]:
    """Return the named patches in an image's file, or else a notice of why they cannot be read."""
    try:
        records = patch_records(file) if isinstance(file := image.stored, ElfFile) else []
    except BadFileError as error:
        return (), error.lines()
    return tuple(NamedPatch(record.name, tuple(record.places)) for record in records), []
