"""The header, the fixtures and our own C build without warnings under gcc 16 and clang 23. See compilers.sh."""

from pathlib import Path

import pytest
from support.auditing import complaints
from support.header import UNWINDING, check_once
from support.module_code import LEAVE_OUT
from support.tools import FIXTURES, ROOT, STRICT, check, need, run, switched_on, with_sdt

import markpatch
from markpatch.arch import architecture_of_host, capstone_library
from markpatch.native import blocks as agent
from markpatch.native.compiler import Compiler

pytestmark = pytest.mark.exhaustive

BIN = ROOT / "build/compilers/bin"
# Both use this system's C library, not the old one that they come with.
SYSTEM_FLAGS = {
    "gcc": ["--sysroot=/", "-idirafter", "/usr/include/x86_64-linux-gnu", "-B/usr/lib/x86_64-linux-gnu"],
    "clang": ["--no-default-config", "--sysroot=/", "--gcc-toolchain=/usr"],
}
# The first need a kernel's headers, and the last is for 32-bit Arm.
NOT_FOR_THE_HOST = {*(FIXTURES / "kernel").rglob("*.c"), FIXTURES / "usdt/live32.c"}
each_compiler = pytest.mark.parametrize("cc", SYSTEM_FLAGS)


def recent(cc, cxx=False):
    program = str(BIN / ({"gcc": "g++", "clang": "clang++"}[cc] if cxx else cc))
    need(program)
    return [program, *SYSTEM_FLAGS[cc], *STRICT, *markpatch.cflags(), f"-I{FIXTURES}"]


def built(cc, directory, text, suffix, *flags):
    source = directory / f"program{suffix}"
    source.write_text(text)
    check(*recent(cc, suffix == ".cpp"), *flags, source, "-o", directory / "program")
    return directory / "program"


@each_compiler
@pytest.mark.parametrize("folder", ["fixtures", "c_src"])
def test_every_source_compiles(cc, folder, tmp_path):
    sources = {path for pattern in ("*.c", "*.cpp") for path in (ROOT / folder).rglob(pattern)} - NOT_FOR_THE_HOST
    flags = "-O2", "-S", "-o", tmp_path / "output", *with_sdt(tmp_path), *capstone_library.header_flags()
    flags += LEAVE_OUT if folder == "fixtures" else ()  # The tests below compile all of the header.
    assert len(sources) > 20
    for source in sorted(sources):
        # The index and the runtime each have an internal.h.
        library = "index" if source.is_relative_to(ROOT / folder / "index") else "runtime"
        check(*recent(cc, source.suffix == ".cpp"), *flags, f"-I{ROOT}/c_src/{library}", source)


@each_compiler
@pytest.mark.parametrize("name", agent.BLOCKS)
def test_the_added_code_links(cc, name, tmp_path):
    program, *flags = recent(cc)
    agent.compile_block(name, architecture_of_host(), Compiler((program,), tuple(flags)), tmp_path / name)
    assert b"markpatch_enter" in Path(tmp_path / name).read_bytes()


@each_compiler
@pytest.mark.parametrize(
    ("suffix", "flags"),
    [
        (".c", "-O2 -std=c99"),
        (".c", "-O0 -std=c23 -DMARK_SLOTS"),
        (".cpp", "-O2 -std=c++11"),
        (".cpp", "-O2 -std=c++26"),
    ],
)
def test_every_form_is_evaluated_once(cc, suffix, flags, tmp_path):
    text = (FIXTURES / "header/once.c").read_text()
    check_once(built(cc, tmp_path, text, suffix, "-pedantic", "-Wno-vla", *flags.split()))


@each_compiler
@pytest.mark.parametrize("suffix", [".c", ".cpp"])
@pytest.mark.parametrize("define", ["-DNOP", "-DMARK_USDT"])
def test_arguments_and_scopes(cc, suffix, define, tmp_path):
    flags = "-O2", "-pedantic", define
    result = run(switched_on(built(cc, tmp_path, (FIXTURES / "header/arguments.c").read_text(), suffix, *flags), "m"))
    assert result.stderr == result.stdout != ""
    program = built(cc, tmp_path, (FIXTURES / "header/scopes.c").read_text(), suffix, *flags)
    assert (run(program).stdout, complaints(program)) == ("0\n", [])


@each_compiler
def test_a_cancellation_in_a_probe_runs_the_destructors(cc, tmp_path):
    program = built(cc, tmp_path, UNWINDING, ".cpp", "-O2", "-pthread")
    result = run(switched_on(program, probe="probe"), "cancel")
    assert (result.returncode, result.stdout) == (1, "cleaned\n")


@pytest.mark.parametrize(("attribute", "is_unseen"), [("", True), ('__attribute__((target("apxf")))', False)])
def test_under_gcc_a_function_with_apx_makes_plain_calls(attribute, is_unseen, tmp_path):
    text = f'#include <markpatch.h>\n{attribute} int f(int a, int b) {{ MARK(m, "%d %d", a, b); return a; }}'
    assembly = built("gcc", tmp_path, text, ".c", "-O2", "-S").read_text()
    assert ("jmp __markpatch1_thunk" in assembly) == is_unseen
