"""list, in a running process"""

import dataclasses

from markpatch.api.list import listing_of
from markpatch.model import Listing
from markpatch.targets.process.modules import Process, left_out
from markpatch.targets.process.patch_sets import PatchSets
from markpatch.targets.process.scratch_regions import read_rooms


def list_process(pid: int) -> list[Listing]:
    """The markers of a process's executable, and of each library that has any, as they are now."""
    with Process(pid) as process:
        modules = process.modules()
        rooms = read_rooms(process)
        listings = [_with_patched_probes(listing_of(it, origins=False), PatchSets(it, rooms)) for it in modules]
        notices = left_out(process, modules)
    marked = [listing for listing in listings if listing.markers]
    first, *others = marked or listings[:1] or [Listing(f"process {pid}", ())]
    return [dataclasses.replace(first, notices=(*notices, *first.notices)), *others]


def _with_patched_probes(listing: Listing, patch_sets: PatchSets) -> Listing:
    """A probe that is patched in memory is on, though its note and its nop are as they were."""
    formats = {key.name: key.format for key in patch_sets.listeners()}
    markers = []
    for marker in listing.markers:
        if marker.is_unpatched_probe and marker.name in formats:
            sites = (dataclasses.replace(site, state="call", format=formats[marker.name]) for site in marker.sites)
            marker = dataclasses.replace(marker, sites=tuple(sites))
        markers.append(marker)
    return dataclasses.replace(listing, markers=tuple(markers))
