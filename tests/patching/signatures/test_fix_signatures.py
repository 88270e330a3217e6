"""A fix whose declarations disagree with the target's debug information is refused."""

import re

import pytest
from support.fixes import fix_object, fixed, output_of
from support.tools import ISAS, build_text, exhaustive

import markpatch
from markpatch import RefusedError

TYPES = """
#include <stdbool.h>
#include <stdint.h>
typedef int count_t;
enum colour { RED };
struct user; struct other;
struct point { int x, y; };
struct same { int a[2]; };
struct floats { float x, y; };
struct large { long a[5]; };
"""
# The function's own declaration, and then its wrapper's. F stands for the name.
AGREEING = [
    ("int F(struct user *a, const char *b)", "count_t F(void *a, char *const b)"),
    ("struct user *F(enum colour a, unsigned b)", "struct other *F(int a, int b)"),
    ("bool F(void *a)", "unsigned char F(uintptr_t a)"),
    ("struct point F(struct point a)", "struct same F(struct same a)"),
    ("void F(const char *a, ...)", "void F(const char *a, ...)"),
    ("void F(void)", "void F()"),
]
DISAGREEING = [
    ("int F(int a, int b)", "int F(int a)", "they take 2 and 1 arguments"),
    ("int F(void)", "int F(int a)", "they take 0 and 1 arguments"),
    ("int F(int a, char *b)", "int F(char *a, int b)", "argument 1 differs"),
    ("int F(int a, long long b)", "int F(int a, int b)", "argument 2 differs"),
    ("int F(float a)", "int F(int a)", "argument 1 differs"),
    ("int F(float a)", "int F(double a)", "argument 1 differs"),
    ("int F(signed char a)", "int F(unsigned char a)", "argument 1 differs"),
    ("int F(struct large a)", "int F(struct large *a)", "argument 1 differs"),
    ("int F(struct large a)", "int F(struct point a)", "argument 1 differs"),
    ("int F(const char *a, ...)", "int F(const char *a)", "only one of them takes `...`"),
    ("int F(int a)", "void F(int a)", "the results differ"),
    ("double F(int a)", "long long F(int a)", "the results differ"),
    ("struct large F(int a)", "void *F(int a)", "the results differ"),
]
QUIET = "-Wno-unused-parameter", "-Wno-return-type"


def functions(declarations, prefix):
    lines = (f"{text.replace('F(', f'{prefix}{number}(')} {{ for (;;); }}" for number, text in enumerate(declarations))
    return TYPES + "".join(f"__attribute__((weak)) {line}\n" for line in lines)


def refusal(program, fix, **options):
    with pytest.raises(RefusedError) as refused:
        markpatch.patch(program, fixes=[fix], dry_run=True, **options)
    return "\n".join(refused.value.lines())


@pytest.mark.parametrize("cc", ["gcc", exhaustive("clang")])
@pytest.mark.parametrize("isa", ISAS)
def test_only_what_is_passed_differently_is_refused(isa, cc, tmp_path):
    pairs = [*DISAGREEING, *AGREEING]
    if isa != "i386":
        pairs.insert(0, ("int F(struct floats a)", "int F(struct point a)", "argument 1 differs"))
    text = functions((pair[0] for pair in pairs), "f") + "int main(void) {}"
    program = build_text(tmp_path, text, "-O0", "-g", *QUIET, isa=isa, cc=cc)
    fix = fix_object(tmp_path, functions((pair[1] for pair in pairs), "__wrap_f"), *QUIET, isa=isa)
    found = re.findall(r"cannot wrap 'f(\d+)': the signature of \w+ disagrees with it: (.*)", refusal(program, fix))
    assert {int(number): why for number, why in found} == {at: pair[2] for at, pair in enumerate(pairs) if pair[2:]}


SERVER = """
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>
static volatile long total; char name[8] = "ann"; struct { int a, b; } settings;
__attribute__((noipa)) static double scaled(double by) { return total * by; }
__attribute__((noipa)) int price(const char *item, long count) { return *item + count; }
int main(void) { printf("%d %g %d\\n", price(name, 3), scaled(2), close(open("/", O_RDONLY))); }
"""


def test_both_signatures_are_shown_and_real_counts_too(tmp_path):
    program = build_text(tmp_path, SERVER, "-O2", "-g")
    text = """int __real_price(char *, int);
    int __wrap_price(char *item, long count) { return __real_price(item, count); }"""
    assert refusal(program, fix_object(tmp_path, text)).splitlines() == [
        f"{program}: cannot wrap 'price': the signature of __real_price disagrees with it: argument 2 differs",
        "  in the target: int price(const char *item, long count)",
        "  in the fix:    int __real_price(char *, int)",
    ]
    outcome = markpatch.patch(program, fixes=[fix_object(tmp_path, text, "-g0")], dry_run=True)
    assert any("its signatures are not checked" in notice for notice in outcome.notices)


def test_an_import_is_compared_with_the_targets_declaration(tmp_path):
    program = build_text(tmp_path, SERVER, "-O2", "-g")
    assert "int close(int)" in refusal(program, fix_object(tmp_path, "int __wrap_close(char *fd) { return *fd; }"))
    text = "int __wrap_open(const char *path, int flags, unsigned mode) { return -1; }"
    assert output_of(fixed(program, fix_object(tmp_path, text, *QUIET))) == "100 0 -1\n"


def test_the_fixs_other_declarations(tmp_path):
    program = build_text(tmp_path, SERVER, "-O2", "-g")
    body = "int __wrap_price(void *item, long count) { total = 5; settings.a = 1; return *name + scaled(2); }"
    wrong = "extern int total; extern char *name; extern struct { int a[3], b; } big; int scaled(int);"
    said = refusal(
        program, fix_object(tmp_path, wrong + body.replace("settings.a", "big.b"), *QUIET), defines={"big": "settings"}
    )
    assert sorted(re.findall(r"its declaration of '(\w+)' disagrees", said)) == ["big", "name", "scaled", "total"]
    assert "in the target: char name[8]\n  in the fix:    char *name" in said
    right = """extern unsigned long total; extern const char name[]; extern struct { int a; } settings;
    double scaled(double);"""
    assert output_of(fixed(program, fix_object(tmp_path, right + body, *QUIET))).startswith("107 ")


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_a_wrapper_in_c_for_a_method(cc, tmp_path):
    text = """
    #include <stdio.h>
    struct Name { const char *text; ~Name() { text = 0; } };
    struct Cart { int size; Cart(int); int total(const int &count, Name name) const; };
    __attribute__((weak, noinline)) Cart::Cart(int size) : size(size) {}
    __attribute__((weak, noinline)) int Cart::total(const int &count, Name name) const
    { return size * count + *name.text; }
    int main() { printf("%d\\n", Cart(2).total(3, Name{""})); }"""
    program = build_text(tmp_path, text, "-O2", "-g", suffix=".cpp", cc=cc)
    defines = {"total": "Cart::total(int const&, Name) const", "make": "_ZN4CartC2Ei"}
    right = """void __wrap_make(int *self, int size) { *self = size * 10; }
    int __wrap_total(const int *self, const int *count, void *name) { return *self + *count + !name; }"""
    assert output_of(fixed(program, fix_object(tmp_path, right), defines=defines)) == "23\n"
    wrong = """struct name { char *text; }; void __wrap_make(int size) {}
    int __wrap_total(void *self, int *count, struct name name) { return 0; }"""
    said = refusal(program, fix_object(tmp_path, wrong, *QUIET), defines=defines)
    assert "they take 2 and 1 arguments" in said
    assert "argument 3 differs" in said


def test_a_function_from_which_clang_has_dropped_an_argument(tmp_path):
    text = """#include <stdio.h>
    __attribute__((noinline)) static int price(int unused, int count) { return printf("%d", count); }
    int main(int c, char **v) { return price(c, !v) + price(c, c); }"""
    program = build_text(tmp_path, text, "-O2", "-g", *QUIET, cc="clang")
    fix = fix_object(tmp_path, "int __wrap_price(int unused, int count) { return count; }", *QUIET)
    assert "dropped an argument" in refusal(program, fix)
