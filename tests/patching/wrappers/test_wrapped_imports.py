"""A wrapper of an import takes every use that the patched file makes of it, and no other file's."""

import os
import shutil
import subprocess

import pytest
from support.fixes import fix_object, fixed, output_of
from support.tools import ISAS, build_text, check, exhaustive, need

import markpatch

USES = r"""
#include <stdio.h>
#include <stdlib.h>
int (*volatile in_data)(const char *) = atoi;
__attribute__((noinline)) int by_tail(const char *text) { return atoi(text); }
int main(void)
{
    int (*volatile taken)(const char *) = atoi;
    printf("%d %d ", atoi("1"), atoi("2"));
    return printf("%d %d %d %d\n", by_tail("3"), in_data("4"), taken("5"), taken == in_data) < 0;
}
"""
PLAIN = "-O2", "-fno-builtin", "-D__NO_INLINE__"
ADDING = "int __real_atoi(const char *); int __wrap_atoi(const char *text) { return __real_atoi(text) + 10; }"
WRAPPED, UNWRAPPED = "11 12 13 14 15 1\n", "1 2 3 4 5 1\n"
ONLY_CALLS = r"""
#include <stdio.h>
#include <stdlib.h>
int main(void) { printf("%d ", atoi("1")); return printf("%d\n", atoi("2")) < 0; }
"""
LINKS = {
    "lazy": ["-Wl,-z,lazy"],
    "now": ["-Wl,-z,now"],
    "fixed": ["-fno-pie", "-no-pie"],
    "no-plt": ["-fno-plt"],
    "fixed-no-plt": ["-fno-pie", "-no-pie", "-fno-plt"],
}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("isa", ISAS)
def test_calls_and_pointers_lead_to_the_wrapper(isa, link, tmp_path):
    program = build_text(tmp_path, USES, *PLAIN, *LINKS[link], isa=isa)
    assert output_of(fixed(program, fix_object(tmp_path, ADDING, isa=isa)), isa=isa) == WRAPPED


@pytest.mark.parametrize("source", [ONLY_CALLS, USES], ids=["calls", "pointers"])
@pytest.mark.parametrize(
    ("isa", "ld", "flags"),
    [
        ("x86_64", "bfd", ["-fcf-protection", "-Wl,-z,ibtplt"]),
        ("x86_64", "lld", ["-Wl,-z,retpolineplt"]),
        ("x86_64", "mold", []),
        exhaustive("x86_64", "gold", []),
        exhaustive("i386", "lld", []),
        exhaustive("i386", "mold", []),
        exhaustive("aarch64", "lld", []),
        exhaustive("thumb", "lld", []),
    ],
)
def test_each_form_of_plt(isa, ld, flags, source, tmp_path):
    program = build_text(tmp_path, source, *PLAIN, *flags, isa=isa, ld=ld)
    output = output_of(fixed(program, fix_object(tmp_path, ADDING, isa=isa)), isa=isa)
    assert output == (WRAPPED if source is USES else "11 12\n")


@pytest.mark.parametrize("isa", ["x86_64", "i386"])
def test_a_relocation_is_put_back_in_a_table_that_a_later_patch_has_copied(isa, tmp_path):
    program = build_text(tmp_path, USES, *PLAIN, "-fno-plt", isa=isa)
    original = program.read_bytes()
    other = """
        int getpid(void), __real_by_tail(char *);
        int __wrap_by_tail(char *text) { return !getpid() + __real_by_tail(text); }
    """
    for name, text in (("first", ADDING), ("second", other)):
        markpatch.patch(program, fixes=[fix_object(tmp_path, text, name=name, isa=isa)], in_place=True)
    with pytest.raises(markpatch.RefusedError, match="the patch 'first'"):
        markpatch.patch(program, fixes=[tmp_path / "first.o"], name="again", in_place=True)
    assert output_of(program, isa=isa) == WRAPPED
    markpatch.revert("first", program, in_place=True)
    assert output_of(program, isa=isa) == UNWRAPPED
    markpatch.patch(program, fixes=[tmp_path / "first.o"], in_place=True)
    assert output_of(program, isa=isa) == WRAPPED
    for name in ("second", "first"):
        markpatch.revert(name, program, in_place=True)
    assert program.read_bytes() == original


VERSIONED = r"""
int old_answer(void) { return 1; }
int new_answer(void) { return 2; }
__asm__(".symver old_answer, answer@V1\n .symver new_answer, answer@@V2");
int exported(void) { return 5; }
int calls_exported(void) { return exported(); }
"""
OLD_CALLER = r"""
#include <stdio.h>
__asm__(".symver answer, answer@V1");
int answer(void), exported(void), calls_exported(void);
int main(void) { return printf("%d %d %d\n", answer(), exported(), calls_exported()) < 0; }
"""


def adding_ten(name):
    return f"int __real_{name}(void); int __wrap_{name}(void) {{ return __real_{name}() + 10; }}"


@pytest.fixture
def library(tmp_path):
    (tmp_path / "versions").write_text("V1 { global: *; }; V2 {} V1;")
    flags = "-O2", "-fPIC", "-shared", f"-Wl,--version-script={tmp_path / 'versions'}"
    return build_text(tmp_path, VERSIONED, *flags, name="libversioned.so")


def test_the_original_is_the_version_that_the_file_imports(library, tmp_path):
    fix = fix_object(tmp_path, adding_ten("answer") + adding_ten("exported"))
    assert output_of(fixed(build_text(tmp_path, OLD_CALLER, library), fix)) == "11 15 5\n"


def test_an_exported_function_is_wrapped_for_every_file(library, tmp_path):
    program = build_text(tmp_path, OLD_CALLER, library)
    markpatch.patch(library, fixes=[fix_object(tmp_path, adding_ten("exported"))], in_place=True)
    assert output_of(program) == "1 15 15\n"


def test_one_of_several_versions_must_be_chosen(library, tmp_path):
    program, fix = build_text(tmp_path, OLD_CALLER, library), fix_object(tmp_path, adding_ten("answer"))
    with pytest.raises(markpatch.RefusedError, match="2 functions or versions have that name; choose one with"):
        markpatch.patch(library, fixes=[fix], in_place=True)
    markpatch.patch(library, fixes=[fix], defines={"answer": "old_answer"}, in_place=True)
    assert output_of(program) == "11 5 5\n"


def test_a_plain_call_in_a_fix_goes_to_the_wrapper(tmp_path):
    other = "int atoi(const char *); int __wrap_by_tail(const char *text) { return 100 * atoi(text); }"
    output = fixed(build_text(tmp_path, USES, *PLAIN), fix_object(tmp_path, ADDING + other))
    assert output_of(output) == "11 12 1300 14 15 1\n"


def test_a_wrapper_in_a_copy_of_sqlite_changes_what_python_sees(tmp_path):
    library = "/usr/lib/x86_64-linux-gnu/libsqlite3.so.0"
    need(library, "/usr/bin/python3")
    source = tmp_path / "fix.c"
    source.write_text("""
        long long __real_sqlite3_column_int64(void *, int);
        long long __wrap_sqlite3_column_int64(void *row, int at) { return __real_sqlite3_column_int64(row, at) + 1; }
    """)
    markpatch.patch(shutil.copy(library, tmp_path), fixes=[source], in_place=True)
    script = "import sqlite3; print(sqlite3.connect(':memory:').execute('select 41').fetchone())"
    assert check("/usr/bin/python3", "-c", script, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}) == "(42,)\n"


RUNNING = r"""
#include <stdio.h>
#include <stdlib.h>
static int other(const char *text) { return -*text; }
int (*volatile in_data)(const char *) = atoi, (*volatile reassigned)(const char *) = atoi;
int main(void)
{
    reassigned = other;
    for (puts("ready"); !fflush(stdout) && getchar() == '\n';)
        printf("%d %d %d\n", atoi("1"), in_data("2"), reassigned("3"));
    return 0;
}
"""


@pytest.mark.parametrize("link", ["lazy", "no-plt", "fixed"])
def test_an_import_of_a_running_program(link, tmp_path):
    program, fix = build_text(tmp_path, RUNNING, *PLAIN, *LINKS[link]), fix_object(tmp_path, ADDING)
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def answer():
            print(file=process.stdin, flush=True)
            return process.stdout.readline()

        assert process.stdout.readline() == "ready\n"
        markpatch.patch(None, fixes=[fix], pid=process.pid)
        assert answer() == "11 12 -51\n"
        markpatch.revert("fix", pid=process.pid)
        assert answer() == "1 2 -51\n"


def test_the_first_plt_entry_after_a_fix_with_a_got_of_its_own(tmp_path):
    """On i386 zeros come before that entry, and the GOT's address is found by which one the most code computes."""
    text = '#include <stdio.h>\nint greet(void) { return puts("old"); }'
    library = build_text(tmp_path, text, "-shared", "-fPIC", name="libgreet.so", isa="i386")
    program = build_text(tmp_path, "int greet(void); int main(void) { return greet() < 0; }", library, isa="i386")
    first = "".join(f"int count{n}(void) {{ return calls += {n}; }}" for n in range(1, 20))
    first = f"int calls, __real_greet(void); int __wrap_greet(void) {{ return __real_greet(); }} {first}"
    second = "int __real_puts(const char *); int __wrap_puts(const char *text) { return __real_puts(text + 1); }"
    for name, source in ("first", first), ("second", second):
        markpatch.patch(library, fixes=[fix_object(tmp_path, source, name=name, isa="i386")], in_place=True)
    assert output_of(program, isa="i386") == "ld\n"
