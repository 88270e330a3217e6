"""Fixes are linked into files of every kind, and the results are run."""

import pytest
from support.extension import MODES, load, strip
from support.linking import link
from support.tools import FIXTURES, ISAS, build, build_text, capture, run

SOURCES = FIXTURES / "linking"
PLAIN = "two 0 0 12 1 8 12 5 2 1024 13\n42 6 8 4 1\nfinished\n"
IMPORTING = "/ 0 5.66 0 1 1 1 18\n40 5 7 3 {}\nleft\n"
THROWING = "+global\nfix caught own\nfix caught theirs\n+local\n-local\nmain caught passing 3\n-global\n"
# The program takes copies of the library's variables, and interposes its function.
MAIN = """
extern int shared_count;
int work(const char *);
int main(int count, char **arguments) { return work(arguments[count - 1]) + (shared_count < 40); }
"""


def target(folder, isa="x86_64", mode="pie", *flags, **options):
    """Build the target. Returns the file to patch, and the program to run."""
    source = SOURCES / "target.c"
    path = build(folder / "target", source, "-O1", "-Wl,--build-id", *MODES[mode], *flags, isa=isa, **options)
    if mode != "shared":
        return path, path
    return path, build_text(folder, MAIN, path, "-fno-pie", "-no-pie", name="main", isa=isa)


def fix_object(folder, name, *flags, **options):
    return build(folder / "fix.o", SOURCES / name, "-c", *flags, **options)


def output_of(program, isa="x86_64"):
    result = run(program, isa=isa)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize("mode", ["pie", "nopie", "shared", "static", "staticpie"])
@pytest.mark.parametrize("isa", ISAS)
def test_a_fix_uses_its_own_data_and_the_targets(tmp_path, isa, mode):
    if (isa, mode) in (("arm", "staticpie"), ("thumb", "staticpie")):
        pytest.skip("this toolchain makes no static PIE")
    path, program = target(tmp_path, isa, mode)
    link(path, fix_object(tmp_path, "plain_fix.c", "-O2", "-fPIC", isa=isa))
    assert output_of(program, isa) == PLAIN
    strip(path, "gnu", isa)
    assert output_of(program, isa) == PLAIN


@pytest.mark.parametrize("mode", ["pie", "nopie", "shared"])
@pytest.mark.parametrize("isa", ISAS)
def test_a_fix_imports_what_the_target_does_not(tmp_path, isa, mode):
    path, program = target(tmp_path, isa, mode)
    link(path, fix_object(tmp_path, "importing_fix.c", "-O2", "-fPIC", isa=isa))
    assert output_of(program, isa) in map(IMPORTING.format, (0, 22))
    assert load(path).needed[-1] == "libm.so.6"
    for tool in ("gnu", "llvm"):
        strip(path, tool, isa)
        assert output_of(program, isa) in map(IMPORTING.format, (0, 22))
        assert capture("readelf", "-W", "-d", "-r", "-V", "--dyn-syms", path).stderr == ""


@pytest.mark.parametrize("mode", ["pie", "static"])
@pytest.mark.parametrize("isa", ISAS)
def test_exceptions_are_thrown_and_caught_in_a_fix_and_pass_through_it(tmp_path, isa, mode):
    path = build(tmp_path / "target", SOURCES / "throwing_target.cpp", "-O1", *MODES[mode], isa=isa)
    link(path, fix_object(tmp_path, "throwing_fix.cpp", "-O2", "-fPIC", isa=isa))
    assert output_of(path, isa) == THROWING
