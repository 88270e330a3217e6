"""Fixes are linked into files of every kind, and the results are run."""

import re
import sys
from pathlib import Path

import pytest
from support.extension import MODES, load, strip
from support.fixes import output_of
from support.linking import SOURCES, link, target, written
from support.tools import ISAS, build, build_text, capture, check, need, run, run_compiler

import markpatch
from markpatch.errors import RefusedError

PLAIN = "two 0 0 12 1 8 12 5 2 1024 13\n42 6 8 4 1\nfinished\n"
IMPORTING = "/ 0 5.66 0 1 1 1 18\n40 5 7 3 {}\nleft\n"
THROWING = "+global\nfix caught own\nfix caught theirs\n+local\n-local\nmain caught passing 3\n-global\n"


def fix_object(folder, name, *flags, **options):
    return build(folder / "fix.o", SOURCES / name, "-c", *flags, **options)


@pytest.mark.parametrize(
    ("isa", "mode"),
    [
        *((isa, mode) for isa in ISAS for mode in ("pie", "nopie", "shared", "static")),
        *((isa, "staticpie") for isa in ("x86_64", "i386", "aarch64")),  # The toolchain for 32-bit Arm makes none.
    ],
)
def test_a_fix_uses_its_own_data_and_the_targets(tmp_path, isa, mode):
    path, program = target(tmp_path, isa, mode)
    link(path, fix_object(tmp_path, "plain_fix.c", "-O2", "-fPIC", isa=isa))
    assert output_of(program, isa=isa) == PLAIN
    strip(path, "gnu", isa)
    assert output_of(program, isa=isa) == PLAIN


@pytest.mark.parametrize("mode", ["pie", "nopie", "shared"])
@pytest.mark.parametrize("isa", ISAS)
def test_a_fix_imports_what_the_target_does_not(tmp_path, isa, mode):
    path, program = target(tmp_path, isa, mode)
    link(path, fix_object(tmp_path, "importing_fix.c", "-O2", "-fPIC", isa=isa))
    assert output_of(program, isa=isa) in map(IMPORTING.format, (0, 22))
    assert load(path).needed[-1] == "libm.so.6"
    for tool in ("gnu", "llvm"):
        strip(path, tool, isa)
        assert output_of(program, isa=isa) in map(IMPORTING.format, (0, 22))
        assert capture("readelf", "-W", "-d", "-r", "-V", "--dyn-syms", path).stderr == ""


@pytest.mark.parametrize("mode", ["pie", "static"])
@pytest.mark.parametrize("isa", ISAS)
def test_exceptions_are_thrown_and_caught_in_a_fix_and_pass_through_it(tmp_path, isa, mode):
    path = build(tmp_path / "target", SOURCES / "throwing_target.cpp", "-O1", *MODES[mode], isa=isa)
    link(path, fix_object(tmp_path, "throwing_fix.cpp", "-O2", "-fPIC", isa=isa))
    assert output_of(path, isa=isa) == THROWING


@pytest.mark.parametrize("flags", ["-O0 -fPIC", "-O2 -fPIE", "-Os -fpic -ffunction-sections -fdata-sections -fcommon"])
@pytest.mark.parametrize("cc", ["gcc", "clang"])
@pytest.mark.parametrize("isa", ISAS)
def test_objects_from_any_compiler_and_flags(tmp_path, isa, cc, flags):
    path, _ = target(tmp_path, isa)
    link(path, fix_object(tmp_path, "plain_fix.c", *flags.split(), "-fstack-protector-all", isa=isa, cc=cc))
    assert output_of(path, isa=isa) == PLAIN


@pytest.mark.parametrize("isa", ISAS)
def test_an_object_for_a_fixed_address_suits_only_a_program_at_one(tmp_path, isa):
    fix = fix_object(tmp_path, "plain_fix.c", "-O2", "-fno-pic", isa=isa)
    assert output_of(link(target(tmp_path, isa, "nopie")[0], fix), isa=isa) == PLAIN
    if isa != "aarch64":  # whose code is the same
        with pytest.raises(RefusedError, match="compile it with -fPIC"):
            link(target(tmp_path, isa)[0], fix)


@pytest.mark.parametrize("ld", ["gold", "lld", "mold"])
def test_targets_from_other_linkers(tmp_path, ld):
    path, _ = target(tmp_path, ld=ld)
    link(path, fix_object(tmp_path, "importing_fix.c", "-O2", "-fPIC"))
    assert output_of(path) in map(IMPORTING.format, (0, 22))


@pytest.mark.parametrize(("isa", "other"), [("arm", "thumb"), ("thumb", "arm")])
def test_a_fix_may_be_in_the_other_mode(tmp_path, isa, other):
    path, _ = target(tmp_path, isa)
    assert output_of(link(path, fix_object(tmp_path, "plain_fix.c", "-O2", "-fPIC", isa=other)), isa=isa) == PLAIN


@pytest.mark.parametrize("mode", ["pie", "shared"])
@pytest.mark.parametrize(
    ("isa", "flag"),
    [
        ("x86_64", "-mtls-dialect=gnu2"),
        ("i386", "-mtls-dialect=gnu2"),
        ("aarch64", "-mtls-dialect=trad"),
        *((isa, "-ftls-model=initial-exec") for isa in ISAS),
    ],
)
def test_each_way_to_a_thread_local(tmp_path, isa, flag, mode):
    path, program = target(tmp_path, isa, mode)
    link(path, fix_object(tmp_path, "plain_fix.c", "-O2", "-fPIC", flag, isa=isa))
    assert output_of(program, isa=isa) == PLAIN


@pytest.mark.parametrize("isa", ISAS)
def test_a_program_reads_a_librarys_thread_local_in_each_thread(tmp_path, isa):
    library = build_text(
        tmp_path, "__thread int theirs = 3; int pad(void) { return 0; }", "-shared", "-fPIC", name="lib.so", isa=isa
    )
    path, _ = target(tmp_path, isa, "pie", "-Wl,--no-as-needed", library)
    text = """#include <pthread.h>
    #include <stdio.h>
    extern __thread int theirs, per_thread;
    static void *show(void *unused) { printf("%d %d\\n", theirs++, per_thread++); return unused; }
    int run(void) {
        pthread_t other;
        return show(0) || pthread_create(&other, 0, show, 0) || pthread_join(other, 0) || show(0);
    }
    """
    assert output_of(link(path, written(tmp_path, text)), isa=isa).startswith("3 7\n3 7\n4 8\n")


def test_a_library_calls_the_function_that_interposes_its_own(tmp_path):
    path, _ = target(tmp_path, mode="shared")
    text = 'int work(const char *); int thrice(int value) { return -value; } int main(void) { return work(""); }'
    program = build_text(tmp_path, text, path, name="interposer")
    link(
        path,
        written(
            tmp_path, "extern int hidden_count; int thrice(int); int run(void) { return hidden_count = thrice(2); }"
        ),
    )
    assert output_of(program) == "40 -2 7 3 0\n"


def test_several_fixes_share_their_names(tmp_path):
    first = """int printf(const char *, ...), other(void), common;
    __attribute__((weak)) int chosen(void) { return 1; }
    int run(void) { other(); return printf("%d %d\\n", chosen(), common); }"""
    second = (
        "int common, shared_count; int chosen(void) { return 2; } int other(void) { return common = shared_count; }"
    )
    flags = "-c", "-fPIC", "-fcommon"
    fixes = [build_text(tmp_path, text, *flags, name=f"{number}.o") for number, text in enumerate((first, second))]
    assert output_of(link(target(tmp_path)[0], *fixes)).startswith("2 40\n")


@pytest.mark.parametrize("isa", ["x86_64", "aarch64", "thumb"])
def test_a_second_fix_with_much_data_does_not_bind_to_the_first(tmp_path, isa):
    path, _ = target(tmp_path, isa)
    link(path, fix_object(tmp_path, "plain_fix.c", "-O2", "-fPIC", isa=isa))
    with pytest.raises(RefusedError, match="cannot link 'choose'"):
        link(path, written(tmp_path, "int choose(int); int run(void) { return choose(1); }"))
    text = """#include <stdio.h>
    #include <unistd.h>
    static volatile char large[1 << 20];
    __attribute__((constructor)) static void start(void) { large[sizeof large - 1] = getppid() > 0; }
    int run(void) { return printf("second %d\\n", large[sizeof large - 1]); }"""
    link(path, written(tmp_path, text), hook="second_hook")
    assert output_of(path, isa=isa) == PLAIN.replace("finished", "second 1\nfinished")


@pytest.mark.parametrize("isa", ["x86_64", "aarch64", "thumb"])
def test_a_fix_in_cxx_brings_its_library_to_a_program_in_c(tmp_path, isa):
    text = """#include <iostream>
    #include <string>
    static std::string greeting = "a greeting that is too long to be kept inline";
    extern "C" int run() {
        try { return greeting.at(100); }
        catch (const std::out_of_range &) { std::cout << greeting.size() << std::endl; }
        return 0;
    }"""
    path = link(target(tmp_path, isa)[0], written(tmp_path, text, "fix.cpp"))
    assert output_of(path, isa=isa).startswith("45\n")
    assert "libstdc++.so.6" in load(path).needed


def test_a_stripped_library_runs_the_destructors_of_a_fix_when_it_is_closed(tmp_path):
    path, _ = target(tmp_path, mode="shared")
    hook = load(path).symbols.named("hook")[0].value
    strip(path, "gnu")
    text = """#include <stdio.h>
    #include <stdlib.h>
    static void leave(void) { puts("left"); }
    int run(void) { return atexit(leave); }"""
    link(path, written(tmp_path, text), hook=hook)
    main = """#include <dlfcn.h>
    #include <stdio.h>
    int main(int count, char **arguments) {
        void *library = dlopen(arguments[count - 1], RTLD_NOW);
        ((int (*)(const char *))dlsym(library, "work"))("");
        return dlclose(library) || puts("closed") < 0;
    }"""
    assert check(build_text(tmp_path, main, name="opener"), path).split("\n")[1:] == ["left", "closed", ""]


def test_a_file_without_versions_gets_the_default_ones(tmp_path):
    text = "static int idle(void) { return 1; } int (*volatile hook)(void) = idle; int work(void) { return hook(); }"
    flags = "-shared", "-fPIC", "-nostdlib", "-Wl,--build-id,--no-as-needed", "-lc"
    path = build_text(tmp_path, text, *flags, name="lib.so")
    program = build_text(tmp_path, "int work(void); int main(void) { return work(); }", path)
    assert "VERNEED" not in check("readelf", "-d", path)
    fix = written(tmp_path, '#include <stdlib.h>\nint run(void) { return !realpath("/", 0); }')
    link(path, fix, hook="hook")
    assert output_of(program) == ""


def test_a_musl_program_imports_from_musl(tmp_path):
    need("musl-gcc")
    run_compiler("musl-gcc", "-O1", SOURCES / "target.c", "-o", tmp_path / "target")
    link(tmp_path / "target", SOURCES / "plain_fix.c")
    assert output_of(tmp_path / "target") == PLAIN


def with_bti(folder):
    """Build a program whose indirect branches qemu checks, and whose status is what its hook returns."""
    text = """void _exit(int);
    __attribute__((used, target("branch-protection=none"))) static int twice(int value) { return 2 * value; }
    static int idle(void) { return 1; }
    int (*volatile hook)(void) = idle;
    void _start(void) { _exit(hook()); }"""
    return build_text(folder, text, "-mbranch-protection=standard", "-nostartfiles", "-Wl,-z,force-bti", isa="aarch64")


@pytest.mark.parametrize("form", ["source", "object without pads"])
def test_functions_without_landing_pads_are_called_through_pointers(tmp_path, form):
    text = """int twice(int), abs(int);
    int next(int value) { return value + 1; }
    int (*volatile steps[])(int) = {twice, abs, next};
    int run(void) { return 1 + steps[2](steps[1](steps[0](-20))); }"""
    fix = written(tmp_path, text)
    if form != "source":
        fix = build(tmp_path / "fix.o", fix, "-c", "-O2", "-fPIC", isa="aarch64")
    path = link(with_bti(tmp_path), fix)
    assert load(path).needs_landing_pads
    assert run(path, isa="aarch64").returncode == 42


@pytest.mark.parametrize(
    "text",
    [
        "static int one(void) { return 1; } int (*volatile kept)(void); void run(void) { kept = one; }",
        "int run(int at) { static void *const to[] = {&&a, &&b}; goto *to[at]; a: return 1; b: return 2; }",
        "#include <setjmp.h>\njmp_buf saved; int run(void) { return !setjmp(saved); }",
    ],
    ids=["static function", "label", "setjmp"],
)
@pytest.mark.parametrize("isa", ["x86_64", "aarch64"])
def test_an_object_that_branches_to_its_own_labels_must_have_landing_pads(tmp_path, isa, text):
    path = with_bti(tmp_path) if isa == "aarch64" else target(tmp_path, isa, "pie", "-fcf-protection", "-Wl,-z,ibt")[0]
    with pytest.raises(RefusedError, match=r"has no landing pads.* compile it with -(mbranch|fcf)-protection"):
        link(path, build_text(tmp_path, text, "-c", "-O2", "-fPIC", "-fcf-protection=none", name="fix.o", isa=isa))


@pytest.mark.parametrize("isa", ["x86_64", "i386", "aarch64", "thumb"])
def test_the_constructors_of_a_fix_stop_when_it_is_reverted_before_a_later_one(tmp_path, isa):
    path, _ = target(tmp_path, isa)
    original = path.read_bytes()
    for name, function, types, values in (
        ("first", "work", "const char *text", "text"),
        ("second", "unpatched", "void", ""),
    ):
        text = f"""#include <stdio.h>
        __attribute__((constructor)) static void start(void) {{ puts("+{name}"); }}
        __attribute__((destructor)) static void finish(void) {{ puts("-{name}"); }}
        int __real_{function}({types});
        int __wrap_{function}({types}) {{ return __real_{function}({values}); }}"""
        markpatch.patch(path, fixes=[written(tmp_path, text, f"{name}.c")], in_place=True)
    assert output_of(path, isa=isa) == "+first\n+second\nunpatched\n40 5 7 3 0\n-second\n-first\n"
    markpatch.revert("first", path, in_place=True)
    assert output_of(path, isa=isa) == "+second\nunpatched\n40 5 7 3 0\n-second\n"
    markpatch.revert("second", path, in_place=True)
    assert path.read_bytes() == original


def test_a_large_file_is_copied_and_scanned_ahead_and_a_refusal_leaves_nothing(tmp_path):
    ballast = written(tmp_path, '__asm__(".text; .fill 3 << 20, 1, 0xcc");', "ballast.c")
    path, _ = target(tmp_path, "x86_64", "pie", ballast)
    (results := tmp_path / "results").mkdir()
    fix = written(tmp_path, "int nowhere(void); int __wrap_work(const char *text) { return nowhere(); }")
    with pytest.raises(RefusedError, match="cannot link 'nowhere'"):
        markpatch.patch(path, fixes=[fix], output=results / "fixed")
    assert not list(results.iterdir())
    fix = written(tmp_path, 'int puts(const char *); int __wrap_work(const char *text) { return !puts("fixed"); }')
    result = capture(Path(sys.executable).with_name("markpatch"), "patch", path, "--with", fix, "-o", results / "fixed")
    assert (result.returncode, "patched in 1 place" in result.stderr) == (0, True)
    assert [output_of(each) for each in results.iterdir()] == ["fixed\n"]
    markpatch.revert("fix", results / "fixed", in_place=True)
    assert (results / "fixed").read_bytes() == path.read_bytes()


def test_gdb_names_the_functions_of_a_fix(tmp_path):
    need("gdb")
    text = """int twice(int);
    __attribute__((noinline)) static int helper(void) { return twice(1) + 1; }
    int run(void) { return helper() + 1; }"""
    path = link(target(tmp_path)[0], written(tmp_path, text))
    printed = check("gdb", "-nx", "-batch", "-ex", "break twice", "-ex", "run", "-ex", "bt", path)
    assert re.findall(r"^#\d.* in (\w+)", printed, re.MULTILINE) == ["twice", "helper", "run", "work", "main"]


@pytest.mark.parametrize("isa", ISAS)
def test_a_thread_is_cancelled_in_a_fix(tmp_path, isa):
    text = """#include <pthread.h>
    #include <stdio.h>
    #include <unistd.h>
    static void clean(void *text) { puts(text); }
    static void *wait_forever(void *unused) {
        pthread_cleanup_push(clean, "cleaned");
        pthread_cancel(pthread_self());
        pause();
        pthread_cleanup_pop(0);
        return unused;
    }
    int run(void) { pthread_t other; return pthread_create(&other, 0, wait_forever, 0) || pthread_join(other, 0); }"""
    fix = build_text(tmp_path, text, "-c", "-O2", "-fPIC", "-fexceptions", name="fix.o", isa=isa)
    assert output_of(link(target(tmp_path, isa)[0], fix), isa=isa).startswith("cleaned\n")
