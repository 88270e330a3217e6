"""Selects markers by shell-style patterns."""

from collections.abc import Sequence

from markpatch.errors import NoSuchMarkerError
from markpatch.globs import matching
from markpatch.model import Marker

_GLIBC_PROVIDERS = ("libc:", "libm:", "libpthread:", "rtld:")
_GLIBC_ADVICE = "the C library's USDT probes match only a pattern with a colon, such as 'libc:*'"


def select(where: str, markers: Sequence[Marker], patterns: Sequence[str], why_none: str) -> list[Marker]:
    """Return the markers that match any of the patterns. Raises NoSuchMarkerError if a pattern matches none.

    `where` names the file or process in that error, and `why_none` explains the case that it has no markers at all.
    """
    names = {marker.name for marker in markers}
    chosen = set()
    if not patterns:
        raise NoSuchMarkerError(f"{where}: no pattern was given; '*' matches every marker")
    for pattern in patterns:
        matches = matching(names, pattern)
        if not matches:
            raise NoSuchMarkerError(f"{where}: no marker matches '{pattern}'{_advice(pattern, names, why_none)}")
        chosen.update(matches)
    return [marker for marker in markers if marker.name in chosen]


def select_to_switch(where: str, markers: Sequence[Marker], patterns: Sequence[str], why_none: str) -> list[Marker]:
    """Select markers like `select`, but in a file with markers of its own, match USDT probes only by a colon.

    Such probes are MARK_USDT's twins of those markers, or came with a library that was linked in.
    """
    if not patterns:
        return select(where, markers, patterns, why_none)
    why_none = "; ".join(filter(None, [why_none, _GLIBC_ADVICE])) if markers else why_none
    names: set[str] = set()
    for pattern in patterns:
        names.update(marker.name for marker in select(where, _eligible(markers, pattern), [pattern], why_none))
    return [marker for marker in without_flags(markers) if marker.name in names]


def matching_to_switch(markers: Sequence[Marker], pattern: str) -> list[str]:
    """Return the names that `select_to_switch` gives for one pattern, but with no error if there are none."""
    return matching({marker.name for marker in _eligible(markers, pattern)}, pattern)


def without_c_library_probes(markers: Sequence[Marker], pattern: str = "*") -> Sequence[Marker]:
    """Leave out glibc's own USDT probes, unless the pattern has a colon.

    Where glibc is built with them they are in every program, at each mutex and setjmp, so '*' seldom means them.
    """
    if ":" in pattern:
        return markers
    return [
        marker for marker in markers if not (marker.is_unpatched_probe and marker.name.startswith(_GLIBC_PROVIDERS))
    ]


def without_flags(markers: Sequence[Marker]) -> list[Marker]:
    """Leave out the flags."""
    return [marker for marker in markers if not marker.is_flag]


def _eligible(markers: Sequence[Marker], pattern: str) -> Sequence[Marker]:
    """Return the markers that a pattern may switch. Flags are chosen apart, by `markers.flag_selection`."""
    markers = without_flags(markers)
    if ":" in pattern or all(marker.layout in ("usdt", "static-key") for marker in markers):
        return without_c_library_probes(markers, pattern)
    return [marker for marker in markers if not marker.is_unpatched_probe]


def _advice(pattern: str, names: set[str], why_none: str) -> str:
    """Return the end of the error message for a pattern that matches nothing."""
    if "=" in pattern:
        return "; a format can follow a pattern only for `enable` and `trace`"
    if not names:
        return f": {why_none}"
    return near_names(pattern, names) or "; `markpatch list` shows those it has"


def near_names(pattern: str, names: set[str]) -> str:
    """Return " (did you mean ...?)" with the names that resemble a pattern, or "" if none does."""
    import difflib

    bare = pattern.strip("*?")
    near = difflib.get_close_matches(bare, sorted(names)) or sorted(name for name in names if bare in name)[:3]
    return " (did you mean " + " or ".join(f"'{name}'" for name in near) + "?)" if near else ""
