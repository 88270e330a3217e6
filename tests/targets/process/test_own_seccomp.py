"""Under a seccomp filter of its own, the tool falls back or refuses. It does not die, and leaves no child."""

import os
import resource
import subprocess
import sys

import pytest
from support.confined import FILTER
from support.processes import Target
from support.tools import FIXTURES, capture, cli, exhaustive, need_root
from support.tracing import code_of, program

import markpatch

CONFINE = """#include <linux/filter.h>
#include <linux/seccomp.h>
/* Usage: confine ACTION CALL COMMAND... */
int main(int count, char **words) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, atoi(words[2]), 0, 1),
        BPF_STMT(BPF_RET | BPF_K, strtoul(words[1], 0, 0)), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules});
    execvp(words[3], words + 3);
}"""
SERVER = """static long threads(void) { struct stat it; stat("/proc/self/task", &it); return it.st_nlink - 2; }
int main(void) { ANSWER(hit(n); MARK(own, "%ld thread", threads())) }"""
KILL_PROCESS, KILL_THREAD, TRAP, ERRNO = 0x80000000, 0, 0x30000, 0x50000
ACTIONS = [KILL_PROCESS, KILL_THREAD, TRAP, ERRNO | 3, exhaustive(ERRNO), exhaustive(ERRNO | 38)]
PTRACE, FCHOWN, KCMP, MEMFD_CREATE, PIDFD_GETFD = 101, 93, 312, 319, 438


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    directory = tmp_path_factory.mktemp("confined")
    program(directory, CONFINE, name="confine")
    program(directory, SERVER, name="server")
    program(directory, (FIXTURES / "live/log.c").read_text(), "-shared", "-fPIC", name="log.so")
    return directory


def allow_core_files():
    _, most = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (most, most))


def confined(built, action, call, *words):
    """Run the tool under a filter, and check that it leaves neither a process nor a core file."""
    command = [str(word) for word in (built / "confine", action, call, sys.executable, "-m", "markpatch", *words)]
    pipes, files = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE), os.listdir(built)
    with subprocess.Popen(command, text=True, cwd=built, process_group=0, preexec_fn=allow_core_files, **pipes) as tool:
        out, err = tool.communicate("\n", timeout=120)
    with pytest.raises(ProcessLookupError):
        os.killpg(tool.pid, 0)
    assert (os.listdir(built), "Traceback" in err) == (files, False)
    return tool.returncode, out, err


@pytest.mark.parametrize("action", ACTIONS, ids=hex)
def test_a_command_is_traced_by_the_runtime(action, built):
    status, out, err = confined(built, action, PTRACE, "trace", "-e", "own", "--", "./server")
    assert (status, "own: 1 thread" in out, "seccomp filter that forbids ptrace" in err) == (0, True, True)


def test_the_runtime_is_refused_a_command_that_installs_a_filter(built):
    text = f'{FILTER}int main(void) {{ forbid(SYS_chroot, SECCOMP_RET_KILL_PROCESS); MARK(own, "hit"); }}'
    words = "-e", "own", "--", program(built, text, name="filtered")
    status, out, err = confined(built, ERRNO | 1, PTRACE, "trace", *words)
    assert (status, out, "installs a seccomp filter" in err) == (2, "", True)
    status, out, _ = confined(built, ERRNO | 1, PTRACE, "trace", "--despite-seccomp", *words)
    assert (status, "own: hit" in out) == (0, True)


@pytest.mark.parametrize("when", ["later", "already"])
def test_the_runtime_is_refused_a_process_that_installs_a_filter(when, built):
    """The filter kills for a call that a thread's first hit makes."""
    confining = "forbid(SYS_gettid, SECCOMP_RET_KILL_PROCESS)"
    text = f'{FILTER}int main(void) {{ ANSWER(if (n == {int(when == "later")}) {confining}; MARK(own, "hit")) }}'
    path = program(built, text, name=when)
    with Target(path, user=None, env=markpatch.prepare_run([path]).environment) as target:
        words = "trace", "-e", "own", "--duration", "1s", f"--pid={target.pid}"
        if when == "later":
            status, _, err = confined(built, ERRNO | 1, PTRACE, *words)
        else:
            status, _, err = cli(*words)
        assert (status, "--despite-seccomp" in err, target.ask()[0]) == (2, True, "ok")


def test_the_runtime_is_refused_a_command_that_can_drop_its_privileges(built):
    need_root("to drop privileges")
    path = program(built, 'int main(void) { MARK(own, "secret"); return fork() ? 0 : setuid(65534); }', name="dropping")
    status, out, err = confined(built, ERRNO | 1, PTRACE, "trace", "-e", "own", "--", path)
    assert (status, out, "could then read root's events" in err) == (2, "", True)


DROPPING = """static int buffers(void) {
    char command[99];
    sprintf(command, "(ls -l /proc/%1$d/fd; cat /proc/%1$d/maps) | grep -q memfd:markp", getpid());
    return !system(command);
}
static void *spin(void *unused) { for (;;) { MARK(own_spin, "spin"); usleep(100); } }
int main(void) {
    int status;
    if (!vfork()) _exit(setuid(65534));
    wait(0);
    if (!fork()) {
        pthread_create(&(pthread_t){0}, 0, spin, 0);
        if (setresuid(65534, 65534, 0) || setresuid(0, 0, 0) || !buffers()) return 1;
        MARK(own, "still root");
        if (DROP) return 2;
        MARK(own, "worker");
        prctl(PR_SET_DUMPABLE, 1);
        return buffers() ? 3 : setuid(0) != -1 || errno != EPERM;
    }
    wait(&status);
    MARK(own, "parent");
    return WEXITSTATUS(status);
}"""


@pytest.mark.parametrize("drop", ["setuid(65534)", "setreuid(65534, 65534)", "setresuid(65534, 65534, 65534)"])
def test_a_worker_that_gives_up_root_leaves_the_runtimes_trace(drop, built, tmp_path):
    """A script starts it, so it is not refused. A change that it can undo ends nothing, nor does a vfork's."""
    need_root("to drop privileges")
    path = program(tmp_path, DROPPING, f"-DDROP={drop}")
    status, out, err = confined(built, ERRNO | 1, PTRACE, "trace", "-e", "own*", "--", "sh", "-c", path)
    texts = [line.partition(" own: ")[2] for line in out.splitlines() if " own: " in line]
    assert (status, texts, "a process gave up its user" in err) == (0, ["still root", "parent"], True), err


def test_what_needs_ptrace_is_refused(built):
    with Target(built / "server", user=None) as target:
        code, pid = code_of(target.pid), f"--pid={target.pid}"
        for words in (
            ["stat", "-f", "hit", "--", "./server"],
            ["trace", "-e", "own", pid],
            ["enable", "app:ev", pid],
            ["load", "log.so", pid],
        ):
            status, out, err = confined(built, KILL_PROCESS, PTRACE, *words)
            assert (status, out, "seccomp filter that forbids ptrace" in err) == (2, "", True), words
        assert (code_of(target.pid) == code, target.ask()) == (True, ("ok", []))


def test_a_process_with_the_channel_needs_no_ptrace(built):
    with Target(built / "server", user=None, env=markpatch.prepare_run([built / "server"]).environment) as target:
        for words in (["load", "log.so"], ["trace", "-e", "own", "--duration", "1ms"]):
            assert confined(built, KILL_PROCESS, PTRACE, *words, f"--pid={target.pid}")[0] == 0


def test_other_calls_that_a_filter_kills_for(built, tmp_path):
    need_root("for a network namespace, and for giving a file away")
    status, _, err = confined(built, KILL_PROCESS, MEMFD_CREATE, "trace", "-e", "own", "--", "./server")
    assert (status, "seccomp filter" in err) == (2, True)
    with Target("sh", "-c", f"{built}/server; true", user=None) as target:
        assert confined(built, KILL_PROCESS, KCMP, "enable", "own", "--children", f"--pid={target.pid}")[0] == 0
        assert target.ask()[1] == ["own: 1 thread"]
    with Target("unshare", "--net", built / "server", user=None) as target:
        code, words = code_of(target.pid), ("trace", "-e", "own", "--duration", "1ms", f"--pid={target.pid}")
        assert confined(built, KILL_PROCESS, PIDFD_GETFD, *words)[0] in (0, 2)
        assert (code_of(target.pid) == code, target.ask()) == (True, ("ok", []))
    path = program(tmp_path, SERVER)
    os.chown(path, 4242, 4242)
    assert confined(built, KILL_PROCESS, FCHOWN, "enable", path, "own", "--in-place")[0] == 0
    assert capture(path, input="\n").stderr == "own: 1 thread\n"
