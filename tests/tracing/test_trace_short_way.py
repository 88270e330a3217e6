"""Hits that come close together take a short way (c_src/recorder/quick.h), and must give what the long way does."""

import pytest
from support.processes import Target
from support.tools import FIXTURES
from support.tracing import finish, program, run_traced, texts

import markpatch

ROUNDS = 20_000
NOTE = f'#include "{FIXTURES}/usdt/note.h"\n'
NUMBERS = """__attribute__((noipa)) long twice(int n) { return 2L * n; }
int main(void) {
    for (int n = 0; n < ROUNDS; n++) {
        STAP_PROBE6(app, ev, (signed char)n, (unsigned short)-n, -n, (unsigned)-n, 7, -3L * n);
        MARK(own, "%d %u %hhd %lld", -n, -n, n, n * -0x100000000LL);
        twice(-n);
    }
}"""


@pytest.mark.parametrize("kind", ["dynamic", "i386"])
def test_integers_of_every_width(kind, tmp_path):
    path = program(tmp_path, NUMBERS, f"-DROUNDS={ROUNDS}", "-g", kind=kind)
    events, trace = run_traced("app:ev own", path, functions=["twice=%d"])
    expected = []
    for n in range(ROUNDS):
        byte = (n + 128) % 256 - 128
        expected += [f"{byte} {-n % 2**16} {-n} {-n % 2**32} 7 {-3 * n}", f"{-n} {-n % 2**32} {byte} {-n << 32}"]
        expected += [f"{-n}", f"{-2 * n}"]
    assert (texts(events), trace.dropped) == (expected, 0)


# Each round gives the flags and the registers other values, passes a probe, and compares.
KEEPING = r"""#define REGISTERS "rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15"
unsigned long given[16], found[16];
void pass(void);
__asm__(".text; .type pass, @function; pass: .irp r, rbx, rbp, r12, r13, r14, r15; push %\r; .endr\n"
        "push given + 120(%rip); popf; .set at, 0\n"
        ".irp r, " REGISTERS "; mov given + at(%rip), %\r; .set at, at + 8; .endr\n"
        NOTE("kept", "0", "8@%rsi -4@%r13d") "nopl 0x100(%rax); .set at, 0\n"
        ".irp r, " REGISTERS "; mov %\r, found + at(%rip); .set at, at + 8; .endr\n"
        "pushf; pop found + 120(%rip); cld\n"
        ".irp r, r15, r14, r13, r12, rbp, rbx; pop %\r; .endr; ret; .size pass, . - pass");
int main(void) {
    for (int n = 0; n < ROUNDS; n++) {
        for (int at = 0; at < 15; at++) given[at] = 100L * n + at;
        given[15] = (random() & 0xcd5) | 0x202;
        pass();
        if (memcmp(given, found, sizeof given)) return 1;
    }
}""".replace(r"%\r", r"%\\r")


def test_every_register_and_flag_is_kept(tmp_path):
    events, trace = run_traced("app:kept", program(tmp_path, NOTE + KEEPING, f"-DROUNDS={ROUNDS}"))
    assert (trace.status, [event.args for event in events]) == (0, [(100 * n + 4, 100 * n + 12) for n in range(ROUNDS)])


def test_another_listener_gets_every_hit_too(tmp_path):
    text = "int main(void) { ANSWER(for (int turn = 0; turn < 1000; turn++) hit(turn)) }"
    with Target(program(tmp_path, text), user=None) as target, markpatch.trace("app:ev", pid=target.pid) as first:
        target.ask()
        with markpatch.trace("app:ev", pid=target.pid) as second:
            target.ask()
            assert len(finish(second)) == 1000
        markpatch.enable_process(target.pid, "app:ev")
        assert len(target.ask()[1]) == 1000
        assert len(finish(first)) == 3000
