"""Chooses flags by the patterns of a command.

A flag changes what its program does. So only its exact name switches it, and nothing traces it.
"""

from collections.abc import Sequence

from markpatch.errors import NoSuchMarkerError, RefusedError
from markpatch.globs import matching
from markpatch.markers.selection import matching_to_switch, near_names
from markpatch.model import Marker

ONLY_FLAGS = "it has only flags"

_MOST_SHOWN = 5


def flag_names(markers: Sequence[Marker]) -> set[str]:
    """Return the names of those markers that are flags."""
    return {marker.name for marker in markers if marker.is_flag}


def named_flags(where: str, markers: Sequence[Marker], patterns: Sequence[str]) -> set[str]:
    """Return the patterns that are names of flags. Raises RefusedError if a marker has such a name too."""
    named = flag_names(markers).intersection(patterns)
    if shared := sorted({marker.name for marker in markers if marker.name in named and not marker.is_flag}):
        raise RefusedError(
            *(f"{where}: '{name}' names both a marker and a flag; rename one of them" for name in shared)
        )
    return named


def left_alone(where: str, markers: Sequence[Marker], patterns: Sequence[str]) -> list[str]:
    """Return a notice for each wildcard that matches flags which no other pattern names."""
    unnamed = flag_names(markers).difference(patterns)
    return [
        f"{where}: '{pattern}' leaves {_listed(names)} alone; only its exact name switches a flag"
        for pattern in dict.fromkeys(patterns)
        if (names := matching(unnamed, pattern))
    ]


def refuse_if_meant_for_flags(where: str, markers: Sequence[Marker], pattern: str) -> None:
    """Raise NoSuchMarkerError for a pattern that matches no marker, but matches a flag or is close to one's name."""
    names = flag_names(markers)
    if not names or matching_to_switch(markers, pattern):
        return
    if matched := matching(names, pattern):
        raise NoSuchMarkerError(
            f"{where}: no marker matches '{pattern}'; it matches {_listed(matched)}, "
            "but only its exact name switches a flag"
        )
    if near_names(pattern, names):
        near = near_names(pattern, {marker.name for marker in markers})
        raise NoSuchMarkerError(f"{where}: no marker or flag matches '{pattern}'{near}")


def tracing_refusals(where: str, markers: Sequence[Marker], patterns: Sequence[str]) -> dict[str, str]:
    """Return, by name, why each flag that a trace's patterns name cannot be traced."""
    return {
        name: f"{where}: '{name}' is a flag, which changes what the program does and has no events, "
        "so tracing never switches it; use `markpatch enable`"
        for name in sorted(flag_names(markers).intersection(patterns))
    }


def _listed(names: Sequence[str]) -> str:
    """Return "the flag 'a'", or "the flags 'a', 'b'"."""
    shown = ", ".join(f"'{name}'" for name in sorted(names)[:_MOST_SHOWN])
    more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
    return f"the flag{'s' * (len(names) > 1)} {shown}{more}"
