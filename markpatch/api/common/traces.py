"""What `trace`, `stat` and `record` share: their options, and how those become a trace."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypedDict

from markpatch.api import PathLike
from markpatch.errors import BadFileError, MarkpatchError
from markpatch.tracing.buffers.shared_file import DEFAULT_THREADS
from markpatch.tracing.events.fields import EventField, no_such_field
from markpatch.tracing.output.destination import OutputKind, TraceOutput
from markpatch.tracing.output.files_in_use import TraceSources
from markpatch.tracing.query import Query
from markpatch.tracing.trace import Backlog, Trace

if TYPE_CHECKING:
    from markpatch.tracing.session import LiveTrace


class TraceOptions(TypedDict, total=False):
    """The keywords that `trace`, `stat` and `record` share."""

    functions: Sequence[str]  # Each is `PATTERN[@MODULE][=FORMAT]`.
    show: Sequence[str]  # Each is a VALUE that the functions' events are to have among their `fields`.
    args: bool  # This adds every parameter and the result to those.
    where: str | None
    stack: bool
    count: int | None
    duration: float | None  # It is in seconds.
    command: Sequence[PathLike] | None
    pid: int | Sequence[int] | None
    input: PathLike | None  # This is a recording to read in place of a live trace.
    children: bool  # This adds the descendants that the processes have now.
    wait_for_children: bool  # It is true by default. If false, they are attached to while events are being read.
    despite_seccomp: bool
    buffer_size: int | None
    threads: int
    cc: str | None
    env: Mapping[str, str] | None
    adopt_orphans: bool  # Under Yama this keeps a command's daemons traceable. It reaps every child of the caller.


def open_destination(path: str | None, kind: OutputKind, options: TraceOptions) -> TraceOutput:
    """Open the output of a trace, which is standard output if there is no path. Raises WriteError."""
    recording = options.get("input")
    sources = TraceSources(_command(options), _pids(options), None if recording is None else os.fspath(recording))
    return TraceOutput(path, kind, sources)


def query_of(patterns: Sequence[str], options: TraceOptions, by: Sequence[EventField] = ()) -> Query:
    """Parse and check the options that say which events are wanted. `by` are the fields of `stat --by`."""
    if unknown := options.keys() - TraceOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    functions, where, stack = options.get("functions", ()), options.get("where"), options.get("stack", False)
    show, args = options.get("show", ()), options.get("args", False)
    if (show or args) and options.get("input") is not None:
        raise MarkpatchError("a recording's values were chosen as it was made; give --show and --args to `record`")
    if (show or args) and not functions:
        raise MarkpatchError("--show and --args read the values of functions; choose those with -f")
    return Query.of(patterns, functions, where, stack, options.get("count"), options.get("duration"), by, show, args)


def replay_or_start(query: Query, options: TraceOptions, backlog: Backlog) -> Trace:
    """Open the recording that the options name, or else start a live trace."""
    if (path := options.get("input")) is None:
        return start_live(query, options, backlog)
    if options.get("command") is not None or options.get("pid") or options.get("children"):
        raise MarkpatchError("a recording takes the place of --pid and of a command; give one of them")
    from markpatch.tracing.recording.replay import Replay

    return Replay(os.fspath(path), query)


def _command(options: TraceOptions) -> list[str]:
    command = options.get("command")
    return [command] if isinstance(command, str) else [os.fspath(word) for word in command or ()]


def _pids(options: TraceOptions) -> list[int]:
    pid = options.get("pid")
    return [pid] if isinstance(pid, int) else list(pid or ())


def start_live(query: Query, options: TraceOptions, backlog: Backlog) -> "LiveTrace":
    """Start a live trace of the command or the processes that the options name."""
    command, pids, env = options.get("command"), _pids(options), options.get("env")
    if (command is None) == (not pids):
        raise MarkpatchError("give either --pid, or a command after --")
    if not query.selectors and not query.functions:
        raise MarkpatchError("no pattern was given; -e '*' traces every marker, and -f NAME a function")
    if query.request.values and not query.functions:
        raise MarkpatchError(f"{no_such_field(query.request.values[0])}; a variable can be read only with -f")
    from markpatch.tracing.control.screening import Screening

    # This comes before the other imports, which it overlaps. -f may bring in debug files, which it does not read.
    with Screening(pids[0] if pids and not query.functions else None) as screening, contextlib.ExitStack() as undo:
        from markpatch.targets.process.module_cache import ModuleCache
        from markpatch.tracing.session import LiveTrace

        module_cache = ModuleCache(options.get("despite_seccomp", False))
        size, threads = options.get("buffer_size"), options.get("threads", DEFAULT_THREADS)
        live = LiveTrace(query, size, threads, module_cache, screening, backlog)
        undo.callback(live.close)
        if pids:
            live.start_processes(pids, options.get("children", False), options.get("wait_for_children", True))
        else:
            words, environment = _command(options), os.environ if env is None else env
            try:
                live.start_command(words, options.get("cc"), environment, options.get("adopt_orphans", False))
            except OSError as error:
                raise BadFileError(f"{words[0]}: cannot be run: {error.strerror}") from error
        undo.pop_all()
    return live
