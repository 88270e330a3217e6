"""Checks the formats that the user gives against the markers that they are for."""

from markpatch.errors import RefusedError
from markpatch.patching.selectors import Choice
from markpatch.probes.usdt import was_patched_with


def check_formats(where: str, choice: Choice) -> None:
    """Refuse a format for a marker that has one already."""
    for marker in choice.markers:
        if (format := choice.formats.get(marker.name)) is None:
            continue
        if marker.layout != "usdt":
            raise RefusedError(f"{where}: '{marker.name}' has a format of its own; --format and = are for USDT probes")
        if marker.is_patched_probe and not all(was_patched_with(site, format) for site in marker.sites):
            raise RefusedError(
                f"{where}: '{marker.name}' was patched with the format {marker.format!r}; start from the original file"
            )
