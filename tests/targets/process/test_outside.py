"""list, enable and disable --pid, by an unprivileged user, in a process with no runtime."""

import ctypes
import json
import os
import random
import signal
import time

import pytest
from support.processes import Target, build_target, fork_unprivileged, open_directory, unprivileged_cli
from support.schemas import validated
from support.tools import FIXTURES, build, capture, cli, lacking, need, need_root

import markpatch
from markpatch.targets.process.procfs import maps

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
WELL = "faults=0 interruptions=0 probed=0"
both_isas = pytest.mark.parametrize("isa", ["x86_64", "i386"])


@pytest.fixture
def directory():
    with open_directory() as path:
        yield path


def states(pid):
    status, out, _ = unprivileged_cli("list", "--json", "--pid", pid)
    assert status == 0
    found = [marker for file in validated("list", out)["files"] for marker in file["markers"]]
    return {marker["name"]: marker["state"] for marker in found if not marker["name"].startswith(("libc:", "rtld:"))}


def switch(verb, pid, *arguments):
    status, _, err = unprivileged_cli(verb, "--pid", pid, *arguments)
    assert status == 0, err


@pytest.mark.parametrize("flags", ["-s", "-s -DMARK_SLOTS"])
@both_isas
def test_a_stripped_process_whose_files_are_gone(isa, flags, directory):
    program = build_target(directory, *flags.split(), isa=isa)
    with Target(program) as target:
        program.unlink()
        (directory / "libplugin.so").unlink()
        (directory / "libplugin.so").write_text("replaced")
        assert states(target.pid) == dict.fromkeys(["asked", "spin_first", "spin_second", "plugin_hit"], "off")
        switch("enable", target.pid, "asked", "plugin_*")
        assert target.ask() == (WELL, ["asked: 1", "plugin_hit: 1"])
        switch("enable", target.pid, "asked", "--inline")
        assert target.ask() == (WELL, ["inline %d 2", "plugin_hit: 2"])
        assert (states(target.pid)["asked"], states(target.pid)["plugin_hit"]) == ("inline", "call")
        switch("disable", target.pid, "*")
        assert target.ask() == (WELL, [])


@pytest.mark.parametrize("layout", ["-DNOP", "-DCLASSIC=1"])
@both_isas
def test_the_executables_probe_in_a_library(isa, layout, directory):
    with Target(build_target(directory, layout, isa=isa)) as target:
        switch("enable", target.pid, "plugin_hit", "--probe", "count_probe")
        assert target.ask() == ("faults=0 interruptions=0 probed=1", [])
        switch("disable", target.pid, "plugin_hit")
        assert states(target.pid)["plugin_hit"] == "off"


@pytest.mark.parametrize("layout", ["-DNOP", "-DMARK_SLOTS"])
@both_isas
def test_the_tool_may_be_killed_at_any_moment(isa, layout, directory):
    # The library's pointer to a probe of the executable's changes in several bytes, so the threads must be stopped.
    patterns = ["spin_*", "plugin_hit"]

    def toggle():
        while True:
            markpatch.enable_process(target.pid, *patterns, probe="count_probe")
            markpatch.disable_process(target.pid, *patterns)

    chance = random.Random(5)
    with Target(build_target(directory, layout, isa=isa)) as target:
        caught_tracing = 0
        for _ in range(25):
            child, pipe = fork_unprivileged(toggle)
            deadline = time.monotonic() + 2
            while not (tracing := maps.status_of(target.pid)["TracerPid"] != "0") and time.monotonic() < deadline:
                time.sleep(0.0002)
            time.sleep(chance.choice([0, 0, chance.random() * 0.001, chance.random() * 0.02]))
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            pipe.close()
            caught_tracing += tracing
            assert target.ask()[0].startswith("faults=0 ")
        assert caught_tracing
        switch("disable", target.pid, "*")
        assert set(states(target.pid).values()) == {"off"}


@both_isas
def test_signals_and_blocked_calls_are_undisturbed(isa, directory):
    with Target(build_target(directory, isa=isa)) as target:
        for _ in range(30):
            markpatch.enable_process(target.pid, "asked")
            markpatch.disable_process(target.pid, "asked")
        assert target.ask() == (WELL, [])


def test_a_stopped_process_stays_stopped(directory):
    with Target(build_target(directory)) as target:
        os.kill(target.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, target.pid, os.WSTOPPED)
        switch("enable", target.pid, "asked")
        deadline = time.monotonic() + 5
        while maps.status_of(target.pid)["State"][0] != "T" and time.monotonic() < deadline:
            pass
        assert maps.status_of(target.pid)["State"][0] == "T"
        os.kill(target.pid, signal.SIGCONT)
        assert target.ask()[1] == ["asked: 1"]


def test_another_mount_namespace(directory):
    need("unshare")
    if capture("unshare", "-rm", "true").returncode:
        lacking("a user namespace")
    build_target(directory, "-DCLASSIC=1")
    (directory / "private").mkdir()
    script = "mount -t tmpfs none private && cp target private/hidden && exec private/hidden"
    with Target("unshare", "-rm", "sh", "-c", script, cwd=directory, user=None) as target:
        assert cli("enable", "--pid", target.pid, "asked", "--inline").status == 0
        assert target.ask()[1] == ["inline %d 1"]
        assert json.loads(cli("list", "--json", "--pid", target.pid).out)["files"][0]["path"].endswith("private/hidden")


def test_another_users_process_is_refused(directory):
    need_root("to be two users")
    with Target(build_target(directory), user=None) as target:
        status, _, err = unprivileged_cli("enable", "--pid", target.pid, "asked")
        assert (status, "belongs to another user" in err) == (2, True)


def test_refusals_name_the_cause(directory, monkeypatch):
    program = build_target(directory)
    with Target(program, user=None) as target:
        assert "did you mean 'asked'" in cli("enable", "--pid", target.pid, "askde").err
        with monkeypatch.context() as patch:
            patch.setattr(maps, "yama_scope", lambda: 3)
            assert "ptrace_scope is 3" in str(maps.why_denied(target.pid))
        assert ctypes.CDLL(None).ptrace(0x4206, target.pid, None, None) == 0  # PTRACE_SEIZE
        status, _, err = cli("enable", "--pid", target.pid, "asked")
        assert (status, "another tracer" in err) == (2, True)
        assert target.ask()[1] == []
    assert "no such process" in cli("list", "--pid", target.pid).err


def test_the_tool_and_a_busy_runtime_never_undo_each_other(directory):
    runtime = markpatch.build_runtime(directory / "runtime").with_suffix(".a")
    for layout in ("-DNOP", "-DMARK_SLOTS"):
        program = build(directory / "attacher", FIXTURES / "outside/attacher.c", "-O2", layout, str(runtime))
        with Target(program) as target:
            for _ in range(40):
                markpatch.enable_process(target.pid, "shared", probe="tool_probe")
                assert target.ask()[0] == "lost=0 tool=1"
                markpatch.disable_process(target.pid, "shared")
                assert target.ask()[0] == "lost=0 tool=0"
