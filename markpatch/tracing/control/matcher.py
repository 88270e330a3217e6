"""What the user's patterns ask of each file that a trace comes across, and which of them have matched."""

from collections.abc import Sequence
from typing import NamedTuple

from markpatch.errors import NoSuchMarkerError, RefusedError
from markpatch.globs import matching
from markpatch.markers.selection import matching_to_switch, select, without_c_library_probes
from markpatch.model import Marker
from markpatch.patching.selectors import choose
from markpatch.patching.switch import check_formats
from markpatch.probes.keys import ProbeKey
from markpatch.probes.known_formats import known_format
from markpatch.probes.probe import ProbeKind, UnpatchableError
from markpatch.tracing.control.function_matcher import FunctionChooser
from markpatch.tracing.events.stacks import StackNames
from markpatch.tracing.query import Query


class FileMatches(NamedTuple):
    """What is to be recorded in one file."""

    markers: list[Marker]  # those with sites, which have formats of their own
    probes: list[ProbeKey]  # those to patch in memory
    refusals: dict[str, str]  # by name, for those that match and cannot be recorded
    notices: list[str]


class ProbeMatcher:
    """The patterns and functions of one trace."""

    def __init__(self, query: Query) -> None:
        self.selectors = query.selectors
        self.patterns = [selector.pattern for selector in query.selectors]
        self.functions = FunctionChooser(query.functions, query.argument_count)
        self.wants_stacks, self.stacks = query.stack, StackNames()
        self.needs_resident = bool(query.functions) or query.stack  # the runtime cannot stand in for it
        self.recorded, self.refused = set[str](), set[str]()  # the names that have matched so far
        tests = query.condition.tests() if query.condition else ()
        self._tests_duration = any(test.field.name == "duration" for test in tests)
        self._seen: dict[str, Marker] = {}

    def of_file(self, path: str, markers: Sequence[Marker], pointer_size: int, needs_colon: bool) -> FileMatches:
        """With `needs_colon`, as in a program with markers of its own, only such patterns match USDT probes."""
        self._seen |= {marker.name: marker for marker in markers}
        wishes = FileMatches([], [], {}, [])
        own = [marker for marker in markers if not marker.is_unpatched_probe]
        selectors = [it for it in self.selectors if matching_to_switch(markers, it.pattern)]
        in_sight = {it.pattern: markers if ":" in it.pattern or not needs_colon else own for it in selectors}
        names = {name for pattern, some in in_sight.items() for name in matching_to_switch(some, pattern)}
        if not names:
            return wishes
        try:
            choice = choose(path, markers, selectors, None, "")
            check_formats(path, choice)
        except RefusedError as error:
            wishes.refusals.update(dict.fromkeys(names, str(error)))
            return wishes
        for marker in (it for it in choice.markers if it.name in names):
            if marker.controls:
                wishes.markers.append(marker)
            elif marker.is_unpatched_probe:
                format = choice.formats.get(marker.name)
                format = _shipped_format(path, marker, pointer_size, wishes.notices) if format is None else format
                wishes.probes.append(ProbeKey(ProbeKind.USDT, marker.name, format))
            else:
                wishes.refusals[marker.name] = (
                    f"{path}: '{marker.name}' is known only by its 2006 symbols, which a trace cannot use; "
                    "use `markpatch enable` on its file, or build with markpatch.h"
                )
        return wishes

    def times(self, key: ProbeKey) -> bool:
        """Whether it is the return of a function that was named in full, and that only its duration would show."""
        is_named = any(selector.pattern == key.function for selector in self.functions.selectors)
        return self._tests_duration and is_named and key.kind == ProbeKind.FUNCTION_RETURN

    def is_fatal(self, refusals: dict[str, str], has_others: bool) -> bool:
        """As for `enable`: a name that was given in full must work, and so must at least one match."""
        named = {*self.patterns, *(selector.pattern for selector in self.functions.selectors)}
        return bool(refusals.keys() & named) or (bool(refusals) and not has_others)

    def unmatched(self, names: set[str]) -> list[str]:
        """The patterns that match none of these."""
        return [pattern for pattern in dict.fromkeys(self.patterns) if not matching(names, pattern)]

    def complaint(self, where: str, pattern: str, why_none: str) -> NoSuchMarkerError:
        """For a pattern that has matched nothing, with the near names of all that have been seen."""
        try:
            select(where, without_c_library_probes(list(self._seen.values()), pattern), [pattern], why_none)
        except NoSuchMarkerError as error:
            return error
        return NoSuchMarkerError(
            f"{where}: no marker matches '{pattern}'; beside markers, a USDT probe needs a pattern with a colon"
        )


def _shipped_format(path: str, marker: Marker, pointer_size: int, notices: list[str]) -> str | None:
    try:
        return known_format(marker.name, [site.usdt.operands for site in marker.sites if site.usdt], pointer_size)
    except UnpatchableError as why:
        notices.append(
            f"{path}: '{marker.name}' is shown as numbers, as the format that markpatch has for it does not fit this "
            f"version: {why}; give one with PATTERN=FORMAT"
        )
        return None
