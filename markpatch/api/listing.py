"""list"""

import os

from markpatch.api import PathLike
from markpatch.api.sources import with_sources
from markpatch.elf.image import Image
from markpatch.elf.opening import open_all
from markpatch.markers import find_markers, why_no_markers
from markpatch.markers.origins import defined_functions
from markpatch.markers.table import read_table
from markpatch.markers.usdt import read_usdt
from markpatch.model import Listing
from markpatch.progress import tracked


def list_markers(*paths: PathLike, origins: bool = True) -> list[Listing]:
    """The markers of executables, libraries and object files. An archive gives a Listing for each member.

    `origins=False` saves the time of finding `Site.inlined_from` and `Listing.functions`.
    """
    return [listing_of(image, origins) for path in tracked(paths, "listing") for image in open_all(os.fspath(path))]


def listing_of(image: Image, origins: bool = True) -> Listing:
    """The same for one file or loaded module."""
    table, notes = read_table(image), read_usdt(image)
    markers = tuple(with_sources(image, find_markers(image, table, notes), origins))
    notices = [] if markers else [f"{image.path}: {why_no_markers(image)}"]
    if table.unreadable:
        notices.append(f"{image.path}: {len(table.unreadable)} damaged records of its marker table are left out")
    if notes.unreadable:
        notices.append(f"{image.path}: {len(notes.unreadable)} damaged USDT notes are left out")
    if not origins or not markers:
        return Listing(image.path, markers, tuple(notices))
    return Listing(image.path, markers, tuple(notices), defined_functions(image, markers))
