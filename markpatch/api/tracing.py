"""trace"""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence

from markpatch.api import PathLike
from markpatch.api.running import cannot_start
from markpatch.errors import MarkpatchError, RefusedError
from markpatch.live import channel, launch
from markpatch.model import Marker
from markpatch.tracing.buffers import DEFAULT_SIZE, DEFAULT_THREADS, Buffers
from markpatch.tracing.formats import refusal
from markpatch.tracing.session import Trace


def trace(
    *patterns: str,
    command: Sequence[PathLike] | None = None,
    pid: int | None = None,
    buffer_size: int = DEFAULT_SIZE,
    threads: int = DEFAULT_THREADS,
    count: int | None = None,
    duration: float | None = None,
    cc: str | None = None,
    env: Mapping[str, str] | None = None,
) -> Trace:
    """Record the markers that match, in a command that this starts or in a process with the control channel.

    Recording has begun when this returns. Use the result in a `with` statement, and iterate over it.
    """
    if (command is None) == (pid is None):
        raise MarkpatchError("give either --pid, or a command after --")
    if not patterns:
        raise MarkpatchError("no pattern was given; -e '*' traces every marker")
    if not all(pattern and "\0" not in pattern for pattern in patterns):
        raise MarkpatchError("a pattern cannot be empty or hold a zero byte")
    if count is not None and count < 1:
        raise MarkpatchError(f"the count must be at least 1, not {count}")
    if duration is not None and not 0 < duration < math.inf:
        raise MarkpatchError(f"the duration must be a positive number of seconds, not {duration:g}")
    with contextlib.ExitStack() as undo:
        session = undo.enter_context(Trace(Buffers(patterns, buffer_size, threads), count, duration))
        if pid is not None:
            _attach(session, pid, patterns)
        else:
            words = [command] if isinstance(command, str) else [os.fspath(word) for word in command or ()]
            _start(session, words, patterns, cc, os.environ if env is None else env)
        undo.pop_all()
    return session


def _check_formats(markers: Sequence[Marker]) -> None:
    if problems := [problem for marker in markers if (problem := refusal(marker.name, marker.format or ""))]:
        raise RefusedError(*dict.fromkeys(problems))


def _start(session: Trace, command: list[str], patterns: Sequence[str], cc: str | None, env: Mapping[str, str]) -> None:
    prepared = launch.prepare(command, patterns, (), cc, env, enable=False)
    _check_formats(prepared.markers)
    try:
        session.start(prepared)
    except OSError as error:
        raise cannot_start(prepared, error) from error
    session.notices += prepared.notices


def _attach(session: Trace, pid: int, patterns: Sequence[str]) -> None:
    try:
        session.attach(pid)
    except channel.NoChannelError as error:
        raise channel.NoChannelError(
            f"{error}; or have it print the markers on its own standard error with `markpatch enable --pid {pid}`"
        ) from None
    session.notices += launch.check_process(pid, patterns, session.markers)
