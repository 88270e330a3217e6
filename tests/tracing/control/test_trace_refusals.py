"""Where ptrace is forbidden or unwise, `trace` uses the control channel, or names a way out that works."""

import contextlib
import os
import re
import subprocess
import sys

import pytest
from support.confined import FILTER
from support.processes import NOBODY, Target, open_directory
from support.tools import FIXTURES, build, capture, cli, launcher, need_root, run
from support.tracing import code_of, eventually, finish, parsed, program, texts

import markpatch
from markpatch.targets.process.procfs import maps

SERVER = 'int main(void) { %s; ANSWER(hit(n); MARK(own, "%%d", n)) }'
WRAPPER = FILTER + "int main(int count, char **words) { forbid(%s); execvp(words[1], words + 1); }"


@pytest.fixture
def without_ptrace(tmp_path):
    """The command line of a `trace` whose every ptrace call fails."""
    wrapper = program(tmp_path, WRAPPER % "SYS_ptrace, SECCOMP_RET_ERRNO | EPERM", name="wrapper")
    return wrapper, sys.executable, "-m", "markpatch", "trace"


def test_without_ptrace_a_command_is_recorded_by_the_runtime(without_ptrace, tmp_path):
    path = program(tmp_path, SERVER % "")
    result = capture(*without_ptrace, "-e", "own", "--json", "--", "sh", "-c", f"echo | {path}; echo | {path}")
    assert (result.returncode, [event["text"] for event in parsed(result.stdout)]) == (0, ["0", "0"])
    assert "so the runtime records it" in result.stderr
    result = capture(*without_ptrace, "-e", "app:ev", "--", path, input="\n")
    assert (result.returncode, result.stdout) == (2, "")
    assert "cannot be traced" in result.stderr
    assert "use `markpatch enable` on its file" in result.stderr


@pytest.mark.parametrize("start", ["", "for (int n = 3; n < 1024; n++) close(n)"], ids=["plain", "closing"])
def test_without_ptrace_a_process_with_the_channel_is_recorded_and_restores_itself(start, without_ptrace, tmp_path):
    path = program(tmp_path, SERVER % start)

    def state():
        return next(it.state for it in markpatch.list_process(target.pid)[0].markers if it.name == "own")

    with Target(path, user=None, env=markpatch.prepare_run([path]).environment) as target:
        command = [*without_ptrace, "-e", "own", "--pid", str(target.pid)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as tool:
            eventually(lambda: state() == "call")
            target.ask()
            assert tool.stdout.readline().endswith(" own: 1\n")
            tool.kill()
        eventually(lambda: state() == "off")


def test_a_seccomp_filter_is_refused_unless_the_user_insists(tmp_path):
    text = FILTER + SERVER % "forbid(SYS_chroot, SECCOMP_RET_KILL)"
    with Target(program(tmp_path, text), user=None) as target:
        code = code_of(target.pid)
        for words in (["trace", "-e", "app:ev"], ["enable", "app:ev"]):
            result = cli(*words, "--pid", target.pid)
            assert (result.status, "--despite-seccomp" in result.err, code_of(target.pid) == code) == (2, True, True)
        with markpatch.trace("app:ev", pid=target.pid, despite_seccomp=True) as trace:
            target.ask()
            assert texts(finish(trace)) == ["1"]


def test_a_program_that_is_started_under_a_new_filter_runs_untraced(tmp_path):
    wrapper = program(tmp_path, WRAPPER % "SYS_socket, SECCOMP_RET_KILL", name="wrapper")
    result = cli("trace", "-e", "app:ev", "--", wrapper, program(tmp_path, "int main(void) { return hit(0); }"))
    assert (result.status, result.out, "has a seccomp filter" in result.err) == (7, "", True)


@pytest.mark.parametrize(
    ("user", "setup", "way_out"),
    [(1234, "", "as that user or as root"), (65534, "prctl(PR_SET_DUMPABLE, 0)", "not dumpable.*as root")],
)
def test_each_refusal_names_a_way_out_that_works(user, setup, way_out, ordinary):
    need_root("to be several users")
    with open_directory() as directory, Target(program(directory, SERVER % setup), user=user) as target:
        result = ordinary.tool("trace", "-e", "app:ev", "--pid", target.pid)
        assert (result.returncode, bool(re.search(way_out, result.stderr))) == (2, True), result.stderr
        with markpatch.trace("app:ev", pid=target.pid) as trace:
            target.ask()
            assert texts(finish(trace)) == ["1"]


def test_yama_is_named_with_the_ways_past_it(tmp_path, monkeypatch):
    with Target(program(tmp_path, SERVER % ""), user=None) as target:
        monkeypatch.setattr(maps, "yama_scope", lambda: 1)
        monkeypatch.setattr(maps, "_owner", lambda _: 1000)
        monkeypatch.setattr(maps, "status_of", lambda *_: {"Uid": "1000 1000 1000"})
        monkeypatch.setattr(os, "geteuid", lambda: 1000)
        assert "ptrace_scope is 1); start it with `markpatch trace -- COMMAND`" in str(maps.why_denied(target.pid))


def test_without_ptrace_load_refuses_a_traced_command_and_names_a_way_out_that_works(without_ptrace, tmp_path):
    library = program(tmp_path, (FIXTURES / "live/log.c").read_text(), "-shared", "-fPIC", name="log.so")
    path = program(tmp_path, 'int main(void) { for (;;) { MARK(req_start, "%d %s", 1, "x"); usleep(10000); } }')
    log = tmp_path / "log"

    @contextlib.contextmanager
    def traced(environment):
        with markpatch.trace("req_*", command=["sh", "-c", f"exec {path} >{log} 2>&1"], env=environment) as trace:
            try:
                next(iter(trace))
                yield trace.pid
            finally:
                trace.process.kill()

    with traced(os.environ) as pid:
        code = code_of(pid)
        refused = capture(*without_ptrace[:-1], "load", "--pid", pid, library)
        assert (refused.returncode, "cannot be traced" in refused.stderr) == (2, True)
        assert "`markpatch run --control`" in refused.stderr
        assert (code_of(pid) == code, os.listdir(f"/proc/{pid}/task")) == (True, [str(pid)])
    with traced(markpatch.prepare_run([path], control=True).environment) as pid:
        loaded = capture(*without_ptrace[:-1], "load", "--pid", pid, library)
        assert loaded.returncode == 0, loaded.stderr
        eventually(lambda: "log: request 1 is x" in log.read_text())


@pytest.mark.parametrize("isa", ["aarch64", "thumb"])
def test_a_program_under_an_emulator_is_told_a_way_that_works(isa, tmp_path):
    server, way = (
        build(tmp_path / "server", FIXTURES / "live/server.c", isa=isa),
        "`markpatch enable PROGRAM PATTERN -o",
    )
    with Target(*launcher(isa), server, user=None) as target:
        for words in ["trace", "-e", "req_*", "--duration", "0.1"], ["enable", "req_*"]:
            assert way in cli(*words, "--pid", target.pid).err
    traced = capture(sys.executable, "-m", "markpatch", "trace", "-e", "req_*", "--", *launcher(isa), server, input="")
    assert way in traced.stderr
    assert cli("enable", server, "req_*", "-o", tmp_path / "copy").status == 0
    assert run(tmp_path / "copy", isa=isa, input="hi\n").stderr == "req_start: 1 hi\nreq_done: 1 2\n"


def test_a_runtime_does_not_record_beside_another_users_process(tmp_path):
    need_root("to be several users")
    with open_directory() as directory:
        path = program(directory, SERVER % "")
        filtered = program(tmp_path, FILTER + SERVER % "forbid(SYS_chroot, SECCOMP_RET_KILL)")
        environment = markpatch.prepare_run([filtered]).environment | {"MARKPATCH_CONTROL": "1"}
        with Target(filtered, user=None, env=environment) as privileged, Target(path) as other:
            with pytest.raises(markpatch.RefusedError, match="other privileges could read its events"):
                markpatch.trace("own", pid=[privileged.pid, other.pid])
            assert (privileged.ask()[0], other.ask()[0]) == ("ok", "ok")


def test_without_ptrace_a_child_that_cannot_be_recorded_gives_its_own_reason(without_ptrace, tmp_path):
    child = program(tmp_path, 'int main(void) { ANSWER(MARK(own, "%n", &n)) }', name="child")
    parent = program(tmp_path, SERVER % f'if (!fork()) execl("{child}", "child", (char *)0); pause()')
    environment = markpatch.prepare_run([parent], control=True).environment
    with Target(parent, user=None, env=environment) as target:  # The child answers, and ends with its input.
        result = capture(*without_ptrace, "-e", "own", "--children", "--duration", "0.1", "--pid", target.pid)
    assert "is not traced in full" in result.stderr and "%n" in result.stderr
    assert "no control channel" not in result.stderr


@pytest.mark.parametrize(
    "drop",
    [[f"--reuid={NOBODY}"], ["--inh-caps=-all", "--bounding-set=-all"], []],
    ids=["user", "capabilities", "none"],
)
def test_without_ptrace_a_wrapper_that_drops_privileges_passes_no_buffers_on(drop, without_ptrace):
    need_root("to drop privileges")
    with open_directory() as directory:
        text = """int main(void) {
            char command[99];
            MARK(own, "x");
            sprintf(command, "(ls -l /proc/%d/fd; cat /proc/%1$d/maps) | grep -c memfd:markp", getpid());
            return !system(command);
        }"""
        path = program(directory, text, "-w")
        runtime = directory / "runtime.so"  # which any user can read
        script = f"install $LD_PRELOAD {runtime}; LD_PRELOAD={runtime} exec setpriv {' '.join(drop)} {path}"
        result = capture(*without_ptrace, "-e", "own", "--", "sh", "-c", script)
    assert ("own: x" in result.stdout, result.returncode == 1) == (not drop, not drop), result.stderr
    assert ("it has other privileges than markpatch" in result.stderr) == bool(drop)
