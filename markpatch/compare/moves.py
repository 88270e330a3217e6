"""Tells a marker that moved to another function from one that was inlined there. docs/diff.md has the rule."""

import posixpath
from collections.abc import Iterable

from markpatch.classes import NamedTuple
from markpatch.compare.release import Release, SiteSummary
from markpatch.names import bare_name

_Line = tuple[str, int]


class _Side(NamedTuple):
    """One marker's sites in one of the two releases."""

    release: Release
    sites: list[SiteSummary]
    unmatched: list[SiteSummary]  # the sites in functions where the other release has none


def find_move(name: str, old: Release, new: Release) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """Return the functions that a marker left and those that it entered, or None unless it did both."""
    old_sites, new_sites = old.markers[name], new.markers[name]
    sites = old_sites + new_sites
    if not all(site.written_in for site in sites):
        return None
    is_exact = all(site.inlined_from is not None for site in sites)
    before = _Side(old, old_sites, _unmatched_sites(old_sites, new_sites, is_exact))
    after = _Side(new, new_sites, _unmatched_sites(new_sites, old_sites, is_exact))
    if not before.unmatched or not after.unmatched:
        return None
    if not is_exact and (_was_inlined(before, after) or _was_inlined(after, before)):
        return None
    return _function_names(before.unmatched), _function_names(after.unmatched)


def _function_names(sites: Iterable[SiteSummary]) -> tuple[str, ...]:
    return tuple(sorted({site.written_in for site in sites if site.written_in}))


def _source_functions(sites: Iterable[SiteSummary]) -> set[str]:
    """Return the bare names of the functions in whose source some sites are written."""
    return {bare_name(site.written_in) for site in sites if site.written_in}


def _enclosing(sites: Iterable[SiteSummary]) -> set[str]:
    """Return the functions that hold some sites, and all that were inlined on the way to them."""
    return {bare_name(name) for site in sites for name in (site.function, *(site.inlined_from or ())) if name}


def _files(sites: Iterable[SiteSummary]) -> set[str]:
    """Return the names of some sites' source files, without directories, which depend on where the build ran."""
    return {posixpath.basename(site.file) for site in sites if site.file}


def _lines(sites: Iterable[SiteSummary]) -> set[_Line]:
    return {(posixpath.basename(site.file), site.line) for site in sites if site.file and site.line}


def _unmatched_sites(sites: list[SiteSummary], others: list[SiteSummary], is_exact: bool) -> list[SiteSummary]:
    """Return the sites in functions where `others` has none. `is_exact` says that all inlining is known."""
    theirs = _source_functions(others) if is_exact else _enclosing(others)
    if is_exact:
        return [site for site in sites if not _source_functions([site]) & theirs]
    # A copy of one of these lines counts as matched.
    settled = _lines(site for site in sites if _enclosing([site]) & theirs)
    return [site for site in sites if not _enclosing([site]) & theirs and not _lines([site]) & settled]


def _is_copied(side: _Side) -> bool:
    """Return whether each unmatched site's line is in several functions, which takes inlining or a macro."""
    holders: dict[_Line, set[str]] = {}
    for site in side.sites:
        for line in _lines([site]):
            holders.setdefault(line, set()).update(_source_functions([site]))
    return all(any(len(holders[line]) > 1 for line in _lines([site])) for site in side.unmatched)


def _was_inlined(helper: _Side, callers: _Side) -> bool:
    """Return whether the unmatched sites of `callers` can be inlined copies of those of `helper`."""
    if all(site.inlined_from is not None for site in callers.unmatched):
        return False  # the debug information would have named the helper
    files = _files(helper.unmatched), _files(callers.unmatched)
    if all(files) and not files[0] & files[1]:
        return False
    if _is_copied(helper) and _is_copied(callers):
        return True
    helpers, own, other = _source_functions(helper.unmatched), helper.release.functions, callers.release.functions
    if other is not None and helpers & other.keys():
        return False  # it is still there, without the marker
    if _is_copied(callers):
        return True
    if (
        own is None
        or other is None
        or not helpers <= own.keys()
        or not _source_functions(callers.unmatched) & own.keys()
    ):
        return False  # no evidence, or one function took the place of another
    # Link-time optimisation can drop a global function too, but leaves the line as it was.
    return all(own[name] for name in helpers) or bool(_lines(helper.unmatched) & _lines(callers.unmatched))
