"""record, and the replay of a recording."""

import resource
import struct
import subprocess
import sys
import threading

import pytest
from support.processes import Target
from support.tools import capture, cli
from support.tracing import eventually, finish, program, rows_of, texts

import markpatch
from markpatch.api.record import start_record
from markpatch.tracing.recording_writer import save

TOOL = sys.executable, "-m", "markpatch"
THREADS = """__attribute__((noipa)) int work(int n, const char *text) {
    MARK(inside, "%d %s %g", n, text, n / 4.0);
    return hit(n);
}
static void *run(void *text) { for (int n = 0; n < 300; n++) { work(n, (char *)text + n % 7); usleep(100); } return 0; }
int main(void) {
    pthread_t threads[3];
    ANSWER(for (int t = 0; t < 3; t++) pthread_create(&threads[t], 0, run, "a text of some length");
           for (int t = 0; t < 3; t++) pthread_join(threads[t], 0))
}"""
COUNTING = """int main(void) {
    for (int n = 0; n < 1000; n++) { MARK(job_begin, "%d", n); MARK(tick, ""); MARK(job_end, "%d", n % 2); }
    return 4;
}"""


def replayed(path, *patterns, **options):
    with markpatch.trace(*patterns, input=path, **options) as trace:
        return list(trace), trace


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recording")
    path = program(directory, COUNTING)
    assert cli("record", "-e", "*", "-f", "main", "-o", directory / "run.rec", "--", path).status == 4
    path.unlink()
    return directory / "run.rec"


@pytest.mark.parametrize("kind", ["dynamic", "i386"])
def test_a_trace_and_a_replay_of_the_same_run_give_the_same_events(kind, tmp_path):
    def by_thread(events):
        return sorted(([event.tid, *event[1:], event.stack] for event in events), key=lambda it: it[0])

    path = program(tmp_path, THREADS, kind=kind)
    with Target(path, user=None) as target, open(tmp_path / "run.rec", "wb") as file:
        patterns, options = ["inside", "app:ev"], {"functions": ["work=%d %s"], "stack": True, "pid": target.pid}
        # Its rings go round several times.
        with (
            markpatch.trace(*patterns, **options) as trace,
            start_record(patterns, options | {"buffer_size": 1 << 16}) as live,
        ):
            saving = threading.Thread(target=save, args=(live, file))
            saving.start()
            target.ask()
            events = finish(trace)
            live.stop()
            saving.join()
    path.unlink()
    again, replay = replayed(tmp_path / "run.rec")
    assert (len(events), replay.notices, len(again) + replay.dropped) == (3600, [], 3600)
    if not replay.dropped:  # as a busy machine may
        assert by_thread(again) == by_thread(events)
    assert [event.time_ns for event in again] == sorted(event.time_ns for event in again)
    assert again[0].stack[1].function == "run"


def test_a_replay_can_be_asked_for_less(recording):
    assert len(replayed(recording)[0]) == 3002
    assert texts(replayed(recording, functions=["ma*"])[0]) == ["", "4"]
    assert texts(replayed(recording, "job_*", where="ret == 1 and arg0 > 996")[0]) == ["997", "1", "999", "1"]
    assert len(replayed(recording, "tick", count=5)[0]) == 5
    assert len(replayed(recording, duration=1e-9)[0]) == 1
    rows = rows_of(markpatch.stat("job_*", input=recording, by=["ret"]))
    assert {key: row.count for key, row in rows.items()} == {("job", 0): 500, ("job", 1): 500}
    for words, message in [
        ("-e tock", "did you mean 'tick'"),
        ("--stack", "has no stacks"),
        ("-f main=%d", "give patterns alone"),
        (f"-o {recording}", "is the recording itself"),
    ]:
        result = cli("trace", "-i", recording, *words.split())
        assert (result.status, message in result.err) == (2, True), words


def test_a_recording_keeps_its_condition_and_its_count_and_goes_down_a_pipe(tmp_path):
    words = "record", "-e", "job_*", "--where", "ret == 1 and name ~ j*", "--count", "3", "-o", "-", "--"
    data = subprocess.run([*TOOL, *words, program(tmp_path, COUNTING)], stdout=subprocess.PIPE).stdout
    lines = subprocess.run([*TOOL, "trace", "-i", "-"], input=data, capture_output=True).stdout.decode().splitlines()
    assert [line.split(maxsplit=2)[2] for line in lines] == ["job_begin: 1", "job_end: 1", "job_begin: 3"]


def test_a_truncated_recording_gives_what_it_holds(recording, tmp_path):
    data, whole, counts = recording.read_bytes(), replayed(recording)[0], []
    for size in [*range(200, len(data), len(data) // 20), len(data) - 1]:
        (tmp_path / "cut").write_bytes(data[:size])
        events, trace = replayed(tmp_path / "cut")
        assert (events, "is truncated" in trace.notices[0]) == (whole[: len(events)], True)
        counts.append(len(events))
    assert counts == sorted(counts) and len(set(counts)) > 15 and counts[-1] == len(whole)
    assert cli("stat", "-i", tmp_path / "cut").status == 0


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        (lambda data: b"", 2, "is empty"),
        (lambda data: data[:10], 2, "cut short inside its header"),
        (lambda data: data[:30], 2, "is truncated before its first event"),
        (lambda data: b"12.5 1/1 tick: \n" * 9, 2, "is not a recording"),
        (lambda data: data[:16] + struct.pack("<I", 3) + data[20:], 2, "format 3, and this reads format 2; upgrade"),
        (lambda data: data[:5000] + b"\xff" * 8 + data[5008:], 0, "is damaged"),
        (lambda data: data + data, 0, "has other bytes after its end"),
    ],
)
def test_a_bad_recording_gets_a_message(change, status, message, recording, tmp_path):
    (tmp_path / "bad").write_bytes(change(recording.read_bytes()))
    result = cli("trace", "-i", tmp_path / "bad")
    assert (result.status, message in result.err) == (status, True)


def test_a_full_disk_ends_the_recording_and_not_the_program(tmp_path):
    text = (
        'int main(void) { getchar(); for (int n = 0; n < 100000; n++) MARK(tick, "%d", n); getchar(); puts("done"); }'
    )
    out, pipes = tmp_path / "run.rec", dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [*TOOL, "record", "-e", "tick", "-o", out, "--", program(tmp_path, text)], text=True, **pipes
    ) as tool:
        eventually(lambda: out.exists() and out.stat().st_size)
        resource.prlimit(tool.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
        print(file=tool.stdin, end="x", flush=True)
        assert "cannot write the recording: File too large" in tool.stderr.readline()
        assert (tool.communicate("x")[0], tool.returncode) == ("done\n", 2)
    events, _ = replayed(out)
    assert len(events) > 2000 and [event.args[0] for event in events] == list(range(len(events)))


@pytest.mark.parametrize("limit", [(), ("--count", "2")])
def test_a_disk_that_is_full_from_the_start(tmp_path, limit):
    result = capture(*TOOL, "record", "-e", "*", *limit, "-o", "/dev/full", "--", program(tmp_path, COUNTING))
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "cannot write the recording: No space left on device" in result.stderr


def test_only_the_first_rings_are_large(tmp_path):
    text = """static pthread_barrier_t all;
    static void *run(void *unused) { hit(1); pthread_barrier_wait(&all); pause(); return unused; }
    int main(void) {
        pthread_t thread;
        pthread_barrier_init(&all, 0, 2);
        /* One at a time: the kernel may merge two rings that are mapped out of order. */
        for (int n = 0; n < 6; n++) pthread_create(&thread, 0, run, 0), pthread_barrier_wait(&all);
        return system("grep memfd:markpatch- /proc/$PPID/maps >maps");
    }"""
    # The sizes are in MiB. The first two are the state of the rings, and the catalog.
    for options, sizes in ((), [0, 6, 8, 8, 64, 64, 64, 64]), (("--buffer-size", "16M"), [0, 6, *6 * [16]]):
        words = "record", "-e", "app:ev", *options, "-o", "run.rec", "--", program(tmp_path, text)
        subprocess.run([*TOOL, *words], cwd=tmp_path, check=True)
        spans = (line.split()[0].split("-") for line in (tmp_path / "maps").read_text().splitlines())
        assert sorted(int(end, 16) - int(start, 16) >> 20 for start, end in spans) == sizes
