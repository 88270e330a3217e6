"""Mark, trace and patch Linux programs, in their files or while they run. docs/api.md describes this interface."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from markpatch.api.audit import audit, sarif
    from markpatch.api.common.documents import diff_document, functions_document, manifest, patch_document
    from markpatch.api.diff import diff
    from markpatch.api.disable import disable, disable_process
    from markpatch.api.enable import enable, enable_process
    from markpatch.api.fence import fence
    from markpatch.api.list import list_markers, list_process
    from markpatch.api.list_functions import FunctionListing, ListedFunction, list_functions
    from markpatch.api.load import load
    from markpatch.api.patch import patch
    from markpatch.api.record import record
    from markpatch.api.revert import revert
    from markpatch.api.run import prepare_run, run
    from markpatch.api.runtime import build_runtime
    from markpatch.api.show import MarkerView, show
    from markpatch.api.show_place import PlaceView, show_place
    from markpatch.api.stat import stat
    from markpatch.api.trace import trace
    from markpatch.api.unload import unload
    from markpatch.checks.documents import audit_document
    from markpatch.checks.findings import Finding
    from markpatch.errors import BadFileError, MarkpatchError, NoSuchMarkerError, RefusedError, WriteError
    from markpatch.model import (
        Bytes,
        Call,
        Change,
        Edit,
        Insert,
        Listing,
        Marker,
        NamedPatch,
        Operand,
        Outcome,
        Replace,
        Site,
        Usdt,
    )
    from markpatch.resources import cflags, cmake_dir, include_dir, pkgconfig_dir
    from markpatch.tracing.events.event import Event, StackFrame
    from markpatch.tracing.recording_writer import Recorded
    from markpatch.tracing.statistics.tables import stat_document
    from markpatch.tracing.statistics.tally import Statistics, StatRow
    from markpatch.tracing.trace import Trace

__version__ = "0.1.0"

__all__ = [
    "BadFileError",
    "Bytes",
    "Call",
    "Change",
    "Edit",
    "Event",
    "Finding",
    "FunctionListing",
    "Insert",
    "ListedFunction",
    "Listing",
    "Marker",
    "MarkerView",
    "MarkpatchError",
    "NamedPatch",
    "NoSuchMarkerError",
    "Operand",
    "Outcome",
    "PlaceView",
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
    "functions_document",
    "include_dir",
    "list_functions",
    "list_markers",
    "list_process",
    "load",
    "manifest",
    "patch",
    "patch_document",
    "pkgconfig_dir",
    "prepare_run",
    "record",
    "revert",
    "run",
    "sarif",
    "show",
    "show_place",
    "stat",
    "stat_document",
    "trace",
    "unload",
]

# Each name is imported when it is first used, so that a command pays only for what it does.
_HOMES = {
    "api.audit": "audit sarif",
    "api.common.documents": "diff_document functions_document manifest patch_document",
    "api.diff": "diff",
    "api.disable": "disable disable_process",
    "api.enable": "enable enable_process",
    "api.fence": "fence",
    "api.list": "list_markers list_process",
    "api.list_functions": "FunctionListing ListedFunction list_functions",
    "api.load": "load",
    "api.patch": "patch",
    "api.record": "record",
    "api.revert": "revert",
    "api.run": "prepare_run run",
    "api.runtime": "build_runtime",
    "api.show": "MarkerView show",
    "api.show_place": "PlaceView show_place",
    "api.stat": "stat",
    "api.trace": "trace",
    "api.unload": "unload",
    "checks.documents": "audit_document",
    "checks.findings": "Finding",
    "errors": "BadFileError MarkpatchError NoSuchMarkerError RefusedError WriteError",
    "model": "Bytes Call Change Edit Insert Listing Marker NamedPatch Operand Outcome Replace Site Usdt",
    "resources": "cflags cmake_dir include_dir pkgconfig_dir",
    "tracing.events.event": "Event StackFrame",
    "tracing.recording_writer": "Recorded",
    "tracing.statistics.tally": "Statistics StatRow",
    "tracing.trace": "Trace",
    "tracing.statistics.tables": "stat_document",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names.split():
                return globals().setdefault(name, getattr(importlib.import_module(f"markpatch.{home}"), name))
        raise AttributeError(f"module 'markpatch' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
