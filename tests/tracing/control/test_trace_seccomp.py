"""A seccomp filter that a traced program installs never kills it, and tracing goes on as far as the filter allows."""

import fcntl
import time

import pytest
from support.confined import FILTER, builder, start_trace
from support.processes import Target
from support.tools import exhaustive, need_root
from support.tracing import code_of, eventually, finish, has_buffers, program, run_traced, texts

import markpatch
from markpatch.targets.process.procfs.maps import blocked_call

EVENTS = "app:ev app:text=%s own"
WITHOUT_TEXT = ["1", "2", "marker"]
DROPPED = "counted as dropped"
SOCKET, CHROOT, FUTEX = 41, 161, 202  # on x86-64


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    return builder("sandbox", tmp_path_factory.mktemp("sandbox"))


def has_notice(trace, text):
    return any(text in notice for notice in trace.notices)


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *(("dynamic", way) for way in ("prctl", "syscall", "inline", "wrapper", "computed", "libseccomp")),
        *[("stripped-static", "syscall"), ("i386", "prctl"), ("i386", "inline"), ("musl", "prctl")],
        *(
            exhaustive(kind, way)
            for kind in ("static", "stripped-static", "static-pie", "musl", "static-musl", "i386")
            for way in ("prctl", "syscall", "inline", "wrapper", "computed")
        ),
    ],
)
def test_hits_go_on_under_a_filter_that_allows_none_of_our_calls(sandbox, kind, way):
    events, trace = run_traced(EVENTS, sandbox(kind), way, "hits")
    assert (trace.status, trace.dropped, has_notice(trace, DROPPED)) == (0, 1, True)
    assert (texts(events), {(it.pid, it.tid) for it in events}) == (WITHOUT_TEXT, {(trace.pid, trace.pid)})


@pytest.mark.parametrize("way", [exhaustive("inline"), exhaustive("computed"), "wrapper"])
def test_unoptimized_system_calls_are_found(sandbox, way):
    events, trace = run_traced(EVENTS, sandbox("dynamic", "-O0"), way, "hits")
    assert (trace.status, texts(events)) == (0, WITHOUT_TEXT)


def test_a_cancellation_point_keeps_its_system_call_though_the_number_is_computed(tmp_path):
    """musl cancels a blocked thread only if its program counter is still in the C library's own code."""
    text = """static int ends[2];
    static void *block(void *byte) { read(ends[0], byte, 1); return 0; }
    int main(void) {
        pthread_t thread; char byte; void *result;
        alarm(20), pipe(ends), pthread_create(&thread, 0, block, &byte), usleep(50000), hit(1);
        return pthread_cancel(thread) || pthread_join(thread, &result) || result != PTHREAD_CANCELED;
    }"""
    events, trace = run_traced("app:ev", program(tmp_path, text, kind="static-musl"))
    assert (trace.status, texts(events), trace.notices) == (0, ["1"], [])


def test_a_string_is_checked_with_futex_where_that_alone_is_allowed(sandbox):
    events, trace = run_traced(EVENTS, sandbox(), "prctl", "futex")
    assert (trace.status, texts(events), trace.dropped, trace.notices) == (0, [*WITHOUT_TEXT, "some text"], 0, [])


def test_a_filter_that_fails_calls_gives_no_wrong_event(sandbox):
    events, trace = run_traced(EVENTS, sandbox(), "prctl", "errors")
    assert (trace.status, texts(events), {it.tid for it in events}) == (0, WITHOUT_TEXT, {trace.pid})


@pytest.mark.parametrize(
    ("kind", "way"), [("dynamic", "strict"), ("dynamic", "no-counter"), exhaustive("i386", "strict")]
)
def test_hits_are_counted_as_dropped_where_the_clock_cannot_be_read(sandbox, kind, way):
    events, trace = run_traced(EVENTS, sandbox(kind), way, "worker")
    assert (trace.status, texts(events), trace.dropped, has_notice(trace, DROPPED)) == (0, ["0"], 4, True)


@pytest.mark.parametrize("job", ["worker", "fork"])
def test_a_child_has_its_own_ids_whether_it_confines_itself_or_is_born_so(sandbox, job):
    events, trace = run_traced("app:ev own", sandbox(), "prctl", job)
    (ids,) = {(it.pid, it.tid) for it in events[-3:]}
    assert (trace.status, texts(events[-3:]), ids[0] == ids[1] != trace.pid) == (0, WITHOUT_TEXT, True)


def test_threads_have_their_first_hits_under_a_filter(sandbox):
    events, trace = run_traced("app:ev", sandbox(), "syscall", "threads")
    assert (trace.status, texts(events), len({it.tid for it in events} - {trace.pid})) == (0, 4 * ["7"], 4)


@pytest.mark.parametrize("rounds", [2, exhaustive(100)])
def test_a_filter_comes_to_threads_that_are_in_a_hit(sandbox, rounds):
    for _ in range(rounds):
        found = markpatch.stat("app:text=%s", by=["arg0"], command=[sandbox(), "syscall", "busy"])
        assert (found.status, [row.key for row in found.rows], found.notices) == (0, [("some text",)], [])


def test_stacks_and_conditions_need_no_forbidden_call(sandbox):
    events, trace = run_traced("app:ev", sandbox(), "prctl", "futex", where="arg0 == 2", stack=True)
    assert (trace.status, [frame.function for frame in events[0].stack[:2]]) == (0, ["hit", "hit_far_down"])


def test_a_dlopen_does_not_wait_where_futex_is_forbidden(sandbox):
    _, trace = run_traced("app:ev", sandbox(), "prctl", "dlopen")
    assert (trace.status, has_notice(trace, "the libraries that it opens")) == (0, True)


@pytest.mark.parametrize(
    ("forbidden", "despite", "seen", "notice"),
    [
        (CHROOT, False, ["1", "1", "1", "5"], None),
        (SOCKET, True, ["1"], "may forbid socket"),
        (FUTEX, False, ["1"], "the programs that it starts"),
    ],
)
def test_a_filter_is_inherited_over_exec(sandbox, tmp_path, forbidden, despite, seen, notice):
    """Each program but the last adds a filter, and starts the next."""
    last = program(tmp_path, "int main(void) { return hit(5); }")
    harmless = [sandbox(), "prctl", "exec", str(CHROOT)]
    command = [sandbox(), "prctl", "exec", str(forbidden), *harmless, *harmless, last]
    events, trace = run_traced("app:ev", *command, despite_seccomp=despite)
    assert (trace.status, texts(events)) == (32, seen)
    assert has_notice(trace, notice) if notice else trace.notices == []


def test_despite_seccomp_does_not_cover_a_filter_that_is_known_to_kill(sandbox):
    """`sleep` is started by a program that is not traced, and so is met with no history."""
    command = sandbox(), "prctl", "exec", str(SOCKET), "/bin/sh", "-c", "sleep 0.5; exit $?"
    _, trace = run_traced("app:ev", *command, despite_seccomp=True)
    assert (trace.status, has_notice(trace, "may forbid socket")) == (0, True)


@pytest.mark.parametrize("way", ["prctl", "strict"])
def test_leaving_a_process_that_has_confined_itself_puts_its_code_back(sandbox, way):
    with Target(sandbox(), way, "serve", user=None) as target:
        code = code_of(target.pid)
        with markpatch.trace("app:ev", pid=target.pid) as trace:
            assert [target.ask()[0] for _ in range(2)] == ["ok", "ok"]
            assert len(finish(trace)) + trace.dropped == 2
        assert (target.ask()[0], code_of(target.pid) == code) == ("ok", True)
        with pytest.raises(markpatch.RefusedError, match="may forbid"):
            markpatch.trace("app:ev", pid=target.pid, despite_seccomp=True)
        assert target.ask()[0] == "ok"


def test_strict_mode_is_safe_after_the_tool_has_been_killed(tmp_path):
    text = "int main(void) { ANSWER(if (n == 2) prctl(PR_SET_SECCOMP, 1); hit(n)) }"
    with Target(program(tmp_path, text), user=None) as target:
        with start_trace(target.pid, "app:ev") as tool:
            target.ask()
            tool.kill()
        assert [target.ask()[0] for _ in range(2)] == ["ok", "ok"]


def test_a_sleep_is_not_cut_short_where_restart_syscall_would_kill(sandbox):
    with Target(sandbox(), "prctl", "sleep", user=None) as target:
        with markpatch.trace("app:ev", pid=target.pid) as trace:
            target.ask()
            eventually(lambda: blocked_call(target.pid, target.pid))
        assert (target.ask()[0], has_notice(trace, "stay patched"), has_buffers(target.pid)) == ("ok", True, True)


@pytest.mark.parametrize("job", ["hits", "worker"])
def test_a_hit_just_after_a_filter_that_passes_no_hook_makes_no_system_call(sandbox, job):
    events, trace = run_traced(EVENTS, sandbox(), "generated", job)
    assert (trace.status, texts(events)[-3:], has_notice(trace, "does not see")) == (0, WITHOUT_TEXT, True)


def test_a_child_that_is_born_under_such_a_filter_gets_no_ring_and_lives(sandbox):
    events, trace = run_traced(EVENTS, sandbox(), "generated", "fork")
    assert (trace.status, events, trace.dropped) == (0, [], 4)


def test_no_new_privileges_with_no_filter_loses_no_event(tmp_path):
    text = """int main(int count, char **words) {
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        for (int n = 0; n < 20000; n++) STAP_PROBE1(app, text, "some text");
        return count > 1 && execl(words[0], words[0], NULL);
    }"""
    events, trace = run_traced("app:text=%s", program(tmp_path, text), "again")
    assert (trace.status, texts(events), trace.notices) == (0, 40000 * ["some text"], [])


def test_a_filter_that_passes_no_hook_is_noticed_from_outside(sandbox):
    with Target(sandbox(), "generated", "serve", user=None) as target:
        with markpatch.trace("app:ev", pid=target.pid) as trace:
            target.ask()
            eventually(lambda: time.sleep(0.05) or has_notice(trace, "does not see"))
            assert (target.ask()[0], len(finish(trace)) + trace.dropped) == ("ok", 1)
        assert target.ask()[0] == "ok"


def test_a_filter_that_is_vouched_for_need_not_allow_the_optional_calls(tmp_path):
    need_root("to drop privileges")
    text = (
        FILTER
        + """int main(void) {
        forbid(SYS_memfd_create, SECCOMP_RET_KILL_PROCESS), forbid(SYS_mlock2, SECCOMP_RET_KILL_PROCESS);
        ANSWER(if (n == 1) mlockall(MCL_CURRENT), munlockall(), setuid(65534); else hit(n))
    }"""
    )
    path = program(tmp_path, text)
    with Target(path, user=None) as target, markpatch.trace("app:ev", pid=target.pid, despite_seccomp=True) as trace:
        assert target.ask()[0] == "ok"
        eventually(lambda: has_rings(target.pid))
        assert (target.ask()[0], texts(finish(trace))) == ("ok", ["2"])


def has_rings(pid):
    """Whether it has a ring file, and markpatch is not at work on it."""
    with open(f"/proc/{pid}/mem", "rb") as memory, open(f"/proc/{pid}/maps") as maps:
        fcntl.flock(memory, fcntl.LOCK_EX)
        return "markpatch-rings" in maps.read()
