"""`trace` runs no Python for each event: ten times the events bring hardly any more calls."""

import sys

import pytest
from support.recordings import LONG, MadeUpRecording
from support.tools import cli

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
    """Return how many functions a command calls, written in Python or not."""
    calls = 0

    def count(_frame, kind, _argument):
        nonlocal calls
        calls += kind in ("call", "c_call")

    sys.setprofile(count)
    try:
        assert cli(*arguments).status == 0
    finally:
        sys.setprofile(None)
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
    assert many - few < 9 * CALLS * EVENTS_IN_CALL / 3
