"""A process cannot read the events of one that has more privileges, and its own are still traced."""

import os

import pytest
from support.confined import builder, start_trace
from support.processes import NOBODY, Target, open_directory
from support.tools import exhaustive, need_root
from support.tracing import eventually, finish, program, run_traced, texts

import markpatch
from markpatch.kernel import create_memory_file
from markpatch.tracing.buffers.ring_files import RingFiles

STORY = ["secret-4711", "forked", "secret-4711", "worker"]
WAYS = "setuid", "setresuid", "setreuid", "seteuid", "setfsuid", "syscall", "capset", "exec"


@pytest.fixture(scope="module")
def dropper():
    need_root("to drop privileges")
    with open_directory() as directory:
        yield builder("dropper", directory)


def test_the_search_finds_the_events_of_an_equal(dropper):
    events, trace = run_traced("ev", dropper(), "none")
    assert (trace.status, texts(events)) == (1, STORY)


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *(("dynamic", way) for way in WAYS),
        *[("stripped-static", "setuid"), ("i386", "setuid")],
        *(
            exhaustive(kind, way)
            for kind in ("static", "stripped-static", "musl", "static-musl", "i386")
            for way in WAYS
        ),
    ],
)
def test_a_worker_cannot_reach_its_parents_events(dropper, kind, way):
    events, trace = run_traced("ev", dropper(kind), way)
    assert (trace.status, texts(events), trace.notices) == (0, STORY, [])


@pytest.mark.parametrize("kind", ["dynamic", *map(exhaustive, ["stripped-static", "musl", "static-musl", "i386"])])
def test_no_hit_of_another_thread_is_lost_meanwhile(dropper, kind):
    events, trace = run_traced("ev step", dropper(kind), "threads")
    steps = {}
    for event in events:
        if event.marker == "step":
            steps.setdefault(event.tid, []).append(event.args[0])
    assert (trace.status, trace.dropped, trace.notices) == (0, 0, [])
    assert list(steps.values()) == 3 * [list(range(20000))]


def test_a_worker_that_can_get_no_buffers_of_its_own_goes_without(dropper):
    events, trace = run_traced("ev", dropper(), "no-descriptors")
    assert (trace.status, texts(events[:3]), len(events) + trace.dropped) == (0, STORY[:3], 5)
    assert "without" not in texts(events)
    assert "could not get trace buffers of its own" in trace.notices[0]


def test_a_change_of_user_that_passes_no_hook_is_noticed_from_outside(dropper):
    events, trace = run_traced("ev", dropper(), "generated")
    assert (trace.status, texts(events), trace.notices) == (0, STORY, [])


def test_a_recording_has_the_events_of_both(dropper, tmp_path):
    markpatch.record("ev", command=[dropper(), "setuid"], output=tmp_path / "recording")
    with markpatch.trace(input=tmp_path / "recording") as replay:
        assert texts(replay) == STORY


def test_processes_of_different_users_are_kept_apart(dropper):
    with Target(dropper(), "tell", user=None) as teller, Target(dropper(), "look", user=NOBODY) as looker:
        with markpatch.trace("ev", pid=[teller.pid, looker.pid]) as trace:
            assert (teller.ask()[0], looker.ask()[0]) == ("ok", "ok")
            assert texts(finish(trace)) == ["secret-4711", "worker"]
        with open(f"/proc/{looker.pid}/maps") as maps:
            assert "memfd:markpatch-" not in maps.read()


def test_the_buffers_of_a_killed_tool_are_given_up_too(tmp_path):
    need_root("to drop privileges")
    path = program(tmp_path, "int main(void) { ANSWER(hit(n); if (n == 1) setuid(65534)) }")
    with Target(path, user=None) as target:
        with start_trace(target.pid, "app:ev") as tool:
            tool.kill()
        assert [target.ask()[0] for _ in range(2)] == ["ok", "ok"]
        with open(f"/proc/{target.pid}/maps") as maps:
            assert "markpatch-rings" not in maps.read()


def test_the_files_of_workers_that_have_ended_are_closed(tmp_path):
    need_root("to drop privileges")
    text = """int main(void) {
        ANSWER(for (int k = 0; n && k < 100; k++) { if (!fork()) _exit(setuid(65534) + hit(k)); wait(0); })
    }"""
    with Target(program(tmp_path, text), user=None) as target, markpatch.trace("app:ev", pid=target.pid) as trace:
        before, events = len(os.listdir("/proc/self/fd")), []
        target.ask()
        eventually(lambda: events.extend(next(trace.batches())) or len(os.listdir("/proc/self/fd")) <= before)
        assert texts([*events, *finish(trace)]) == [str(k) for k in range(100)]


SCRIBBLER = """int main(void) {
    char line[512], *shared = 0;
    for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);)
        if (strstr(line, "markpatch-trace")) sscanf(line, "%%p", &shared);
    shared = mremap(shared, 0, 6 << 20, MREMAP_MAYMOVE); /* This copy stays if the tool detaches meanwhile. */
    hit(1), usleep(100000);
    %s;
    usleep(100000), hit(2);
}"""
SCRIBBLES = {
    "the end of the trace": "shared[24] = 1",
    "a catalog with no ends": "memset(shared + 270336, 'x', 4 << 20); memset(shared + 140, 1, 4);"
    "for (int n = 0; n < 65536; n++) ((int *)(shared + 8192))[n] = 1",
    "all of the shared file": "for (int n = 4; n < 6 << 20; n++) shared[n] = rand()",
}


@pytest.mark.parametrize("what", SCRIBBLES)
def test_a_process_that_overwrites_the_shared_file_does_not_hold_up_the_tool(tmp_path, what):
    events, trace = run_traced("app:ev", program(tmp_path, SCRIBBLER % SCRIBBLES[what]))
    assert (trace.status, texts(events)[0]) == (0, "1")
    assert len(events) == 2 or any("overwritten" in notice for notice in trace.notices)


def test_a_request_cannot_have_the_tool_touch_any_other_file(tmp_path):
    """The request's thread and descriptor come from memory that every traced process can write."""
    files = RingFiles(4096, 4)
    with open(tmp_path / "plain", "wb") as plain, open(create_memory_file("other"), "wb") as other:
        for file in plain, other:
            files.adopt(os.getpid(), file.fileno())
        assert [os.fstat(file.fileno()).st_size for file in (plain, other)] == [0, 0]
    files.close()
