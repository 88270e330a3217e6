"""A patched probe prints each value rightly, or as unknown."""

import json
import sys

import pytest
from support.tools import ISAS, binutil, build_text, capture, check, cli, markers, run, switched_on, with_sdt

import markpatch

both_isas = pytest.mark.parametrize("isa", ["x86_64", "aarch64"])
each_isa = pytest.mark.parametrize("isa", ISAS)
both_compilers = pytest.mark.parametrize("cc", ["gcc", "clang"])
HEAD = """#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sdt.h>
#include <ucontext.h>
#define APART __attribute__((noinline, used))
"""


def probed(directory, text, *flags, **options):
    return build_text(directory, HEAD + text, "-O2", *with_sdt(directory), *flags, **options)


def printed(program, *patterns, isa="x86_64", **options):
    result = run(switched_on(program, *patterns, **options), isa=isa)
    assert result.returncode == 0
    return [line.partition(": ")[2] for line in result.stderr.splitlines()]


def traced(program, *patterns):
    """The values and the text of each event."""
    markpatch.enable(program, *patterns, in_place=True)
    markpatch.disable(program, "*", in_place=True)
    out = check(sys.executable, "-m", "markpatch", "trace", "--json", "-e", "*", "--", program)
    return [(event["args"], event["text"]) for event in map(json.loads, out.splitlines())]


UNKNOWN = """static int depth = 3;
APART void tell(int id, long double wide) { depth++; STAP_PROBE3(app, ev, id, wide, id + 1); }
APART void again(int id, long double wide) { STAP_PROBE3(app, ev, id, wide, id + 1); }
int main(int n, char **) { tell(n + 40, 2.5L * n); again(7, n); return !depth; }"""


@both_isas
def test_a_wide_operand_is_unknown_and_named_once(isa, tmp_path):
    program = probed(tmp_path, UNKNOWN, isa=isa)
    assert {site.usdt.operands[1].size for site in markers(program)["app:ev"].sites} == {16}
    status, _, err = cli("enable", program, "app:ev=id=%d x=%8.2f next=%d", "--in-place")
    assert (status, err.count("operand 2 of 'app:ev'"), "16 bytes wide" in err) == (0, 1, True)
    assert run(program, isa=isa).stderr == "app:ev: id=41 x=? next=42\napp:ev: id=7 x=? next=8\n"
    assert markpatch.enable(program, "app:ev=id=%d x=%8.2f next=%d", dry_run=True).edits == ()


@pytest.mark.parametrize(("format", "text"), [("", "41 ? 42"), ("=%3$d %2$g %1$d", "42 ? 41")])
def test_an_unknown_operand_is_null_in_a_trace(format, text, tmp_path):
    assert traced(probed(tmp_path, UNKNOWN), f"app:ev{format}")[0] == ([41, None, 42], text)


@pytest.mark.parametrize(("isa", "label"), [("x86_64", ".LC"), ("aarch64", ".LANCHOR")])
def test_a_label_that_the_assembler_dropped_is_unknown(isa, label, tmp_path):
    text = """static int depth = 3;
    APART void bump(int n) { depth += n; }
    #ifdef __x86_64__
    #define depth 2.5
    #endif
    APART void tell(int id) { STAP_PROBE2(app, ev, id, depth); }
    int main(int n, char **) { bump(n); tell(n + 40); }"""
    program = probed(tmp_path, text, isa=isa)
    assert label in markers(program)["app:ev"].sites[0].usdt.operands[1].text
    assert printed(program, isa=isa) == ["41 ?"]


NAMESAKES = """static int count = 111;
void bump(void) { count++; }
APART LINKAGE int work(int x) { USE; STAP_PROBE1(app, ev, count); return x * x + 3; }
int start(int x) { return work(x); }"""
OTHER = """LINKAGE int count = 999;
void bump(void); int start(int);
int main(int n, char **) { __asm__ volatile("" : "+m"(count)); bump(); return !start(n); }"""


@pytest.mark.parametrize(
    ("other", "function", "uses_it", "stripping", "value"),
    [
        ("", "", False, "-s", "?"),
        ("", "", True, "-s", "?"),
        ("", "", False, "-x", "?"),
        ("", "", False, None, "?"),
        ("static", "", False, None, "?"),
        ("static", "", True, None, "112"),
        ("static", "static", False, None, "112"),
        ("", "static", False, None, "112"),
    ],
)
@both_isas
def test_a_namesake_is_never_printed(isa, other, function, uses_it, stripping, value, tmp_path):
    # Without section anchors, an AArch64 operand names the variable too.
    flags = ["-fno-section-anchors"] if isa == "aarch64" else []
    main = build_text(tmp_path, OTHER, "-c", f"-DLINKAGE={other}", name="main.o", isa=isa)
    use = "x += *(volatile int *)&count" if uses_it else ""
    program = probed(tmp_path, NAMESAKES, main, "-rdynamic", f"-DLINKAGE={function}", f"-DUSE={use}", *flags, isa=isa)
    if stripping:
        check(binutil("strip", isa), stripping, program)
    names_it = "count" in markers(program)["app:ev"].sites[0].usdt.operands[0].text
    assert names_it or uses_it
    assert printed(program, isa=isa) == [value if names_it else "112"]


def test_an_export_is_used_where_the_function_itself_refers_to_it(tmp_path):
    text = """struct { int calls, total; } stats = {0, 50};
    APART void work(void) { stats.calls++; STAP_PROBE1(app, ev, stats.total); STAP_PROBE1(app, later, stats.total); }
    int main(void) { work(); }"""
    program = probed(tmp_path, text, "-rdynamic", "-s")
    markpatch.enable(program, "app:ev", in_place=True)
    assert printed(program) == ["50", "50"]


THREAD_LOCAL = """LINKAGE __thread struct { int first, second; } pair = {1, 77};
LINKAGE __thread __attribute__((aligned(64))) long row[5];
APART void tell(long at) { STAP_PROBE2(app, ev, pair.second, row[at]); }
static void *other(void *nothing) { pair.second = 78; row[3] = -4; tell(3); return nothing; }
int start(void) {
    pthread_t thread;
    pthread_create(&thread, 0, other, 0);
    pthread_join(thread, 0);
    row[2] = 9;
    tell(2);
    return 0;
}"""


@pytest.mark.parametrize("linkage", ["", "static"])
@pytest.mark.parametrize("mode", ["-pie", "-static", "-fPIC", "-shared"])
@both_compilers
@each_isa
def test_thread_local_operands(isa, cc, mode, linkage, tmp_path):
    options = {"isa": isa, "cc": cc}
    flags = f"-DLINKAGE={linkage}", mode, *["-fPIC"] * (mode == "-shared"), *["-fno-section-anchors"] * (cc == "gcc")
    main = "int start(void); int main(void) { return start(); }"
    file = probed(tmp_path, THREAD_LOCAL + main * (mode != "-shared"), *flags, **options)
    program = build_text(tmp_path, main, file, name="main", isa=isa) if mode == "-shared" else file
    markpatch.enable(file, "app:ev", in_place=True)
    assert run(program, isa=isa).stderr == "app:ev: 78 -4\napp:ev: 77 9\n"


@pytest.mark.parametrize("ld", ["gold", "lld", "mold"])
@pytest.mark.parametrize("flags", ["", "-fPIC", "-fPIC -fno-plt", "-fPIC -mtls-dialect=gnu2"])
def test_no_linkers_way_with_thread_locals_gives_a_wrong_value(ld, flags, tmp_path):
    text = THREAD_LOCAL + "int main(void) { return start(); }"
    values = printed(probed(tmp_path, text, "-DLINKAGE=static", *flags.split(), ld=ld))
    assert values == ["78 -4", "77 9"] or (values == ["? ?"] * 2 and ("gnu2" in flags or (flags and ld == "mold")))


@each_isa
def test_eight_plain_bytes_as_a_double(isa, tmp_path):
    text = """#include <stdarg.h>
    APART void show(const char *format, ...) { va_list args; va_start(args, format); vfprintf(stderr, format, args); }
    int main(int n, char **) { union { double d; long long bits; } u = {n * -2.5}; STAP_PROBE2(app, ev, u.bits, n); }"""
    program = probed(tmp_path, text, isa=isa)
    assert printed(program, "app:ev=%.1f %d", isa=isa) == ["-2.5 1"]
    assert printed(program, "app:ev=: %.1f %d", probe="show", isa=isa) == ["-2.5 1"]


LENGTHS = """APART void tell(const char *text, LENGTH length) { STAP_PROBE3(app, ev, text, length, 5); }
APART void first(const char *text, LENGTH length) { STAP_PROBE2(app, first, length, text); }
int main(void) {
    char *end = (char *)mmap(0, 2 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + (1 << 16);
    munmap(end, 1 << 16);
    memcpy(end - 4, "abcd", 4);
    first(end - 4, 4);
    tell(end - 4, 3), tell(end - 4, 5), tell(end, 0), tell(0, 2), tell("ends", -1);
}"""


@pytest.mark.parametrize("length", ["int", "size_t"])
@each_isa
def test_a_string_is_read_only_as_far_as_its_length(isa, length, tmp_path):
    program = probed(tmp_path, LENGTHS, f"-DLENGTH={length}", isa=isa)
    texts = printed(program, "app:first=%.*s", "app:ev=%1$.*2$s", isa=isa)
    assert texts == ["abcd", "abc", "(bad pointer)", "", "(null)", "ends"]
    assert printed(program, "app:first=%2$.4s %1$.2lx", isa=isa) == ["abcd 04"]


MANY_STRINGS = """APART int tell(const char *first, int n, const char *last) {
    STAP_PROBE3(app, ev, first, n, last);
    return n * 12345;
}
int main(void) {
    char *end = (char *)mmap(0, 2 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + (1 << 16);
    munmap(end, 1 << 16);
    memset(end - 8192, 'x', 8192);
    end[-3000] = 0;
    for (int n = -1; n < 1300; n++)
        tell(end - 3001 - n, n, n % 100 == 10 ? end - 5 : n % 100 == 20 ? 0 : "tail");
}"""


@pytest.mark.parametrize("isa", ["x86_64", "i386"])
def test_strings_in_quick_succession(isa, tmp_path):
    """Most of these hits take the fast path. The strings grow past a page's start, and past what is recorded."""
    with markpatch.trace("app:ev=%s %d %s", command=[probed(tmp_path, MANY_STRINGS, isa=isa)]) as trace:
        events = list(trace)
    lasts = {10: b"(bad pointer)", 20: b"(null)"}
    expected = [(b"x" * min(n + 1, 1024), n, lasts.get(n % 100, b"tail")) for n in range(-1, 1300)]
    assert [event.args for event in events] == expected
    assert [event.text.count("...") for event in events] == [n >= 1024 for n in range(-1, 1300)]


def test_strings_with_lengths_in_a_trace(tmp_path):
    events = traced(probed(tmp_path, LENGTHS, "-DLENGTH=int"), "app:ev=%1$.*2$s", "app:first=%2$.1s")
    assert [args for args, _ in events] == [[None, "a"], ["abc", 3], [None, 5], ["", 0], [None, 2], ["ends", -1]]


@each_isa
def test_no_address_is_taken_to_be_readable(isa, tmp_path):
    text = """static long *end;
    __attribute__((aligned(1 << 16))) long guarded[1 << 13] = {1};
    static void hit(void) { STAP_PROBE3(app, ev, *end, guarded[0], end[-1] * 0 + 6); }
    int main(void) {
        static ucontext_t back, other;
        char *stack = mmap(0, 2 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mprotect(end = (long *)(stack + (1 << 16)), 1 << 16, PROT_NONE);
        mprotect(guarded, sizeof guarded, PROT_NONE);
        getcontext(&other);
        other.uc_stack = (stack_t){stack, 0, 1 << 16}, other.uc_link = &back;
        makecontext(&other, hit, 0);
        return swapcontext(&back, &other);
    }"""
    program = probed(tmp_path, text, "-fno-section-anchors", isa=isa)
    assert printed(program, isa=isa) == ["(unreadable) (unreadable) 6"]


TWO = "int main(int n, char **) { STAP_PROBE1(app, a, n); STAP_PROBE1(app, b, n + 1); STAP_PROBE1(app, c, n + 2); }"


def test_each_pattern_can_have_its_format(tmp_path):
    program = probed(tmp_path, TWO)
    assert printed(program, "app:a=gen=%d", "app:b=freed=%d", "app:c") == ["gen=1", "freed=2", "3"]
    assert printed(program, "app:a=own %d", "app:[ab]=glob %d", "*", format="rest %d") == ["own 1", "glob 2", "rest 3"]
    status, _, err = cli("enable", program, "app:[ab]=x%d", "app:[bc]=y%d", "--dry-run")
    assert (status, "'app:b' is given several formats" in err) == (2, True)
    result = capture(sys.executable, "-m", "markpatch", "run", "-e", "app:a=%d", "--", program)
    assert (result.returncode, "only for `enable` and `trace`" in result.stderr) == (2, True)


WIDE = """#include <stdarg.h>
APART void show(const char *format, ...) { va_list args; va_start(args, format); vfprintf(stderr, format, args); }
const char *text = "text";
APART void tell(int a, long long b, double c, unsigned d) {
    STAP_PROBE6(app, ev, a, b * 3, c * 2, d, text, (unsigned long long)b << 1);
}
int main(int n, char **v) { tell(-n, -0x123456789LL * n, 0.25 * n, -!!v); }"""


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@both_compilers
@each_isa
def test_values_of_one_word_and_of_two(isa, cc, level, tmp_path):
    program = probed(tmp_path, WIDE, level, *["-fno-section-anchors"] * (cc == "gcc"), isa=isa, cc=cc)
    format = ": %lld %lld %g %u %s %llx"
    expected = f"-1 {-0x123456789 * 3} 0.5 {2**32 - 1} text {-0x123456789 * 2 % 2**64:x}"
    assert printed(program, f"app:ev={format}", isa=isa) == [": " + expected]
    assert printed(program, f"app:ev={format}", probe="show", isa=isa) == [expected]


def test_a_register_pair_that_clang_chose_is_unknown(tmp_path):
    text = "int main(int n, char **v) { STAP_PROBE2(app, ev, -n, n * 0x123456789LL); return !v; }"
    program = probed(tmp_path, text, "-DSTAP_SDT_ARG_CONSTRAINT=r", isa="i386", cc="clang")
    assert printed(program, "app:ev=%1$d %2$lld", isa="i386") == ["-1 ?"]
