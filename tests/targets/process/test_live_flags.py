"""Flags in running processes: `enable --pid`, `run -e`, and the traces and patches that must leave them alone."""

import os
import subprocess
from pathlib import Path

import pytest
from support.flags import ALL_SITES, build_library, build_service, flag_states, under_run
from support.processes import SharedList
from support.release import unpack_release
from support.service import Service
from support.tools import build_text, cli, exhaustive
from support.tracing import code_of, finish

import markpatch
from markpatch.targets.process.modules import Process
from markpatch.targets.process.target import ProcessTarget

LAYOUTS = ["-UMARK_SLOTS", "-DMARK_SLOTS"]
CALLS = {"first": (5, 16), "later": (30, 75), "tail": (10, 15)}  # what each gives for 5, with the flag off and on


def switch(service, is_on, **options):
    return (markpatch.enable_process if is_on else markpatch.disable_process)(service.pid, "fast", **options)


@pytest.mark.parametrize(
    ("isa", "layout", "has_runtime", "switches"),
    [
        ("x86_64", "-UMARK_SLOTS", False, 20),
        ("x86_64", "-DMARK_SLOTS", True, 20),
        ("i386", "-UMARK_SLOTS", False, 20),
        exhaustive("x86_64", "-UMARK_SLOTS", False, 1000),
    ],
)
def test_no_thread_sees_a_flag_half_switched(tmp_path, isa, layout, has_runtime, switches):
    program = build_service(tmp_path, layout, isa=isa)
    with under_run(program) if has_runtime else Service(program) as service:
        before = code_of(service.pid)
        assert service("threads", 3) == 0
        for count in range(1, switches + 1):
            service("step")
            assert switch(service, count % 2).changed == ("fast",)
            assert (service("step"), service()) == (0, ALL_SITES * (count % 2))
        assert service("step") == 0
        assert code_of(service.pid) == before


def test_every_thread_is_stopped_while_the_sites_are_written(tmp_path, monkeypatch):
    """A marker's sites, of one byte each, would be written as the threads run. That seldom shows on a busy machine."""
    states, write_all = SharedList(tmp_path), Process.write_all

    def note_states_and_write(process, pending):
        threads = Path(f"/proc/{process.pid}/task").glob("*/stat")
        states.append([thread.read_text().rpartition(")")[2].split()[0] for thread in threads])
        write_all(process, pending)

    with Service(build_service(tmp_path)) as service:
        service("threads", 2)
        monkeypatch.setattr(Process, "write_all", note_states_and_write)
        switch(service, True)
        assert (list(states), service()) == ([["t"] * 3], ALL_SITES)


def test_a_library_that_is_opened_while_the_switch_is_planned_is_switched_too(tmp_path, monkeypatch):
    plugin, commit = build_library(tmp_path / "libplugin.so"), ProcessTarget.commit
    with Service(build_service(tmp_path)) as service:

        def open_and_commit(target, patches):
            service("open", plugin)
            return commit(target, patches)

        monkeypatch.setattr(ProcessTarget, "commit", open_and_commit)
        switch(service, True)
        assert flag_states(service.pid) == ["on"] * 3


def test_children_and_wildcards(tmp_path):
    with Service(build_service(tmp_path)) as service:
        child = service.start("fork")
        result = cli("enable", "--pid", service.pid, "--children", "*")
        assert (result.status, "'*' leaves the flag 'fast' alone" in result.err) == (0, True)
        assert flag_states(service.pid) + flag_states(child) == ["off"] * 4
        assert cli("enable", "--pid", service.pid, "--children", "fa*").status == 2
        assert "switched on 1 flag with" in cli("enable", "--pid", service.pid, "--children", "fast").err
        assert cli("disable", "--pid", service.pid, "--children", "*").status == 0
        assert flag_states(service.pid) + flag_states(child) == ["on"] * 4
        switch(service, False)
        assert flag_states(service.pid) + flag_states(child) == ["off", "off", "on", "on"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_run_switches_a_flag_before_any_constructor_and_later_libraries_follow(tmp_path, layout):
    plugins = [build_library(tmp_path / f"libplugin{number}.so", layout) for number in range(3)]
    with under_run(build_service(tmp_path, layout), "fast") as service:
        assert (service(), service("loaded"), service("open", plugins[0])) == (ALL_SITES, 1, 11)
        switch(service, False)
        assert (service(), service("open", plugins[1])) == (0, 0)
        switch(service, True)
        assert (service(), service("open", plugins[2])) == (ALL_SITES, 11)
        assert flag_states(service.pid) == ["on"] * 5


def test_run_with_a_wildcard_leaves_flags_alone(tmp_path):
    program, plugin = build_service(tmp_path), build_library(tmp_path / "libplugin.so")
    assert "'*' leaves the flag 'fast' alone" in markpatch.prepare_run([program], enable=["*"]).notices[0]
    with under_run(program, "*") as service:
        assert service.ask() == ("0", ["asked: "])
        assert service("open", plugin) == 0


def test_probes_do_not_switch_a_flag(tmp_path):
    text = """#include <markpatch/runtime.h>
    static void probe(void *data, const char *name, const char *format, va_list args) {}
    int at_load(void) { return mark_attach("fast", 0, probe, 0); }
    int in_library(void) { return 0; }
    """
    library = build_text(tmp_path, text, "-shared", "-fPIC", "-Wno-unused-parameter", name="libprobe.so")
    with under_run(build_service(tmp_path)) as service:
        assert (service("open", library), service()) == (0, 0)  # The probe has no site.


@pytest.mark.parametrize("is_on", [False, True])
def test_a_trace_of_everything_leaves_flags_alone(tmp_path, is_on):
    with Service(build_service(tmp_path)) as service:
        switch(service, is_on)
        with markpatch.trace("*", pid=service.pid) as trace:
            assert service() == ALL_SITES * is_on
            assert [event.marker for event in finish(trace)] == ["asked"]
        assert service() == ALL_SITES * is_on


@pytest.mark.parametrize("verb", ["trace", "stat", "record"])
def test_naming_a_flag_in_a_trace_is_an_error(tmp_path, verb):
    program = build_service(tmp_path)
    with Service(program) as service:
        for target in (["--pid", service.pid], ["--", program]):
            result = cli(verb, "-e", "asked", "-e", "fast", *["-o", tmp_path / "out"] * (verb == "record"), *target)
            assert (result.status, "'fast' is a flag, which changes what the program does" in result.err) == (2, True)
        assert service() == 0


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("isa", ["x86_64", "i386"])
@pytest.mark.parametrize("starts_on", [False, True])
def test_a_traced_function_is_switched_meanwhile(tmp_path, layout, isa, starts_on):
    with Service(build_service(tmp_path, layout, isa=isa)) as service:
        switch(service, starts_on)
        states, expected = [starts_on, not starts_on, starts_on, not starts_on], []
        with markpatch.trace(functions=list(CALLS), pid=service.pid) as trace:
            for is_on in states:
                switch(service, is_on)
                assert {name: service(name, 5) for name in CALLS} == {name: CALLS[name][is_on] for name in CALLS}
                expected += [f"{name}:{end}" for name in CALLS for end in ("entry", "return")]
            assert [event.marker for event in finish(trace)] == expected
        assert {name: service(name, 5) for name in CALLS} == {name: CALLS[name][states[-1]] for name in CALLS}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("starts_on", [False, True])
def test_a_wrapped_function_is_switched_meanwhile(tmp_path, layout, starts_on):
    (fix := tmp_path / "fix.c").write_text(wrappers(CALLS))
    with Service(build_service(tmp_path, layout)) as service:
        switch(service, starts_on)
        service.patch(fixes=[fix])
        for is_on in (starts_on, not starts_on, starts_on, not starts_on):
            switch(service, is_on)
            assert {name: service(name, 5) - 1000 for name in CALLS} == {name: CALLS[name][is_on] for name in CALLS}
        service.revert("fix")
        for is_on in (not starts_on, starts_on):
            switch(service, is_on)
            assert {name: service(name, 5) for name in CALLS} == {name: CALLS[name][is_on] for name in CALLS}


def wrappers(names):
    return "".join(f"int __real_{f}(int); int __wrap_{f}(int n) {{ return __real_{f}(n) + 1000; }}\n" for f in names)


@pytest.mark.parametrize("commit", ["25f354f", "a5ea142"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_earlier_release_switches_the_markers_and_no_flag(tmp_path, commit, layout):
    release, program = unpack_release(commit), build_service(tmp_path, layout)
    assert "fast" not in release.tool("list", program)
    release.tool("enable", program, "*", "-o", tmp_path / "copy")
    preloaded = {"LD_PRELOAD": str(release.runtime / "libmarkpatch.so"), "MARKPATCH_CONTROL": "1"}
    for path, settings in ((tmp_path / "copy", {}), (program, preloaded | {"MARKPATCH_ENABLE": "*\nfast"})):
        result = subprocess.run([path], input="\n", capture_output=True, text=True, env=os.environ | settings)
        assert (result.stdout, result.stderr) == ("0\n", "asked: \n")
