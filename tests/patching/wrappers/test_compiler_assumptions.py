"""What a compiler has built on its knowledge of a function or a static is either kept true, or leads to a refusal."""

import pytest
from support.fixes import fix_object, fixed, output_of
from support.tools import ISAS, build_text

import markpatch

SOME_ISAS = ["x86_64", "aarch64"]
CONSTANT = r"""
#include <stdio.h>
volatile int source = 3, count;
__attribute__((noinline)) int store(int x) { count += x; return RESULT; }
int main(void) { return printf("%d\n", store(source) + 10) < 0; }
"""
REJECTING = "int __real_store(int); int __wrap_store(int x) { return x > 2 ? -1 : __real_store(x); }"
COUNTING = "int calls, __real_store(int); int __wrap_store(int x) { int r = __real_store(x); calls++; return r; }"


@pytest.mark.parametrize("debug", ["-g", "-g0"])
@pytest.mark.parametrize("isa", ISAS)
def test_a_constant_result_that_callers_have_built_in(isa, debug, tmp_path):
    program = build_text(tmp_path, CONSTANT, "-O2", debug, "-DRESULT=7", isa=isa, cc="clang")
    fix = fix_object(tmp_path, REJECTING, isa=isa)
    with pytest.raises(markpatch.RefusedError, match=r"always returns one constant.* into main"):
        fixed(program, fix)
    assert output_of(fixed(program, fix, ignore_copies=True), isa=isa) == "17\n"
    assert output_of(fixed(program, fix_object(tmp_path, COUNTING, isa=isa)), isa=isa) == "17\n"


@pytest.mark.parametrize(
    ("flags", "what"), [(["-DRESULT=x"], "its argument"), (["-DRESULT=0", "-shared", "-fPIC"], "one constant")]
)
def test_other_results_that_callers_have_built_in(flags, what, tmp_path):
    program = build_text(tmp_path, CONSTANT, "-O2", *flags, cc="clang")
    with pytest.raises(markpatch.RefusedError, match=f"always returns {what}"):
        fixed(program, fix_object(tmp_path, REJECTING))


def test_a_constant_result_that_callers_take(tmp_path):
    program = build_text(tmp_path, CONSTANT, "-O0", "-DRESULT=7", cc="clang")
    assert output_of(fixed(program, fix_object(tmp_path, REJECTING))) == "9\n"


FATAL = r"""
#include <stdio.h>
#include <stdlib.h>
__attribute__((noinline, noclone)) void fatal(const char *why) { puts(why); exit(0); }
int main(int argc, char **argv) { if (argc < 2) fatal("usage"); return puts(argv[0]) < 0; }
"""


@pytest.mark.parametrize("isa", SOME_ISAS)
def test_a_wrapper_must_not_return_where_its_function_never_does(isa, tmp_path):
    program = build_text(tmp_path, FATAL, "-O2", isa=isa)
    with pytest.raises(markpatch.RefusedError, match=r"never returns, and its wrapper may.* in main"):
        fixed(program, fix_object(tmp_path, "void __wrap_fatal(const char *why) { (void)why; }", isa=isa))
    fix = "void __real_fatal(const char *); void __wrap_fatal(const char *why) { __real_fatal(why + 1); }"
    assert output_of(fixed(program, fix_object(tmp_path, fix, isa=isa)), isa=isa) == "sage\n"


def test_nor_may_the_wrapper_of_exit(tmp_path):
    program, declared = build_text(tmp_path, FATAL, "-O2"), "int printf(const char *, ...); void __real_exit(int);"
    with pytest.raises(markpatch.RefusedError, match="cannot wrap 'exit': it never returns"):
        fixed(program, fix_object(tmp_path, declared + 'void __wrap_exit(int n) { printf("%d", n); }'))
    fix = fix_object(tmp_path, declared + 'void __wrap_exit(int n) { printf("%d", n); __real_exit(n); }')
    assert output_of(fixed(program, fix)) == "usage\n0"


CATCHING = r"""
#include <stdio.h>
volatile int source = 3;
__attribute__((KNOWLEDGE)) int scale(int x) { return x * source; }
int main() { try { return scale(source) < 0; } catch (int thrown) { printf("%d\n", thrown); } }
"""


@pytest.mark.parametrize("isa", ["x86_64", "thumb"])
def test_an_exception_needs_the_handler_that_the_compiler_may_have_left_out(isa, tmp_path):
    options = {"suffix": ".cpp", "isa": isa}
    fix = fix_object(tmp_path, 'extern "C" int __wrap__Z5scalei(int x) { throw x; }', **options)
    with pytest.raises(markpatch.RefusedError, match=r"throws nothing.* from main"):
        fixed(build_text(tmp_path, CATCHING, "-O2", "-DKNOWLEDGE=noinline", **options), fix)
    program = build_text(tmp_path, CATCHING, "-O2", "-DKNOWLEDGE=weak", **options)
    assert output_of(fixed(program, fix), isa=isa) == "3\n"


def test_a_function_whose_calls_were_all_dropped(tmp_path):
    text = "__attribute__((noinline)) void hook(void) {} int main(void) { hook(); }"
    with pytest.raises(markpatch.RefusedError, match="no side effects, so any calls were dropped"):
        fixed(build_text(tmp_path, text, "-O2", "-g"), fix_object(tmp_path, "int n; void __wrap_hook(void) { n++; }"))


def test_side_effects_in_place_of_none_get_a_notice(tmp_path):
    text = "__attribute__((noinline)) int square(int x) { return x * x; } volatile int v;"
    program = build_text(tmp_path, text + "int main(void) { return square(v); }", "-O2", "-g")
    for result, is_noted in ("x + ++calls", True), ("x", False):
        fix = fix_object(tmp_path, f"int calls; int __wrap_square(int x) {{ return {result}; }}")
        notices = markpatch.patch(program, fixes=[fix], dry_run=True).notices
        assert any("merged or dropped calls in main" in notice for notice in notices) == is_noted


UNCHANGED = r"""
#include <stdio.h>
typedef struct { const char *start; long size; } span;
volatile long source = 3, count;
__attribute__((noinline, noclone)) double same(double x) { count++; return x; }
__attribute__((noinline, noclone)) span skip(const char *start, long by, long size) { return (span){start + by, size}; }
int main(void)
{
    span rest = skip("abcdef", source, source);
    return printf("%s %ld\n", rest.start + 1, rest.size + 1) < 0 || printf("%g\n", same(source) + 1) < 0;
}
"""
SHORTENING = """
typedef struct { const char *start; long size; } span;
span __real_skip(const char *, long, long);
span __wrap_skip(const char *start, long by, long size) { return __real_skip(start, by, size - 1); }
"""


@pytest.mark.parametrize(
    ("fix", "printed"),
    [
        ("double drand48(void); double __wrap_same() { return drand48(); }", "ef 4\n1\n"),
        ("double last = 4; double __wrap_same() { return last += last; }", "ef 4\n9\n"),
        (SHORTENING, "ef 3\n4\n"),
    ],
    ids=["from a call", "also stored", "second half"],
)
def test_an_argument_that_is_returned_unchanged(fix, printed, tmp_path):
    program, fix = build_text(tmp_path, UNCHANGED, "-O2"), fix.replace("same()", "same(double x)")
    with pytest.raises(markpatch.RefusedError, match="compile the FIX with -g"):
        fixed(program, fix_object(tmp_path, fix, "-g0", "-Wno-unused-parameter"))
    assert output_of(fixed(program, fix_object(tmp_path, fix, "-Wno-unused-parameter"))) == printed


IN_REGISTER = r"""
#include <stdio.h>
volatile int source = 3;
static __attribute__((noinline, noclone)) int first(int a, double b) { source += b > 0; return a; }
int main(void) { return printf("%d\n", first(source, source) * 2) < 0; }
"""


def test_an_argument_in_a_private_register_that_is_only_returned(tmp_path):
    program = build_text(tmp_path, IN_REGISTER, "-O2", isa="i386")
    fix = "int __real_first(int, double); int __wrap_first(int a, double b) { return __real_first(a + 1, b) + 1; }"
    assert output_of(fixed(program, fix_object(tmp_path, fix, isa="i386")), isa="i386") == "10\n"
    with pytest.raises(markpatch.RefusedError, match="compile the FIX with -g"):
        fixed(program, fix_object(tmp_path, fix, "-g0", isa="i386"))


PUSHING = r"""
#include <stdio.h>
volatile int source = 3;
__attribute__((noinline)) int show(int a) { return printf("%d\n", a) + 1; }
int main(int argc, char **argv) { int a = source; return show(a * argc + (argv[0][0] == 1)) < 0; }
"""


def test_a_global_function_that_mold_has_made_local(tmp_path):
    program = build_text(tmp_path, PUSHING, "-Os", isa="i386", ld="mold")
    fix = "int __real_show(int); int __wrap_show(int a) { return __real_show(a + 1); }"
    assert output_of(fixed(program, fix_object(tmp_path, fix, isa="i386")), isa="i386") == "4\n"


STATICS = r"""
#include <stdio.h>
volatile int source = 3;
static int table[4] = {1, 2, 3, 4}, level = 3, opterr = 5;
static __attribute__((noinline)) int ends(int a, int b, int c) { (void)b; return a * c + source; }
__attribute__((noinline)) int work(int x)
{
    if (x > 7)
        level = 9;
    return table[x & 3] + level + opterr + ends(x, source, x + 1);
}
int main(void) { return printf("%d\n", work(source)) < 0; }
"""


@pytest.mark.parametrize(
    ("cc", "debug", "declared", "used", "cause"),
    [
        ("gcc", "-g0", "int table[4]", "table[x]++", "never writes this static"),
        ("gcc", "-g", "int opterr", "opterr + x", "has optimized this static away"),
        ("clang", "-g", "int level", "level = x", "clang has reduced this static"),
        ("clang", "-g0", "int level", "level = x", "clang has reduced this static"),
        ("clang", "-g0", "int ends(int, int, int)", "ends(x, 2, 5)", "clang has dropped an argument"),
    ],
)
def test_a_static_that_the_compiler_has_changed(cc, debug, declared, used, cause, tmp_path):
    program = build_text(tmp_path, STATICS, "-O2", debug, cc=cc)
    with pytest.raises(markpatch.RefusedError, match=cause):
        fixed(program, fix_object(tmp_path, f"extern {declared}; int __wrap_work(int x) {{ return {used}; }}"))


def test_a_static_that_is_never_written_can_be_read(tmp_path):
    program, fix = build_text(tmp_path, STATICS, "-O2"), "int table[4]; int __wrap_work(int x) { return table[x]; }"
    assert output_of(fixed(program, fix_object(tmp_path, f"extern const {fix}"))) == "4\n"
    assert output_of(fixed(program, fix_object(tmp_path, f"extern {fix}"), defines={"table": "table"})) == "4\n"


NARROW = r"""
#include <stdio.h>
volatile int source = 3;
static __attribute__((noinline)) int above(char x, short y) { return x > y; }
__attribute__((noinline)) int top(void) { return source; }
int (*volatile kept)(char, short) = above;
int main(void) { return printf("%d %d\n", above(source, source - 1), top()) < 0; }
"""


@pytest.mark.parametrize(("cc", "level"), [("clang", "-O0"), ("clang", "-Os"), ("gcc", "-Os")])
def test_setting_part_of_a_register_is_not_taking_an_argument_in_it(cc, level, tmp_path):
    program = build_text(tmp_path, NARROW, level, isa="i386", cc=cc)
    wrapping = "int __real_above(char, short); int __wrap_above(char x, short y) { return __real_above(x, y) + x; }"
    calling = "int above(char, short); int __wrap_top(void) { return above(5, 4); }"
    for fix, printed in (wrapping, "4 3\n"), (calling, "1 1\n"):
        assert output_of(fixed(program, fix_object(tmp_path, fix, isa="i386")), isa="i386") == printed


IGNORING = r"""
#include <stdio.h>
volatile int source = 3;
LINKAGE __attribute__((noinline)) int pick(short narrow, int used) { (void)narrow; return used * source; }
int main(void) { return printf("%d\n", pick(source, source)) < 0; }
"""


@pytest.mark.parametrize("isa", ISAS)
def test_an_ignored_argument_for_which_clang_passes_zero(isa, tmp_path):
    program = build_text(tmp_path, IGNORING, "-O2", "-DLINKAGE=", isa=isa, cc="clang")
    fix = "int __wrap_pick(short narrow, int used) { (void)narrow, (void)used; return %s; }"
    with pytest.raises(markpatch.RefusedError, match=r"ignores argument 1, and its wrapper does not.* in main|dropped"):
        fixed(program, fix_object(tmp_path, fix % "narrow", isa=isa))
    assert output_of(fixed(program, fix_object(tmp_path, fix % "used + 1", isa=isa)), isa=isa) == "4\n"


def test_an_ignored_narrow_argument_in_a_private_register(tmp_path):
    text = IGNORING.replace(", int used", "").replace("used *", "2 *").replace("source, source", "source")
    program = build_text(tmp_path, text, "-O2", "-DLINKAGE=static __attribute__((noclone))", isa="i386")
    fix = fix_object(tmp_path, "int __wrap_pick(short narrow) { return narrow; }", isa="i386")
    assert output_of(fixed(program, fix), isa="i386") == "3\n"


@pytest.mark.parametrize(("isa", "debug"), [("x86_64", "-g0"), ("i386", "-g")])
def test_an_ignored_argument_of_a_function_that_calls_through_a_pointer(isa, debug, tmp_path):
    text = IGNORING.replace("used * source", "hook(0) + used * 0.5")
    text = text.replace("short narrow, int used", "int used, short narrow")
    text = text.replace("LINKAGE", "int same(int n) { return n; } int (*volatile hook)(int) = same;")
    fix = fix_object(tmp_path, "int __wrap_pick(int used, short narrow) { return used + narrow; }", isa=isa)
    with pytest.raises(markpatch.RefusedError, match="ignores argument 2"):
        fixed(build_text(tmp_path, text, "-O2", debug, isa=isa, cc="clang"), fix)


@pytest.mark.parametrize("isa", SOME_ISAS)
def test_a_floating_point_result_that_callers_have_built_in(isa, tmp_path):
    text = CONSTANT.replace("int store", "double store").replace("%d", "%g")
    fix = fix_object(tmp_path, "double __wrap_store(int x) { return x; }", isa=isa)
    with pytest.raises(markpatch.RefusedError, match="its result is not taken in main"):
        fixed(build_text(tmp_path, text, "-O2", "-DRESULT=0.5", isa=isa, cc="clang"), fix)
    program = build_text(tmp_path, text, "-O2", "-DRESULT=0.5 * x", isa=isa, cc="clang")
    assert output_of(fixed(program, fix), isa=isa) == "13\n"


@pytest.mark.parametrize("result", ["_Bool", "short"])
def test_a_narrow_constant_result(result, tmp_path):
    program = build_text(tmp_path, CONSTANT.replace("int store", f"{result} store"), "-O2", "-DRESULT=1", cc="clang")
    with pytest.raises(markpatch.RefusedError, match="always returns one constant"):
        fixed(program, fix_object(tmp_path, f"{result} __wrap_store(int x) {{ return x < 3; }}"))


LARGE = "typedef struct { long first, rest[4]; } large;"
RETURNING_LARGE = r"""
#include <stdio.h>
volatile int source = 3;
LINKAGE __attribute__((noinline)) large make(int n) { return (large){n * source, {1}}; }
__attribute__((noinline)) long top(void) { return make(source).first; }
int main(void) { return printf("%ld\n", top()) < 0; }
"""


@pytest.mark.parametrize("debug", ["-g", "-g0"])
def test_the_address_for_a_result_that_clang_has_moved(debug, tmp_path):
    def program(linkage):
        return build_text(tmp_path, LARGE + RETURNING_LARGE, "-O3", debug, linkage, isa="aarch64", cc="clang")

    wrapping = "large __real_make(int); large __wrap_make(int n) { return __real_make(n + 1); }"
    for text in wrapping, "large make(int); long __wrap_top(void) { return make(4).first; }":
        fix = fix_object(tmp_path, LARGE + text, isa="aarch64")
        with pytest.raises(markpatch.RefusedError, match="moved the address for its result"):
            fixed(program("-DLINKAGE=static"), fix)
        assert output_of(fixed(program("-DLINKAGE="), fix), isa="aarch64") == "12\n"


def test_a_dropped_result_whose_register_serves_for_something_else(tmp_path):
    text = CONSTANT.replace("__attribute__", "static __attribute__")
    program = build_text(tmp_path, text, "-O2", "-DRESULT=7", isa="thumb", cc="clang")
    with pytest.raises(markpatch.RefusedError, match="may have dropped its result"):
        fixed(program, fix_object(tmp_path, REJECTING, isa="thumb"))
