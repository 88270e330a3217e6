"""What users built, patched and saved with the released markpatch works with today's."""

import json
import os
import shutil
import sys

import pytest
from support import server as expected
from support import tracing
from support.auditing import complaints, rules
from support.confined import WITHOUT_PTRACE
from support.loaders import OUTPUT, loader_program
from support.processes import Target
from support.tools import FIXTURES, ISAS, build, build_text, capture, markers, run, switched_on

import markpatch

LAYOUTS = {"nop": "-DNOP", "slot": "-DMARK_SLOTS"}
SOURCES = FIXTURES / "server.c", FIXTURES / "store.c"
TOOL = sys.executable, "-m", "markpatch"
each_layout = pytest.mark.parametrize("layout", LAYOUTS)

PLUGIN = '#include <markpatch.h>\nvoid work(void) { MARK(hit, "%d", 2); }'
ATTACHER = r"""#include <dlfcn.h>
#include <markpatch.h>
#include <markpatch/runtime.h>
#include <stdio.h>
static void show(void *, const char *, const char *format, va_list args) { vprintf(format, args); }
int main(int, char **words) {
    printf("%d site: ", mark_attach("hit", "%d", show, 0));
    MARK(hit, "%d", 1);
    ((void (*)(void))dlsym(dlopen(words[1], RTLD_NOW), "work"))();
    return mark_detach("hit", show, 0);
}"""


def hits_of(program, isa="x86_64"):
    result = run(program, isa=isa)
    assert (result.returncode, result.stdout) == (0, expected.OUTPUT)
    return result.stderr.splitlines()


def traced(pattern, *command):
    result = capture(*TOOL, "trace", "-e", pattern, "--json", "--", *command)
    events = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    return [f"{event['marker']}: {event['text']}" for event in events]


@each_layout
@pytest.mark.parametrize("isa", ISAS)
def test_its_programs_are_listed_audited_and_switched(release, isa, layout, tmp_path):
    program = build(tmp_path / "server", *SOURCES, "-O2", LAYOUTS[layout], isa=isa, include=release.include)
    assert {name: marker.layout for name, marker in markers(program).items()} == dict.fromkeys(expected.NAMES, layout)
    assert complaints(program) == []
    assert hits_of(switched_on(program), isa) == expected.HITS
    release.tool("enable", program, "*", "--probe", "log_probe", "-o", tmp_path / "patched")
    markpatch.disable(tmp_path / "patched", "*", in_place=True)
    assert (tmp_path / "patched").read_bytes() == program.read_bytes()


@each_layout
def test_its_programs_are_run_and_traced(release, layout, tmp_path):
    program = build(tmp_path / "server", *SOURCES, "-O2", "-s", LAYOUTS[layout], include=release.include)
    assert capture(*TOOL, "run", "-e", "*", "--", program).stderr.splitlines() == expected.HITS
    assert traced("*", program) == expected.HITS


@each_layout
@pytest.mark.parametrize("isa", ISAS)
def test_its_objects_link_with_todays_in_either_order(release, isa, layout, tmp_path):
    flags = "-c", "-O2", LAYOUTS[layout]
    old = build(tmp_path / "old.o", SOURCES[0], *flags, isa=isa, include=release.include)
    new = build(tmp_path / "new.o", SOURCES[1], *flags, isa=isa)
    for objects in ((old, new), (new, old)):
        program = build(tmp_path / "server", *objects, isa=isa)
        assert complaints(program) == []
        assert hits_of(switched_on(program), isa) == expected.HITS


@each_layout
@pytest.mark.parametrize("released", ["runtime", "header"])
def test_either_runtime_attaches_to_the_other_headers_markers(release, released, layout, tmp_path):
    runtime = release.runtime if released == "runtime" else markpatch.build_runtime(tmp_path / "runtime").parent
    include = release.include if released == "header" else None
    plugin = build_text(tmp_path, PLUGIN, "-shared", "-fPIC", LAYOUTS[layout], name="plugin.so", include=include)
    linking = f"-L{runtime}", "-lmarkpatch", f"-Wl,-rpath={runtime}"
    result = run(build_text(tmp_path, ATTACHER, LAYOUTS[layout], *linking, include=include), plugin)
    assert (result.returncode, result.stdout) == (0, "1 site: 12")


def test_a_process_with_its_runtime_is_switched(release, tmp_path):
    program = build(tmp_path / "server", FIXTURES / "live/server.c", include=release.include)
    environment = os.environ | {"LD_PRELOAD": str(release.runtime / "libmarkpatch.so"), "MARKPATCH_CONTROL": "1"}
    with Target(program, user=None, env=environment) as target:
        markpatch.enable_process(target.pid, "req_done")
        assert target.ask()[1] == ["req_done: 2 0"]


@pytest.mark.parametrize("has_ptrace", [True, False])
def test_tracing_markers_beside_its_runtime_is_refused_with_the_way_out(release, has_ptrace, tmp_path):
    linking = "-Wl,--no-as-needed", f"-L{release.runtime}", "-lmarkpatch", f"-Wl,-rpath={release.runtime}"
    program = build(tmp_path / "server", FIXTURES / "live/server.c", *linking, include=release.include)
    tool = TOOL if has_ptrace else (tracing.program(tmp_path, WITHOUT_PTRACE, name="wrapper"), *TOOL)
    with Target(program, user=None, env=os.environ | {"MARKPATCH_CONTROL": "1"}) as target:
        code = tracing.code_of(target.pid)
        for subject in ("--pid", target.pid), ("--", program):
            result = capture(*tool, "trace", "-e", "req_done", *subject, input="")
            assert (result.returncode, result.stdout) == (2, "")
            assert "runtime of markpatch's first release" in result.stderr
            assert "`markpatch runtime`" in result.stderr
        assert (tracing.code_of(target.pid) == code, tracing.has_buffers(target.pid)) == (True, False)
    markpatch.build_runtime(tmp_path / "new")
    with (
        Target(program, user=None, env=os.environ | {"LD_PRELOAD": str(tmp_path / "new/libmarkpatch.so")}) as target,
        markpatch.trace("req_done", pid=target.pid, count=1) as trace,
    ):
        target.ask()
        assert [event.args for event in trace] == [(2, 0)]


@pytest.mark.parametrize("isa", ["x86_64", "aarch64"])
def test_its_patched_usdt_file_is_switched_and_patched_further(release, isa, tmp_path):
    program = build(tmp_path / "forms", FIXTURES / "usdt/forms.c", "-O1", isa=isa)
    release.tool("enable", program, "app:guarded", "app:floats", "--in-place")
    floats, guarded = "app:floats: 1.5 1.5 0.100000001", "app:guarded: "
    assert (markers(program)["app:floats"].format, rules(program)) == ("%.17g %.17g %.9g", ["left-enabled"])
    markpatch.disable(program, "*", in_place=True)
    result = run(program, isa=isa)
    assert (result.stdout, result.stderr) == ("errno kept=1 semaphore=0\n", "")
    if isa == "x86_64":
        assert traced("app:floats", program) == [floats]
    result = run(switched_on(program, "app:guarded", "app:floats", "app:memory"), isa=isa)
    assert result.stdout == "errno kept=1 semaphore=1\n"
    assert result.stderr.splitlines() == ["app:memory: -7 10 -20 30 60 -20", floats, guarded]


@pytest.mark.parametrize("isa", ["aarch64", "arm", "thumb"])
def test_its_fenced_file_is_ordered_and_can_be_fenced_further(release, isa, tmp_path):
    (program,) = loader_program(tmp_path, "pie", "-O2", isa=isa)
    release.tool("fence", program, "--in-place")
    assert [rule for rule in rules(program) if rule != "label-adrift"] == []
    assert markpatch.fence(program, dry_run=True).edits == ()
    symbols = (line.split() for line in capture("nm", program).stdout.splitlines())
    main = next(int(symbol[0], 16) for symbol in symbols if symbol[-1] == "main")
    assert markpatch.fence(program, before=main, in_place=True).edits
    assert run(program, isa=isa).stdout == OUTPUT


def test_its_switched_2006_file_is_restored(release, classic, tmp_path):
    patched = shutil.copy(classic, tmp_path / "patched")
    release.tool("enable", patched, "*", "--probe", "log_probe", "--in-place")
    markpatch.disable(patched, "*", in_place=True)
    assert patched.read_bytes() == classic.read_bytes()


def test_its_manifest_is_compared_with_todays_build(release, tmp_path):
    old = build(tmp_path / "old", *SOURCES, "-O2", "-g", include=release.include)
    saved = tmp_path / "markers.json"
    saved.write_text(release.tool("list", "--json", old))
    assert markpatch.diff(saved, build(tmp_path / "new", *SOURCES, "-O2", "-g")) == []
    changes = markpatch.diff(saved, build(tmp_path / "store.o", SOURCES[1], "-c", "-O2", "-g"))
    assert {change.marker for change in changes if change.change == "removed"} == set(expected.NAMES) - {"store_scan"}


def test_its_json_keeps_every_key_and_value(release, server):
    def kept(old, new):
        if isinstance(old, dict):
            return all(key in new and kept(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return len(old) == len(new) and all(map(kept, old, new))
        return old == new

    for verb in ("list", "audit"):
        old = json.loads(release.tool(verb, "--json", server))
        assert kept(old, json.loads(capture(*TOOL, verb, "--json", server).stdout))
