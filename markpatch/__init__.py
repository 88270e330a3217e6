"""Find, check and switch the markers in ELF binaries. docs/api.md describes this interface."""

from markpatch.api.auditing import audit, sarif
from markpatch.api.diffing import diff
from markpatch.api.documents import diff_document, manifest
from markpatch.api.fencing import fence
from markpatch.api.listing import list_markers
from markpatch.api.loading import load, unload
from markpatch.api.processes import disable_process, enable_process, list_process
from markpatch.api.running import prepare_run, run
from markpatch.api.runtime import build_runtime
from markpatch.api.showing import MarkerView, show
from markpatch.api.switching import disable, enable
from markpatch.api.tracing import trace
from markpatch.checks.documents import audit_document
from markpatch.checks.findings import Finding
from markpatch.errors import BadFileError, MarkpatchError, NoSuchMarkerError, RefusedError, WriteError
from markpatch.model import Change, Edit, Listing, Marker, Operand, Outcome, Site, Usdt
from markpatch.resources import cflags, include_dir
from markpatch.tracing.events import Event
from markpatch.tracing.session import Trace

__version__ = "0.1.0"

__all__ = [
    "BadFileError",
    "Change",
    "Edit",
    "Event",
    "Finding",
    "Listing",
    "Marker",
    "MarkerView",
    "MarkpatchError",
    "NoSuchMarkerError",
    "Operand",
    "Outcome",
    "RefusedError",
    "Site",
    "Trace",
    "Usdt",
    "WriteError",
    "audit",
    "audit_document",
    "build_runtime",
    "cflags",
    "diff",
    "diff_document",
    "disable",
    "disable_process",
    "enable",
    "enable_process",
    "fence",
    "include_dir",
    "list_markers",
    "list_process",
    "load",
    "manifest",
    "prepare_run",
    "run",
    "sarif",
    "show",
    "trace",
    "unload",
]
