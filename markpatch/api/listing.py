"""list"""

import os

from markpatch.api import PathLike
from markpatch.elf.image import Image
from markpatch.elf.opening import open_all
from markpatch.model import Listing
from markpatch.sites import find_markers, why_no_markers, with_lines
from markpatch.sites.table import read_table


def list_markers(*paths: PathLike) -> list[Listing]:
    """The markers of executables, libraries and object files. An archive gives a Listing for each member."""
    return [listing_of(image) for path in paths for image in open_all(os.fspath(path))]


def listing_of(image: Image) -> Listing:
    table = read_table(image)
    markers = tuple(with_lines(image, marker) for marker in find_markers(image, table))
    notices = [] if markers else [f"{image.path}: {why_no_markers(image)}"]
    if table.unreadable:
        notices.append(f"{image.path}: {len(table.unreadable)} damaged records of its marker table are left out")
    return Listing(image.path, markers, tuple(notices))
