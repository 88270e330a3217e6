"""Any program is traced as it is, through its threads, forks, libraries and execs."""

import os
import shutil
import signal
import subprocess
import sys
from collections import Counter

import pytest
from support.processes import NOBODY, Target, open_directory
from support.tools import ROOT, capture, cli, go_build, need_root
from support.tracing import KINDS, code_of, eventually, finish, has_buffers, parsed, program, run_traced, texts

import markpatch
from markpatch.targets.process.probes import ModuleProbes
from markpatch.targets.process.procfs.family import descendants
from markpatch.targets.process.procfs.maps import status_of

TOOL = os.path.join(os.path.dirname(sys.executable), "markpatch")
BOTH = "app:ev own"
ONCE = 'int main(int count, char **words) { hit(count); MARK(own, "x"); return 0; }'
SERVER = 'int main(void) { ANSWER(hit(n); MARK(own, "%d", n)) }'
CONSTRUCTOR = '__attribute__((constructor)) static void start(void) { hit(%d); MARK(own, "%d"); }\n'


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_program_from_its_constructors_through_an_exec(kind, tmp_path):
    text = """int main(int count, char **words) {
        if (count > 1) execv(words[0], (char *[]){words[0], 0});
        return 3;
    }"""
    events, trace = run_traced(BOTH, program(tmp_path, CONSTRUCTOR % (5, 6) + text, kind=kind), "again")
    assert (texts(events), trace.status, trace.notices) == (["5", "6", "5", "6"], 3, [])


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_running_process(kind, tmp_path):
    with Target(program(tmp_path, SERVER, kind=kind), user=None) as target:
        code, threads = code_of(target.pid), os.listdir(f"/proc/{target.pid}/task")
        with markpatch.trace("app:ev", "own", pid=target.pid) as trace:
            target.ask()
            assert (os.listdir(f"/proc/{target.pid}/task"), status_of(target.pid)["TracerPid"]) == (threads, "0")
            assert [(event.marker, event.tid, event.args) for event in finish(trace)] == [
                ("app:ev", target.pid, (1,)),
                ("own", target.pid, (1,)),
            ]
        assert (target.ask()[0], code_of(target.pid) == code, trace.notices) == ("ok", True, [])


GO = """package main
// #include <sys/sdt.h>
// __attribute__((noinline)) int hit(int n) { STAP_PROBE1(app, ev, n); return n * n + 7; }
import "C"
import ("os"; "os/exec"; "sync")
func main() {
    var group sync.WaitGroup
    for worker := 0; worker < 8; worker++ {
        group.Add(1)
        go func() { defer group.Done(); for n := 0; n < 1000; n++ { C.hit(C.int(n)) } }()
    }
    group.Wait()
    if exec.Command(os.Args[1]).Run() != nil { os.Exit(1) }
}"""


@pytest.mark.exhaustive
def test_a_go_program_and_the_child_that_it_starts_without_libc(tmp_path):
    (tmp_path / "main.go").write_text(GO)
    go_build("-o", "main", "main.go", cwd=tmp_path)
    child = program(tmp_path, "int main(void) { for (int n = 0; n < 300; n++) { hit(-1); usleep(10000); } }")
    events, trace = run_traced("app:ev", tmp_path / "main", child)
    counts = Counter(event.args[0] for event in events)
    assert (counts.pop(-1) > 0, counts, trace.status) == (True, dict.fromkeys(range(1000), 8), 0)
    beforehand, afterwards = trace.notices
    assert "brief ones are missed" in beforehand and "its exec could not be followed" in afterwards


def test_the_command_keeps_its_environment_signals_descriptors_and_status(tmp_path):
    text = r"""extern char **environ;
    int main(void) {
        char line[999];
        hit(1);
        for (char **entry = environ; *entry; entry++) puts(*entry);
        for (FILE *file = fopen("/proc/self/status", "r"); fgets(line, sizeof line, file);)
            if ((strstr(line, "Sig") && !strstr(line, "SigQ")) || strstr(line, "Threads") || strstr(line, "Tracer"))
                printf("%s", line);
        for (int number = 0; number < 1024; number++) if (fcntl(number, F_GETFD) >= 0) printf("%d\n", number);
        fflush(stdout);
        syscall(SYS_exit, 3);
    }"""
    path, start = program(tmp_path, text), ["env", "-i", "--ignore-signal=PIPE", "--block-signal=USR2"]
    start += [f"PATH={os.defpath}", f"XDG_CACHE_HOME={os.environ['XDG_CACHE_HOME']}"]
    alone, traced = (
        capture(*start, path),
        capture(*start, TOOL, "trace", "-e", "app:ev", "-o", tmp_path / "out", "--", path),
    )
    assert (traced.returncode, traced.stdout, traced.stderr) == (3, alone.stdout, "")
    assert (tmp_path / "out").read_text().endswith(" app:ev: 1\n")


FORKS = {
    "fork": "fork()",
    "_Fork": "_Fork()",
    "system call": "syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)",
    "vfork": "vfork()",
    "shared memory": "clone(child, stack + sizeof stack, CLONE_VM | SIGCHLD, 0)",
}


@pytest.mark.parametrize("way", FORKS)
def test_a_child_has_its_own_ids_and_loses_nothing(way, tmp_path):
    text = f"""__attribute__((unused)) static char stack[1 << 16];
    static int child(void *_) {{ for (int n = 0; n < 20000; n++) hit(-1); _exit(0); }}
    int main(void) {{
        for (int n = 0; n < 3; n++) hit(1);
        if (!{FORKS[way]}) child(0);
        for (int n = 3; n < 20000; n++) hit(1);
        wait(0);
    }}"""
    events, trace = run_traced("app:ev", program(tmp_path, text))
    counts = Counter((event.pid == trace.pid, event.tid == event.pid, event.text) for event in events)
    assert counts == {(True, True, "1"): 20000, (False, True, "-1"): 20000}


@pytest.mark.parametrize("kind", ["dynamic", "musl", "i386"])
def test_threads_that_follow_each_other_on_one_stack_have_their_own_ids(kind, tmp_path):
    text = """static void *work(void *_) { hit(syscall(SYS_gettid)); hit(syscall(SYS_gettid)); return _; }
    int main(void) {
        for (int n = 0; n < 100; n++) { pthread_t t; pthread_create(&t, 0, work, 0); pthread_join(t, 0); }
    }"""
    events, _ = run_traced("app:ev", program(tmp_path, text, kind=kind))
    assert (len(events), all(event.args == (event.tid,) for event in events)) == (200, True)


@pytest.mark.parametrize("kind", ["dynamic", "musl", "i386"])
@pytest.mark.parametrize("build", ["nop", "slot", "patched"])
def test_a_library_that_is_opened_later_from_its_constructor(kind, build, tmp_path):
    flags = ["-DMARK_SLOTS"] * (build == "slot")
    library = program(tmp_path, CONSTRUCTOR % (1, 2), "-shared", "-fPIC", *flags, kind=kind, name="library.so")
    if build == "patched":
        markpatch.enable(library, "app:ev", in_place=True)
        markpatch.disable(library, "app:ev", in_place=True)
    text = "int main(int count, char **words) { for (int n = 0; n < 3; n++) dlclose(dlopen(words[1], RTLD_NOW)); }"
    events, trace = run_traced(BOTH, program(tmp_path, text, kind=kind), library)
    assert (texts(events), trace.notices) == (["1", "2"] * (1 if kind == "musl" else 3), [])  # musl never unloads


def test_libraries_are_followed_from_a_stack_at_the_top_of_the_address_space(tmp_path):
    """Without randomization, a 32-bit stack ends a few pages below 4 GiB. With it, that is so in one run of 30."""
    library = program(tmp_path, CONSTRUCTOR % (1, 2), "-shared", "-fPIC", kind="i386", name="library.so")
    path = program(tmp_path, "int main(int count, char **words) { return !dlopen(words[1], RTLD_NOW); }", kind="i386")
    events, trace = run_traced(BOTH, "setarch", "--addr-no-randomize", path, library)
    assert (texts(events), trace.status) == (["1", "2"], 0)


def test_a_dlopen_plans_nothing_for_a_module_that_has_its_probes(tmp_path, monkeypatch):
    library = program(tmp_path, CONSTRUCTOR % (1, 2), "-shared", "-fPIC", name="library.so")
    text = "int main(int count, char **words) { for (int n = 0; n < 3; n++) dlclose(dlopen(words[1], 2)), hit(7); }"
    path, plan, planned = program(tmp_path, text), ModuleProbes.plan, Counter()

    def counting_plan(probes, wanted, hook_for=None):
        planned[probes.module.path] += hook_for is not None
        return plan(probes, wanted, hook_for)

    monkeypatch.setattr(ModuleProbes, "plan", counting_plan)
    events, _ = run_traced("app:ev", path, library)
    assert texts(events).count("7") == 3
    assert (planned[str(path)], planned[str(library)]) == (1, 3)


def test_slots_that_were_switched_before_their_relocation_leave_no_mark(tmp_path):
    path = program(tmp_path, SERVER, "-DMARK_SLOTS", "-Wl,-z,noseparate-code")
    script = f"exec {path} <{tmp_path}/input >/dev/null"
    os.mkfifo(tmp_path / "input")
    with markpatch.trace("own", command=["sh", "-c", script], count=1) as trace, open(tmp_path / "input", "w") as pipe:
        print(file=pipe, flush=True)
        assert texts(trace) == ["0"]
        assert path.read_bytes().startswith(next(iter(code_of(trace.pid).values())))  # the page with the relocations
    assert trace.process.wait() == 0


def test_threads_open_libraries_and_start_programs_all_at_once(tmp_path):
    libraries = [program(tmp_path, CONSTRUCTOR % (1, 2), "-shared", "-fPIC", name=f"{n}.so") for n in range(3)]
    text = """static char *self;
    static void *work(void *library) {
        for (int n = 0; n < 5; n++) {
            pid_t child;
            dlclose(dlopen(library, RTLD_NOW));
            posix_spawn(&child, self, 0, 0, (char *[]){self, 0}, 0);
            waitpid(child, 0, 0);
        }
        return 0;
    }
    int main(int count, char **words) {
        pthread_t each[3];
        self = words[0];
        hit(10 + count);
        for (int n = 1; n < count; n++) pthread_create(&each[n - 1], 0, work, words[n]);
        for (int n = 1; n < count; n++) pthread_join(each[n - 1], 0);
    }"""
    events, trace = run_traced("app:ev", program(tmp_path, text), *libraries)
    assert (Counter(texts(events)), trace.notices) == ({"14": 1, "1": 15, "11": 15}, [])


EXECS = {
    "a search of the path": 'setenv("PATH", "/none:/nor:.", 1); execvp("once", words)',
    "a descriptor": 'fexecve(open("once", O_RDONLY), words, environ)',
    "another thread": "pthread_t t; pthread_create(&t, 0, run, words); pause()",
    "the syscall function": 'syscall(SYS_execve, "once", words, environ)',
    "system": 'system("env ./script")',
    "popen": 'pclose(popen("./once", "r"))',
}


@pytest.mark.parametrize("way", EXECS)
def test_every_way_to_exec(way, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program(tmp_path, CONSTRUCTOR % (1, 2) + "int main(void) {}", name="once", kind="i386")
    (tmp_path / "script").write_text("#!./once\n")
    (tmp_path / "script").chmod(0o755)
    text = f"""void *run(void *words) {{ execv("once", words); return 0; }}
    int main(int count, char **words) {{ {EXECS[way]}; return 0; }}"""
    events, trace = run_traced(BOTH, program(tmp_path, text))
    assert (texts(events), trace.status, trace.notices) == (["1", "2"], 0, [])


def test_a_running_process_is_followed_through_its_exec(tmp_path):
    path = program(tmp_path, ONCE)
    with Target("sh", "-c", f"read x; echo; read x; exec {path}", user=None) as target:
        with markpatch.trace("app:ev", pid=target.pid) as trace:
            target.ask()
            assert texts(trace) == ["1"]
        assert trace.notices[0].startswith("warning:")


def test_a_setuid_child_runs_untraced_with_its_privileges(ordinary):
    need_root("to make a setuid program")
    with open_directory() as directory:
        path = program(directory, 'int main(void) { hit(1); printf("%d\\n", geteuid()); }')
        privileged = shutil.copy(path, directory / "privileged")
        privileged.chmod(0o4711)
        result = ordinary.tool("trace", "-e", "app:ev", "--json", "--", "sh", "-c", f"{privileged}; {path}")
    assert [line for line in result.stdout.splitlines() if line.isdigit()] == ["0", str(NOBODY)]
    assert (len(parsed(result.stdout)), result.stderr.count("\n"), "runs untraced" in result.stderr) == (1, 1, True)


def test_a_wrapper_that_drops_privileges():
    need_root("to drop it")
    with open_directory() as directory:
        wrapper = "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"
        events, trace = run_traced(BOTH, *wrapper, program(directory, ONCE))
    assert (texts(events), trace.status, trace.notices) == (["1", "x"], 0, [])


def test_a_process_in_other_namespaces_whose_files_we_cannot_see(tmp_path):
    text = """static void *work(void *_) { hit(1); return _; }
    int main(int count, char **words) {
        ANSWER(pthread_t t; pthread_create(&t, 0, work, 0); pthread_join(t, 0); if (n == 3) system(words[1]))
    }"""
    server, once = program(tmp_path, text), program(tmp_path, ONCE, name="once")
    (tmp_path / "inside").mkdir()
    script = (
        f"cd {tmp_path} && mount -t tmpfs none inside && cp {server} {once} inside && exec inside/program inside/once"
    )
    with Target("unshare", "-Urnpf", "--mount-proc", "--kill-child", "sh", "-c", script, user=None) as target:
        (inner,) = descendants([target.pid])
        code, events = code_of(inner), []
        with markpatch.trace("app:ev", pid=inner, threads=2) as trace:
            for _ in range(4):  # so the rings of threads that have ended must be reused
                target.ask()
                eventually(lambda: events.extend(next(trace.batches())) or not trace._buffers.owned())
        assert (len(events), events[0].pid, trace.dropped, trace.notices) == (5, 1, 0, [])
        assert code_of(inner) == code


FAMILY = """int main(void) {
    int pipes[2][2];
    for (int child = 0; child < 2; child++) pipe(pipes[child]);
    ANSWER(
        if (n < 2 && !fork()) { for (char byte; read(pipes[n][0], &byte, 1) == 1;) hit(10 + n), raise(SIGSTOP); }
        for (int child = 0; n == 2 && child < 2; child++) write(pipes[child][1], "", 1), waitpid(-1, 0, WUNTRACED);
        hit(n))
}"""


@pytest.mark.parametrize("children", [False, True])
def test_existing_descendants_are_added_or_counted_and_all_are_restored(children, tmp_path):
    with Target(program(tmp_path, FAMILY), user=None, process_group=0) as target:
        try:
            code = code_of(target.pid)
            with markpatch.trace("app:ev", pid=target.pid, children=children) as trace:
                target.ask(), target.ask()
                assert texts(finish(trace)) == ["1", *["10"] * children, "11", "2"]
            assert ["1 existing descendant is left out" in notice for notice in trace.notices] == [True] * (
                not children
            )
            family = [target.pid, *descendants([target.pid])]
            assert [(code_of(pid) == code, has_buffers(pid)) for pid in family] == 3 * [(True, False)]
        finally:
            os.killpg(target.pid, signal.SIGKILL)


def test_a_daemon_that_has_left_the_family_is_restored(tmp_path):
    text = "int main(void) { ANSWER(if (n == 1 && daemon(1, 1)) return 1; hit(getpid())) }"
    with Target(program(tmp_path, text), user=None) as target:
        code = code_of(target.pid)
        with markpatch.trace("app:ev", pid=target.pid, count=1) as trace:
            target.ask()
            (event,) = trace
        assert (event.pid != target.pid, code_of(event.pid) == code, has_buffers(event.pid)) == (True, True, False)


def test_several_pids_and_standard_output(tmp_path):
    path = program(tmp_path, SERVER)
    with Target(path, user=None) as first, Target(path, user=None) as second:
        command = TOOL, "trace", "-e", "app:ev", "--json", "-o", "-", f"--pid={first.pid}", f"--pid={second.pid}"
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as tool:
            eventually(lambda: markpatch.list_process(second.pid)[0].markers[0].state == "call")
            first.ask()
            second.ask()
            printed = tool.stdout.readline()  # Until it prints, the tool may still be attaching.
            first.process.kill()
            second.process.kill()
            events = parsed(printed + tool.stdout.read())
            assert ([event["pid"] for event in events], tool.wait()) == ([first.pid, second.pid], 0)
    assert not (tmp_path / "-").exists()


def test_a_pattern_that_never_matched_is_named_at_the_end(tmp_path):
    result = cli("trace", "-e", "app:ev", "app:evv", "--", "env", program(tmp_path, ONCE))
    assert (result.status, result.out.count("\n"), result.err.count("\n")) == (0, 1, 1)
    assert "'app:evv' never matched" in result.err
    assert "did you mean 'app:ev'" in result.err


def test_what_cannot_match_or_fit_is_refused_before_the_command_runs(tmp_path):
    path = program(tmp_path, f'int main(void) {{ hit(1); MARK(own, "x"); return creat("{tmp_path}/ran", 0600) < 0; }}')
    for pattern, message in [("app:no", "no marker matches"), ("app:ev=%s", "does not fit"), ("own=%d", "its own")]:
        result = cli("trace", "-e", pattern, "--", path)
        assert (result.status, message in result.err) == (2, True), result.err
    assert not (tmp_path / "ran").exists()


def test_the_buffers_leave_a_limited_address_space_to_the_program(tmp_path):
    text = """static pthread_barrier_t all;
    static void *work(void *_) { hit(1); pthread_barrier_wait(&all); return _; }
    int main(void) {
        pthread_attr_t small;
        pthread_t each[100];
        pthread_attr_init(&small), pthread_attr_setstacksize(&small, 65536), pthread_barrier_init(&all, 0, 100);
        for (int n = 0; n < 100; n++) pthread_create(&each[n], &small, work, 0);
        for (int n = 0; n < 100; n++) pthread_join(each[n], 0);
        void *volatile big = malloc(750 << 20);
        return !big;
    }"""
    events, trace = run_traced("app:ev", "sh", "-c", f"ulimit -v 1000000; exec {program(tmp_path, text)}")
    assert (len(events), trace.status) == (100, 0)


def test_mlockall_pins_little(tmp_path):
    need_root("to lock memory")
    text = """int main(void) {
        struct rusage used;
        return hit(1) != 8 || mlockall(MCL_CURRENT) || getrusage(RUSAGE_SELF, &used) || used.ru_maxrss > 200000;
    }"""
    assert capture(TOOL, "trace", "-e", "app:ev", "--", program(tmp_path, text)).returncode == 0


def test_a_handler_that_jumps_out_of_hits_does_not_silence_its_thread(tmp_path):
    text = """static sigjmp_buf back;
    static void leave(int number) { siglongjmp(back, 1); }
    __attribute__((noinline)) static void deep(int depth) { if (depth) deep(depth - 1); MARK(spin, "%d", depth); }
    int main(void) {
        static volatile int jumps;
        signal(SIGALRM, leave);
        sigsetjmp(back, 1);
        if (jumps++ < 40) for (ualarm(200, 0);;) deep(jumps % 2 * jumps);
        for (int n = 0; n < 100; n++) { MARK(after, "%d", n); usleep(2000); }
    }"""
    events, _ = run_traced("*", program(tmp_path, text), buffer_size=64 << 20)
    assert [event.args[0] for event in events if event.marker == "after"] == list(range(100))


@pytest.mark.parametrize("where", ["first thread", "another thread"])
def test_hits_that_were_jumped_out_of_are_ended_though_their_stack_is_never_reused(where, tmp_path):
    """Each hit faults on its string, one step nearer to the top of the stack than the last."""
    text = """static sigjmp_buf back;
    static void leave(int number) { siglongjmp(back, 1); }
    __attribute__((noinline)) static void show(const char *text) { MARK(shown, "%s", text); }
    __attribute__((noinline)) static void deep(int steps) {
        volatile char gap[steps * 32768];
        gap[0] = 0, show((const char *)8 + gap[0]), gap[0] = 1;
    }
    static void *work(void *unused) {
        for (volatile int steps = 12; steps; steps--) if (!sigsetjmp(back, 1)) deep(steps);
        for (int n = 0; n < 10; n++) show("after");
        return 0;
    }
    int main(int count, char **words) {
        pthread_t thread;
        signal(SIGSEGV, leave);
        return *words[1] == 'f' ? !!work(0) : pthread_create(&thread, 0, work, 0) || pthread_join(thread, 0);
    }"""
    events, trace = run_traced("shown", program(tmp_path, text), where)
    assert (trace.status, texts(events), trace.dropped) == (0, 10 * ["after"], 0)


def test_a_very_long_format_is_delivered(tmp_path):
    events, trace = run_traced("own", program(tmp_path, f'int main(void) {{ MARK(own, "{"x" * 70000}"); }}'))
    assert ([len(event.format) for event in events], trace.notices) == ([70000], [])


def test_a_hit_whose_operand_cannot_be_read_is_counted(tmp_path):
    text = '#include "usdt/note.h"\nint main(void) { __asm__(NOTE("bad", "0", "8@(%0)") FILLER :: "r"(8L)); }'
    events, trace = run_traced("app:bad", program(tmp_path, text, f"-I{ROOT}/fixtures"))
    assert (events, trace.dropped, trace.status) == ([], 1, 0)
