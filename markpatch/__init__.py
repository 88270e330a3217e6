"""Find, check and switch the markers in ELF binaries. docs/api.md describes this interface."""

from markpatch.api.documents import manifest
from markpatch.api.listing import list_markers
from markpatch.api.showing import MarkerView, show
from markpatch.api.switching import disable, enable
from markpatch.errors import BadFileError, MarkpatchError, NoSuchMarkerError, RefusedError, WriteError
from markpatch.model import Edit, Listing, Marker, Outcome, Site
from markpatch.resources import cflags, include_dir

__version__ = "0.1.0"

__all__ = [
    "BadFileError",
    "Edit",
    "Listing",
    "Marker",
    "MarkerView",
    "MarkpatchError",
    "NoSuchMarkerError",
    "Outcome",
    "RefusedError",
    "Site",
    "WriteError",
    "cflags",
    "disable",
    "enable",
    "include_dir",
    "list_markers",
    "manifest",
    "show",
]
