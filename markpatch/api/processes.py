"""list, in a running process"""

import dataclasses

from markpatch.api.listing import listing_of
from markpatch.model import Listing
from markpatch.targets.process.modules import Process, left_out


def list_process(pid: int) -> list[Listing]:
    """The markers of a process's executable, and of each library that has any, as they are now."""
    with Process(pid) as process:
        modules = process.modules()
        listings = [listing_of(module, origins=False) for module in modules]
        notices = left_out(process, modules)
    marked = [listing for listing in listings if listing.markers]
    first, *others = marked or listings[:1] or [Listing(f"process {pid}", ())]
    return [dataclasses.replace(first, notices=(*notices, *first.notices)), *others]
