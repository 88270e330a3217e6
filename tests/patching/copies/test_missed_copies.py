"""A patch of a function takes effect everywhere, or is refused with the names of the copies that it would miss."""

import re

import pytest
from support.fixes import fix_object, fixed, output_of
from support.tools import ISAS, binutil, build, build_text, check, cli, exhaustive, need

import markpatch
from markpatch import Bytes, Call, Insert, RefusedError, Replace

HEAD = """#include <stdio.h>
#define APART __attribute__((noinline))
"""
CLONED = (
    HEAD
    + """
APART int sum(const int *a, int n, int step) {
    int s = 0;
    for (int i = 0; i < n; i++) s += step > 1 ? a[i * step] / step : a[i];
    return s;
}
int a[100] = {1, 2, 3}, (*volatile pointer)(const int *, int, int) = sum;
APART int looping(int c) { int s = 0; for (int i = 0; i < c; i++) s += sum(a, c + 2, 1); return s; }
int main(int c, char **v) { printf("%d %d\\n", looping(c), pointer(a, 2, !!v)); }
"""
)
SUM = "int __wrap_sum(const int *a, int n, int step) { return *a + n + step ? -1 : 0; }"
INLINED = (
    HEAD
    + """
int limit(int size) {
    return printf("%.0d", 0) + size * 3;
}
int (*volatile pointer)(int) = limit;
APART int parse(int size) { return limit(size) + 1; }
APART int serve(int size) { return limit(size) - 1; }
int main(int c, char **v) { printf("%d %d %d\\n", parse(c), serve(c), pointer(!!v)); }
"""
)
LIMIT = "int __wrap_limit(int size) { return size + 100; }"
TWINS = (
    HEAD
    + """
LINKAGE APART int left(int x) { return x * 7 + printf("%.0d", 0); }
LINKAGE APART int right(int x) { return x * 7 + printf("%.0d", 0); }
APART int alone(int x) { return x * 9 + printf("%.0d", 0); }
int other_name(int) __attribute__((alias("alone")));
int main(int c, char **v) { printf("%d %d %d\\n", left(c), right(c + !!v), other_name(c)); }
"""
)


def refusal(program, *patches, **options):
    with pytest.raises(RefusedError) as refused:
        markpatch.patch(program, patches, dry_run=True, **options)
    return "\n".join(refused.value.lines())


def notices(program, *patches, **options):
    return "\n".join(markpatch.patch(program, patches, dry_run=True, **options).notices)


def symbols_of(program, isa="x86_64"):
    return check(binutil("nm", isa), program).split()


@pytest.mark.parametrize("debug", ["-g0", "-g"])
@pytest.mark.parametrize("isa", ISAS)
def test_a_clone_is_named_with_its_callers(isa, debug, tmp_path):
    program, fix = build_text(tmp_path, CLONED, "-O3", debug, isa=isa), fix_object(tmp_path, SUM, isa=isa)
    assert "cannot wrap 'sum': the patch misses its clone sum.constprop.0, called by looping\n" in refusal(
        program, fixes=[fix]
    )
    assert output_of(fixed(program, fix, ignore_copies=True), isa=isa) == "6 -1\n"


def test_every_kind_of_patch_is_checked_unless_it_names_one_copy(tmp_path):
    program, fix = build_text(tmp_path, CLONED, "-O3"), fix_object(tmp_path, "void see(void) {}")
    leave = "mov eax, -1; ret"
    for patch in (Insert("sum", leave), Replace("sum+0", "nop")):
        assert "sum.constprop.0" in refusal(program, patch)
    assert "sum.constprop.0" in refusal(program, Call("sum", "see()"), fixes=[fix])
    assert notices(program, Insert("sum.constprop.0", leave)) == ""
    assert notices(program, Bytes("a", "05")) == ""
    assert output_of(fixed(program, patches=[Insert("sum", leave), Insert("sum.constprop.0", leave)])) == "-1 -1\n"
    status, _, said = cli("patch", program, "--at", "sum", "--insert", leave, "--ignore-copies", "--in-place")
    assert (status, output_of(program)) == (0, "6 -1\n")
    assert "sum: the patch misses its clone sum.constprop.0" in said


def test_the_clone_of_a_namesake_does_not_count(tmp_path):
    (other := tmp_path / "other.c").write_text(
        "__attribute__((noipa)) static int sum(int x) { return x + 1; } int other(int x) { return sum(x) * 2; }"
    )
    for debug in ("-g0", "-g"):
        program = build_text(tmp_path, CLONED, other, "-O3", debug)
        assert notices(program, Insert("other.c:sum", "nop")) == ""


def test_a_part_that_others_call_is_missed(tmp_path):
    text = """#define LOG(n) printf("%d %d %d", n, n * n, n + 1), puts("a"), printf("%d", n * 7), fflush(0)
    static int serve(int n) {
        if (n < 5) return 0;
        return LOG(n), LOG(n + 1), LOG(n + 2), LOG(n + 3);
    }
    int (*volatile pointer)(int) = serve;
    APART int one(int n) { return serve(n) + 1; }
    APART int two(int n) { return serve(n) + 2; }
    int main(int c, char **v) { return pointer(c + !v); }"""
    said = refusal(build_text(tmp_path, HEAD + text, "-O2", "-g"), Insert("serve", "nop"))
    assert re.search(r"clone serve.part.0, called by .*one.*two", said)
    assert "inlined copies in one (program.c:9), two (program.c:10)\n" in said.replace(f"{tmp_path}/", "")
    # gcc splits the function here too, and then puts the part back.
    alone = build_text(tmp_path, HEAD + text.replace("serve(n) +", "n +"), "-O2", "-g")
    assert notices(alone, Insert("serve", "nop")) == ""


@pytest.mark.parametrize("isa", ISAS)
def test_a_part_that_only_its_function_calls_misses_nothing(isa, tmp_path):
    text = """__attribute__((noipa)) static int rest(int n) __asm__("serve.part.0");
    static int rest(int n) { return n * 3; }
    __attribute__((noipa)) int serve(int n) { return n < 5 ? 0 : rest(n); }
    int main(int c, char **v) { return serve(c + !v); }"""
    program = build_text(tmp_path, text, "-O2", isa=isa)
    assert "serve.part.0" in symbols_of(program, isa)
    assert notices(program, Insert("serve", "nop")) == ""


@pytest.mark.parametrize(
    ("cc", "flags"),
    [
        ("gcc", []),
        ("gcc", ["-flto"]),
        ("gcc", ["-gdwarf-4", "-gz"]),
        ("gcc", ["-c"]),
        ("clang", []),
        exhaustive("clang", ["-gdwarf-4"]),
        exhaustive("gcc", ["-gdwarf64"]),
    ],
)
def test_inlined_copies_are_named_with_their_callers(cc, flags, tmp_path):
    program = build_text(tmp_path, INLINED, "-O2", "-g", *flags, cc=cc)
    said = refusal(program, Insert("limit", "nop"))
    assert re.search(r"misses its inlined copies in parse\S* \(\S*program.c:8\), serve\S* \(\S*program.c:9\)\n", said)
    assert notices(program, Insert("main", "nop")) == ""


@pytest.mark.parametrize("kind", ["split", "separate", exhaustive("dwz")])
def test_debug_information_in_other_files(kind, tmp_path):
    (tmp_path / "program.c").write_text(INLINED)
    check("gcc", "-O2", "-g", *["-gsplit-dwarf"] * (kind == "split"), "program.c", "-o", "program", cwd=tmp_path)
    if kind == "separate":
        check("objcopy", "--only-keep-debug", "program", "program.debug", cwd=tmp_path)
        check("objcopy", "--strip-all", "--add-gnu-debuglink=program.debug", "program", cwd=tmp_path)
    if kind == "dwz":
        need("dwz")
        check("cp", "program", "twin", cwd=tmp_path)
        check("dwz", "-m", tmp_path / "shared.debug", "program", "twin", cwd=tmp_path)
    assert "inlined copies in parse (" in refusal(tmp_path / "program", fixes=[fix_object(tmp_path, LIMIT)])


@pytest.mark.parametrize(
    ("cc", "suffix", "keyword", "flags"),
    [
        ("gcc", ".cpp", "inline", []),
        ("clang", ".cpp", "inline", []),
        ("gcc", ".c", "static inline", []),
        ("gcc", ".c", "", ["-flto"]),
        ("clang", ".c", "", ["-flto"]),
        ("clang", ".c", "", ["-flto=thin"]),
    ],
)
def test_a_copy_in_another_source_file(cc, suffix, keyword, flags, tmp_path):
    body = f'{keyword} int limit(int size) {{ return printf("%.0d", 0) + size * 3; }}'
    (tmp_path / "limit.h").write_text(HEAD + (body if keyword else "int limit(int);"))
    (first := tmp_path / f"first{suffix}").write_text(
        f'#include "limit.h"\n{"" if keyword else body}\nint (*volatile pointer)(int) = limit;'
    )
    (second := tmp_path / f"second{suffix}").write_text(
        '#include "limit.h"\nextern int (*volatile pointer)(int);\n'
        "__attribute__((flatten)) int main(int c, char **v) { return limit(c) + pointer(!v); }"
    )
    program = build(
        tmp_path / "program", first, second, "-O2", "-g", *flags, cc=cc, ld="lld" if cc == "clang" else None
    )
    assert re.search(rf"inlined copy in main \(\S*second{suffix}:3\)", refusal(program, Insert("limit", "nop")))


def test_a_function_with_no_code_of_its_own(tmp_path):
    text = INLINED.replace("int limit", "static int limit").replace("= limit;", "= putchar;")
    program = build_text(tmp_path, text, "-O2", "-g")
    for options in ({"fixes": [fix_object(tmp_path, LIMIT)]}, {"patches": [Insert("limit", "nop")]}):
        with pytest.raises(RefusedError, match=r"has left only its inlined copies in parse \("):
            markpatch.patch(program, dry_run=True, ignore_copies=True, **options)
    program = build_text(
        tmp_path, CLONED.replace("APART int sum", "static APART int sum").replace("= sum;", ";"), "-O2"
    )
    assert re.search(
        r"left only its clone sum\.\S+, called by looping", refusal(program, fixes=[fix_object(tmp_path, SUM)])
    )


def test_a_call_that_has_become_a_constant(tmp_path):
    text = """int ten(void) { return 10; } int (*volatile pointer)(void) = ten;
    int main(int c, char **v) { return c + !v + ten(); }"""
    assert "inlined" in refusal(build_text(tmp_path, text, "-O2", "-g"), Insert("ten", "nop"))


@pytest.mark.parametrize("isa", ISAS)
def test_without_debug_information_only_an_unused_function_shows(isa, tmp_path):
    fix = fix_object(tmp_path, LIMIT, isa=isa)
    program = build_text(tmp_path, INLINED.replace("= limit;", "= putchar;"), "-O2", isa=isa)
    assert "nothing in the file calls the function or refers to it" in refusal(program, fixes=[fix])
    assert "nothing in the file calls" in notices(program, Insert("limit", "nop"))
    taken_in_code = INLINED.replace("= limit;", ";").replace('{ printf("%d %d', '{ pointer = limit; printf("%d %d')
    for text in (INLINED, taken_in_code):
        program = build_text(tmp_path, text, "-O2", isa=isa)
        assert "any inlined copies are missed, since it has no debug information" in notices(program, fixes=[fix])


@pytest.mark.parametrize("debug", ["-g0", "-g"])
@pytest.mark.parametrize("folder", ["gcc", "lld", exhaustive("gold")])
def test_functions_that_were_folded_together(folder, debug, tmp_path):
    flags = ["-DLINKAGE=static"] if folder == "gcc" else ["-DLINKAGE=", "-ffunction-sections", "-Wl,--icf=all"]
    program = build_text(tmp_path, TWINS, "-O2", debug, *flags, ld=None if folder == "gcc" else folder)
    for name, twin in (("left", "right"), ("right", "left")):
        assert f"the patch also changes {twin}, which has the same address" in refusal(program, Insert(name, "nop"))
    if debug == "-g" or folder == "gcc":
        assert notices(program, Insert("alone", "nop"), Insert("other_name", "nop")) == ""


def test_global_functions_that_gcc_has_merged(tmp_path):
    text = """#define LOG(n) printf("%d %d %d", n, n * n, n + 1), puts("a"), printf("%d", n * 7), fflush(0)
    int left(int x) { return LOG(x), LOG(x + 1), LOG(x + 2), LOG(x + 3), LOG(x + 4); }
    int right(int x) { return LOG(x), LOG(x + 1), LOG(x + 2), LOG(x + 3), LOG(x + 4); }
    int small(int x) { return x * 3; }
    int tiny(int x) { return x * 3; }
    int (*volatile pointers[])(int) = {small, tiny};
    int main(int c, char **v) { return left(c) + right(!v); }"""
    program = build_text(tmp_path, HEAD + text, "-O2", "-g")
    assert "the patch also changes right, which the compiler has merged" in refusal(program, Insert("left", "nop"))
    assert "the patch misses the calls that go straight to left" in refusal(program, Insert("right", "nop"))
    assert notices(program, Insert("small", "nop"), Insert("tiny", "nop")) == ""


def test_assembly_goes_to_one_copy_of_a_line(tmp_path):
    program, patch = build_text(tmp_path, INLINED, "-O2", "-g"), Insert("program.c:5", "mov edi, 10")
    assert re.search(r"copied the line: (0x\w+ in (limit|parse|serve)(, |\n)){3}", refusal(program, patch))
    assert output_of(fixed(program, patches=[patch], ignore_copies=True)) == "4 2 30\n"


def test_the_versions_for_each_processor(tmp_path):
    text = """__attribute__((target_clones("avx2", "default"))) int limit(int size) { return size * 3; }
    int main(int c, char **v) { return limit(c + !v); }"""
    program = build_text(tmp_path, text, "-O2", "-g")
    assert re.search(r"limit\.avx2.*limit\.default", refusal(program, fixes=[fix_object(tmp_path, LIMIT)]))
    assert notices(program, Insert("limit.default", "nop")) == ""
