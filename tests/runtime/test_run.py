"""markpatch run, and the cache of runtimes behind it."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.build_cache import CACHE
from support.tools import FIXTURES, build, build_text, capture, cli, switched_on

import markpatch
from markpatch.native.cache import cached, identity
from markpatch.native.compiler import parse_compiler

LIVE = FIXTURES / "live"
RUN = [sys.executable, "-m", "markpatch", "run"]
SHARED = ["-shared", "-fPIC"]
PLUGIN = '#include <markpatch.h>\n__attribute__((constructor)) void hello(void) { MARK(plugin_up, "%d", 7); }'


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    build(directory / "server", LIVE / "server.c")
    build(directory / "log.so", LIVE / "log.c", *SHARED)
    return directory


def served(program, *patterns, **options):
    launch = markpatch.prepare_run([program], enable=patterns, **options)
    result = capture(*launch.arguments, env=launch.environment, input="abc\n", timeout=20)
    assert (result.returncode, result.stdout) == (0, "3\n"), result.stderr
    return result.stderr.splitlines()


def refusal(*command, **options):
    with pytest.raises(markpatch.MarkpatchError) as caught:
        markpatch.prepare_run(command, **options)
    return str(caught.value)


@pytest.mark.parametrize("flags", [["-s"], ["-DMARK_SLOTS"]])
def test_matching_markers_print_once(tmp_path, flags):
    server = build(tmp_path / "server", LIVE / "server.c", "-O2", *flags)
    assert served(server) == []
    assert served(server, "*_done") == ["req_done: 1 3"]
    assert served(switched_on(server, "req_start"), "req_*", "req_done") == ["req_start: 1 abc", "req_done: 1 3"]


def test_i386_gets_its_own_runtime(tmp_path):
    server = build(tmp_path / "server", LIVE / "server.c", isa="i386")
    assert served(server, "req_done") == ["req_done: 1 3"]


def test_what_run_started_can_be_undone_from_outside(built):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*RUN, "-e", "req_*", "--load", "log.so", "--", "./server"]
    with subprocess.Popen(command, cwd=built, text=True, **pipes) as server:

        def ask(line):
            print(line, file=server.stdin, flush=True)
            assert server.stdout.readline() == f"{len(line)}\n"

        ask("a")
        assert cli("disable", "--pid", server.pid, "req_*").status == 0
        ask("b")
        markpatch.unload(server.pid, built / "log.so")
        ask("c")
        assert '"call"' not in cli("list", "--pid", server.pid, "--json").out
        _, err = server.communicate(timeout=20)
    assert err.splitlines() == ["req_start: 1 a", "log: request 1 is a", "req_done: 1 1", "log: request 2 is b"]


def test_needed_and_later_libraries(tmp_path):
    plugin = build_text(tmp_path, PLUGIN, *SHARED, name="plugin.so")
    text = "#include <dlfcn.h>\nint main(int n, char **v) { while (--n) dlclose(dlopen(v[n], RTLD_NOW)); }"
    result = capture(*RUN, "-e", "plugin_*", "--", build_text(tmp_path, text), plugin, plugin)
    warning, *lines = result.stderr.splitlines()
    assert "warning" in warning and lines == ["plugin_up: 7"] * 2
    linked = build_text(tmp_path, "void hello(void); int main(void) { hello(); }", str(plugin), name="linked")
    launch = markpatch.prepare_run([linked], enable=["plugin_up"])
    assert launch.notices == ()
    assert "plugin_up: 7" in capture(linked, env=launch.environment).stderr


def test_scripts_and_wrappers_are_warned_about(built, tmp_path):
    script = tmp_path / "script"
    script.write_text(f"#!/bin/sh\n{built}/server\n")
    script.chmod(0o755)
    assert served(script, "req_done") == ["req_done: 1 3"]
    assert "script" in markpatch.prepare_run([script], enable=["req_done"]).notices[0]
    assert "that it starts" in markpatch.prepare_run(["env", built / "server"], enable=["req_done"]).notices[0]


def test_status_and_signals_pass_through():
    assert capture(*RUN, "--", "sh", "-c", "exit 7").returncode == 7
    assert capture(*RUN, "--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    assert markpatch.run(["sh", "-c", "exit 5"]) == 5


def test_the_environment_is_only_added_to():
    given = {"PATH": os.defpath, "XDG_CACHE_HOME": str(CACHE), "LD_PRELOAD": "libm.so.6"}
    seen = dict(line.split("=", 1) for line in capture(*RUN, "--", "env", env=given).stdout.splitlines())
    assert seen["LD_PRELOAD"].startswith(f"libm.so.6:{CACHE}/markpatch/")
    assert seen.keys() - given.keys() == {"MARKPATCH_CONTROL"}


def test_a_misspelt_pattern_runs_nothing(built):
    result = capture(*RUN, "-e", "req_strat", "--", built / "server", input="abc\n")
    assert (result.returncode, result.stdout) == (2, "")
    assert "did you mean 'req_start'" in result.stderr


def test_a_library_that_does_not_load_runs_nothing(built, tmp_path):
    library = build_text(tmp_path, "void absent(void); void f(void) { absent(); }", *SHARED)
    launch = markpatch.prepare_run([built / "server"], load=[library])
    result = capture(*launch.arguments, env=launch.environment, input="abc\n")
    assert (result.returncode, result.stdout) == (2, "")
    assert "undefined symbol: absent" in result.stderr


def test_refusals(built, classic, tmp_path):
    setuid = shutil.copy(built / "server", tmp_path / "setuid")
    setuid.chmod(0o4700)
    foreign = build(tmp_path / "foreign", LIVE / "server.c", isa="aarch64")
    assert "no command" in refusal()
    assert "command not found" in refusal(tmp_path / "absent")
    assert "statically linked" in refusal(build(tmp_path / "static", LIVE / "server.c", "-static"))
    assert "setuid" in refusal(setuid)
    assert "built for aarch64" in refusal(foreign)
    assert "built for x86-64" in refusal(foreign, load=[built / "log.so"])
    assert "2006 symbols" in refusal(classic, enable=["*"])
    assert "cannot be read" in refusal(built / "server", load=[tmp_path / "absent"])
    assert "needs a C compiler" in refusal(built / "server", cc=str(tmp_path / "absent"))


def test_the_cache_builds_once_for_each_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    builds = []

    def built_with(cc):
        def build(path):
            builds.append(cc)
            path.write_text(cc)

        return cached("libmarkpatch.so", identity(parse_compiler(cc)), build)

    compilers = ["cc", "cc -g"] * 4
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda cc: built_with(cc).read_text(), compilers)) == compilers
    assert sorted(builds) == ["cc", "cc -g"]


def test_the_cache_must_be_private(built, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "markpatch").mkdir()
    (tmp_path / "markpatch").chmod(0o755)
    assert "mode 0700" in refusal(built / "server")
    (tmp_path / "markpatch").chmod(0o700)
    tmp_path.chmod(0o777)
    assert "another user could replace" in refusal(built / "server")
