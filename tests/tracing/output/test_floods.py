"""`trace` keeps up with a flood: it runs no Python for each event, and has room for a burst."""

import subprocess
import sys
import threading

import pytest
from support.recordings import LONG, MadeUpRecording
from support.tools import cli
from support.tracing import program

from markpatch.probes.fields import Field, FieldType, TypeKind

CALLS, EVENTS_IN_CALL = 1000, 4


def write_recording(path, calls):
    """Each call has named values, markers with an awkward string and a float, and a stack that no other has."""
    named = [("id", LONG), ("path", FieldType(TypeKind.STRING, 8))]
    with MadeUpRecording(path, has_stacks=True) as recording:
        begin, end = recording.marker("job_begin", "%ld %s %g"), recording.marker("job_end", "%#x %c")
        entry, leave = recording.function("serve", *(Field(name, kind, None, False, (name,)) for name, kind in named))
        for number in range(calls):
            frames = [(0, 0x1000 + (number >> bit & 1)) for bit in range(14)]
            recording.hit(entry, number, b"/index", 0x8000, frames=frames)
            recording.hit(begin, number, b"caf\xc3\xa9\n\xff %d" % number, number / 7, frames=frames)
            recording.hit(end, number, 7, frames=frames)
            recording.hit(leave, number, 0x8000, frames=frames)
    return path


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("calls")
    return [write_recording(directory / str(calls), calls) for calls in (CALLS, 10 * CALLS)]


def calls_of(*arguments):
    """Return how many functions a command calls in all its threads, written in Python or not."""
    calls = 0

    def count(_frame, kind, _argument):
        nonlocal calls
        calls += kind in ("call", "c_call")

    threading.setprofile(count)
    sys.setprofile(count)
    try:
        assert cli(*arguments).status == 0
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return calls


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--json"],
        ["--tree"],
        ["--where", "(path == '/index' or arg1 ~ 'caf*' and arg2 >= 0) and stack != main"],
        ["--tree", "--where", "duration > 0 and ret >= 0"],
    ],
    ids=" ".join,
)
def test_the_calls_do_not_grow_with_the_events(options, recordings, tmp_path):
    """Python does run for each batch, which here is about 900 events."""
    small, large = (("trace", *options, "-i", path, "-o", tmp_path / "out") for path in recordings)
    calls_of(*small)  # This imports the modules.
    few, many = calls_of(*small), calls_of(*large)
    assert (tmp_path / "out").read_text().count("serve") == 2 * 10 * CALLS
    assert many - few < 9 * CALLS * EVENTS_IN_CALL


@pytest.mark.parametrize("options", [[], ["--json"], ["--tree"]], ids=" ".join)
def test_a_file_gets_the_same_lines_from_the_second_thread(options, recordings, tmp_path):
    command = sys.executable, "-m", "markpatch", "trace", *options, "-i", recordings[0]
    piped = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    assert cli(*command[3:], "-o", tmp_path / "out").status == 0
    assert (tmp_path / "out").read_bytes() == piped != b""


def test_a_full_disk_is_reported_from_the_second_thread(recordings):
    threads = threading.enumerate()
    result = cli("trace", "-i", recordings[1], "-o", "/dev/full")
    assert (result.status, "cannot write the trace: No space left" in result.err) == (2, True)
    assert set(threading.enumerate()) <= set(threads)


@pytest.mark.parametrize("is_piped", [False, True])
def test_a_burst_of_twice_the_small_ring_is_written_whole(is_piped, tmp_path):
    """It fits the first ring, so no event is lost however slow the tool is."""
    path = program(tmp_path, 'int main(void) { for (long n = 0; n < 550000; n++) MARK(ev, "%ld %ld", n, -n); }')
    command = sys.executable, "-m", "markpatch", "trace", "-e", "ev", "-o", "-" if is_piped else "out", "--", path
    done = subprocess.run(command, capture_output=True, check=True, cwd=tmp_path)
    words = (done.stdout if is_piped else (tmp_path / "out").read_bytes()).split()
    assert (done.stderr, list(map(int, words[3::5]))) == (b"", list(range(550000)))
