"""A command under `run` or `trace` ends, takes signals and forks as it would alone."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import Target, native
from support.tools import FIXTURES, ROOT, STRICT, build, build_text, capture, check, cli, need

import markpatch

COMMAND = Path(sys.executable).with_name("markpatch")
HEAD = """#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <markpatch.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
"""
MARKED = '#include <markpatch.h>\nint main(void) { MARK(ev, "x"); }'
ENDINGS = {
    "syscall(SYS_exit, 3)": 3,
    "pthread_exit(0)": 0,
    "prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT); syscall(SYS_exit, 5)": 5,
    "prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT); getppid()": -signal.SIGKILL,
    """struct sock_filter kill = BPF_STMT(BPF_RET, SECCOMP_RET_KILL_THREAD); prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &kill}); getppid()""": -signal.SIGSYS,
}


@pytest.mark.parametrize("ending", ENDINGS, ids=range(len(ENDINGS)))
@pytest.mark.parametrize("isa", ["x86_64", "i386"])
def test_the_status_of_a_thread_that_ends_alone(isa, ending, tmp_path):
    program = build_text(tmp_path, f'{HEAD}int main(void) {{ MARK(ev, "x"); {ending}; }}', *native(isa), isa=isa)
    assert capture(program, cwd=tmp_path).returncode == ENDINGS[ending]
    result = capture(COMMAND, "run", "--despite-seccomp", "-e", "ev", "--", program, cwd=tmp_path, timeout=60)
    assert (result.returncode, result.stderr) == (ENDINGS[ending], "ev: x\n")


@pytest.mark.parametrize("verb", [["run"], ["run", "--no-control"], ["trace", "-e", "ev"]], ids=" ".join)
@pytest.mark.parametrize("names", ["", "PIPE", "XFSZ", "PIPE XFSZ INT HUP TERM QUIT USR1"])
def test_ignored_signals_stay_ignored_and_no_others_are(verb, names, tmp_path):
    text = """int main(void) {
        if (getpid() < 0) MARK(ev, "x");
        for (int number = 1; number < 32; number++)
            if (signal(number, SIG_DFL) == SIG_IGN) printf("%d ", number);
        return getenv("MARKPATCH_IGNORED_SIGNALS") != 0;
    }"""
    program = build_text(tmp_path, HEAD + text)
    trap = f"trap '' {names}; " if names else ""
    alone = check("sh", "-c", f'{trap}exec "$@"', "sh", program)
    assert {int(number) for number in alone.split()} >= {getattr(signal, f"SIG{name}") for name in names.split()}
    assert check("sh", "-c", f'{trap}exec "$@"', "sh", COMMAND, *verb, "--", program) == alone
    assert (
        check("sh", "-c", f'{trap}"$@"; exit', "sh", sys.executable, "-m", "markpatch", *verb, "--", program) == alone
    )


def test_the_launcher_has_no_warnings_and_explains_a_broken_install(tmp_path):
    result = capture(build(tmp_path / "markpatch", ROOT / "c_src/launcher/markpatch.c", "-O2"))
    assert (result.returncode, "markpatch-python: No such file" in result.stderr) == (2, True)


ALLOCATOR = r"""static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Alignas(16) char heap[1 << 28];
static size_t top;
static void take(void) { pthread_mutex_lock(&lock); }
static void give(void) { pthread_mutex_unlock(&lock); }
static void take_slowly(void) { take(); usleep(200); }
void *malloc(size_t size) {
    take();
    size_t *block = (void *)(heap + top);
    top += (size + 31) & ~15ul;
    *block = size;
    give();
    return block + 2;
}
void free(void *) { take(); give(); }
void *calloc(size_t count, size_t size) { return malloc(count * size); }
void *realloc(void *old, size_t size) {
    size_t had = old ? ((size_t *)old)[-2] : 0;
    return memcpy(malloc(size), old, had < size ? had : size);
}
"""


@pytest.mark.parametrize("linked", [False, True], ids=["preloaded", "linked too"])
def test_a_child_gets_its_channel_after_the_allocator_is_unlocked(linked, tmp_path):
    text = """int main(void) {
        pthread_atfork(take_slowly, give, give);
        if (fork()) return wait(0), 0;
        while (getchar() != EOF) { MARK(ev, "x"); printf("%d\\n", getpid()); fflush(stdout); }
    }"""
    runtime = [str(markpatch.build_runtime(tmp_path / "runtime").with_suffix(".a")), "-Wl,-u,mark_attach"] * linked
    program = build_text(tmp_path, HEAD + ALLOCATOR + text, "-fno-builtin", *runtime)
    with Target("timeout", "-sKILL", "60", COMMAND, "run", "-e", "ev", "--", program, user=None) as target:
        child, lines = target.ask()
        assert lines == ["ev: x"]
        assert "is not loaded" in cli("unload", "--pid", child, "absent.so").err


def test_a_fork_while_another_thread_attaches(tmp_path):
    text = """#include <markpatch/runtime.h>
    static void probe(void *, const char *, const char *, va_list) {}
    static void *attach(void *) { for (;;) mark_attach("ev", 0, probe, 0), mark_detach("ev", probe, 0); return 0; }
    int main(void) {
        pthread_t thread;
        MARK(ev, "x");
        pthread_atfork(take_slowly, give, give);
        pthread_create(&thread, 0, attach, 0);
        for (int round = 0; round < 200; round++) fork() ? wait(0) : (_exit(0), 0);
    }"""
    runtime = markpatch.prepare_run(["true"]).environment["LD_PRELOAD"]
    program = build_text(tmp_path, HEAD + ALLOCATOR + text, "-fno-builtin", runtime)
    assert capture(COMMAND, "run", "--", program, timeout=60).returncode == 0


def test_a_child_gets_its_channel_under_jemalloc(tmp_path):
    jemalloc = "/usr/lib/x86_64-linux-gnu/libjemalloc.so.2"
    need(jemalloc)
    program = build(tmp_path / "unruly", FIXTURES / "live/unruly.c")
    with Target(COMMAND, "run", "--", program, user=None, env=os.environ | {"LD_PRELOAD": jemalloc}) as target:
        print("fork", file=target.process.stdin, flush=True)
        child = int(target.process.stdout.readline())
        assert child != target.pid
        assert "is not loaded" in cli("unload", "--pid", child, "absent.so").err


@pytest.mark.parametrize("kind", ["gcc asan", "gcc asan with options", "clang asan", "musl"])
def test_sanitized_and_musl_programs(kind, tmp_path):
    options = 'const char *__asan_default_options(void) { return "detect_leaks=1"; }' * kind.endswith("options")
    if kind == "musl":
        need("musl-gcc")
        (tmp_path / "program.c").write_text(MARKED)
        check("musl-gcc", *STRICT, *markpatch.cflags(), tmp_path / "program.c", "-o", program := tmp_path / "program")
    else:
        program = build_text(tmp_path, MARKED + options, "-fsanitize=address", cc=kind.split()[0])
    result = capture(COMMAND, "run", "-e", "ev", "--", program)
    assert (result.returncode, result.stderr) == (0, "ev: x\n")
    assert check(COMMAND, "trace", "-e", "ev", "--", program).endswith(" ev: x\n")
    if not options:
        wrapped = capture(COMMAND, "run", "-e", "ev", "--", "env", program)
        assert (wrapped.returncode, wrapped.stderr.splitlines()[-1]) == (0, "ev: x")
    if kind == "musl":
        assert capture(COMMAND, "run", "-e", "ev", "--cc", "musl-gcc", "--", program).stderr == "ev: x\n"
        refused = capture(COMMAND, "run", "--cc", "cc -D_FORTIFY_SOURCE=2", "--", program)
        assert (refused.returncode, "--cc musl-gcc" in refused.stderr) == (2, True)


def test_no_control_starts_no_thread(tmp_path):
    text = """static long threads(void) { struct stat it; stat("/proc/self/task", &it); return it.st_nlink - 2; }
    int main(void) {
        MARK(req_start, "%d %s", 1, "parent");
        if (fork()) wait(0);
        printf("%ld ", threads());
    }"""
    program = build_text(tmp_path, HEAD + text)
    library = build(tmp_path / "log.so", FIXTURES / "live/log.c", "-shared", "-fPIC")
    result = capture(COMMAND, "run", "--no-control", "-e", "req_*", "--load", library, "--", program)
    assert (result.stdout, result.stderr) == ("1 1 ", "req_start: 1 parent\nlog: request 1 is parent\n")
    assert check(COMMAND, "run", "--", program) == "2 2 "
    with subprocess.Popen([COMMAND, "run", "--no-control", "--", "cat"], stdin=-1, stdout=-1) as process:
        process.stdin.write(b"\n"), process.stdin.flush(), process.stdout.readline()
        assert "without --no-control" in cli("load", "--pid", process.pid, library).err
