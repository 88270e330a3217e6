"""`enable --pid` and `load --pid` on processes that were not prepared for them."""

import os
import signal

import pytest
from support.processes import Target, open_directory
from support.tools import FIXTURES, build, cli, markers, need_root
from support.tracing import code_of, eventually, finish, program, spinner, texts

import markpatch
from markpatch.targets.process.procfs.family import descendants

SERVER = 'int main(void) { ANSWER(hit(n); MARK(req_start, "%d %s", n, "x")) }'


@pytest.mark.parametrize("kind", ["dynamic", "static", "musl", "i386"])
def test_an_unpatched_probe_is_switched_and_no_file_changes(kind, tmp_path):
    path = program(tmp_path, SERVER, kind=kind)
    with Target(path, user=None) as target:
        code = code_of(target.pid)
        result = cli("enable", "--pid", target.pid, "--dry-run", "app:ev")
        assert ("jmp" in result.out, code_of(target.pid) == code) == (True, True)
        assert "switched on 1 marker" in cli("enable", "--pid", target.pid, "app:ev").err
        assert "1 marker already on" in cli("enable", "--pid", target.pid, "app:ev").err
        assert (target.ask()[1], markpatch.list_process(target.pid)[0].markers[0].state) == (["app:ev: 1"], "call")
        assert cli("enable", "--pid", target.pid, "app:*", "--format", "n=%03d").status == 0
        assert target.ask()[1] == ["app:ev: n=002"]
        assert "switched off 1 marker" in cli("disable", "--pid", target.pid, "app:ev").err
        assert (target.ask(), code_of(target.pid) == code) == (("ok", []), True)
    assert markers(path)["app:ev"].is_unpatched_probe


def test_a_function_of_the_program_can_be_the_probe_and_errno_is_kept(tmp_path):
    text = r"""void probe(const char *format, int n) { fprintf(stderr, "probe %d\n", n); errno = 0; }
    int main(void) { ANSWER(*(volatile int *)&errno = 5; hit(n); if (*(volatile int *)&errno != 5) return 1) }"""
    with Target(program(tmp_path, text), user=None) as target:
        markpatch.enable_process(target.pid, "app:ev", probe="probe")
        assert target.ask() == ("ok", ["probe 1"])


def _discard_stderr():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def test_the_semaphore_is_raised_once_however_many_listen(tmp_path):
    with Target(spinner(tmp_path, "dynamic"), user=None, preexec_fn=_discard_stderr) as target:
        markpatch.enable_process(target.pid, "app:cramped")
        with markpatch.trace("app:cramped", pid=target.pid):
            assert target.ask()[0].startswith("semaphore 1,")
        assert target.ask()[0].startswith("semaphore 1,")
        markpatch.disable_process(target.pid, "app:cramped")
        assert target.ask()[0].startswith("semaphore 0,")


def test_children_are_switched_too_even_below_a_shell(tmp_path):
    text = "int main(void) { if (!fork()) for (;; usleep(1000)) hit(-1); ANSWER(hit(n)) }"
    with Target("sh", "-c", f"{program(tmp_path, text)}; :", user=None, process_group=0) as target:
        try:
            family = descendants([target.pid])
            codes = list(map(code_of, family))
            assert cli("enable", "--pid", target.pid, "app:ev").status == 2
            assert cli("enable", "--pid", target.pid, "--children", "app:no").status == 2
            assert cli("enable", "--pid", target.pid, "--children", "app:ev").status == 0
            assert eventually(lambda: "app:ev: -1" in target.ask()[1])
            assert cli("disable", "--pid", target.pid, "--children", "app:ev").status == 0
            assert (len(family), list(map(code_of, family)) == codes) == (2, True)
        finally:
            os.killpg(target.pid, signal.SIGKILL)


def logger(directory, kind="dynamic"):
    text = (FIXTURES / "live/log.c").read_text()
    return program(directory, text, "-shared", "-fPIC", kind=kind, name="log.so")


@pytest.mark.parametrize("kind", ["dynamic", "musl", "i386", "asan"])
def test_load_brings_the_runtime_into_a_traced_process(kind, tmp_path):
    library = logger(tmp_path, "dynamic" if kind == "asan" else kind)
    with Target(program(tmp_path, SERVER, kind=kind), user=None) as target:
        code = code_of(target.pid)
        with markpatch.trace("req_start", pid=target.pid) as trace:
            markpatch.load(target.pid, library)
            assert target.ask()[1] == ["log: request 1 is x"]
            markpatch.unload(target.pid, library)
            assert target.ask()[1] == []
            if kind != "musl":  # which cannot unload, and so cannot load the same file again
                markpatch.load(target.pid, library)
            assert texts(finish(trace)) == ["1 x", "2 x"]
        if kind != "musl":
            assert target.ask()[1] == ["log: request 3 is x"]
            markpatch.unload(target.pid, library)
        assert (target.ask(), code.items() <= code_of(target.pid).items()) == (("ok", []), True)


def test_root_loads_into_another_users_process():
    need_root("to be another user")
    with open_directory() as directory, Target(program(directory, SERVER)) as target:
        descriptors = {int(it) for it in os.listdir(f"/proc/{target.pid}/fd")}
        markpatch.load(target.pid, logger(directory))
        assert target.ask()[1] == ["log: request 1 is x"]
        assert {number for it in os.listdir(f"/proc/{target.pid}/fd") if (number := int(it)) < 800} == descriptors


def test_a_linked_runtime_opens_its_own_channel(tmp_path):
    runtime = markpatch.build_runtime(tmp_path / "runtime")
    path = program(tmp_path, SERVER, "-Wl,--no-as-needed", str(runtime), f"-Wl,-rpath={runtime.parent}")
    with Target(path, user=None) as target, open(f"/proc/{target.pid}/maps") as maps:
        markpatch.load(target.pid, logger(tmp_path))
        assert target.ask()[1] == ["log: request 1 is x"]
        assert {line.split()[-1] for line in maps if "libmarkpatch" in line} == {str(runtime)}


def test_a_thread_that_computes_and_allocates_keeps_its_registers_and_its_heap(tmp_path):
    text = r"""int main(void) {
        puts("ok"), fflush(stdout);
        for (double sum = 0, count = 1;; count++) {
            if ((sum += 0.5) != count / 2 || errno) return 1;
            if ((long)count % 64 == 0) { void *volatile block = malloc((long)count % 9999); free(block); }
            if ((long)count % 9999999 == 0) MARK(req_start, "%d %s", 1, "x");
        }
    }"""
    with Target(program(tmp_path, text), user=None) as target:
        markpatch.load(target.pid, logger(tmp_path))
        eventually(lambda: os.fstat(target._errors.fileno()).st_size > 100)
        assert target.process.poll() is None


UNSAFE = {
    "in its own allocator": """void *__libc_malloc(size_t);
        static volatile int is_locked;
        __attribute__((noinline)) void *malloc(size_t size) {
            while (is_locked) usleep(1000);
            return __libc_malloc(size);
        }
        int main(void) { puts("ok"), fflush(stdout); is_locked = 1; return !malloc(1); }""",
    "in a handler": """static void wait_here(int number) { puts("ok"), fflush(stdout); for (;;) pause(); }
        int main(void) { signal(SIGUSR1, wait_here); raise(SIGUSR1); }""",
}


@pytest.mark.parametrize("where", UNSAFE)
def test_load_is_refused_where_dlopen_could_deadlock(where, tmp_path):
    with Target(program(tmp_path, UNSAFE[where], "-fno-builtin"), user=None) as target:
        result = cli("load", "--pid", target.pid, logger(tmp_path))
        assert (result.status, "`markpatch run`" in result.err) == (2, True), result.err
        assert os.listdir(f"/proc/{target.pid}/task") == [str(target.pid)]


def test_load_is_refused_for_a_static_program_or_a_missing_library(tmp_path):
    library = build(tmp_path / "log.so", FIXTURES / "live/log.c", "-shared", "-fPIC")
    for kind, path, message in [("static", library, "it is static"), ("dynamic", tmp_path / "none", "no such file")]:
        with Target(program(tmp_path, SERVER, kind=kind), user=None) as target:
            result = cli("load", "--pid", target.pid, path)
            assert (result.status, message in result.err, len(os.listdir(f"/proc/{target.pid}/task"))) == (2, True, 1)
