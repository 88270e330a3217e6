"""The call that the compiler does not see: what it passes, what it preserves, and what it spares a function."""

import os
import re

import pytest
from support.auditing import complaints
from support.module_code import LEAVE_OUT
from support.tools import FIXTURES, binutil, build, build_text, check, exhaustive, run, switched_on

import markpatch

HIDING = ["x86_64", "aarch64", "arm", "thumb"]


def program_of(fixture, directory, *flags, suffix=".c", **options):
    return build_text(directory, (FIXTURES / "header" / fixture).read_text(), *flags, suffix=suffix, **options)


@pytest.mark.parametrize(
    ("isa", "cc", "suffix", "flags"),
    [
        *((isa, "gcc", ".c", "-O2") for isa in [*HIDING, "i386"]),
        *((isa, "clang", ".c", "-O2") for isa in ["x86_64", "aarch64", "thumb"]),
        ("x86_64", "gcc", ".c", "-Og -std=c99 -masm=intel"),
        ("x86_64", "gcc", ".c", "-O0"),
        ("x86_64", "gcc", ".c", "-O2 -DMARK_USDT"),
        ("x86_64", "gcc", ".c", "-O2 -DMARK_PLAIN_CALLS"),
        ("x86_64", "clang14", ".c", "-Os -std=c99 -masm=intel"),
        ("x86_64", "gcc", ".cpp", "-O2 -std=c++11"),
        ("x86_64", "gcc", ".cpp", "-O1 -fno-inline -DMARK_SLOTS"),
        ("x86_64", "clang", ".cpp", "-O2 -std=c++20"),
        ("aarch64", "gcc", ".cpp", "-Os"),
        ("arm", "clang14", ".cpp", "-O2"),
    ],
)
def test_arguments_of_every_kind_reach_each_probe(isa, cc, suffix, flags, tmp_path):
    program = program_of("arguments.c", tmp_path, "-pedantic", *flags.split(), suffix=suffix, isa=isa, cc=cc)
    for options in ({}, {"probe": "probe"}):
        result = run(switched_on(program, "m", **options), isa=isa)
        assert result.stderr == result.stdout
        assert len(result.stdout.splitlines()) >= 14


@pytest.mark.parametrize("cc", ["gcc", "clang"])
@pytest.mark.parametrize(
    ("isa", "flag", "cpu"),
    [
        ("x86_64", "-O2", ""),
        ("aarch64", "-O2", "cortex-a57"),
        ("aarch64", "-march=armv8-a+sve", "max"),
        ("arm", "-mfpu=neon", "cortex-a15"),
        ("thumb", "-mfpu=neon", "cortex-a15"),
    ],
)
def test_a_probe_changes_no_value_of_the_function(isa, flag, cpu, cc, tmp_path):
    program = program_of("pressure.c", tmp_path, "-O2", flag, isa=isa, cc=cc)
    env = {**os.environ, "QEMU_CPU": cpu}
    off, on = (run(it, isa=isa, env=env) for it in (program, switched_on(program, probe="probe")))
    assert (off.returncode, on.returncode, on.stdout) == (0, 1, off.stdout)
    assert complaints(program) == []


STATICS = """#include <markpatch.h>
static int hits, given;
__attribute__((used)) void probe(const char *format, ...) __asm__("probe");
void probe(const char *format, ...) { hits += format ? given : 0; }
static __attribute__((noinline)) void leaf(int n) { MARK(m, "%d", n); }
int main(int n, char **words) { hits = 1, given = 41; leaf(n); given = 0; return words ? hits : 0; }"""


@pytest.mark.parametrize(
    ("isa", "cc", "flags"),
    [
        *((isa, cc, "-O2") for isa in ("x86_64", "aarch64") for cc in ("gcc", "clang")),
        *(("x86_64", "gcc", flags) for flags in ("-O1", "-Og", "-Os", "-O3 -flto")),
        ("x86_64", "clang", "-O3 -flto -fuse-ld=lld"),
    ],
)
def test_a_probe_shares_static_variables_with_the_callers_of_a_leaf(isa, cc, flags, tmp_path):
    program = build_text(tmp_path, STATICS, *flags.split(), isa=isa, cc=cc)
    assert run(switched_on(program, probe="probe"), isa=isa).returncode == 42


LEAVES = {
    "four": 'int leaf(int a, int b, int c, int d) { MARK(m, "%d %d %d %d", a, b, c, d); return a + b + c + d; }',
    "casts": 'int leaf(char *a, int b) { MARK(m, "%p %.*s", (void *)a, (int)b, a); return a[b]; }',
    "a cast and a percent sign": 'int leaf(char *a, long b) { MARK(m, "%d%% %s", (int)b, a); return a[b]; }',
    "a double": 'double leaf(double a, int b) { MARK(m, "%d", b); return a * a; }',
}


def hot_path(built, isa):
    """The mnemonics of `leaf`, up to its return."""
    listing = check(binutil("objdump", isa), "-dC", "--no-show-raw-insn", "--section=.text.leaf", built)
    mnemonics = re.findall(r"^ +\w+:\t(\S+)", listing, re.MULTILINE)
    return mnemonics[: next(at for at, it in enumerate(mnemonics) if it in ("ret", "bx")) + 1]


@pytest.mark.parametrize("suffix", [".c", ".cpp"])
@pytest.mark.parametrize("cc", ["gcc", "clang"])
@pytest.mark.parametrize("isa", ["x86_64", "aarch64", "thumb"])
def test_a_marked_leaf_function_needs_no_frame(isa, cc, suffix, tmp_path):
    for kind, leaf in LEAVES.items():
        text = f'#include <markpatch.h>\n__attribute__((section(".text.leaf"))) {leaf}'
        flags = "-O2", "-c", "-fstack-protector-strong", *LEAVE_OUT
        bare, marked = (
            hot_path(build_text(tmp_path, text, *flags, define, suffix=suffix, isa=isa, cc=cc), isa)
            for define in ("-DMARK_DISABLE", "-DNOP")
        )
        assert not {"push", "stp", "str", "sub", "stmdb", "str.w"} & set(marked), kind
        assert len(marked) <= len(bare) + 3, kind  # Thumb's site is two instructions, and a value may be moved


ONCE = r"""#include <markpatch.h>
#include <markpatch/runtime.h>
#include <stdio.h>
static int evaluations;
static int next(void) { return ++evaluations; }
__attribute__((used)) void probe(const char *format, ...) __asm__("probe");
void probe(const char *format, ...) { printf("probe %s\n", format); }
static void attached(void *, const char *, const char *format, va_list args) { vprintf(format, args); puts(""); }
int main(void) {
    const char *names[] = {"unseen", "cast", "plain", "inlined"};
    for (int at = 0; at < 4; at++) mark_attach(names[at], 0, attached, 0);
    MARK(unseen, "%d", next());
    MARK(cast, "%ld %d", (long)next(), 0);
    MARK(plain, "%d %.0Lf", next(), 0.0L);
#ifndef __cplusplus
    MARK_INLINE(inlined, probe, "%d", next());
#endif
    return evaluations;
}"""


@pytest.fixture(scope="module")
def linking(tmp_path_factory):
    runtime = markpatch.build_runtime(tmp_path_factory.mktemp("runtime")).parent
    return f"-L{runtime}", "-lmarkpatch", f"-Wl,-rpath={runtime}"


@pytest.mark.parametrize(("cc", "suffix"), [("gcc", ".c"), ("clang", ".c"), ("gcc", ".cpp")])
def test_arguments_are_evaluated_once_for_two_probes(cc, suffix, linking, tmp_path):
    program = build_text(tmp_path, ONCE, "-O2", "-Wno-c2x-extensions", *linking, suffix=suffix, cc=cc)
    markpatch.enable(program, "*", probe="probe", in_place=True)
    lines = ["probe %d", "1", "probe %ld %d", "2 0", "probe %d %.0Lf", "3 0"]
    if suffix == ".c":  # there a plain call reaches the runtime first
        lines[4:] = reversed(lines[4:])
        markpatch.enable(program, "inlined", inline=True, in_place=True)
        lines += ["4", "probe %d"]
    result = run(program)
    assert (result.stdout.splitlines(), result.returncode) == (lines, len(lines) // 2)


@pytest.mark.parametrize("flag", ["-DNOP", "-DMARK_USDT"])
@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_a_temporary_outlives_the_probes(cc, flag, tmp_path):
    text = """#include <markpatch.h>
    struct Text {
        char letters[6] = "alive";
        ~Text() { *(volatile char *)letters = 0; }
        const char *c_str() { return letters; }
    };
    int main() { MARK(m, "%s", Text().c_str()); MARK(n, "%s %.0Lf", Text().c_str(), 1.0L); }"""
    program = build_text(tmp_path, text, "-O2", flag, suffix=".cpp", cc=cc)
    assert run(switched_on(program, "m", "n")).stderr == "m: alive\nn: alive 1\n"


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_a_structure_reaches_a_probe_of_the_users_own(cc, tmp_path):
    text = """#include <markpatch.h>
    #include <stdarg.h>
    struct big { long each[4]; } given = {{1, 2, 3, 40}};
    long seen;
    __attribute__((used)) void probe(const char *format, ...) {
        va_list args;
        va_start(args, format);
        (void)format;
        seen = va_arg(args, struct big).each[3];
        seen += va_arg(args, __int128);
        va_end(args);
    }
    int main(int n, char **words) { MARK(m, "", given, (__int128)n + 1); return words ? seen : 0; }"""
    assert run(switched_on(build_text(tmp_path, text, "-O2", "-Wno-format", cc=cc), probe="probe")).returncode == 42


@pytest.mark.parametrize(("cc", "suffix"), [("gcc", ".c"), ("gcc", ".cpp"), ("clang", ".c")])
def test_a_function_may_do_without_sse(cc, suffix, tmp_path):
    text = """#include <markpatch.h>
    __attribute__((target("no-sse"))) int first(int n) { MARK(m, "%d %d", n, n + 1); return n; }
    __attribute__((target("general-regs-only"))) int second(int n) { MARK(m, "%d %d", (int)n, n + 1); return n; }
    int main(void) { return first(1) + second(3); }"""
    result = run(switched_on(build_text(tmp_path, text, "-O2", suffix=suffix, cc=cc)))
    assert (result.returncode, result.stderr) == (4, "m: 1 2\nm: 3 4\n")


def test_plain_calls_let_an_exception_pass(tmp_path):
    text = """#include <markpatch.h>
    extern "C" __attribute__((used)) void probe(const char *, ...) { throw 7; }
    int main() { try { MARK(m, "x"); } catch (int n) { return n; } }"""
    program = build_text(tmp_path, text, "-O2", "-DMARK_PLAIN_CALLS", suffix=".cpp")
    assert run(switched_on(program, probe="probe")).returncode == 7


@pytest.mark.parametrize("define", ["-DNOP", "-DMARK_PLAIN_CALLS"])
def test_an_argument_may_have_any_comma(define, tmp_path):
    text = '#include <markpatch.h>\nstruct pair { int a, b; };\nint main(void) { MARK(m, "%p", &(struct pair){1, 2}); }'
    assert run(switched_on(build_text(tmp_path, text, "-O2", "-Wno-format", define))).stderr[:5] == "m: 0x"


BACKTRACE = r"""#define _GNU_SOURCE
#include <dlfcn.h>
#include <execinfo.h>
#include <markpatch.h>
#include <signal.h>
#include <stdio.h>
__attribute__((noinline)) void show(void) {
    void *frames[20];
    Dl_info found;
    for (int at = 0, count = backtrace(frames, 20); at < count; at++)
        if (dladdr(frames[at], &found) && found.dli_sname)
            printf("%s ", found.dli_sname);
    puts("");
}
__attribute__((used)) void probe(const char *format, ...) { if (!STEP && format) show(); }
__attribute__((noinline)) int leaf(int n) { MARK(m, "%d", n); return n + 1; }
static void stepped(int number) { if (number) show(); }
__attribute__((noinline)) int outer(int n) {
#if STEP
    __asm__ volatile("pushf; orw $0x100, (%%rsp); popf" : "+r"(n));
#endif
    n = leaf(n);
#if STEP
    __asm__ volatile("pushf; andw $~0x100, (%%rsp); popf" : "+r"(n));
#endif
    return n * 2;
}
int main(int n, char **words) { signal(SIGTRAP, stepped); return !outer(n) || !words; }"""


@pytest.mark.parametrize(
    ("isa", "cc", "ld"),
    [
        *((isa, cc, "bfd") for isa in HIDING for cc in ("gcc", "clang")),
        *(exhaustive("thumb", "gcc", ld) for ld in ("gold", "lld", "mold")),
    ],
)
@pytest.mark.parametrize("exceptions", ["-fno-exceptions", "-fexceptions"])
def test_a_probe_finds_its_callers(isa, cc, ld, exceptions, tmp_path):
    flags = "-O2", "-funwind-tables", exceptions, "-rdynamic", "-DSTEP=0"
    program = build_text(tmp_path, BACKTRACE, *flags, isa=isa, cc=cc, ld=ld)
    assert "leaf outer main " in run(switched_on(program, probe="probe"), isa=isa).stdout


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_a_profiler_can_unwind_from_every_instruction(cc, tmp_path):
    program = build_text(tmp_path, BACKTRACE, "-O2", "-rdynamic", "-Wl,-z,now", "-DSTEP=1", cc=cc)
    stacks = run(switched_on(program, probe="probe")).stdout.splitlines()
    inside = [at for at, stack in enumerate(stacks) if "leaf" in stack]
    assert len(inside) > 80
    assert all("leaf outer " in stack and stack.endswith("_start ") for stack in stacks[inside[0] : inside[-1] + 1])


def test_a_c_program_needs_no_more_libraries(tmp_path):
    program = build(tmp_path / "program", FIXTURES / "header/arguments.c", "-O2", isa="thumb")
    assert "libgcc" not in check(binutil("readelf", "thumb"), "-d", program)
