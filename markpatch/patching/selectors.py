"""Chooses markers and their formats by the `PATTERN[=FORMAT]` arguments of a command."""

from collections import defaultdict
from collections.abc import Sequence

from markpatch.classes import NamedTuple
from markpatch.errors import RefusedError
from markpatch.markers.selection import select_to_switch
from markpatch.model import Marker


class Selector(NamedTuple):
    """A shell pattern over markers' names."""

    pattern: str
    format: str | None = None  # for the USDT probes that it matches


def parse_selector(word: str) -> Selector:
    """Parse one `PATTERN[=FORMAT]` argument."""
    pattern, has_format, format = word.partition("=")
    return Selector(pattern, format if has_format else None)


class Choice(NamedTuple):
    """The markers that some selectors match."""

    markers: list[Marker]
    formats: dict[str, str]  # by the name of each marker that is given a format
    named: set[str]  # the patterns, for telling a marker's own name from a glob that matched it


def choose(
    path: str, markers: Sequence[Marker], selectors: Sequence[Selector], default: str | None, why_none: str
) -> Choice:
    """Return the markers that some selectors match, with their formats. Raises RefusedError.

    A format given with a marker's name wins over one given with a glob, and that wins over `default`. `why_none` is
    the message for a target with no markers.
    """
    patterns = [selector.pattern for selector in selectors]
    chosen = select_to_switch(path, markers, patterns, why_none)
    by_name: dict[str, set[str]] = defaultdict(set)
    by_glob: dict[str, set[str]] = defaultdict(set)
    for pattern, format in selectors:
        if format is None:
            continue
        for marker in select_to_switch(path, markers, [pattern], why_none):
            (by_name if pattern == marker.name else by_glob)[marker.name].add(format)
    formats = {} if default is None else {marker.name: default for marker in chosen}
    for name, given in (by_glob | by_name).items():
        if len(given) > 1:
            raise RefusedError(f"{path}: '{name}' is given several formats: {', '.join(map(repr, sorted(given)))}")
        (formats[name],) = given
    return Choice(chosen, formats, set(patterns))
