"""An entry is paired with its own return or with none: through drops, filters, longjmp, fibers and namespaces."""

import json
import subprocess
import time

import pytest
from support.processes import Target
from support.tools import cli
from support.tracing import program, rows_of, run_traced, slices, texts

import markpatch
from markpatch.api.stat import start_stat

PROGRAM = """#include <ucontext.h>
#define APART __attribute__((noipa))
static jmp_buf out;
static ucontext_t fiber, *home;
static char text[1500];
APART int deep(int n) { volatile int below = n > 10 ? deep(n - 1) : 0; return below + 1; }
APART int same(int id, int calls) { if (calls < 0) longjmp(out, 1); deep(calls); return id; }
APART int moving(int id) { swapcontext(&fiber, home); return id; }
APART int stuck(int id) { if (id == 2) pause(); return id; }
APART int named(const char *name) { if (*name == 's') pause(); return 0; }
static void body(void) { for (int id = 0;; id++) moving(id); }
static void *resume(void *unused) { ucontext_t here; swapcontext(home = &here, &fiber); return 0; }
static void *hang(void *name) { name ? named("quick") + named(name) : stuck(1) + stuck(2); return 0; }
int main(int count, char **words) {
    pthread_t other;
    switch (*words[1]) {
    case 'd':
        for (int id = 0; id < 40; id++) { same(id, id % 2 ? 0 : 300); if (id % 3 == 0) usleep(3000); }
        return 0;
    case 'j':
        if (!setjmp(out)) same(1, -1);
        same(2, 700);
        return 0;
    case 'f':
        getcontext(&fiber);
        fiber.uc_stack = (stack_t){.ss_sp = malloc(1 << 18), .ss_size = 1 << 18};
        makecontext(&fiber, body, 0);
        for (int n = 0; n < 3; n++) resume(0), pthread_create(&other, 0, resume, 0), pthread_join(other, 0);
        return 0;
    case 'h':
        pthread_create(&other, 0, hang, 0), pthread_create(&other, 0, hang, "slow");
        return usleep(400000);
    case 's':
        memset(text, 'x', 1400); MARK(query, "%s", text); MARK(query, "%s", "short");
        return 0;
    case 'n':
        MARK(job_begin, "%s", words[1]); usleep(300000); MARK(job_end, "%s", words[1]);
        return 0;
    }
}"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return program(tmp_path_factory.mktemp("pairing"), PROGRAM)


def need_namespaces(*options):
    if subprocess.run(["unshare", *options, "true"], capture_output=True).returncode:
        pytest.skip("no such namespaces can be made here")


def test_a_dropped_return_and_a_dropped_entry_do_not_join_two_calls(tmp_path):
    """Call 0 fills the ring, so its return and the entry of call 1 are lost. The ring is emptied before 1 returns."""
    text = """__attribute__((noipa)) void leaf(void) {}
    __attribute__((noipa)) int same(int id) {
        for (int n = 0; id == 0 && n < 1000; n++) leaf();
        if (id == 1) puts("ok"), fflush(stdout), getchar();
        return id;
    }
    __attribute__((noipa)) int outer(void) { same(0), same(1); return same(2) + 1; }
    int main(void) { ANSWER(if (n) outer()) }"""
    with Target(program(tmp_path, text), user=None) as target:
        options = {"pid": target.pid, "buffer_size": 1024, "functions": ["same=%d", "leaf", "outer"]}
        summary = start_stat([], ["arg0", "ret"], None, options)
        with summary.trace as trace:
            target.ask()
            summary.add(next(trace.packed_batches()))
            target.ask()
            trace.stop()
            for batch in trace.packed_batches():
                summary.add(batch)
    rows = {(row.name, *row.key): (row.count, row.unfinished) for row in summary.finish().rows}
    assert {key[1:]: counts for key, counts in rows.items() if key[0] == "same"} == {(0, None): (0, 1), (2, 2): (1, 0)}
    assert [counts for key, counts in rows.items() if key[0] == "outer"] == [(1, 0)]


def test_a_recording_keeps_its_gaps_and_shows_none(path, tmp_path):
    recorded = markpatch.record(
        functions=["same=%d", "deep"], command=[path, "d"], buffer_size=256, output=tmp_path / "r"
    )
    assert recorded.dropped
    for where in None, "arg0 >= 0":
        rows = markpatch.stat(input=tmp_path / "r", functions=["same"], by=["arg0", "ret"], where=where).rows
        assert [row.key for row in rows if row.name != "same" or (row.count and row.key[0] != row.key[1])] == []
    with markpatch.trace(input=tmp_path / "r") as trace:
        events = list(trace)
    assert {event.marker.partition(":")[0] for event in events} == {"same", "deep"}
    with markpatch.trace(input=tmp_path / "r", count=len(events) - 1) as trace:
        assert list(trace) == events[:-1]


def test_a_call_that_was_left_does_not_get_the_return_of_one_that_fails_the_filter(path):
    row = rows_of(markpatch.stat(functions=["same=%d", "deep=%d"], where="arg0 == 1", command=[path, "j"]))["same"]
    assert (row.count, row.unfinished) == (0, 1)


@pytest.mark.parametrize(("where", "least"), [(None, 5), ("ret >= 0", 0), ("arg0 != 2", 0)])
def test_a_fiber_may_change_threads(where, least, path):
    rows = markpatch.stat(functions=["moving=%d"], by=["arg0", "ret"], where=where, command=[path, "f"]).rows
    ended = [row.key for row in rows if row.count]
    assert len(ended) >= least and all(id == result for id, result in ended)


def test_a_call_that_hangs_is_shown(path, tmp_path):
    functions, where = ["stuck=%d", "named=%s"], "duration > 100ms"
    events, trace = run_traced("", path, "h", functions=functions, where=where)
    assert (sorted(texts(events)), trace.notices[-1].endswith("end of the trace: 2")) == (["2", "slow"], True)
    markpatch.record(functions=functions, command=[path, "h"], output=tmp_path / "r")
    for condition, expected in (where, ["2", "slow"]), ("duration > 100s", []), ("duration < 100s and arg0 == 2", []):
        with markpatch.trace(input=tmp_path / "r", where=condition) as trace:
            assert sorted(texts(trace)) == expected


def test_a_test_that_depends_on_the_rest_of_a_cut_string_keeps_the_event(path, tmp_path):
    markpatch.record("query", command=[path, "s"], output=tmp_path / "r")
    for where, count, has_doubt in [
        ("arg0 ~ '*FROM*'", 1, True),
        ("not arg0 ~ '*x'", 2, True),
        ("arg0 ~ 'xx*'", 1, False),
        ("arg0 ~ 'y*z' or arg0 == 'xxx'", 0, False),
    ]:
        with markpatch.trace(input=tmp_path / "r", where=where) as trace:
            assert (len(list(trace)), bool(trace.notices)) == (count, has_doubt), where


def test_times_in_a_time_namespace_are_the_tools(path):
    need_namespaces(*(options := ["-rT", "--monotonic", "5000", "--fork"]))
    before = time.monotonic_ns()
    (first, last), _ = run_traced("job_*", "unshare", *options, path, "n")
    assert before < first.time_ns < last.time_ns - 300e6 < time.monotonic_ns()


def test_processes_with_one_id_stay_apart(path, tmp_path):
    need_namespaces("-rp", "--fork")
    script = f"unshare -rp --fork {path} n1 & sleep 0.1; unshare -rp --fork {path} n2; wait"
    markpatch.record("job_*", command=["sh", "-c", script], output=tmp_path / "r")
    rows = markpatch.stat(input=tmp_path / "r", by=["pid", "arg0", "ret"]).rows
    assert sorted(row.key for row in rows) == [(1, "n1", "n1"), (1, "n2", "n2")]
    assert [line.split()[1] for line in cli("trace", "-i", tmp_path / "r").out.splitlines()] == 4 * ["1/1"]
    records = json.loads(cli("trace", "-i", tmp_path / "r", "--perfetto").out)["traceEvents"]
    assert (len(slices(records)), len({record["pid"] for record in records})) == (2, 2)
