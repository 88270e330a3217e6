"""Any arguments compile and are evaluated once, and nothing unwinds through a call that the compiler did not see."""

import os
import signal

import pytest
from support.auditing import rules
from support.header import UNWINDING, check_once
from support.tools import FIXTURES, ISAS, build_text, exhaustive, run, switched_on

import markpatch

ONCE = (FIXTURES / "header/once.c").read_text()
USUAL = [
    *((isa, "gcc", ".c", "-O2") for isa in ISAS),
    *((isa, "clang", ".c", "-O2 -std=c99") for isa in ("x86_64", "aarch64")),
    ("x86_64", "gcc", ".c", "-O0 -std=c99 -DMARK_SLOTS"),
    ("x86_64", "clang14", ".c", "-O0 -masm=intel"),
    ("x86_64", "gcc", ".cpp", "-O2 -std=c++17"),
    ("x86_64", "clang", ".cpp", "-O2 -std=c++11"),
]
OTHERS = [
    *(
        (isa, cc, suffix, flags)
        for isa in ISAS
        for cc in ("gcc", "clang")
        for suffix in (".c", ".cpp")
        for flags in ("-O0", "-Os -DMARK_SLOTS", "-O2 -DMARK_PLAIN_CALLS")
    ),
    *(
        ("x86_64", "gcc", ".c", flags)
        for flags in ("-Og", "-O2 -fno-inline", "-O2 -fno-early-inlining", "-O3 -flto", "-O2 -fsanitize=address")
    ),
    ("i386", "gcc", ".c", "-O2 -masm=intel -fcf-protection"),
    ("aarch64", "gcc", ".c", "-O2 -mbranch-protection=standard"),
]


@pytest.mark.parametrize(("isa", "cc", "suffix", "flags"), [*USUAL, *(exhaustive(*way) for way in OTHERS)])
def test_a_probe_and_a_hook_share_one_evaluation(isa, cc, suffix, flags, tmp_path):
    program = build_text(tmp_path, ONCE, "-pedantic", "-Wno-vla", *flags.split(), suffix=suffix, isa=isa, cc=cc)
    assert set(rules(program)) == {"format-conflict"}
    check_once(program, isa)


def test_a_trace_counts_a_hit_that_only_an_inline_macro_can_have(tmp_path):
    text = """#include <markpatch.h>
    int calls, seen;
    #define ADD(format, value) seen += value
    int main(void) { MARK_INLINE(m, ADD, "%d", ++calls); MARK_INLINE(m, ADD, "%d", calls + 1); return seen + calls; }"""
    with markpatch.trace("m", command=[switched_on(build_text(tmp_path, text, "-O2"), inline=True)]) as trace:
        assert [event.args for event in trace] == [(2,)]
    assert (trace.dropped, trace.status) == (1, 4)


@pytest.mark.parametrize(
    ("isa", "cc", "suffix", "ld"),
    [
        *(("x86_64", cc, suffix, "bfd") for cc in ("gcc", "clang") for suffix in (".c", ".cpp")),
        ("aarch64", "clang", ".cpp", "lld"),
        ("thumb", "gcc", ".cpp", "bfd"),
        ("i386", "gcc", ".cpp", "bfd"),
        *(
            exhaustive(isa, cc, ".cpp", ld)
            for isa in ("aarch64", "arm", "thumb")
            for cc, ld in [("gcc", "gold"), ("gcc", "mold"), ("clang", "lld"), ("clang14", "bfd")]
        ),
    ],
)
def test_unwinding_from_a_probe_never_skips_a_destructor(isa, cc, suffix, ld, tmp_path):
    flags = "-O2", "-pthread", "-fexceptions", *(["-std=gnu2x"] if suffix == ".c" else [])
    program = switched_on(build_text(tmp_path, UNWINDING, *flags, suffix=suffix, isa=isa, cc=cc, ld=ld), probe="probe")

    def outcome(action):
        result = run(program, action, isa=isa, cwd=tmp_path)
        return result.returncode, result.stdout

    assert outcome("return") == (0, "cleaned\n")
    assert outcome("cancel") == (1, "cleaned\n")
    ending = (0, "cleaned\n") if isa == "i386" else (-signal.SIGABRT, "")  # i386 makes plain calls
    assert outcome("exit") == ending
    if suffix == ".cpp":
        assert outcome("throw") == ending


STREAMING = r"""#include <markpatch.h>
#include <stdio.h>
__attribute__((used)) void probe(const char *format, ...) {
    unsigned long mode;
    __asm__ volatile("mrs %0, s3_3_c4_c2_2" : "=r"(mode));
    printf("%s %lu\n", format, mode & 1);
}
__attribute__((noinline, target("+sve,+sme"))) int streaming(int n) __arm_streaming { MARK(m, "%d", n); return n; }
__attribute__((target("+sve,+sme"))) int main(void) { return streaming(7); }"""


def test_a_function_with_sme_leaves_streaming_mode_for_a_probe(tmp_path):
    program = switched_on(build_text(tmp_path, STREAMING, "-O2", isa="aarch64", cc="clang"), probe="probe")
    result = run(program, isa="aarch64", env={**os.environ, "QEMU_CPU": "max"})
    assert (result.returncode, result.stdout) == (7, "%d 0\n")
