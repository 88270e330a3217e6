"""Decides whether the built-in probe, which prints each hit to standard error, can be switched on without harm.

The current probe checks descriptor 2 at each hit (c_src/include/markpatch/stderr.h). That leaves two cases. A program
that was built with an earlier header has a probe that checks nothing, and needs the print guard. And code that is
patched into a running process has not seen which file was standard error when the program started.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence

from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.image import Image
from markpatch.errors import RefusedError
from markpatch.markers import find_markers
from markpatch.model import Marker
from markpatch.probes.print_guard import unguarded_writes
from markpatch.probes.probe import UnpatchableError


class StderrProblem(NamedTuple):
    """Why descriptor 2 of a running process is no place to print."""

    reason: str  # completes a sentence that starts with "its descriptor 2"
    is_seen_at_hit: bool  # whether the current probe notices this too, and writes nothing


def check_printing(
    where: str,
    markers: Sequence[Marker],
    problem: StderrProblem | None,
    is_confined: bool,
    in_libraries: Collection[str],
) -> list[str]:
    """Refuse to have these markers print if that would harm the program. Returns notices for the user.

    `is_confined` says that the program has or installs a seccomp filter, which may forbid the probe's system calls.
    `in_libraries` names the markers of a process's libraries, which may have been opened after descriptor 2 changed.
    """
    printing = [marker for marker in markers if marker.controls or marker.layout == "usdt"]
    printing = [marker for marker in printing if any(site.can_print for site in marker.sites)]
    unchecked = [marker for marker in printing if prints_unchecked(marker)]
    if is_confined and printing:
        raise RefusedError(
            f"{where}: has or installs a seccomp filter, which may kill it for the built-in probe's system calls; "
            "use `markpatch trace` or --probe, or give --despite-seccomp if the filter allows those in docs/limits.md"
        )
    at_risk = unchecked + [marker for marker in printing if marker.layout == "usdt" or marker.name in in_libraries]
    if problem and not problem.is_seen_at_hit and at_risk:
        raise RefusedError(
            f"{where}: '{at_risk[0].name}' cannot print, because its descriptor 2 {problem.reason}; "
            "use `markpatch trace`, or name a probe with --probe"
        )
    if problem and problem.is_seen_at_hit and printing:
        return [f"{where}: nothing will be printed while its descriptor 2 {problem.reason}; use `markpatch trace`"]
    if unchecked:
        return [
            f"{where}: '{unchecked[0].name}' has the built-in probe of an earlier markpatch, so code is added "
            "that prints for it; building with today's header makes that needless"
        ]
    return []


def prints_unchecked(marker: Marker) -> bool:
    """Return whether a marker has the built-in probe of an earlier header."""
    return marker.layout != "usdt" and any(site.prints_unchecked for site in marker.sites)


@contextlib.contextmanager
def refusing_unguarded(image: Image) -> Iterator[None]:
    """Turn the reason why an image cannot get the print guard into a refusal."""
    try:
        yield
    except UnpatchableError as why:
        raise RefusedError(
            f"{image.path}: has the built-in probe of an earlier markpatch, which writes to whatever descriptor 2 is, "
            f"and {why}; build it again with today's header, or use `markpatch trace` or --probe"
        ) from None


def needs_guard_in_memory(image: Image) -> bool:
    """Return whether a module with an earlier header's markers may lack the print guard in its file, or refuse it."""
    if not isinstance(image.stored, ElfFile):
        return True
    with refusing_unguarded(image):
        return bool(unguarded_writes(image.stored, find_markers(image.stored)))
