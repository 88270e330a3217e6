"""Go installs a seccomp filter where no hook sees it, so such a program is refused rather than killed by a hit."""

import pytest
from support.tools import FIXTURES, check, exhaustive, go_build
from support.tracing import program, run_traced, texts

import markpatch
from markpatch.analysis.seccomp_use import installs_filter
from markpatch.elf.opening import open_linked

WAYS = {
    "seccomp": "_, _, errno = syscall.Syscall(SECCOMP, setModeFilter, 0, filter)",
    "raw prctl": "_, _, errno = syscall.RawSyscall(syscall.SYS_PRCTL, setSeccomp, modeFilter, filter)",
    "wrapped prctl": "errno = prctl(setSeccomp, modeFilter, filter)",
    "none": "_ = filter",
}
SECCOMP = {"amd64": 317, "386": 354, "arm64": 277, "arm": 383}
HIT_IN_C = """package main
// #include <sys/sdt.h>
// __attribute__((noinline)) void probe(void) { STAP_PROBE1(app, ev, 7); }
import "C"
func hit() { C.probe() }"""
NO_HIT = """package main
import ("os"; "os/exec")
func hit() { if len(os.Args) > 2 { exec.Command(os.Args[2]).Run() } }"""


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    directory = tmp_path_factory.mktemp("go")

    def build(way, hit, architecture="amd64", arm_version="7"):
        install = WAYS[way].replace("SECCOMP", str(SECCOMP[architecture]))
        (directory / "main.go").write_text((FIXTURES / "tracing/sandbox.go").read_text().replace("\tINSTALL", install))
        (directory / "hit.go").write_text(hit)
        target = {"GOARCH": architecture, "GOARM": arm_version}
        go_build("-ldflags=-s", "-o", "main", "main.go", "hit.go", cwd=directory, **target)
        return directory / "main"

    return build


@pytest.mark.exhaustive
def test_it_is_refused_unless_the_user_vouches_for_its_filter(build):
    path = build("seccomp", HIT_IN_C)
    check(path)
    with pytest.raises(markpatch.RefusedError, match=r"its Go code installs a seccomp filter.*--despite-seccomp"):
        run_traced("app:ev", path)
    events, trace = run_traced("app:ev", path, "early", despite_seccomp=True)
    assert (trace.status, texts(events)) == (0, ["7", "7"])


@pytest.mark.exhaustive
def test_one_with_nothing_to_hit_is_not_refused(build, tmp_path):
    child = program(tmp_path, "int main(void) { return 0; }")
    assert run_traced("app:ev", build("seccomp", NO_HIT), "early", child)[1].status == 0


@pytest.mark.exhaustive
def test_one_with_nothing_to_hit_gets_no_hook_that_its_filter_could_kill(build):
    hit = 'package main\n// #include <dlfcn.h>\nimport "C"\nfunc hit() { C.dlopen(C.CString("libm.so.6"), C.RTLD_NOW) }'
    assert run_traced("app:ev", build("seccomp", hit))[1].status == 0


@pytest.mark.exhaustive
def test_a_number_that_is_loaded_from_among_the_code_is_found(build):
    assert installs_filter(open_linked(str(build("seccomp", NO_HIT, "arm", arm_version="6")))[0])


@pytest.mark.parametrize("architecture", ["amd64", *map(exhaustive, ["386", "arm64", "arm"])])
def test_each_way_to_install_one_is_found_without_symbols(build, architecture):
    found = {way: installs_filter(open_linked(str(build(way, NO_HIT, architecture)))[0]) for way in WAYS}
    assert found == {way: way != "none" for way in WAYS}
