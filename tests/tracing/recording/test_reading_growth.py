"""The work of reading a recording grows no faster than the recording. These tests count work, and time nothing."""

import subprocess
import sys

import pytest
from support.recordings import LONG, MadeUpRecording
from support.tools import FIXTURES, build
from support.tracing import program, run_traced

import markpatch
from markpatch.probes.fields import Field
from markpatch.tracing.control import attachments
from markpatch.tracing.recording.encoder import EventEncoder
from markpatch.tracing.statistics import tally
from markpatch.tracing.statistics.tables import folded_lines


def lines_run_by(work, *arguments):
    """Return how many lines of Python a function runs, once it has done its imports."""
    count, previous = 0, sys.gettrace()

    def on_event(_frame, _event, _argument):
        nonlocal count
        count += 1
        return on_event

    work(*arguments)
    sys.settrace(on_event)
    try:
        work(*arguments)
    finally:
        sys.settrace(previous)
    return count


def write_calls(recording, count):
    """Each call has a number and a text that no other has."""
    recording.note(modules=[[7, "app", [0, 16], [16, 32], ["main", "serve"]]])
    entry, end = recording.function("serve", Field("id", LONG, path=("id",)), Field("size", LONG, path=("size",)))
    text = recording.marker("text", "%s %f")
    for n in range(count):
        thread = {"pid": 1 + n % 2, "tid": 1 + n % 4}
        recording.hit(entry, n, 3 * n, 100, frames=[(7, 16 + n % 16), (0, n % 31), (0, n % 29), (7, 1)], **thread)
        recording.hit(text, b"%d\xff" % n, n / 2, **thread)
        recording.hit(end, -n, 100, **thread)


def write_threads(recording, count):
    """The threads run one after another, within one round."""
    entry = recording.marker("tick", "%d")
    for tid in range(1, count // 2):
        for n in range(300):
            recording.hit(entry, n, tid=tid)


def write_processes(recording, count):
    """Each exits inside a call, and a stopped thread holds the horizon back."""
    entry, _ = recording.function("serve")
    for pid in range(1, count):
        recording.hit(entry, 100, pid=pid)
        recording.end_round(horizon_ns=0)


def write_libraries(recording, count):
    """Each round brings new names, as when a program opens libraries or starts other programs."""
    for n in range(count):
        entry, end = recording.function(f"f{n}")
        recording.hit(entry, 100), recording.hit(recording.marker(f"lone{n}_start")), recording.hit(end, 0, 100)
        recording.end_round()


def made(directory, write, count):
    with MadeUpRecording(directory / f"{count}.rec", has_stacks=True) as recording:
        write(recording, count)
    return recording.path


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    directory = tmp_path_factory.mktemp("calls")
    return [made(directory, write_calls, count) for count in (1000, 10_000)]


def assert_no_python_for_each_event(work, calls):
    few, many = (lines_run_by(work, path) for path in calls)
    assert many - few < 27_000 / 3  # That many events are new. Python runs for each batch.


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"by": ["arg0", "arg1"], "sum": "arg1"},
        {"by": ["pid", "tid", "name"], "sum": "duration"},
        {"by": ["id", "ret", "duration"], "sum": "size"},
        {"by": ["stack"]},
    ],
    ids=str,
)
def test_stat_runs_no_python_for_each_event(options, calls, monkeypatch):
    monkeypatch.setattr(tally, "MOST_KEYS", 100)
    assert_no_python_for_each_event(lambda path: markpatch.stat(input=path, top=1, **options), calls)


def test_folded_stacks_take_no_python_for_each_event(calls, monkeypatch):
    monkeypatch.setattr(tally, "MOST_KEYS", 100)
    assert_no_python_for_each_event(lambda path: list(folded_lines(markpatch.stat(input=path, by=["stack"]))), calls)


def test_encoding_a_recording_runs_no_python_for_each_event(calls):
    def encode(path):
        encoder = EventEncoder()
        with markpatch.trace(input=path) as trace:
            assert [block for batch in trace.packed_batches() for block in encoder.blocks(batch, 0)]

    assert_no_python_for_each_event(encode, calls)


@pytest.mark.parametrize("write", [write_threads, write_processes, write_libraries])
def test_ten_times_the_recording_takes_ten_times_the_python(write, tmp_path):
    def count(path):
        markpatch.stat("*", input=path, top=1)

    few, many = (lines_run_by(count, made(tmp_path, write, size)) for size in (30, 300))
    assert many < 11 * few


def test_the_drain_does_not_search_or_keep_more_for_each_process(tmp_path):
    source = FIXTURES / "tracing/many_processes.c"
    flags = "-O2", "-fno-strict-aliasing", "-no-pie"  # Addresses are hashed too.
    path = build(tmp_path / "many_processes", source, *flags)
    longest_chain, covers_for_each = map(int, subprocess.check_output([path]).split())
    assert (longest_chain < 16, covers_for_each <= 4) == (True, True)


def test_a_trace_keeps_no_more_for_each_run_of_a_program(tmp_path, monkeypatch):
    monkeypatch.setattr(attachments, "_MOST_BIASES", 2)
    text = "int main(int count, char **words) { hit(count); if (--count) words[count] = 0, execv(*words, words); }"
    events, trace = run_traced("app:ev", program(tmp_path, text), *"abc")
    assert [event.args[0] for event in events] == [4, 3, 2, 1]
    assert max(map(len, trace._ptrace._planner._outcomes.values())) <= 2
