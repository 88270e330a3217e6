"""Compares the markers of two releases, for `diff`."""

from collections.abc import Iterator

from markpatch.compare.moves import find_move
from markpatch.compare.release import Release, SiteSummary
from markpatch.model import Change


def compare(old: Release, new: Release) -> Iterator[Change]:
    """Yield the changes, in order of marker name. One marker can be both retyped and moved."""
    for name in sorted(old.markers.keys() | new.markers.keys()):
        if name not in new.markers:
            yield Change(name, "removed", _functions(old.markers[name]), ())
        elif name not in old.markers:
            yield Change(name, "added", (), _functions(new.markers[name]))
        else:
            before, after = _types(old.markers[name]), _types(new.markers[name])
            if before and after - before:  # a reader that knew every old type meets one that it does not
                yield Change(name, "retyped", tuple(sorted(before)), tuple(sorted(after)))
            if move := find_move(name, old, new):
                yield Change(name, "moved", *move)


def _functions(sites: list[SiteSummary]) -> tuple[str, ...]:
    return tuple(sorted({site.written_in for site in sites if site.written_in}))


def _types(sites: list[SiteSummary]) -> set[str]:
    return {site.type for site in sites if site.type is not None}
