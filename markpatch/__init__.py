"""Find, check and switch the markers in ELF binaries. docs/api.md describes this interface."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from markpatch.api.auditing import audit, sarif
    from markpatch.api.diffing import diff
    from markpatch.api.documents import diff_document, manifest
    from markpatch.api.fencing import fence
    from markpatch.api.listing import list_markers
    from markpatch.api.loading import load, unload
    from markpatch.api.patching import patch
    from markpatch.api.processes import list_process
    from markpatch.api.running import prepare_run, run
    from markpatch.api.runtime import build_runtime
    from markpatch.api.showing import MarkerView, show
    from markpatch.api.switching import disable, disable_process, enable, enable_process
    from markpatch.api.tracing import record, stat, trace
    from markpatch.checks.documents import audit_document
    from markpatch.checks.findings import Finding
    from markpatch.errors import BadFileError, MarkpatchError, NoSuchMarkerError, RefusedError, WriteError
    from markpatch.model import Change, Edit, Insert, Listing, Marker, Operand, Outcome, Replace, Site, Usdt
    from markpatch.resources import cflags, cmake_dir, include_dir, pkgconfig_dir
    from markpatch.tracing.events import Event, StackFrame
    from markpatch.tracing.saving import Recorded
    from markpatch.tracing.statistics import Statistics, StatRow
    from markpatch.tracing.stream import Trace
    from markpatch.tracing.tables import stat_document

__version__ = "0.1.0"

__all__ = [
    "BadFileError",
    "Change",
    "Edit",
    "Event",
    "Finding",
    "Insert",
    "Listing",
    "Marker",
    "MarkerView",
    "MarkpatchError",
    "NoSuchMarkerError",
    "Operand",
    "Outcome",
    "Recorded",
    "RefusedError",
    "Replace",
    "Site",
    "StackFrame",
    "StatRow",
    "Statistics",
    "Trace",
    "Usdt",
    "WriteError",
    "audit",
    "audit_document",
    "build_runtime",
    "cflags",
    "cmake_dir",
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
    "patch",
    "pkgconfig_dir",
    "prepare_run",
    "record",
    "run",
    "sarif",
    "show",
    "stat",
    "stat_document",
    "trace",
    "unload",
]

# Each name is imported when it is first used, so that a command pays only for what it does.
_HOMES = {
    "api.auditing": "audit sarif",
    "api.diffing": "diff",
    "api.documents": "diff_document manifest",
    "api.fencing": "fence",
    "api.listing": "list_markers",
    "api.loading": "load unload",
    "api.patching": "patch",
    "api.processes": "list_process",
    "api.running": "prepare_run run",
    "api.runtime": "build_runtime",
    "api.showing": "MarkerView show",
    "api.switching": "disable disable_process enable enable_process",
    "api.tracing": "record stat trace",
    "checks.documents": "audit_document",
    "checks.findings": "Finding",
    "errors": "BadFileError MarkpatchError NoSuchMarkerError RefusedError WriteError",
    "model": "Change Edit Insert Listing Marker Operand Outcome Replace Site Usdt",
    "resources": "cflags cmake_dir include_dir pkgconfig_dir",
    "tracing.events": "Event StackFrame",
    "tracing.saving": "Recorded",
    "tracing.statistics": "Statistics StatRow",
    "tracing.stream": "Trace",
    "tracing.tables": "stat_document",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names.split():
                return globals().setdefault(name, getattr(importlib.import_module(f"markpatch.{home}"), name))
        raise AttributeError(f"module 'markpatch' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
