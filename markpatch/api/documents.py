"""Results as JSON documents. markpatch/schemas describes them."""

from collections.abc import Iterable
from typing import Any

from markpatch.model import Listing, Marker, Site

SCHEMA = 1
Document = dict[str, Any]


def manifest(listings: Iterable[Listing]) -> Document:
    """What `markpatch list --json` prints."""
    files = [{"path": listing.path, "markers": [_marker(m) for m in listing.markers]} for listing in listings]
    return {"schema": SCHEMA, "files": files}


def _marker(marker: Marker) -> Document:
    return {
        "name": marker.name,
        "layout": marker.layout,
        "state": marker.state,
        "format": marker.format,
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
    }
