"""A recording holds nothing of an event that --where has rejected, and its replay is the live trace."""

import threading

import pytest
from support.processes import Target
from support.tools import cli, exhaustive
from support.tracing import finish, program, texts

import markpatch
from markpatch.api.record import start_record
from markpatch.tracing.recording.file_format import BlockKind, check_header, notes_in, read_blocks, unpacked
from markpatch.tracing.recording_writer import save

# All that is secret is in `hidden`, or has the text hunter2, the number 0x5ec2e7 or a stack through `hidden`.
QUERIES = """__attribute__((noipa)) int query(int id, const char *text, double share) {
    MARK(job_begin, "%d %s %g", id, text, share);
    MARK(step, "%d %s %g", id, text, share);
    if (id == 1) usleep(30000);
    MARK(job_end, "%d %s", id, text);
    return id;
}
__attribute__((noipa)) int hidden(void) { return query(0x5ec2e7, "ALTER hunter2 hunter2 hunter2", 0.75) + 1; }
__attribute__((noipa)) int shown(void) { return query(1, "SELECT 1, 2", 0.25) + 1; }
static void *run(void *unused) { for (int n = 0; n < 3; n++) hidden(), shown(); return unused; }
int main(void) {
    pthread_t other;
    ANSWER(pthread_create(&other, 0, run, 0); run(0); pthread_join(other, 0))
}"""
SECRETS = b"hunter2", b"hunt", (0x5EC2E7).to_bytes(4, "little") + bytes(4)
CONDITIONS = [
    "arg1 ~ 'SELECT*'",
    "not arg1 ~ '*hunter2*'",
    "arg0 == 1",
    "arg2 < 0.5",
    "ret == 1",
    "duration > 25ms and ret != 0x5ec2e7",
    "name == 'step' and arg0 < 2 or ret == 1",
    "stack == 'shown'",
    " or ".join(40 * ["arg0 == 1"]),
]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("queries")
    return {kind: program(directory, QUERIES, kind=kind, name=kind) for kind in ("dynamic", "i386")}


def contents_of(path):
    """Return all that a recording holds, unpacked and decompressed."""
    with open(path, "rb") as file:
        check_header(path, file)
        blocks = list(map(unpacked, read_blocks(file)))
    return b"".join(repr(notes_in(it)).encode() if it.kind == BlockKind.NOTES else it.contents for it in blocks)


def by_thread(events):
    return sorted(([event.tid, *event[1:], event.stack] for event in events), key=lambda it: it[0])


def is_in_time_order(events):
    """Return for each thread whether its events are."""
    threads = sorted({event.tid for event in events})
    times = ([event.time_ns for event in events if event.tid == thread] for thread in threads)
    return [own == sorted(own) for own in times]


@pytest.mark.parametrize(
    ("kind", "where"),
    [("dynamic", where) for where in CONDITIONS]
    + [("i386", CONDITIONS[6])]
    + [exhaustive("i386", where) for where in CONDITIONS[:6]],
    ids=lambda value: value[:30],
)
def test_only_what_passes_is_in_the_file(kind, where, programs, tmp_path):
    patterns, path = ["job_*", "step"], tmp_path / "run.rec"
    with Target(programs[kind], user=None) as target, open(path, "wb") as file:
        options = {"functions": ["query=%d %s"], "where": where, "pid": target.pid}
        with markpatch.trace(*patterns, **options) as trace, start_record(patterns, options) as live:
            saving = threading.Thread(target=save, args=(live, file))
            saving.start()
            target.ask()
            events = finish(trace)
            live.stop()
            saving.join()
    with markpatch.trace(input=path) as replay:
        again = list(replay)
    assert len(events) >= 18
    assert (by_thread(again), replay.notices) == (by_thread(events), [])
    assert is_in_time_order(again) == is_in_time_order(events)
    assert [secret for secret in SECRETS if secret in contents_of(path)] == []
    (job,) = markpatch.stat("job_*", input=path).rows
    assert (job.count, job.unfinished, job.min_ns > 25e6) == (6, 0, True)


def test_the_padding_of_a_record_has_nothing_of_an_older_one(tmp_path):
    text = """int main(void) {
        for (int n = 0; n < 300; n++) {
            MARK(ev, "%s", "ZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZZ" + n % 29);
            MARK(ev, "%s", "k");
            usleep(200);
        }
    }"""
    path, options = tmp_path / "run.rec", {"where": "arg0 == 'k'", "buffer_size": 2048}
    recorded = markpatch.record("ev", command=[program(tmp_path, text)], output=path, **options)
    with markpatch.trace(input=path) as replay:
        assert set(texts(replay)) == {"k"}
    assert (b"ZZZZ" in contents_of(path), replay.dropped) == (False, recorded.dropped)


def test_a_count_may_end_a_recording_between_the_halves_of_a_span(programs, tmp_path):
    words = "-e", "job_*", "step", "--where", "ret == 1 or name == 'step' and arg0 == 1", "--count", "2"
    command = "sh", "-c", f"echo | {programs['dynamic']}"
    assert cli("record", *words, "-o", tmp_path / "run.rec", "--", *command).status == 0
    with markpatch.trace(input=tmp_path / "run.rec") as replay:
        assert len(list(replay)) == 2
