"""list"""

import os

from markpatch.api import PathLike
from markpatch.elf.image import Image
from markpatch.elf.opening import open_all
from markpatch.model import Listing
from markpatch.progress import tracked
from markpatch.sites import find_markers, why_no_markers, with_lines
from markpatch.sites.origins import defined_functions, with_origins
from markpatch.sites.table import read_table
from markpatch.sites.usdt import read_usdt


def list_markers(*paths: PathLike, origins: bool = True) -> list[Listing]:
    """The markers of executables, libraries and object files. An archive gives a Listing for each member.

    `origins=False` saves the time of finding `Site.inlined_from` and `Listing.functions`.
    """
    return [listing_of(image, origins) for path in tracked(paths, "listing") for image in open_all(os.fspath(path))]


def listing_of(image: Image, origins: bool = True) -> Listing:
    table, notes = read_table(image), read_usdt(image)
    markers = tuple(with_lines(image, marker) for marker in find_markers(image, table, notes))
    notices = [] if markers else [f"{image.path}: {why_no_markers(image)}"]
    if table.unreadable:
        notices.append(f"{image.path}: {len(table.unreadable)} damaged records of its marker table are left out")
    if notes.unreadable:
        notices.append(f"{image.path}: {len(notes.unreadable)} damaged USDT notes are left out")
    if not origins or not markers:
        return Listing(image.path, markers, tuple(notices))
    return Listing(image.path, with_origins(image, markers), tuple(notices), defined_functions(image, markers))
