"""markpatch trace: the recorder, its buffers, and how a trace begins and ends."""

import contextlib
import errno
import json
import os
import random
import signal
import struct
import subprocess
import sys
import time
from collections import defaultdict

import pytest
from support.tools import build, build_text, cli, lacking
from support.tracing import GivenEventTypes

import markpatch
from markpatch.probes.markers import marker_refusal
from markpatch.tracing.events.event_types import EventType

PROGRAM = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <markpatch.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static int count;
static volatile sig_atomic_t alarms;

static void *burst(void *unused)
{
    for (int i = 0; i < count; i++)
        MARK(tick, "%d %d", i, -i);
    return unused;
}

static void threads(int number)
{
    pthread_t each[8];
    for (int i = 0; i < number; i++)
        pthread_create(&each[i], NULL, burst, NULL);
    for (int i = 0; i < number; i++)
        pthread_join(each[i], NULL);
}

static void on_alarm(int number)
{
    MARK(alarm, "%d", number);
    alarms++;
}

static long long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void values(void)
{
    static char big[5000];
    char *volatile none = NULL, *page = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(big, 'x', sizeof big - 1);
    mprotect(page + 4096, 4096, PROT_NONE);
    memcpy(page + 4093, "end", 3);
    MARK(value, "%hhd %hu %ld %lu %lld %zu %p %c", 200, 70000, -5L, 4000000000UL, -1LL, sizeof(int),
         (void *)0xfffffff0UL, 'c');
    MARK(value, "%f %Lf %*d %%", 0.5, 2.25L, -4, 7);
    errno = ENOENT;
    MARK(value, "%s %m %s %.3s %.*s", none, big, page + 4093, 2, page + 4094);
    MARK(value, "%ls %.3ls", L"\u00e9\u20ac\U0001F600", L"\u00e9\u20ac");
    MARK(value, "%3$.*1$s %m %2$lld", 3, 1LL << 40, page + 4093);
}

/* Each line of input is a word and a number, and is answered with a number. */
int main(void)
{
    char word[4096];
    setvbuf(stdin, NULL, _IONBF, 0);
    while (scanf("%4095s %d", word, &count) == 2) {
        int answer = getpid();
        if (!strcmp(word, "burst")) {
            burst(NULL);
        } else if (!strcmp(word, "threads")) {
            threads(3);
        } else if (!strcmp(word, "thread")) {
            threads(1);
        } else if (!strcmp(word, "family")) {
            burst(NULL);
            pid_t child = fork();
            threads(3);
            burst(NULL);
            if (!child)
                _exit(0);
            wait(NULL);
        } else if (!strcmp(word, "fork")) {
            if (fork())
                return wait(NULL) < 0;
            answer = getpid();
        } else if (!strcmp(word, "daemon")) {
            if (fork())
                return 0;
            usleep(100000);
        } else if (!strcmp(word, "alarms")) {
            struct itimerval often = {{0, 100}, {0, 100}}, never = {{0, 0}, {0, 0}};
            signal(SIGALRM, on_alarm);
            setitimer(ITIMER_REAL, &often, NULL);
            for (answer = 0; alarms < 30; answer += count)
                burst(NULL);
            setitimer(ITIMER_REAL, &never, NULL);
            answer += alarms;
        } else if (!strcmp(word, "clock")) {
            while (count--)
                MARK(clock, "%lld", now());
        } else if (!strcmp(word, "values")) {
            values();
        } else if (!strcmp(word, "write")) {
            MARK(writer, "%n", &answer);
        } else if (!strcmp(word, "kill")) {
            raise(SIGKILL);
        } else if (!strcmp(word, "exit")) {
            return count;
        } else {
            dlclose(dlopen(word, RTLD_NOW));
        }
        dprintf(2, "%d\n", answer);
    }
    return 0;
}
"""
LIBRARY = "#include <markpatch.h>\n__attribute__((constructor)) static void start(void) { MARK(late, %s); }\n"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_text(tmp_path_factory.mktemp("trace"), PROGRAM, "-O2", "-pthread")


def scripted(program, script):
    """A command whose shell executes the program, which so gets the trace across exec."""
    return ["sh", "-c", f"exec {program} 2>{program}.answers <<END\n{script}\nEND"]


def traced(program, script, *patterns, **options):
    with markpatch.trace(*patterns, command=scripted(program, script), **options) as trace:
        events = list(trace)
    return events, trace


@contextlib.contextmanager
def started(*command, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(list(map(str, command)), text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def tool(*arguments):
    return started(sys.executable, "-m", "markpatch", "trace", *arguments)


def ask(process, line):
    print(line, file=process.stdin, flush=True)
    while (answer := process.stderr.readline()).startswith("markpatch:"):
        pass
    return int(answer)


def state(pid, name="tick"):
    (marker,) = (it for listing in markpatch.list_process(pid) for it in listing.markers if it.name == name)
    return marker.state


def await_state(pid, wanted):
    deadline = time.monotonic() + 30
    while state(pid) != wanted:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def service(program):
    with started(program, env=markpatch.prepare_run([program]).environment) as process:
        ask(process, "burst 0")
        yield process


@pytest.mark.parametrize(
    ("options", "loses"), [({}, False), ({"buffer_size": 256}, True), ({"threads": 1}, True)], ids=str
)
def test_every_hit_is_delivered_or_counted(program, options, loses):
    events, trace = traced(program, "family 20000", "tick", **options)
    assert len(events) + trace.dropped == 9 * 20000
    assert (trace.dropped > 0, trace.status) == (loses, 0)
    assert [event.time_ns for event in events] == sorted(event.time_ns for event in events)
    assert all(event.args[0] == -event.args[1] for event in events)
    if not loses:
        threads = defaultdict(list)
        for event in events:
            threads[event.pid, event.tid].append(event.args[0])
        assert (len({pid for pid, _ in threads}), len(threads)) == (2, 8)
        assert threads.pop((trace.pid, trace.pid)) == 2 * list(range(20000))
        assert all(numbers == list(range(20000)) for numbers in threads.values())


def test_a_burst_fits_while_the_tool_reads_nothing_and_outlives_sigkill(program):
    with markpatch.trace("tick", command=scripted(program, "burst 100000 kill 0")) as trace:
        assert trace.process.wait() == -signal.SIGKILL
        assert [event.args[0] for event in trace] == list(range(100000))
    assert trace.dropped == 0


def test_hits_in_signal_handlers_are_accounted_for(program):
    events, trace = traced(program, "alarms 100", "tick", "alarm", buffer_size=1 << 20)
    assert len(events) + trace.dropped == int(program.with_suffix(".answers").read_text())
    assert any(event.marker == "alarm" for event in events)


def test_times_are_those_of_the_monotonic_clock(program):
    events, _ = traced(program, "clock 20000", "clock")
    slack = 1000
    readings = [event.args[0] for event in events] + [time.monotonic_ns()]
    assert len(events) == 20000
    assert all(readings[at] - slack <= event.time_ns <= readings[at + 1] + slack for at, event in enumerate(events))


@pytest.mark.parametrize("isa", ["x86_64", "i386"])
def test_every_kind_of_value(program, tmp_path, isa):
    if isa == "i386":
        if not os.path.exists("/lib/ld-linux.so.2"):
            lacking("the i386 dynamic linker")
        program = build(tmp_path / "program", program.with_suffix(".c"), "-O2", "-pthread", isa=isa)
    environment = markpatch.prepare_run([program]).environment
    with started(program, env=environment) as process, markpatch.trace("value", pid=ask(process, "burst 0")) as trace:
        process.communicate("values 0\n", 30)
        events = list(trace)
    assert [event.args for event in events] == [
        (-56, 4464, -5, 4000000000, -1, 4, 0xFFFFFFF0, ord("c")),
        (0.5, 2.25, -4, 7),
        (None, errno.ENOENT, b"x" * 1024, b"end", 2, b"nd"),
        ("\u00e9\u20ac\U0001f600".encode(), "\u00e9".encode()),
        (3, 1 << 40, b"end", errno.ENOENT),
    ]


def test_libraries_opened_later_may_differ_in_format(program, tmp_path):
    first = build_text(tmp_path, LIBRARY % '"%d", 5', "-shared", "-fPIC", name="first")
    second = build_text(tmp_path, LIBRARY % '"%s", "five"', "-shared", "-fPIC", name="second")
    third = build_text(tmp_path, LIBRARY % '"%n", (int *)8', "-shared", "-fPIC", name="third")
    events, trace = traced(program, f"{first} 0 {second} 0 {third} 0 {first} 0", "late")
    assert [event.args for event in events] == [(5,), (b"five",), (5,)]
    assert trace.dropped == 1
    assert any("'late' cannot be traced" in notice for notice in trace.notices)


def test_a_daemon_is_followed_after_the_command_ends(program):
    events, trace = traced(program, "daemon 0 burst 3", "tick")
    assert len(events) == 3
    assert events[0].pid != trace.pid


def test_a_program_is_traced_though_its_parent_closed_the_descriptor(program):
    code = f"import subprocess; subprocess.run([{str(program)!r}], input=b'burst 3', capture_output=True)"
    with markpatch.trace("tick", command=[sys.executable, "-c", code]) as trace:
        assert [event.text for event in trace] == ["0 0", "1 -1", "2 -2"]


def test_a_small_ring_wraps_and_passes_to_later_threads(service):
    with markpatch.trace("tick", pid=service.pid, threads=1, buffer_size=128) as trace:
        events = []
        for round in range(1, 6):
            ask(service, "thread 3")
            while len(events) < 3 * round or len(os.listdir(f"/proc/{service.pid}/task")) > 2:
                assert trace.dropped == 0
                events += next(trace.batches())
            for _ in range(2):  # in which the ring is freed
                assert not next(trace.batches())
    assert [event.args[0] for event in events] == 5 * [0, 1, 2]
    assert len({event.tid for event in events}) == 5


def test_two_traces_watch_one_marker_and_leave_in_any_order(service):
    first = markpatch.trace("tick", pid=service.pid, count=2)
    with first, markpatch.trace("ti*", pid=service.pid) as second:
        ask(service, "burst 3")
        assert len(list(first)) == 2
        assert state(service.pid) == "call"
        ask(service, "burst 1")
        second.stop()
        assert [event.args[0] for event in second] == [0, 1, 2, 0]
    assert state(service.pid) == "off"


def test_a_marker_that_was_on_stays_on(service):
    markpatch.enable_process(service.pid, "tick")
    assert cli("trace", "-e", "tick", "--duration", "0.01", "--pid", service.pid).status == 0
    assert state(service.pid) == "call"


@pytest.mark.parametrize(("ending", "status"), [("SIGINT", 0), ("SIGKILL", -9), ("pipe", 141)])
def test_markers_are_restored_in_a_process_and_its_child(service, ending, status):
    with tool("-e", "tick", "--json", "--pid", service.pid) as tracer:
        await_state(service.pid, "call")
        child = ask(service, "fork 0")
        ask(service, "burst 1")
        event = json.loads(tracer.stdout.readline())
        assert (event["pid"], event["marker"], event["args"]) == (child, "tick", [0, 0])
        if ending == "pipe":
            tracer.stdout.close()
        else:
            tracer.send_signal(getattr(signal, ending))
        assert tracer.wait(30) == status
        assert "Traceback" not in tracer.stderr.read()
    if ending == "SIGKILL":
        markpatch.trace("clock", pid=service.pid, children=True).close()  # which cleans up
    await_state(service.pid, "off")
    await_state(child, "off")


def test_a_command_outlives_the_count_and_passes_on_its_status(program):
    with tool("-e", "tick", "--count", 2, "--", program) as tracer:
        await_state(ask(tracer, "burst 5"), "off")
        assert len(tracer.communicate("exit 7\n", 30)[0].splitlines()) == 2
        assert tracer.returncode == 7


def test_a_file_gets_the_events_and_drops_are_reported(program, tmp_path):
    output = tmp_path / "out"
    output.write_text("old")
    script = scripted(program, "burst 1000 kill 0")
    result = cli("trace", "-e", "tick", "--json", "--buffer-size", "1K", "-o", output, "--", *script)
    delivered = [json.loads(line) for line in output.read_text().splitlines()]
    assert result.status == 128 + signal.SIGKILL
    assert f"dropped {1000 - len(delivered)} events" in result.err


def test_a_process_needs_no_runtime_and_no_channel(program):
    with started(program) as process:
        with markpatch.trace("tick", pid=ask(process, "burst 0"), count=2) as trace:
            ask(process, "burst 2")
            assert [event.text for event in trace] == ["0 0", "1 -1"]
        assert (state(process.pid), os.listdir(f"/proc/{process.pid}/task")) == ("off", [str(process.pid)])


def test_a_long_string_says_that_it_was_cut(program):
    lines = cli("trace", "-e", "value", "--json", "--", *scripted(program, "values 0")).out.splitlines()
    events = [json.loads(line) for line in lines]
    assert [event.get("cut") for event in events] == [None, None, [2], None, None]
    assert f" {'x' * 1024}...(cut) end nd" in events[2]["text"]


def test_refusals_change_nothing(program, service, tmp_path):
    for arguments, message in [
        (["-e", "writer", "--", program], "%n writes"),
        (["-e", "tick", "writer", "--pid", service.pid], "%n writes"),
        (["-e", "tick"], "either --pid"),
        (["--", program], "no pattern"),
        (["-e", "tick", "--buffer-size", "1", "--", program], "buffer size"),
        (["-e", "tick", "--count", "0", "--", program], "count"),
        (["-e", "tick", "--duration", "nan", "--", program], "duration"),
        (["-o", tmp_path / "no/file", "-e", "tick", "--", program], "cannot write"),
    ]:
        result = cli("trace", "-o", tmp_path / "out", *arguments)
        assert (result.status, message in result.err) == (2, True), result.err
    assert not (tmp_path / "out").exists()
    assert state(service.pid) == "off"


@pytest.mark.parametrize("text", ["%n", "%y", "%", "%2$d", "%1$d %d", "%1$d %1$s", "%hs", "%d" * 65])
def test_formats_with_unknown_types_are_refused(text):
    assert "cannot be traced" in marker_refusal("name", text)


def test_the_parser_takes_any_bytes():
    given_types = GivenEventTypes(
        dict(enumerate(EventType.of_marker("name", text) for text in ["", "%d %f", "%s %hhu"]))
    )
    good = struct.pack("<IIQqd", 32, 1, 5, -1, 0.5) * 3 + struct.pack("<IIQQQ8s", 40, 2, 6, 2, 257, b"ab")
    assert [event.args for event in given_types.batch(good).events()] == 3 * [(-1, 0.5)] + [(b"ab", 1)]
    chance = random.Random(7)
    for _ in range(5000):
        data = bytearray(good[: chance.randrange(1, len(good) + 1)])
        for _ in range(chance.randrange(4)):
            data[chance.randrange(len(data))] = chance.choice([0, 1, 2, 16, 255, chance.randrange(256)])
        batch = given_types.batch(bytes(data), chance.randrange(1, 200))
        assert 16 * len(batch) <= len(batch.data) - 8 * len(batch) <= len(data)
        assert [event.text for event in batch.events()] == batch.texts()
