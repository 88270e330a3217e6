"""Gives a command the signal dispositions that we were given.

Python ignores SIGPIPE and SIGXFSZ as it starts, and forgets what they were. The `markpatch`
command, c_src/launcher/markpatch.c, notes them before that.
"""

import contextlib
import functools
import os
import signal

from markpatch.targets.process.procfs.maps import status_of

LAUNCHERS_NOTE = "MARKPATCH_IGNORED_SIGNALS"  # a variable: the launcher's pid, then the ignored signals' names

_HIDDEN_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_SHELLS = ("sh", "ash", "bash", "busybox", "dash", "ksh", "mksh", "zsh")


@functools.cache
def ignored_by_caller() -> frozenset[signal.Signals]:
    """Return which of the signals that Python hides were ignored when this process started."""
    noted = os.environ.get(LAUNCHERS_NOTE, "").split()
    if noted[:1] == [str(os.getpid())]:
        return frozenset(number for number in _HIDDEN_BY_PYTHON if number.name in noted)
    # Without the launcher, as under `python -m markpatch`, only a shell is known to pass on what it ignores.
    with contextlib.suppress(OSError, KeyError):
        if os.path.basename(os.readlink(f"/proc/{os.getppid()}/exe")) in _SHELLS:
            mask = int(status_of(os.getppid())["SigIgn"], 16)
            return frozenset(number for number in _HIDDEN_BY_PYTHON if mask >> number - 1 & 1)
    return frozenset()


def restore_signals(ignored: frozenset[signal.Signals]) -> None:
    """Give SIGPIPE and SIGXFSZ their original dispositions. Call it before an exec, with `ignored_by_caller()`."""
    for number in _HIDDEN_BY_PYTHON:
        signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
