"""A fix in C is merged into an object file, and the link provides what is new."""

import itertools

import pytest
from support.fixes import fix_object, output_of
from support.tools import ISAS, binutil, build, build_text, check, cli, compiler, exhaustive_if

import markpatch
from markpatch import Insert, NamedPatch
from markpatch.elf.opening import open_all

TEXT = """#include <stdio.h>
#include <unistd.h>
static volatile int rejected = 3;
static __thread volatile int depth = 20;
int (*volatile through)(void) = getpagesize;
const char *volatile names[] = {"b", "refused"};
static __attribute__((noipa)) int twice(int n) { return 2 * n; }
__attribute__((noipa)) int length(const char *name) { return twice(name[0] - 'a'); }
__attribute__((noipa)) int size(void) { return getpagesize(); }
int main(void) {
    int first = length(names[0]), second = length(names[1]);
    printf("%d %d %d %d %d %d\\n", first, second, rejected, depth, size() == 5, through() == 5);
}
"""
FIX = """#include <stdio.h>
#include <string.h>
#include <errno.h>
extern int rejected;
extern __thread int depth;
int twice(int), __real_length(const char *), missing(void) __attribute__((weak));
static int calls;
static const char *const words[] = {"first", "second"};
__attribute__((constructor)) static void start(void) { puts("start"); }
int __wrap_length(const char *name) {
    errno = 0;
    puts(words[calls++]);
    if (strlen(name) > 3) return rejected++, depth++, missing ? missing() : -1;
    return __real_length(name) + twice(50);
}
"""
WRAPPED = "start\nfirst\nsecond\n102 -1 4 21 {0} {0}\n"
IMPORT_FIX = "int __real_getpagesize(void); int __wrap_getpagesize(void) { return __real_getpagesize() ? 5 : 0; }"
WAYS = [("gcc", "bfd", ()), ("clang", "lld", ("-ffunction-sections",)), ("gcc", "gold", ()), ("clang", "mold", ())]


def linked_output(path, isa="x86_64", **options):
    return output_of(build(path.with_name("linked"), path, isa=isa, **options), isa=isa)


@pytest.mark.parametrize(("cc", "ld", "flags"), [exhaustive_if(index > 1, *way) for index, way in enumerate(WAYS)])
@pytest.mark.parametrize("isa", ISAS)
def test_the_fix_runs_once_it_is_linked(isa, cc, ld, flags, tmp_path):
    path = build_text(
        tmp_path, TEXT.replace("noipa", "noinline, used"), "-c", "-O2", "-g", *flags, isa=isa, cc=cc, name="p.o"
    )
    fixes = [
        fix_object(tmp_path, text, *flags, name=name, isa=isa, cc=cc) for name, text in (("a", FIX), ("b", IMPORT_FIX))
    ]
    original = path.read_bytes()
    outcome = markpatch.patch(path, fixes=fixes, in_place=True)
    (notice,) = outcome.notices
    assert {"strlen", "puts", "__errno_location"} <= set(notice.partition("must provide ")[2].split(", "))
    assert markpatch.list_markers(path)[0].patches == (NamedPatch("a", ("length", "getpagesize")),)
    assert linked_output(path, isa, cc=cc, ld=ld) == WRAPPED.format(1)
    markpatch.revert("a", path, in_place=True)
    assert path.read_bytes() == original


@pytest.mark.parametrize("is_stripped", [False, True])
def test_fixes_and_assembly_leave_in_any_order(is_stripped, tmp_path):
    """The assembly moves the call that the second fix wraps."""
    path = build_text(tmp_path, TEXT, "-c", "-O2", "-g", name="p.o")
    original = path.read_bytes()
    requests = {
        "own": {"fixes": [fix_object(tmp_path, FIX, name="own")]},
        "import": {"fixes": [fix_object(tmp_path, IMPORT_FIX, name="import")]},
        "moved": {"patches": [Insert("size", "nop")]},
    }
    for names in ("own", "import", "moved"), ("moved", "import", "own"):
        for name in names:
            markpatch.patch(path, **requests[name], name=name, in_place=True)
        if is_stripped:
            check(binutil("strip"), "--strip-unneeded", path)
        patched = path.read_bytes()
        for order in itertools.islice(itertools.permutations(names), 0, None, 3):
            path.write_bytes(patched)
            for count, name in enumerate(order, 1):
                markpatch.revert(name, path, in_place=True)
                is_five = int("import" in order[count:])
                expected = WRAPPED.format(is_five) if "own" in order[count:] else f"2 34 3 20 {is_five} {is_five}\n"
                assert linked_output(path) == expected
            assert is_stripped or path.read_bytes() == original
        path.write_bytes(original)


KEEPING = """#include <stdio.h>
#include <stdexcept>
extern "C" { static __attribute__((noinline)) int next(int n) { return n + 1; } }
extern "C" __attribute__((noipa)) int checked(int n) { if (n > 99) throw std::range_error("large"); return n; }
inline int shared = 7;
int main(int count, char **) {
    int a = count * 3, b = count * 5, c = count * 7;
    double d = count * 1.5;
    asm volatile("" : "+r"(a), "+r"(b), "+r"(c));
    int e = next(a), f = next(b);
    printf("%d %d %d %d %d %.1f\\n", a, b, c, e, f, d);
    try { checked(100); } catch (const std::range_error &error) { printf("%s %d\\n", error.what(), shared); }
}
"""
CXX_FIX = """#include <cstdio>
#include <string>
inline int shared = 7;
struct Guard { ~Guard() { std::puts("unwound"); } };
static std::string greeting(30, 'x');
extern "C" int __real_next(int), __real_checked(int);
extern "C" int __wrap_next(int n) {
    char text[64];
    std::snprintf(text, sizeof text, "%f %d", n * 2.5, n);
    return __real_next(n) + greeting.size();
}
extern "C" int __wrap_checked(int n) { Guard guard; shared++; return __real_checked(n); }
"""


@pytest.mark.parametrize("isa", ISAS)
def test_callers_keep_their_registers_and_exceptions_pass(isa, tmp_path):
    path = build_text(tmp_path, KEEPING, "-c", "-O2", "-g", "-std=c++17", isa=isa, name="p.o", suffix=".cpp")
    fix = fix_object(tmp_path, CXX_FIX, "-std=c++17", isa=isa, suffix=".cpp")
    markpatch.patch(path, fixes=[fix], in_place=True)
    check(*compiler(isa, cxx=True), path, "-o", tmp_path / "linked")
    assert output_of(tmp_path / "linked", isa=isa) == "3 5 7 34 36 1.5\nunwound\nlarge 8\n"


def test_a_source_goes_into_the_member_that_has_the_function(tmp_path):
    other = build_text(tmp_path, "int getpagesize(void); int other(void) { return getpagesize(); }", "-c", name="o.o")
    path, archive = build_text(tmp_path, TEXT, "-c", "-O2", "-g", name="p.o"), tmp_path / "lib.a"
    check(binutil("ar"), "rcs", archive, other, path)
    original = archive.read_bytes()
    (tmp_path / "fix.c").write_text(FIX)
    plan = cli("patch", archive, "--with", tmp_path / "fix.c", "--dry-run").out
    assert ("\n__wrap_length (" in plan, "call strlen\n" in plan, "jmp __wrap_length\n" in plan) == (True,) * 3
    markpatch.patch(archive, fixes=[tmp_path / "fix.c"], in_place=True)
    assert linked_output(archive) == WRAPPED.format(0)
    status, _, err = cli("patch", archive, "--with", fix_object(tmp_path, IMPORT_FIX, name="b"), "--dry-run")
    assert (status, "a fix goes into one member" in err) == (2, True)
    markpatch.revert("fix", archive, in_place=True)
    assert archive.read_bytes() == original


def test_what_cannot_be_merged_is_refused(tmp_path):
    inlined = "int inner(int n) { return n + rejected; } int outer(int n) { return 2 * inner(n); }"
    path = build_text(tmp_path, TEXT + inlined, "-c", "-O2", "-g", name="p.o")
    markpatch.patch(path, fixes=[fix_object(tmp_path, IMPORT_FIX, name="first")], in_place=True)
    for text, words, why in [
        (IMPORT_FIX, [], "the patch 'first' has wrapped it"),
        ("int __wrap_absent(void) { return 0; }", [], "__wrap_absent wraps nothing"),
        ("int __wrap_inner(int n) { return n; }", [], "outer"),
        ("double __wrap_length(double n) { return n; }", [], "disagrees"),
        ("int __wrap_size(void) { return 0; }", ["--define", "unused=main"], "no fix has that name"),
        ("void note(void) {}", ["--at", "size", "--call", "note()"], "cannot --call note()"),
    ]:
        status, _, err = cli("patch", path, "--with", fix_object(tmp_path, text), *words, "--dry-run")
        assert (status, why in err) == (2, True), err


def test_define_binds_a_name_to_a_place(tmp_path):
    path = build_text(tmp_path, TEXT, "-c", "-O2", "-g", name="p.o")
    fix = fix_object(tmp_path, "extern int count; int __wrap_f(const char *name) { return count += !!name; }")
    markpatch.patch(path, fixes=[fix], defines={"f": "length", "count": "rejected"}, in_place=True)
    assert linked_output(path) == "4 5 5 20 0 0\n"


def test_a_kernel_module_takes_no_fix_that_was_built_for_a_program(tmp_path):
    text = '__attribute__((section(".gnu.linkonce.this_module"))) int module = 1; int work(void) { return module; }'
    path = build_text(tmp_path, text, "-c", "-O2", "-fno-pic", "-fno-asynchronous-unwind-tables", name="m.ko")
    (tmp_path / "source.c").write_text(text := "int __wrap_work(void) { return 2; }")
    for fix in tmp_path / "source.c", fix_object(tmp_path, text):
        status, _, err = cli("patch", path, "--with", fix, "--dry-run")
        assert (status, "the kernel's own build" in err) == (2, True)


MODULE = """__attribute__((section(".gnu.linkonce.this_module"))) int module = 1;
__attribute__((section("__versions"))) struct { long crc; char name[56]; } versions[] = {{0x11, "module_layout"}};
int work(void) { return module; }
"""


def test_a_module_gets_the_version_of_a_new_import(tmp_path, monkeypatch):
    flags = "-c", "-O2", "-fno-pic", "-fno-asynchronous-unwind-tables"
    path, symvers = build_text(tmp_path, MODULE, *flags, name="m.ko"), tmp_path / "Module.symvers"
    fix = build_text(tmp_path, "int fresh(void); int __wrap_work(void) { return fresh(); }", *flags, name="fix.o")
    monkeypatch.setenv("KBUILD_EXTRA_SYMBOLS", str(symvers))
    for layout, namespace, why in (
        (0, "", "another kernel"),
        (0x11, "DMA", "MODULE_IMPORT_NS(DMA)"),
        (0x11, "", "patched"),
    ):
        lines = (
            f"{layout:#x}\tmodule_layout\tvmlinux\tEXPORT_SYMBOL\t\n0x22\tfresh\tvmlinux\tEXPORT_SYMBOL\t{namespace}\n"
        )
        symvers.write_text(lines)
        assert why in cli("patch", path, "--with", fix, "-o", tmp_path / "new.ko").err
    (elf,) = open_all(str(tmp_path / "new.ko"))
    assert elf.contents_named("__versions")[64:] == (0x22).to_bytes(8, "little") + b"fresh".ljust(56, b"\0")
    symvers.unlink()
    assert "there is none for fresh" in cli("patch", path, "--with", fix, "--dry-run").err


TRACING_FIX = """#include <stdio.h>
#include <unwind.h>
int __real_next(int), main(int, char **);
static _Unwind_Reason_Code visit(struct _Unwind_Context *context, void *count) {
    unsigned long offset = _Unwind_GetIP(context) - ((unsigned long)main & ~1ul);
    if (offset < 400) puts("main");
    return offset < 400 || ++*(int *)count > 20 ? _URC_END_OF_STACK : _URC_NO_REASON;
}
int __wrap_next(int n) { int count = 0; _Unwind_Backtrace(visit, &count); return __real_next(n); }
"""


@pytest.mark.parametrize("isa", ISAS)
def test_a_backtrace_passes_through_a_thunk(isa, tmp_path):
    path = build_text(tmp_path, KEEPING, "-c", "-O2", "-g", "-std=c++17", isa=isa, name="p.o", suffix=".cpp")
    fix = fix_object(tmp_path, TRACING_FIX, "-funwind-tables", isa=isa)
    markpatch.patch(path, fixes=[fix], in_place=True)
    assert b"markpatch_thunk_next" in path.read_bytes()
    check(*compiler(isa, cxx=True), path, "-o", tmp_path / "linked")
    assert output_of(tmp_path / "linked", isa=isa).startswith("main\nmain\n3 5 7 4 6 1.5\n")
