"""trace, stat and record"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import TypedDict, TypeVar, Unpack

from markpatch.api import PathLike
from markpatch.errors import BadFileError, MarkpatchError
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.tracing.buffers.shared_file import DEFAULT_THREADS
from markpatch.tracing.events.fields import EventField, field_named
from markpatch.tracing.output.destination import OutputKind, TraceOutput
from markpatch.tracing.output.files_in_use import TraceSources
from markpatch.tracing.query import Query
from markpatch.tracing.recording.replay import Replay
from markpatch.tracing.recording.writer import Recorded, save
from markpatch.tracing.session import DrainedTrace, LiveTrace
from markpatch.tracing.statistics.summary import Summary
from markpatch.tracing.statistics.tally import Statistics
from markpatch.tracing.trace import Trace

Live = TypeVar("Live", bound=LiveTrace)


class TraceOptions(TypedDict, total=False):
    """The keywords that `trace`, `stat` and `record` share."""

    functions: Sequence[str]  # each `PATTERN[@MODULE][=FORMAT]`
    where: str | None
    stack: bool
    count: int | None
    duration: float | None  # in seconds
    command: Sequence[PathLike] | None
    pid: int | Sequence[int] | None
    input: PathLike | None  # a recording
    children: bool  # adds the descendants that those processes have now
    despite_seccomp: bool
    buffer_size: int | None
    threads: int
    cc: str | None
    env: Mapping[str, str] | None
    adopt_orphans: bool  # for a caller with no other children: under Yama it keeps a command's daemons traceable


def trace(*patterns: str, **options: Unpack[TraceOptions]) -> Trace:
    """The events of the markers, USDT probes and functions that match: of a command, of processes or of a recording.

    A pattern may be `PATTERN=FORMAT`. Recording has begun when this returns. Use the result in a `with` statement,
    and iterate over it.
    """
    return _replay_or_start(LiveTrace, _query(patterns, options), options)


def stat(*patterns: str, by: Sequence[str] = (), top: int | None = None, **options: Unpack[TraceOptions]) -> Statistics:
    """Count the same events, and time their spans, until the trace ends. `by` are fields, such as arg0."""
    summary = start_stat(patterns, by, top, options)
    with summary.trace:
        for batch in summary.trace.packed_batches():
            summary.add(batch)
    return summary.finish()


def record(*patterns: str, output: PathLike, **options: Unpack[TraceOptions]) -> Recorded:
    """Write the same events to a file until the trace ends. `trace` and `stat` read that as their `input`."""
    with open_destination(os.fspath(output), OutputKind.RECORDING, options) as destination:
        with destination.kept_from_command():
            live = start_record(patterns, options)
        with live:
            return save(live, destination.begin().buffer)


def open_destination(path: str | None, kind: OutputKind, options: TraceOptions) -> TraceOutput:
    """Open the output of a trace, which is standard output if there is no path. Raises WriteError."""
    recording = options.get("input")
    sources = TraceSources(_words(options), _pids(options), None if recording is None else os.fspath(recording))
    return TraceOutput(path, kind, sources)


def start_stat(patterns: Sequence[str], by: Sequence[str], top: int | None, options: TraceOptions) -> Summary:
    """The beginning of `stat`, for a caller that shows the figures as they grow."""
    fields = list(map(field_named, [by] if isinstance(by, str) else by))
    if top is not None and top < 1:
        raise MarkpatchError(f"the number of rows must be at least 1, not {top}")
    return Summary(_replay_or_start(DrainedTrace, _query(patterns, options, fields), options), fields, top)


def start_record(patterns: Sequence[str], options: TraceOptions) -> DrainedTrace:
    """The beginning of `record`."""
    if options.get("input") is not None:
        raise MarkpatchError("a recording is made from --pid, or a command after --")
    return _start(DrainedTrace, _query(patterns, options), options)


def _query(patterns: Sequence[str], options: TraceOptions, by: Sequence[EventField] = ()) -> Query:
    if unknown := options.keys() - TraceOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    functions, where, stack = options.get("functions", ()), options.get("where"), options.get("stack", False)
    return Query.of(patterns, functions, where, stack, options.get("count"), options.get("duration"), by)


def _replay_or_start(kind: type[LiveTrace], query: Query, options: TraceOptions) -> Trace:
    if (path := options.get("input")) is None:
        return _start(kind, query, options)
    if options.get("command") is not None or options.get("pid") or options.get("children"):
        raise MarkpatchError("a recording takes the place of --pid and of a command; give one of them")
    return Replay(os.fspath(path), query)


def _words(options: TraceOptions) -> list[str]:
    command = options.get("command")
    return [command] if isinstance(command, str) else [os.fspath(word) for word in command or ()]


def _pids(options: TraceOptions) -> list[int]:
    pid = options.get("pid")
    return [pid] if isinstance(pid, int) else list(pid or ())


def _start(kind: type[Live], query: Query, options: TraceOptions) -> Live:
    command, pids, env = options.get("command"), _pids(options), options.get("env")
    if (command is None) == (not pids):
        raise MarkpatchError("give either --pid, or a command after --")
    if not query.selectors and not query.functions:
        raise MarkpatchError("no pattern was given; -e '*' traces every marker, and -f NAME a function")
    sizes = options.get("buffer_size"), options.get("threads", DEFAULT_THREADS)
    with contextlib.ExitStack() as undo:
        live = kind(query, *sizes, ModuleCache(options.get("despite_seccomp", False)))
        undo.callback(live.close)
        if pids:
            live.attach(pids, options.get("children", False))
        else:
            words = _words(options)
            try:
                live.start(
                    words, options.get("cc"), os.environ if env is None else env, options.get("adopt_orphans", False)
                )
            except OSError as error:
                raise BadFileError(f"{words[0]}: cannot be run: {error.strerror}") from error
        undo.pop_all()
    return live
