"""A file that `enable --load` has changed still starts, from any directory, or `enable` refuses."""

import os
import shutil
import sys

import pytest
from support.processes import Target
from support.tools import ISAS, build_text, capture, cli, exhaustive, need_root, run
from support.tracing import program

import markpatch

SHARED = "-shared", "-fPIC", "-Wl,--no-as-needed"
MAIN = '#include <markpatch.h>\nint main(void) { MARK(ev, "x"); }'
PROBES = """/* Built as the manual says, without linking the runtime. */
#include <stdio.h>
#include <markpatch/runtime.h>
static void hit(void *data, const char *name, const char *format, va_list args) {
    (void)format, (void)args;
    fprintf(stderr, "%s%s\\n", (char *)data, name);
}
__attribute__((constructor)) static void start(void) { mark_attach("ev", NULL, hit, "probed "); }
"""


@pytest.fixture(autouse=True)
def _in_own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def probes(directory, *flags, text="", name="probes.so", **options):
    directory.mkdir(exist_ok=True)
    return build_text(directory, PROBES + text, *SHARED, *flags, name=name, **options)


def assert_probed(path, isa="x86_64"):
    result = run(path, isa=isa, cwd="/", env={"PATH": os.defpath})
    assert (result.returncode, result.stderr) == (0, "probed ev\n")


def assert_refused(why, path, library, output="result"):
    before = sorted(path.parent.rglob("*"))
    result = cli("enable", path, "--load", library, "-o", output)
    assert (result.status, why in result.err, sorted(path.parent.rglob("*"))) == (2, True, before), result


@pytest.mark.parametrize("isa", [exhaustive(isa) if isa in ("arm", "i386") else isa for isa in ISAS])
def test_a_library_that_does_not_link_the_runtime(isa, tmp_path):
    path, library = build_text(tmp_path, MAIN, isa=isa), probes(tmp_path / "lib", isa=isa)
    markpatch.enable(path, load="lib/probes.so", dry_run=True)
    assert not (tmp_path / "lib/libmarkpatch.so").exists()
    outcome = markpatch.enable(path, load="lib/probes.so", in_place=True)
    assert list(outcome.libraries) == [str(library), str(tmp_path / "lib/libmarkpatch.so")]
    assert_probed(path, isa)
    assert not markpatch.enable(path, load="lib/probes.so", in_place=True).edits


def test_a_musl_program(tmp_path):
    path = program(tmp_path, 'int main(void) { MARK(ev, "x"); }', kind="musl")
    markpatch.enable(path, load=program(tmp_path, PROBES, *SHARED, kind="musl", name="probes.so"), in_place=True)
    assert_probed(path)


def test_a_library_beside_the_program_moves_with_it(tmp_path):
    path = build_text(tmp_path, MAIN)
    assert_refused("would not find", path, "$ORIGIN/probes.so")
    probes(tmp_path / "first")
    markpatch.enable(path, load="$ORIGIN/probes.so", output="first/program")
    os.rename("first", "second")
    assert_probed(tmp_path / "second/program")


def test_a_library_that_links_the_runtime_with_no_rpath(tmp_path):
    path = build_text(tmp_path, MAIN)
    runtime = markpatch.prepare_run([path]).environment["LD_PRELOAD"]
    markpatch.enable(path, load=probes(tmp_path, runtime), in_place=True)
    assert_probed(path)


def test_a_library_can_be_made_to_load_one(tmp_path):
    marked = build_text(tmp_path, MAIN.replace("int main", "void work"), *SHARED, name="libwork.so")
    path = build_text(tmp_path, "void work(void); int main(void) { work(); }", str(marked))
    markpatch.enable(marked, load=probes(tmp_path), in_place=True)
    assert_probed(path)


def test_what_would_stop_the_program_is_refused(tmp_path, monkeypatch):
    path = build_text(tmp_path, MAIN)
    (tmp_path / "versions").write_text("NEW { helper; };")
    flags = *SHARED, "-Wl,-soname,libhelper.so", "-Wl,--version-script=versions"
    helper = build_text(tmp_path, "void helper(void) {}", *flags, name="libhelper.so")
    calling = "void helper(void); void call(void) { helper(); }"
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert_refused("would not find", path, "libabsent.so")
    assert_refused("nothing defines its symbol 'helper'", path, probes(tmp_path, text=calling))
    assert_refused("needs libhelper.so", path, probes(tmp_path, str(helper), text=calling))
    assert_refused("needs libhelper.so", path, probes(tmp_path, str(helper), "-Wl,-rpath,.", text=calling))
    assert_refused("-fsanitize=address", path, probes(tmp_path, "-fsanitize=address"))
    library = probes(tmp_path, str(helper), "-Wl,-rpath,$ORIGIN", text=calling)
    assert_refused("is a library that the result would load", path, library, output=library)
    assert_refused("is where the runtime must go", path, library, output="libmarkpatch.so")
    assert cli("enable", path, "absent", "--load", library, "-o", "result").status == 2
    assert not os.path.exists("libmarkpatch.so")
    markpatch.enable(path, load=library, output="result")
    assert_probed(tmp_path / "result")
    (tmp_path / "versions").write_text("OLD { helper; };")
    build_text(tmp_path, "void helper(void) {}", *flags, name="libhelper.so")
    assert_refused("needs version NEW of libhelper.so", path, library)
    path.chmod(0o4755)
    assert_refused("rejects $ORIGIN", path, "$ORIGIN/probes.so")


def test_a_runtime_that_is_there_already_must_be_sound(tmp_path):
    need_root("for giving a file away")
    path, library = build_text(tmp_path, MAIN), probes(tmp_path)
    build_text(tmp_path, "int other;", *SHARED, name="libmarkpatch.so")
    assert_refused("nothing defines its symbol 'mark_attach'", path, library)
    os.chown("libmarkpatch.so", 4242, 4242)
    assert_refused("is another user's", path, library)


def test_under_run_one_of_the_two_runtimes_does_the_work(tmp_path):
    path = program(tmp_path, 'int main(void) { ANSWER(MARK(ev, "x")) }')
    markpatch.enable(path, load=probes(tmp_path), in_place=True)
    second = shutil.copy("probes.so", tmp_path / "second.so")
    with Target(sys.executable, "-m", "markpatch", "run", "--load", second, "--", path, user=None) as target:
        assert target.ask()[1] == 2 * ["probed ev"]
        assert markpatch.unload(target.pid, second) == ()
        assert (target.ask()[1], len(os.listdir(f"/proc/{target.pid}/task"))) == (["probed ev"], 2)
    launch = markpatch.prepare_run([path], load=[second], control=True)
    assert capture(path, env=launch.environment, input="\n").stderr == 2 * "probed ev\n"
