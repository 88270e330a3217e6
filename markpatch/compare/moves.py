"""Tells a marker that moved to another function from one that was inlined there. docs/diff.md has the rule."""

import posixpath
from collections.abc import Iterable
from typing import NamedTuple

from markpatch.compare.release import Release, SiteFacts
from markpatch.names import bare_name

_Line = tuple[str, int]


class _Side(NamedTuple):
    release: Release
    uses: list[SiteFacts]
    strays: list[SiteFacts]  # those in functions where the other side has none


def find_move(name: str, old: Release, new: Release) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """The functions that a marker left and those that it entered, if it did both."""
    old_uses, new_uses = old.markers[name], new.markers[name]
    uses = old_uses + new_uses
    if not all(use.written_in for use in uses):
        return None
    is_exact = all(use.inlined_from is not None for use in uses)
    before = _Side(old, old_uses, _strays(old_uses, new_uses, is_exact))
    after = _Side(new, new_uses, _strays(new_uses, old_uses, is_exact))
    if not before.strays or not after.strays:
        return None
    if not is_exact and (_was_inlined(before, after) or _was_inlined(after, before)):
        return None
    return _shown(before.strays), _shown(after.strays)


def _shown(uses: Iterable[SiteFacts]) -> tuple[str, ...]:
    return tuple(sorted({use.written_in for use in uses if use.written_in}))


def _homes(uses: Iterable[SiteFacts]) -> set[str]:
    return {bare_name(use.written_in) for use in uses if use.written_in}


def _enclosing(uses: Iterable[SiteFacts]) -> set[str]:
    """The functions that hold these sites, and all that were inlined on the way to them."""
    return {bare_name(name) for use in uses for name in (use.function, *(use.inlined_from or ())) if name}


def _files(uses: Iterable[SiteFacts]) -> set[str]:
    """Without directories, which depend on where the build ran."""
    return {posixpath.basename(use.file) for use in uses if use.file}


def _lines(uses: Iterable[SiteFacts]) -> set[_Line]:
    return {(posixpath.basename(use.file), use.line) for use in uses if use.file and use.line}


def _strays(uses: list[SiteFacts], others: list[SiteFacts], is_exact: bool) -> list[SiteFacts]:
    theirs = _homes(others) if is_exact else _enclosing(others)
    if is_exact:
        return [use for use in uses if not _homes([use]) & theirs]
    settled = _lines(use for use in uses if _enclosing([use]) & theirs)  # a copy of one of these is no stray
    return [use for use in uses if not _enclosing([use]) & theirs and not _lines([use]) & settled]


def _is_copied(side: _Side) -> bool:
    """Whether each stray's source line is in several functions, which only inlining or a macro brings about."""
    holders: dict[_Line, set[str]] = {}
    for use in side.uses:
        for line in _lines([use]):
            holders.setdefault(line, set()).update(_homes([use]))
    return all(any(len(holders[line]) > 1 for line in _lines([use])) for use in side.strays)


def _was_inlined(helper: _Side, callers: _Side) -> bool:
    """Whether the strays of `callers` can be inlined copies of those of `helper`."""
    if all(use.inlined_from is not None for use in callers.strays):
        return False  # the debug information would have named the helper
    files = _files(helper.strays), _files(callers.strays)
    if all(files) and not files[0] & files[1]:
        return False
    if _is_copied(helper) and _is_copied(callers):
        return True
    helpers, own, other = _homes(helper.strays), helper.release.functions, callers.release.functions
    if other is not None and helpers & other.keys():
        return False  # it is still there, without the marker
    if _is_copied(callers):
        return True
    if own is None or other is None or not helpers <= own.keys() or not _homes(callers.strays) & own.keys():
        return False  # no evidence, or one function took the place of another
    # Link-time optimisation can drop a global function too, but leaves the line as it was.
    return all(own[name] for name in helpers) or bool(_lines(helper.strays) & _lines(callers.strays))
