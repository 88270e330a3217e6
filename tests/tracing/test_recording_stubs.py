"""A recording stub gives the events that the recorder would, and may be interrupted at any instruction."""

import contextlib
import struct
from pathlib import Path

import pytest
from support import recorded_sites
from support.processes import Target
from support.tools import FIXTURES, build, build_text, check
from support.tracing import finish, has_buffers, program, run_traced

import markpatch
from markpatch.layouts.recording_stubs import SESSION_WINDOW
from markpatch.patching.probes import recording_stubs
from markpatch.targets.process.agent.tracing_agent import TracingAgent
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import Process
from markpatch.targets.process.target import ProcessTarget

CLOCKSOURCE = Path("/sys/devices/system/clocksource/clocksource0/current_clocksource")
IS_USABLE = (
    CLOCKSOURCE.exists() and CLOCKSOURCE.read_text() == "tsc\n" and "fsgsbase" in Path("/proc/cpuinfo").read_text()
)
needs_counter = pytest.mark.skipif(not IS_USABLE, reason="this processor has no counter that the kernel's clock uses")


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return build_text(tmp_path_factory.mktemp("sites"), recorded_sites.source("x86_64"), "-O2")


@needs_counter
def test_every_kind_of_field(sites):
    recorded_sites.check_fields(sites, "x86_64")


@needs_counter
@pytest.mark.parametrize("seed", range(6))
def test_a_condition_on_numbers(sites, seed):
    recorded_sites.check_condition(sites, seed)


def test_hits_that_fail_a_condition_take_no_space(tmp_path):
    path = program(tmp_path, "int main(void) { for (int n = 0; n < 2000000; n++) hit(n); }")
    events, trace = run_traced("app:ev", path, where="arg0 == 5 or arg0 > 1999998", buffer_size=4096)
    assert ([event.args for event in events], trace.dropped) == ([(5,), (1999999,)], 0)


def test_range_tests_give_the_recorders_verdicts(tmp_path):
    flags = (
        "-O1",
        "-ffunction-sections",
        "-Wl,--gc-sections",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
    )
    passed, failed = map(int, check(build(tmp_path / "compare", FIXTURES / "tracing/range_tests.c", *flags)).split())
    assert min(passed, failed) > 200_000


# `borrow` takes the carry flag and returns it, as only assembly can. `plain` sets every flag at once.
CARRY = r"""__asm__(".text; .type borrow, @function; borrow: mov %rdi, %rax; sbb %rsi, %rax; nopl 0x100(%rax); ret\n"
        ".size borrow, . - borrow; .type plain, @function; plain: mov %rdi, %rax; add %rsi, %rax; nopl 0x100(%rax)\n"
        "ret; .size plain, . - plain; .type both, @function; both: bt $0, %edx; call borrow; adc %rax, %rax\n"
        "mov %rax, %rdi; call plain; ret; .size both, . - both");
long both(long, long, long);
int main(void) {
    for (long n = 0; n < 20000; n++)
        if (both(n % 7, 3, n) != 2 * (n % 7 - 3 - n % 2) + (n % 7 < 3 + n % 2) + 3) return 1;
}"""


def test_flags_are_kept_just_where_they_may_be_live(tmp_path, monkeypatch):
    verdicts, may_be_live = [], recording_stubs.FlagLiveness.may_be_live

    def noted(self, address):
        verdicts.append(may_be_live(self, address))
        return verdicts[-1]

    monkeypatch.setattr(recording_stubs.FlagLiveness, "may_be_live", noted)
    found = markpatch.stat(functions=["borrow", "plain"], command=[program(tmp_path, CARRY)])
    assert (found.status, [row.count for row in found.rows]) == (0, [20000, 20000])
    assert sorted(verdicts) == [False, True, True, True]  # Only the entry of `plain` does without them.


class Stepped:
    """A traced run of fixtures/tracing/interrupted_hits.c, in which a hit takes `steps` instructions."""

    def __init__(self, target, trace):
        self.target, self.trace = target, trace
        target.ask()
        self._stop_the_clock()
        self.command("count")  # The recorder learns that the thread's stack goes so deep.
        self.steps = int(self.command("count"))

    def _stop_the_clock(self):
        """Stepping through a hit takes so long that the stub would find its reading of the clock too old."""
        with Process(self.target.pid) as process:
            (session,) = TracingAgent.find(ProcessTarget(process, ModuleCache())).state.sessions()
        with open(f"/proc/{self.target.pid}/mem", "r+b", buffering=0) as memory:
            memory.seek(session.address + SESSION_WINDOW)
            memory.write(struct.pack("<QQ", 1 << 62, 0))  # the window and the scale

    def command(self, line):
        print(line, file=self.target.process.stdin, flush=True)
        return self.target.process.stdout.readline().strip()

    def numbers(self):
        """End the trace, and return the numbers of the process's own hits in order of size, less the first four."""
        events = finish(self.trace)
        assert all(event.args[1] == 3 * event.args[0] for event in events)
        assert (self.trace.dropped, self.trace.notices) == (0, [])
        numbers = sorted(event.args[0] for event in events if event.pid == self.target.pid)
        first = numbers.index(0)
        return numbers[:first] + numbers[first + 4 :]


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    return program(tmp_path_factory.mktemp("hits"), (FIXTURES / "tracing/interrupted_hits.c").read_text())


@contextlib.contextmanager
def stepped(path):
    with Target(path, user=None) as target, markpatch.trace("app:ev", pid=target.pid) as trace:
        yield Stepped(target, trace)


@needs_counter
@pytest.mark.parametrize("action", ["nest", "unwind", "fork"])
def test_a_handler_at_each_instruction(interrupted, action):
    with stepped(interrupted) as run:
        assert 80 < run.steps < 200  # Through the recorder, it would be several hundred.
        assert run.command(f"{action} {run.steps}")
        each = range(1, run.steps + 1)
        assert run.numbers() == [*(-n for n in reversed(each) if action == "nest"), *(0 for _ in each), *each]


@needs_counter
def test_a_handler_that_jumps_out_at_each_instruction(interrupted):
    with stepped(interrupted) as run:
        assert run.command(f"jump {run.steps}")
        numbers = run.numbers()
    finished = [number for number in numbers if number]
    assert (numbers.count(0), finished) == (run.steps, list(range(finished[0], run.steps + 1)))


@needs_counter
def test_a_trace_that_ends_during_a_hit_leaves_its_buffers_to_the_next(interrupted):
    with stepped(interrupted) as run:
        assert run.command(f"wait {run.steps - 50}") == "waiting"
        assert run.numbers() == []
        assert has_buffers(run.target.pid)
        assert run.command("") == str(run.steps - 50)
        with markpatch.trace("app:ev", pid=run.target.pid) as second:
            run.target.ask()
            assert len(finish(second)) == 1
        assert not has_buffers(run.target.pid)


def test_each_trace_primes_a_stub_for_itself(tmp_path):
    """The stubs stay in the process, but the traces differ in their conditions and in the numbers of their probes."""
    text = (
        "int main(void) { ANSWER(for (int turn = 0; turn < 1000; turn++) { hit(turn); STAP_PROBE1(app, other, 7); }) }"
    )
    with Target(program(tmp_path, text), user=None) as target:
        for where, hits, others in ("arg0 > 7", 992, 0), ("arg0 == 7", 1, 1000), (None, 1000, 1000):
            with markpatch.trace("app:*", pid=target.pid, where=where) as trace:
                target.ask()
                names = [event.marker for event in finish(trace)]
            assert (names.count("app:ev"), names.count("app:other")) == (hits, others)


def test_no_stub_reads_a_counter_that_its_thread_has_switched_off(tmp_path):
    """The thread's writer is found by its stack pointer, so this one has hits on both sides of a large frame."""
    text = """#define FRAME(call) { volatile char frame[15000]; frame[0] = 1; return call + frame[0]; }
    __attribute__((noipa)) static int deep(int n) FRAME(hit(n))
    __attribute__((noipa)) static int deeper(int n) FRAME(deep(n))
    static void hits(void) { for (int n = 0; n < 1000; n++) hit(n), deep(n), deeper(n); }
    int main(void) { hits(); if (prctl(PR_SET_TSC, PR_TSC_SIGSEGV)) return 1; hits(); _exit(0); }"""
    events, trace = run_traced("app:ev", program(tmp_path, text))
    assert (trace.status, len(events), trace.dropped) == (0, 3000, 3000)
