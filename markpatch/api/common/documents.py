"""Turns results into the JSON documents that markpatch/schemas describes."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from markpatch.model import Change, Edit, Listing, Marker, NamedPatch, Operand, Outcome, Site

if TYPE_CHECKING:
    from markpatch.api.list_functions import FunctionListing, ListedFunction

SCHEMA = 1
Document = dict[str, Any]


def manifest(listings: Iterable[Listing]) -> Document:
    """Return what `markpatch list --json` prints."""
    return {"schema": SCHEMA, "files": [_file(listing) for listing in listings]}


def diff_document(changes: Iterable[Change]) -> Document:
    """Return what `markpatch diff --json` prints."""
    return {"schema": SCHEMA, "changes": [_change(change) for change in changes]}


def functions_document(listing: "FunctionListing") -> Document:
    """Return what `markpatch list -f --json` prints."""
    return {"schema": SCHEMA, "functions": [_function(function) for function in listing.functions]}


def patch_document(outcome: Outcome, dry_run: bool = False) -> Document:
    """Return what `markpatch patch --json` or `markpatch revert --json` prints, given what the verb has returned."""
    patch = outcome.patch or NamedPatch("", ())
    return {
        "schema": SCHEMA,
        "name": patch.name,
        "places": list(patch.places),
        "dry_run": dry_run,
        "processes": list(outcome.processes),
        "edits": [_edit(edit) for edit in outcome.edits],
        "notices": list(outcome.notices),
    }


def _edit(edit: Edit) -> Document:
    before, after = (
        [{"address": address, "bytes": code.hex(), "text": text} for address, code, text in instructions]
        for instructions in (edit.old_instructions, edit.new_instructions)
    )
    return {
        "subject": edit.subject,
        "address": edit.address,
        "offset": None if edit.offset < 0 else edit.offset,
        "old": edit.old.hex(),
        "new": edit.new.hex(),
        "before": before,
        "after": after,
    }


def _function(function: "ListedFunction") -> Document:
    return {
        "name": function.name,
        "symbol": function.symbol,
        "module": function.module,
        "address": function.address,
        "signature": function.signature,
        "file": function.file,
        "line": function.line,
        "refusal": function.refusal,
    }


def _change(change: Change) -> Document:
    return {
        "marker": change.marker,
        "change": change.change,
        "breaking": change.breaking,
        "allowed": change.allowed,
        "old": list(change.old),
        "new": list(change.new),
    }


def _file(listing: Listing) -> Document:
    functions = listing.functions
    return {
        "path": listing.path,
        "markers": [_marker(marker) for marker in listing.markers],
        "functions": {"local": list(functions.local), "global": list(functions.public)} if functions else None,
        "patches": [{"name": patch.name, "places": list(patch.places)} for patch in listing.patches],
    }


def _marker(marker: Marker) -> Document:
    return {
        "name": marker.name,
        "layout": marker.layout,
        "state": marker.state,
        "format": marker.format,
        "patched": marker.is_patched_probe if marker.layout == "usdt" else None,
        "sites": [_site(site) for site in marker.sites],
    }


def _site(site: Site) -> Document:
    return {
        "address": site.address,
        "isa": site.isa,
        "function": site.function,
        "file": site.file,
        "line": site.line,
        "symbol": site.symbol,
        "state": site.state,
        "format": site.format,
        "inlined_from": None if site.inlined_from is None else list(site.inlined_from),
        "arguments": [_argument(operand) for operand in site.usdt.operands] if site.usdt else None,
        "semaphore": site.usdt.semaphore if site.usdt else None,
    }


def _argument(operand: Operand) -> Document:
    return {"size": operand.size, "signed": operand.signed, "float": operand.is_float, "operand": operand.text}
