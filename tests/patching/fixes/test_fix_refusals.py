"""What cannot be compiled or linked is refused by name, and the way out that the message gives works."""

import shutil

import pytest
from support.extension import load, strip
from support.fixes import fixed, output_of
from support.linking import SOURCES, link, target, written
from support.tools import binutil, build, build_text, check

from markpatch.errors import MarkpatchError

SETS_COUNT = "extern int hidden_count; int run(void) { return hidden_count = VALUE; }"


def refusal(path, *fixes, **options):
    before = path.read_bytes()
    with pytest.raises(MarkpatchError) as raised:
        link(path, *fixes, **options)
    assert path.read_bytes() == before
    return str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("int nowhere(void); int run(void) { return nowhere(); }", "cannot link 'nowhere': .* nor does any library"),
        ("int thrise(int); int run(void) { return thrise(1); }", "did you mean 'thrice'"),
        ("int crtstuff(void); int run(void) { return crtstuff(); }", "'crtstuff': (?!.*crtstuff\\.c)"),
        ("int run(void) { return undeclared(); }", "(?s)cannot be compiled.*implicit declaration"),
        ("int run(void) { return }", "(?s)cannot be compiled.*fix.c:1:24: error"),
        ("int thrice(int value) { return value; }", "defines 'thrice' too; name it __wrap_thrice"),
        ("int shared_count = 1;", "defines 'shared_count' too; declare it extern"),
        ("extern int per_thread; int run(void) { return per_thread; }", "'per_thread': it is thread-local"),
        ("extern __thread int hidden_count; int run(void) { return hidden_count; }", "its definition is not"),
        ("__thread int own; int run(void) { return own++; }", "'own': a fix cannot have thread-local variables"),
        ("__attribute__((used)) static int __wrap_work(void) { return 0; }", "'__wrap_work' is static"),
        ("char wide __attribute__((aligned(8192))); int run(void) { return wide; }", "cannot be aligned to 8192"),
        ("char vast[1 << 30];", "more than the limit"),
        ('__asm__(".section .init, \\"ax\\"; nop");', "section .init cannot be linked: it would not be run"),
        ('__asm__(".section .both, \\"awx\\"; nop");', "both writable and executable"),
        ("void use(int (*)(void)); void run(int x) { int inner(void) { return x; } use(inner); }", "executable stack"),
    ],
)
def test_a_source_that_cannot_be_linked(tmp_path, text, message):
    with pytest.raises(MarkpatchError, match=message):
        link(target(tmp_path)[0], written(tmp_path, text))


def test_every_missing_name_of_a_static_program_is_given(tmp_path):
    text = "int getppid(void), getpgrp(void); int run(void) { return getppid() + getpgrp(); }"
    lines = refusal(target(tmp_path, mode="static")[0], written(tmp_path, text)).splitlines()
    assert [line.split("'")[1] for line in lines] == ["getppid", "getpgrp"]
    assert all("statically linked" in line for line in lines)


def test_files_that_are_no_fixes(tmp_path):
    path, text = target(tmp_path)[0], "int run(void) { return 0; }"
    check("ar", "rcs", tmp_path / "lib.a", build_text(tmp_path, text, "-c", name="plain.o"))
    cases = {
        tmp_path / "missing.c": "cannot be read",
        tmp_path: "is a directory",
        path: "is linked already",
        tmp_path / "lib.a": "is an archive",
        written(tmp_path, text, "fix.txt"): "is not an object file",
        written(tmp_path, "int __wrap_work(const char *) { return 0; }", "fix.cpp"): 'declare it extern "C"',
        build_text(tmp_path, text, "-c", name="other.o", isa="aarch64"): "is compiled for AArch64",
        build_text(tmp_path, text, "-c", "-flto", name="gcc.o"): "compile it with -fno-lto",
        build_text(tmp_path, text, "-c", "-flto", name="clang.o", cc="clang"): "compile it with -fno-lto",
    }
    for line, (fix, message) in zip(refusal(path, *cases).splitlines(), cases.items(), strict=True):
        assert line.startswith(f"{fix}: ")
        assert message in line


def test_a_lambda_in_a_wrapper_is_not_taken_for_a_misnamed_one(tmp_path):
    text = """namespace a { template <class F> struct Box {
        __attribute__((noipa)) static int call(F f) { return f(); } }; }
    extern "C" int __wrap_work(const char *) {
        auto zero = [] { return 0; }; return a::Box<decltype(zero)>::call(zero); }"""
    path, _ = target(tmp_path)
    assert output_of(fixed(path, written(tmp_path, text, "fix.cpp"))) == ""
    misnamed = written(tmp_path, "namespace a { int __wrap_work(const char *) { return 0; } }", "fix.cpp")
    assert "'__wrap_work' has the C++ name" in refusal(path, misnamed)


def test_two_fixes_may_not_define_one_name(tmp_path):
    fixes = [written(tmp_path, "int run(void) { return 0; }", name) for name in ("one.c", "two.c")]
    assert "'run' is defined in" in refusal(target(tmp_path)[0], *fixes)


@pytest.mark.parametrize("name", ["-o.c", "@fix.c"])
def test_a_path_is_never_taken_for_an_option(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    written(tmp_path, "--no-such-option", "fix.c")
    written(tmp_path, "#define VALUE 9", "value.h")
    written(tmp_path, f'#include "value.h"\n{SETS_COUNT}', name)
    assert output_of(link(target(tmp_path)[0], name)) == "40 9 7 3 0\n"


@pytest.mark.parametrize(
    ("isa", "environment"),
    [
        ("x86_64", {"CC": "clang-19 -DVALUE=9"}),
        ("x86_64", {"CFLAGS": "-flto '-DVALUE=(4 + 5)'"}),
        ("aarch64", {"CC": "gcc", "CPPFLAGS": "-DVALUE=9"}),
        ("aarch64", {"CC": "clang-19 -DVALUE=9"}),
        ("thumb", {"CC": "arm-linux-gnueabihf-gcc -DVALUE=9"}),
    ],
)
def test_the_users_compiler_and_flags(tmp_path, monkeypatch, isa, environment):
    path, _ = target(tmp_path, isa)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert output_of(link(path, written(tmp_path, SETS_COUNT)), isa=isa) == "40 9 7 3 0\n"


def test_an_object_needs_no_compiler(tmp_path, monkeypatch):
    path, _ = target(tmp_path)
    fix = build_text(tmp_path, SETS_COUNT, "-c", "-fPIC", "-DVALUE=9", name="fix.o")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "there is no C compiler for x86-64" in refusal(path, written(tmp_path, SETS_COUNT))
    assert output_of(link(path, fix)) == "40 9 7 3 0\n"


def test_one_of_two_statics_is_chosen_by_its_file(tmp_path):
    other = written(tmp_path, "__attribute__((used)) static int hidden_count;", "other.c")
    path, _ = target(tmp_path, "x86_64", "pie", other)
    fix = written(tmp_path, SETS_COUNT.replace("VALUE", "9"))
    assert "(target.c:hidden_count, other.c:hidden_count); choose one with --define" in refusal(path, fix)
    assert "--define typo: no fix has that name" in refusal(path, fix, defines={"typo": 0})
    assert output_of(link(path, fix, defines={"hidden_count": "target.c:hidden_count"})) == "40 9 7 3 0\n"


@pytest.mark.parametrize("isa", ["x86_64", "thumb"])
def test_a_stripped_file_takes_addresses_or_its_debug_file(tmp_path, isa):
    path, _ = target(tmp_path, isa)
    addresses = {name: load(path).symbols.named(name)[0].value for name in ("hidden_count", "twice", "hook")}
    hook, debug = addresses.pop("hook"), tmp_path / "target.debug"
    check(binutil("objcopy", isa), "--only-keep-debug", path, debug)
    strip(path, "gnu", isa)
    fix = written(tmp_path, f"int twice(int); {SETS_COUNT.replace('VALUE', 'twice(4)')}")
    assert "is stripped, so if it is one of its own, give --define twice=ADDRESS" in refusal(path, fix, hook=hook)
    assert "has nothing of its own at 0x7000000" in refusal(path, fix, defines={"twice": 0x7000000}, hook=hook)
    linked = shutil.copy(path, tmp_path / "linked")
    check(binutil("objcopy", isa), f"--add-gnu-debuglink={debug}", linked)
    assert output_of(link(path, fix, defines=addresses, hook=hook), isa=isa) == "40 8 7 3 0\n"
    assert output_of(link(linked, fix, hook=hook), isa=isa) == "40 8 7 3 0\n"


@pytest.mark.parametrize(("cc", "attribute"), [("gcc", "regparm(3)"), ("clang", "fastcall")])
def test_a_static_function_with_register_arguments_must_be_declared_so(tmp_path, cc, attribute):
    text = """int printf(const char *, ...);
    __attribute__((noinline)) static int show(int first, int second) { return printf("%d %d\\n", first, second) < 0; }
    static int idle(void) { return 1; }
    int (*volatile hook)(void) = idle;
    int main(int count, char **arguments) { return show(count, !arguments[0]) + hook(); }"""
    path = build_text(tmp_path, text, "-O1", isa="i386", cc=cc)
    fix = "int show(int, int); int run(void) { return show(3, 4); }"
    assert "has moved its arguments into registers" in refusal(path, written(tmp_path, fix))
    link(path, written(tmp_path, f"__attribute__(({attribute})) {fix}"), defines={"show": "show"})
    assert output_of(path, isa="i386") == "1 0\n3 4\n"


def test_a_stripped_program_may_have_a_fixs_inline_variable(tmp_path):
    path = build(tmp_path / "target", SOURCES / "throwing_target.cpp", "-O1")
    names = "hook", "_ZZ11next_numbervE5count"
    hook, count = (load(path).symbols.named(name)[0].value for name in names)
    strip(path, "gnu")
    text = f"""#include "{SOURCES}/throwing.h"
    extern "C" int run() {{ next_number(); throw Failure("it"); }}"""
    fix = build_text(tmp_path, text, "-c", "-O2", "-fPIC", name="fix.o", suffix=".cpp")
    assert f"may have it too; give --define {names[1]}=ADDRESS" in refusal(path, fix, hook=hook)
    assert output_of(link(path, fix, defines={names[1]: count}, hook=hook)) == "main caught it 3\n"


def test_a_function_that_only_has_clones(tmp_path):
    text = """__attribute__((noinline)) static int index(int value, int by) { return value * by; }
    int main(int count, char **arguments) { return index(count, 7) + index(!arguments, 7); }"""
    path = build_text(tmp_path, text, "-O3", "-fno-builtin")
    fix = written(tmp_path, "int __real_index(int, int); int run(void) { return __real_index(1, 2); }")
    assert "has only index.constprop.0" in refusal(path, fix)


def test_an_object_without_unwind_tables_would_stop_exceptions(tmp_path):
    path = build_text(tmp_path, "int main() { try { throw 1; } catch (int) {} }", suffix=".cpp", isa="thumb")
    fix = build(
        tmp_path / "fix.o", written(tmp_path, "int main(void); int run(void) { return !main(); }"), "-c", isa="thumb"
    )
    assert "compile it with -funwind-tables" in refusal(path, fix)
