"""A wrapper may use memory that its function does not. Callers then see that, or the wrapper is refused."""

import re

import pytest
from support.fixes import fix_object, fixed, output_of
from support.tools import ISAS, build_text

import markpatch

PROGRAM = r"""
#include <stdio.h>
#include <string.h>
#define APART __attribute__((noinline))
volatile int source = 3;
static int seen, table[8];
int global;
struct { long own; int other; } totals;
char name[32];
APART void set(int n) { seen = global = table[n & 7] = totals.other = n; }
APART int get(void) { return seen + table[source] + global + totals.other; }
APART int step(int n) { BODY; totals.own++; return n + source; }
APART int middle(int n) { return step(n) + 1; }
APART int caller(int n) { int sum = 0; CALLER; return sum; }
int main(void) { set(source - 3); int sum = caller(source); return printf("%d %d\n", sum, get()) < 0; }
"""
FIX = """
extern int seen, table[8], global;
extern struct { long own; int other; } totals;
void set(int);
int __real_step(int);
static __attribute__((noinline, unused)) void count(void) { seen++; }
int __wrap_step(int n) { %s; return __real_step(n); }
"""
LOOP = "for (int i = 0; i < n; i++) sum += step(i) + %s"
# The caller, what the wrapper does, what the program should then print, and the refusal.
STALE = {
    "held": (LOOP % "seen", "seen++", "18 3", "write 'seen'"),
    "built in": ("seen = 5; sum = step(n); sum += seen", "seen++", "12 6", "write 'seen'"),
    "passed on": ('seen++; sum = step(n); printf("%d %d ", sum, seen)', "seen++", "6 2 6 2", "write 'seen'"),
    "tested once": ("while (!seen && sum < 50) sum += step(n)", "seen = 1", "6 1", "write 'seen'"),
    "outer caller": (LOOP.replace("step", "middle") % "seen", "seen++", "21 3", "write 'seen'"),
    "by a helper": (LOOP % "seen", "count()", "18 3", "write 'seen'"),
    "by the target": (LOOP % "seen", "set(2)", "18 6", "write 'seen'"),
    "counted and tested": ("seen = 7; sum = step(n); seen = n", "if (++seen > 5) n++", "7 3", "read 'seen'"),
    "element": (LOOP % "table[2]", "table[n]++", "13 0", "write 'table'"),
    "dropped store": ("seen = 7; sum = step(n); seen = n", "n += seen", "13 3", "read 'seen'"),
    "global": (LOOP % "global", "global++", "18 3", "write 'global'"),
    "member": (LOOP % "totals.other", "totals.other++", "18 3", "write that part of 'totals'"),
}
# The same without a refusal, and with what the original does.
SOUND = {
    "read afterwards": ("sum = step(n); sum += seen", "seen++", "7 1", ""),
    "only read": ("seen = n; sum = step(n); sum += seen", "n += seen", "12 3", ""),
    "counted by both": ("seen++; sum = step(n) + 1", "seen++", "7 2", ""),
    "counted afterwards": ("sum = step(n); seen++", "n += seen", "6 1", ""),
    "reset afterwards": ("sum = step(n); seen = 4", "seen++", "6 4", ""),
    "set on one path": ("if (n > 9) seen = 1; sum = step(n) + 1", "seen++", "7 1", ""),
    "output between": (LOOP % '0, printf("%d ", seen)', "seen++", "1 2 3 12 3", ""),
    "written by it too": (LOOP % "seen", "seen++", "18 3", "if (n > 9) seen = 0"),
    "it prints": (LOOP % "seen", "seen++", "18 3", 'if (n > 9) puts("large")'),
}


def program_and_fix(directory, caller, action, *flags, body="", isa="x86_64", cc="gcc"):
    text = PROGRAM.replace("BODY", body).replace("CALLER", caller)
    program = build_text(directory, text, "-O2", "-fno-ipa-cp" if cc == "gcc" else "-w", *flags, isa=isa, cc=cc)
    return program, fix_object(directory, FIX % action, isa=isa)


def check_right_or_refused(program, fix, printed, cause, isa="x86_64"):
    """Where the patched program would go wrong, the patch must be refused. Returns whether it would."""
    is_wrong = output_of(fixed(program, fix, ignore_copies=True), isa=isa) != printed + "\n"
    if is_wrong:
        with pytest.raises(markpatch.RefusedError, match=f"it does not {cause}, and its wrapper does; .* in caller"):
            fixed(program, fix)
    return is_wrong


@pytest.mark.parametrize("case", STALE)
def test_a_variable_that_a_caller_takes_to_be_left_alone(case, tmp_path):
    caller, action, *expected = STALE[case]
    are_wrong = [
        check_right_or_refused(*program_and_fix(tmp_path, caller, action, cc=cc), *expected) for cc in ("gcc", "clang")
    ]
    assert any(are_wrong)


@pytest.mark.parametrize("isa", ISAS)
def test_stale_variables_on_each_instruction_set(isa, tmp_path):
    for caller, action, *expected in STALE["element"], STALE["dropped store"]:
        assert check_right_or_refused(*program_and_fix(tmp_path, caller, action, "-g", isa=isa), *expected, isa)


@pytest.mark.parametrize("cc", ["gcc", "clang"])
@pytest.mark.parametrize("case", SOUND)
def test_a_variable_that_no_caller_holds(case, cc, tmp_path):
    caller, action, printed, body = SOUND[case]
    assert output_of(fixed(*program_and_fix(tmp_path, caller, action, body=body, cc=cc))) == printed + "\n"


@pytest.mark.parametrize(
    "flag", ["-O0", "-O1 -fno-ipa-reference -fno-ipa-modref", "-fPIC -fno-ipa-modref -fno-ipa-reference"]
)
def test_a_caller_that_loads_the_variable_again(flag, tmp_path):
    caller, action, printed, _ = STALE["held"]
    assert output_of(fixed(*program_and_fix(tmp_path, caller, action, *flag.split()))) == printed + "\n"


def test_a_call_of_a_leaf_of_the_c_library_hides_nothing(tmp_path):
    caller, action, *expected = STALE["held"]
    assert check_right_or_refused(*program_and_fix(tmp_path, caller, action, body="n += strlen(name)"), *expected)


BUFFERS = r"""
#include <stdio.h>
struct buffer { long used, room, errors; };
volatile int source = 3;
__attribute__((noinline, noclone)) int add(struct buffer *to, int n) { to->used += n; return source; }
__attribute__((noinline, noclone)) long caller(struct buffer *given, int n)
{ long sum = 0; (void)given; CALLER; return sum; }
int main(void) { static struct buffer kept = {0, 4, 0}; return printf("%ld\n", caller(&kept, source)) < 0; }
"""
BUFFER_FIX = """
struct buffer { long used, room, errors; };
int __real_add(struct buffer *, int);
int __wrap_add(struct buffer *to, int n) { %s; return __real_add(to, n); }
"""
LOCAL = "struct buffer own = {n, 4, 0}; sum = add(&own, n); sum += own.used"


@pytest.mark.parametrize("isa", ISAS)
def test_memory_that_an_argument_points_to(isa, tmp_path):
    def pair(caller, action):
        program = build_text(tmp_path, BUFFERS.replace("CALLER", caller), "-O2", "-g", isa=isa)
        return program, fix_object(tmp_path, BUFFER_FIX % action, isa=isa)

    held = pair("sum = given->errors; sum += add(given, n); sum += given->errors * n", "to->errors++")
    assert check_right_or_refused(*held, "6", "write the memory at offset (8|16) from .*", isa)
    with pytest.raises(markpatch.RefusedError, match=r"does not read the memory at offset [48] .* dropped a store"):
        fixed(*pair(LOCAL, "if (n > to->room) n = 0"))
    assert output_of(fixed(*pair(LOCAL, "if (to->used > 2) to->used = 2")), isa=isa) == "8\n"
    checking = pair("sum = add(given, n); sum += add(given, n)", "if (to->used + n > to->room) return -++to->errors")
    assert output_of(fixed(*checking), isa=isa) == "2\n"


RESULTS = r"""
#include <errno.h>
#include <stdio.h>
volatile int source = 3;
__attribute__((noinline, noclone)) int fill(char *out, int n) { BODY; return n + 1; }
__attribute__((noinline, noclone)) int caller(int n) { char out[4]; int sum; CALLER; return sum; }
int main(void) { return printf("%d\n", caller(source)) < 0; }
"""
RESULTS_FIX = """
#include <errno.h>
int __real_fill(char *, int);
int __wrap_fill(char *out, int n) { int result = __real_fill(out, n); %s; return result; }
"""


def filler_and_fix(directory, body, caller, action, isa):
    program = build_text(directory, RESULTS.replace("BODY", body).replace("CALLER", caller), "-O2", "-g", isa=isa)
    return program, fix_object(directory, RESULTS_FIX % action, isa=isa)


@pytest.mark.parametrize("isa", ISAS)
def test_a_wrapper_reads_what_the_original_has_filled_in(isa, tmp_path):
    def patched(body, caller):
        return fixed(*filler_and_fix(tmp_path, body, caller, "result += *out", isa))

    sometimes = "if (n > 9) return 0; out[0] = '0' + n; out[1] = 0"
    assert output_of(patched("*out = n", "sum = fill(out, n)"), isa=isa) == "7\n"
    assert output_of(patched(sometimes, "sum = fill(out, n); sum += *out"), isa=isa) == "106\n"
    assert output_of(patched(sometimes, "sum = fill(out, n); puts(out)"), isa=isa) == "3\n55\n"
    with pytest.raises(markpatch.RefusedError, match="dropped a store in caller"):
        patched(sometimes, "*out = 5; sum = fill(out, n + 9)")


@pytest.mark.parametrize("isa", ISAS)
def test_only_the_wrapper_sets_errno(isa, tmp_path):
    def pair(caller):
        return filler_and_fix(tmp_path, "*out = n", caller, "errno = 30", isa)

    assert check_right_or_refused(*pair("errno = 0; sum = fill(out, n); sum += errno"), "34", "write errno", isa)
    later = pair('errno = 0; printf("%d ", fill(out, n)); sum = errno')
    assert output_of(fixed(*later), isa=isa) == "4 30\n"


def test_a_call_into_another_library_may_reach_any_variable(tmp_path):
    library = build_text(tmp_path, "int outside(int n) { return n; }", "-shared", "-fPIC", name="liboutside.so")
    caller, body = "seen = 5; sum = step(n) + 1", "int outside(int); n = outside(n)"
    program, fix = program_and_fix(tmp_path, caller, "seen++", "-Wl,--no-as-needed", library, body=body)
    assert output_of(fixed(program, fix)) == "7 6\n"


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_a_volatile_variable_is_never_held(cc, tmp_path):
    text = PROGRAM.replace("BODY", "").replace("CALLER", "source = 5; sum = step(n) + 1")
    fix = (
        "extern volatile int source; int __real_step(int); int __wrap_step(int n) { source++; return __real_step(n); }"
    )
    assert output_of(fixed(build_text(tmp_path, text, "-O2", "-g", cc=cc), fix_object(tmp_path, fix))) == "10 0\n"


@pytest.mark.parametrize("isa", ISAS)
def test_one_of_many_callers_holds_the_variable(isa, tmp_path):
    caller, action, *expected = STALE["element"]
    others = "".join(f"APART int other{n}(void) {{ return step({n}) * source; }}" for n in range(5))
    text = PROGRAM.replace("BODY", "").replace("CALLER", caller) + others
    program = build_text(tmp_path, text, "-O2", "-fno-ipa-cp", isa=isa)
    assert check_right_or_refused(program, fix_object(tmp_path, FIX % action, isa=isa), *expected, isa)


@pytest.mark.parametrize(("cc", "linker"), [("gcc", "bfd"), ("clang", "lld")])
def test_a_caller_in_another_source_file_knows_only_after_link_time_optimization(cc, linker, tmp_path):
    caller, action, *expected = STALE["global"]
    other = tmp_path / "other.c"
    other.write_text("__attribute__((noinline)) int step(int n) { return n + 3; }")
    text = re.sub(r"APART int step.*", "int step(int);", PROGRAM).replace("CALLER", caller)
    fix = fix_object(tmp_path, FIX % action)
    apart = build_text(tmp_path, text, "-O2", "-g", other, cc=cc, ld=linker)
    assert output_of(fixed(apart, fix)) == expected[0] + "\n"
    assert check_right_or_refused(
        build_text(tmp_path, text, "-O2", "-g", "-flto", other, cc=cc, ld=linker), fix, *expected
    )
