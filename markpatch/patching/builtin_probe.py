"""Decides whether the built-in probe, which prints each hit to standard error, can be switched on without harm.

The current probe checks descriptor 2 at each hit (c_src/include/markpatch/stderr.h). That leaves two cases. A program
that was built with an earlier header has a probe that checks nothing. And a USDT probe that is patched in a running
process has not seen which file was standard error when the program started.
"""

from collections.abc import Sequence
from typing import NamedTuple

from markpatch.errors import RefusedError
from markpatch.model import Marker


class StderrProblem(NamedTuple):
    """Why descriptor 2 of a running process is no place to print."""

    reason: str  # completes a sentence that starts with "its descriptor 2"
    is_seen_at_hit: bool  # whether the current probe notices this too, and writes nothing


def check_printing(
    where: str, markers: Sequence[Marker], problem: StderrProblem | None, is_confined: bool
) -> list[str]:
    """Refuse to have these markers print if that would harm the program. Returns notices for the user.

    `is_confined` says that the program has or installs a seccomp filter, which may forbid the probe's system calls.
    """
    printing = [marker for marker in markers if marker.controls or marker.layout == "usdt"]
    printing = [marker for marker in printing if any(site.can_print for site in marker.sites)]
    unchecked = [marker for marker in printing if any(site.prints_unchecked for site in marker.sites)]
    if is_confined and len(unchecked) < len(printing):
        raise RefusedError(
            f"{where}: has or installs a seccomp filter, which may kill it for the built-in probe's system calls; "
            "use `markpatch trace` or --probe, or give --despite-seccomp if the filter allows those in docs/limits.md"
        )
    at_risk = list(unchecked)
    if problem and not problem.is_seen_at_hit:
        at_risk += [marker for marker in printing if marker.layout == "usdt"]
    if problem and at_risk:
        raise RefusedError(
            f"{where}: '{at_risk[0].name}' cannot print, because its descriptor 2 {problem.reason}; "
            "use `markpatch trace`, or name a probe with --probe"
        )
    if unchecked:
        return [
            f"{where}: '{unchecked[0].name}' has the built-in probe of an earlier markpatch, which writes unescaped "
            "text to whatever descriptor 2 is; build it again with today's header, or use `markpatch trace`"
        ]
    if problem and problem.is_seen_at_hit and printing:
        return [f"{where}: nothing will be printed while its descriptor 2 {problem.reason}; use `markpatch trace`"]
    return []
