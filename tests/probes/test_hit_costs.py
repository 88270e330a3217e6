"""The stack that a hit takes, and its system calls, are as docs/limits.md says."""

import re

import pytest
from support.tools import (
    ISAS,
    ROOT,
    build_text,
    capture,
    check,
    compile_dispatcher_with_clang,
    need,
    run,
    switched_on,
    with_sdt,
)

import markpatch

# Prints how much of a painted stack the hit changed, below the stack pointer of its function.
MEASURING = r"""#define _GNU_SOURCE
#include <markpatch.h>
#include <markpatch/runtime.h>
#include <stdio.h>
#include <string.h>
#include <sys/sdt.h>
#include <ucontext.h>
#include <unistd.h>
static _Alignas(16) unsigned char stack[1 << 17];
static char *top;
double huge = 1.7976931348623157e308, tiny = 5e-324;
__thread int own = 5;
const char *volatile text = "text";
__attribute__((used)) void probe(const char *format, ...) { __asm__ volatile("" : : "r"(format)); }
__attribute__((used)) static void attached(void *, const char *, const char *, va_list) {}
static void hit(void) {
    double in_register = huge;
    #ifdef __x86_64__
    __asm__ volatile("mov %%rsp, %0" : "=r"(top), "+x"(in_register));
    #elif defined(__i386__)
    __asm__ volatile("mov %%esp, %0" : "=r"(top), "+m"(in_register));
    #else
    __asm__ volatile("mov %0, sp" : "=r"(top), "+w"(in_register));
    #endif
    HIT;
    __asm__ volatile("nop; nop; nop; nop; nop");
}
int main(void) {
    static ucontext_t back, small;
    unsigned char *volatile lowest = memset(stack, 0xa5, sizeof stack);
    SETUP;
    getcontext(&small);
    small.uc_stack = (stack_t){stack, 0, sizeof stack}, small.uc_link = &back;
    makecontext(&small, hit, 0);
    getppid();
    swapcontext(&back, &small);
    getppid();
    while (*lowest == 0xa5) lowest++;
    printf("%td", top - (char *)lowest);
}"""
PROBE = "STAP_PROBE5(app, ev, in_register, tiny, text, own, -1LL)"
MARKER = 'MARK(ev, "%g %s %d", in_register, text, own)'
WORST = "app:ev=%400.30f %-.1100e %300s %#+020o %llu"


def measuring(directory, hit, *flags, setup="", isa="x86_64"):
    flags = (
        "-O2",
        "-fno-section-anchors",
        "-Wl,-z,now",
        f"-DHIT={hit}",
        f"-DSETUP={setup}",
        *with_sdt(directory),
        *flags,
    )
    return build_text(directory, MEASURING, *flags, isa=isa)


def documented(hit):
    """The bytes of stack that the page allows a kind of hit."""
    (size,) = re.findall(rf"^\| {re.escape(hit)} \| ([\d.]+) KiB", (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
    return float(size) * 1024


@pytest.mark.parametrize("cc", ["gcc", "clang"])
@pytest.mark.parametrize("isa", ISAS)
def test_a_patched_probe_prints_in_one_and_a_half_kibibytes(isa, cc, tmp_path, monkeypatch):
    if cc == "clang":
        compile_dispatcher_with_clang(isa, monkeypatch)
    result = run(switched_on(measuring(tmp_path, PROBE, isa=isa), WORST), isa=isa)
    values = 1.7976931348623157e308, 5e-324, "text", 5, 2**64 - 1
    assert result.stderr == "app:ev: {:400.30f} {:.1100e} {:>300} {:020o} {}\n".format(*values)
    print(isa, cc, result.stdout)
    assert 300 < int(result.stdout) <= 1536 == documented("a patched USDT probe that prints")


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("kind", "hit", "options"),
    [
        ("a marker that prints", MARKER, {}),
        ("a marker that calls a probe function", MARKER, {"probe": "probe"}),
        ("a patched USDT probe that calls a probe function", PROBE, {"probe": "probe"}),
    ],
)
def test_the_stack_of_other_hits(kind, hit, options, isa, tmp_path, monkeypatch):
    if isa == "aarch64":
        monkeypatch.setenv("QEMU_CPU", "cortex-a57")  # it has no SVE
    result = run(
        switched_on(measuring(tmp_path, hit, isa=isa), "*ev" if hit == MARKER else "app:ev", **options), isa=isa
    )
    print(kind, isa, result.stdout)
    assert 0 <= int(result.stdout) <= documented(kind)


@pytest.mark.parametrize(
    ("kind", "hit", "name"),
    [
        ("a marker that is traced", MARKER, "ev"),
        ("a patched USDT probe that is traced", PROBE, "app:ev"),
        ("a USDT probe or a function that is traced in memory", PROBE, WORST),
    ],
)
@pytest.mark.parametrize("stack", [False, True])
def test_the_stack_of_a_recorded_hit(kind, hit, name, stack, tmp_path, capfd):
    program = measuring(tmp_path, hit)
    if name != WORST:
        markpatch.enable(program, name if hit == MARKER else WORST, in_place=True)
        markpatch.disable(program, name, in_place=True)
    with markpatch.trace(name, command=[program], stack=stack) as trace:
        assert len(list(trace)) == 1
    used = int(capfd.readouterr().out)
    print(name, used)
    assert 0 < used <= documented(kind) + stack * documented("`--where` or `--stack`")


PRINTING = {"fcntl", "newfstatat", "ppoll", "ioctl", "write"}  # to a pipe


@pytest.mark.parametrize(
    ("hit", "pattern", "calls"),
    [
        (MARKER, "ev", PRINTING),
        ("STAP_PROBE1(app, ev, -1L)", "app:ev", PRINTING),
        (PROBE, WORST, PRINTING | {"arch_prctl", "rt_sigprocmask", "mmap", "munmap"}),
    ],
)
def test_the_system_calls_of_a_hit(hit, pattern, calls, tmp_path):
    need("strace")
    check("strace", "-o", tmp_path / "calls", switched_on(measuring(tmp_path, hit), pattern))
    during = (tmp_path / "calls").read_text().split("getppid")[1].splitlines()[1:]
    # swapcontext sets the signal mask, and so does each write.
    made = [line.partition("(")[0] for line in during if not line.startswith("rt_sigprocmask(SIG_")]
    assert (set(made), made.count("write")) == (calls, 1)
    assert all(f"`{call}`" in (ROOT / "docs/limits.md").read_text() for call in calls)


@pytest.mark.parametrize(("second", "checks"), [("pages + 100", 1), ("pages + 4090", 2), ("pages + 8192", 2)])
def test_strings_cost_one_check_for_each_page(second, checks, tmp_path):
    need("strace")
    setup = 'static _Alignas(4096) char all[3 * 4096]; text = strcpy(all + 10, "one"); strcpy(SECOND, "and another")'
    hit = "const char *pages = text - 10; STAP_PROBE3(app, ev, pages + 10, SECOND, pages + 10)"
    path = measuring(tmp_path, hit.replace("SECOND", second), setup=setup.replace("SECOND", f"all{second[5:]}"))
    result = capture("strace", "-o", tmp_path / "calls", switched_on(path, "app:ev=%s %s %s"))
    assert result.stderr == "app:ev: one and another one\n"
    assert (tmp_path / "calls").read_text().split("getppid")[1].count("EINVAL") == checks
