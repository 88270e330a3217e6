"""Times the recording of one event, beside bpftrace, uftrace and LTTng."""

import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.loops import BATCHES, bpftrace, check_count, field, loop
from benchmarks.report import Figure, Row, faster, grows
from benchmarks.tools import MARKPATCH, ROOT, WORK, CannotRun, Word, apart, attempt, need, run

TITLE = "Recording an event"
METHOD = """The loop that times a hit runs under `record` with its default buffers, in batches of 10,000 with 2 ms
between them; a run that loses an event does not count. The figure is the mean of all the batches, so it includes the
first hit, and the pages of the ring that are new. It is the median of five runs, taken by turns with the peer's, and of
21 for the two integers and for the plain function. The string has 43 bytes. bpftrace only adds up an argument, with the
string as a key. uftrace patches the same function in the same file, by `-P`. The two fields are behind a pointer
parameter; bpftrace adds them up at the entry alone. LTTng has 8 MiB of buffer, and a session daemon in namespaces with
no network. The long recording fills its ring 19 times, and is the last of five processes that each keep a ring, so the
tool has prepared nothing for it. The warm ring has 256 KiB, and is filled 50 times."""

_ROUNDS, _PAUSE, _TURNS = 10_000, 2_000, 5
_TURNS_FOR_A_STUB = 21  # Such a run has only some 10 ms of hits, and so falls wholly inside or outside a slow spell.
_RECORDING = WORK / "events.rec"


def _recorded(*words: Word) -> float:
    for _ in range(3):
        done = run(*MARKPATCH, "record", "-o", _RECORDING, *words)
        _RECORDING.unlink()
        if "dropped" not in done.stderr:
            return field(done.stdout, "mean")
    raise CannotRun("markpatch record lost events")


def _ours(program: Path, *what: Word) -> Callable[[], float]:
    return lambda: _recorded(*what, "--", program, 1, BATCHES, _ROUNDS, _PAUSE)


def _uftrace(program: Path) -> float:
    options = "--no-libcall", "--no-event", "-d", WORK / "uftrace.data"
    done = run("uftrace", "record", *options, "-P", "^step$", program, 1, BATCHES, _ROUNDS, _PAUSE)
    if f" {BATCHES * _ROUNDS} " not in run("uftrace", "report", "--no-pager", "-d", WORK / "uftrace.data").stdout:
        raise CannotRun("uftrace lost calls")
    return field(done.stdout, "mean")


def _uprobe_with_fields(program: Path) -> float:
    script = f"uprobe:{program}:step {{ @probed = sum(*(int64 *)(arg0 + 8)); @ids = sum(*(int64 *)arg0); }}"
    output = run("bpftrace", "-e", script, "-c", f"{program} 1 {BATCHES} {_ROUNDS}").stdout
    check_count(field(output, "@probed"), BATCHES * _ROUNDS)
    return field(output, "mean")


def _lttng(program: Path) -> float:
    need("lttng", "lttng-sessiond")
    output = run(
        *apart(sys.executable, "-m", "benchmarks.lttng", program, 1, BATCHES, _ROUNDS, 20_000), cwd=ROOT
    ).stdout
    if field(output, "discarded") or field(output, "bytes") < 16 * BATCHES * _ROUNDS:
        raise CannotRun("LTTng lost events")
    return field(output, "mean")


def _by_turns(*measures: Callable[[], float], count: int = _TURNS) -> list[Figure]:
    turns = [[attempt(measure) for measure in measures] for _ in range(count)]
    figures: list[Figure] = []
    for column in zip(*turns, strict=True):
        found = [result for result in column if not isinstance(result, CannotRun)]
        figures.append(statistics.median(found) if found else column[0])
    return figures


def _long_recording(program: Path, batches: int) -> float:
    script = f"for n in 1 2 3 4; do {program} 1 2 1 4000000 >/dev/null & eval pid$n=$!; done; sleep 0.5; "
    script += f"{program} 1 {batches} {_ROUNDS} {_PAUSE}; kill $pid1 $pid2 $pid3 $pid4"
    return _recorded("-e", "bench:step", "--", "sh", "-c", script)


def rows() -> Iterator[Row]:
    probe, text = loop("hit_sdt", "-DSITE_SDT"), loop("hit_sdt_text", "-DSITE_SDT_TEXT")
    ours, theirs = _by_turns(
        _ours(probe, "-e", "bench:step"), lambda: bpftrace.__wrapped__(1, "mean"), count=_TURNS_FOR_A_STUB
    )
    yield Row("recording a USDT event of two integers", ours, "ns", "bpftrace", theirs, faster(40))
    ours, theirs = _by_turns(_ours(text, "-e", "bench:step=%s %ld"), lambda: bpftrace.__wrapped__(1, "mean", True))
    yield Row("the same with a string", ours, "ns", "bpftrace", theirs, faster(2))
    function = loop("hit_function", "-DSITE_FUNCTION")
    ours, theirs = _by_turns(_ours(function, "-f", "step"), lambda: _uftrace(function), count=_TURNS_FOR_A_STUB)
    yield Row("recording a function's entry and return", ours, "ns", "uftrace", theirs, faster(4))
    fields, shown = loop("hit_fields", "-DSITE_FIELDS", "-g"), ("--show", "request->id", "--show", "request->size")
    ours, theirs = _by_turns(_ours(fields, "-f", "step", *shown), lambda: _uprobe_with_fields(fields))
    yield Row("the same with `--show` of two integer fields", ours, "ns", "bpftrace's uprobe", theirs, faster(2))
    marked, lttng = loop("hit_traced", "-DSITE_MARK"), loop("hit_lttng", "-DSITE_LTTNG", "-llttng-ust", "-ldl")
    ours, theirs = _by_turns(_ours(marked, "-e", "step"), lambda: _lttng(lttng))
    yield Row("recording a marker of two integers", ours, "ns", "LTTng-UST", theirs, faster(3))
    small = "-e", "bench:step", "--buffer-size", "256K", "--", probe, 1, 200, 2_000, 5_000
    long, first, warm = _by_turns(
        lambda: _long_recording(probe, 500),
        lambda: _long_recording(probe, 26),
        lambda: _recorded(*small),
    )
    yield Row("a hit during a long recording", long, "ns", "a warm ring", warm, grows(1.5), inverted=True)
    yield Row("the same while its ring is first filled", first, "ns", "a warm ring", warm, grows(1.5), inverted=True)
