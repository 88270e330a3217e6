"""trace"""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence

from markpatch.api import PathLike
from markpatch.errors import BadFileError, MarkpatchError
from markpatch.patching.choosing import parse_selector
from markpatch.targets.process.preparations import Preparations
from markpatch.tracing.buffers import DEFAULT_SIZE, DEFAULT_THREADS, Buffers
from markpatch.tracing.session import Trace
from markpatch.tracing.wishes import Wishes


def trace(
    *patterns: str,
    command: Sequence[PathLike] | None = None,
    pid: int | Sequence[int] | None = None,
    children: bool = False,
    despite_seccomp: bool = False,
    buffer_size: int = DEFAULT_SIZE,
    threads: int = DEFAULT_THREADS,
    count: int | None = None,
    duration: float | None = None,
    cc: str | None = None,
    env: Mapping[str, str] | None = None,
    adopt_orphans: bool = False,
) -> Trace:
    """Record the markers and USDT probes that match, in a command that this starts or in running processes.

    A pattern may be `PATTERN=FORMAT`. `children` adds the descendants that those processes have now.
    `adopt_orphans` is for a caller with no other children: under Yama it keeps a command's daemons traceable.
    Recording has begun when this returns. Use the result in a `with` statement, and iterate over it.
    """
    pids = [pid] if isinstance(pid, int) else list(pid or ())
    wishes = Wishes(list(map(parse_selector, patterns)))
    if (command is None) == (not pids):
        raise MarkpatchError("give either --pid, or a command after --")
    if not patterns:
        raise MarkpatchError("no pattern was given; -e '*' traces every marker")
    if not all(wishes.patterns) or any("\0" in pattern for pattern in patterns):
        raise MarkpatchError("a pattern cannot be empty or hold a zero byte")
    if count is not None and count < 1:
        raise MarkpatchError(f"the count must be at least 1, not {count}")
    if duration is not None and not 0 < duration < math.inf:
        raise MarkpatchError(f"the duration must be a positive number of seconds, not {duration:g}")
    with contextlib.ExitStack() as undo:
        buffers = Buffers(wishes.patterns, buffer_size, threads)
        session = undo.enter_context(Trace(buffers, wishes, Preparations(despite_seccomp), count, duration))
        if pids:
            session.attach(pids, children)
        else:
            words = [command] if isinstance(command, str) else [os.fspath(word) for word in command or ()]
            try:
                session.start(words, cc, os.environ if env is None else env, adopt_orphans)
            except OSError as error:
                raise BadFileError(f"{words[0]}: cannot be run: {error.strerror}") from error
        undo.pop_all()
    return session
