"""What `PATTERN[=FORMAT]` words ask of a target's markers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from markpatch.errors import RefusedError
from markpatch.markers.selection import select_to_switch
from markpatch.model import Marker


class Selector(NamedTuple):
    """A shell pattern over markers' names."""

    pattern: str
    format: str | None = None  # for the USDT probes that it matches


def parse_selector(word: str) -> Selector:
    """From `PATTERN[=FORMAT]`."""
    pattern, has_format, format = word.partition("=")
    return Selector(pattern, format if has_format else None)


class Choice(NamedTuple):
    """The markers that some selectors match."""

    markers: list[Marker]
    formats: dict[str, str]  # by name, for those that are given one
    named: set[str]  # the patterns, for telling a marker's own name from a glob that matched it


def choose(
    path: str, markers: Sequence[Marker], selectors: Sequence[Selector], default: str | None, why_none: str
) -> Choice:
    """A pattern's own format comes before the default, and that of a marker's name before that of a glob."""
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
