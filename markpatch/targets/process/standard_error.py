"""Looks at descriptor 2 of a running process, before the built-in probe is made to write there."""

import contextlib
import os
import re
import select
import stat
from pathlib import Path

from markpatch.patching.builtin_probe import StderrProblem
from markpatch.targets.process.procfs.maps import directory_of

_SAMPLE_SIZE = 4096


def stderr_problem(pid: int) -> StderrProblem | None:
    """Return what is wrong with a process's descriptor 2, or None if nothing is or it cannot be looked at."""
    process = Path(directory_of(pid))
    try:
        return _problem_of(process)
    except FileNotFoundError:
        return StderrProblem("is closed, and goes to the next file that it opens", is_seen_at_hit=False)
    except OSError:
        return None


def _problem_of(process: Path) -> StderrProblem | None:
    path = process / "fd/2"
    status = path.stat()
    flags = re.search(r"^flags:\s+(\d+)", (process / "fdinfo/2").read_text(), re.MULTILINE)
    if flags and int(flags[1], 8) & os.O_CLOEXEC:
        return StderrProblem(
            "is closed on exec, so it is a file of its own and not standard error", is_seen_at_hit=True
        )
    if stat.S_ISFIFO(status.st_mode) and not _takes_more(path):
        return StderrProblem("is a pipe that nothing reads", is_seen_at_hit=True)
    if stat.S_ISSOCK(status.st_mode) and _is_same_file(process / "fd/0", status):
        return StderrProblem("is a connection that it also reads from", is_seen_at_hit=True)
    if stat.S_ISSOCK(status.st_mode) and not _is_unix_socket(path):
        return StderrProblem("is a network socket", is_seen_at_hit=False)
    if stat.S_ISREG(status.st_mode) and not _is_same_file(process / "fd/1", status) and not _holds_lines(path):
        return StderrProblem("is a file that holds something other than lines of text", is_seen_at_hit=False)
    return None


def _is_same_file(path: Path, status: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(path.stat(), status)
    return False


def _takes_more(pipe: Path) -> bool:
    """Return whether a pipe has a reader, and can take a write within a second."""
    descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
    try:
        poll = select.poll()
        poll.register(descriptor, select.POLLOUT)
        return poll.poll(1000) == [(descriptor, select.POLLOUT)]
    finally:
        os.close(descriptor)


def _is_unix_socket(path: Path) -> bool:
    """Ask the socket for its protocol, which works whichever network namespace it belongs to."""
    return os.getxattr(path, "system.sockprotoname").startswith(b"UNIX")


def _holds_lines(path: Path) -> bool:
    """Return whether a file is empty, or starts as a log would. A log that was rotated in place starts with a hole."""
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_SIZE).lstrip(b"\0")
    return not sample or (b"\n" in sample and b"\0" not in sample)
