"""The control channel, and load and unload through it."""

import contextlib
import ctypes
import os
import resource
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from support.confined import WITHOUT_PTRACE
from support.tools import FIXTURES, ROOT, build, build_text, capture, check, cli, lacking, need_root
from support.tracing import eventually, program

import markpatch
from markpatch.targets.process.procfs.maps import blocked_call, status_of, threads_of
from markpatch.targets.process.runtime import channel

LIVE = FIXTURES / "live"
SHARED = ["-shared", "-fPIC"]
STRANGER = 54321


@pytest.fixture(scope="module")
def built():
    """A directory that other users can read."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name).resolve()
        directory.chmod(0o755)
        markpatch.build_runtime(directory)
        for each in ("server", "unruly"):
            build(directory / each, LIVE / f"{each}.c", "-pthread")
        build(directory / "closer", LIVE / "closer.c", "-pthread", "-rdynamic")
        for library in ("count", "log"):
            build(directory / f"{library}.so", LIVE / f"{library}.c", *SHARED)
        yield directory


def ask(process, line):
    print(line, file=process.stdin, flush=True)
    return int(process.stdout.readline())


def finish(process):
    _, err = process.communicate(timeout=20)
    assert process.returncode == 0, err
    return err.splitlines()


@pytest.fixture
def start(built):
    started = []

    def start(name, control="1", wrapper=(), **options):
        environment = {"LD_PRELOAD": str(built / "libmarkpatch.so"), "MARKPATCH_CONTROL": control}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen([*wrapper, built / name], env=environment, text=True, **pipes, **options))
        ask(started[-1], "hello")
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def refused(*arguments):
    result = cli(*arguments)
    assert result.status == 2, result
    return result.err


def as_user(uid, action):
    """What `action` raises or returns in a child process of that user, as text."""
    need_root("for changing user")
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.setuid(uid)
            os.write(writing, repr(action()).encode())
        except Exception as error:
            os.write(writing, str(error).encode())
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    with open(reading) as pipe:
        return pipe.read()


def test_two_libraries_and_the_first_leaves_first(built, start):
    server = start("server")
    for verb, library in (("load", "count"), ("load", "log"), ("unload", "count"), ("unload", "log")):
        assert cli(verb, "--pid", server.pid, built / f"{library}.so").status == 0
        assert (f"{library}.so" in Path(f"/proc/{server.pid}/maps").read_text()) == (verb == "load")
        ask(server, f"{verb} {library}")
    assert finish(server) == ["log: request 3 is load log", "count: 2 requests", "log: request 4 is unload count"]


def test_unloading_waits_for_a_probe_that_is_running(built, start, tmp_path):
    text = """
        #include <markpatch/runtime.h>
        #include <unistd.h>
        static _Atomic int inside;
        static void slow(void *d, const char *n, const char *f, va_list a) {
            (void)d, (void)n, (void)f, (void)a; inside++; usleep(2000); inside--;
        }
        __attribute__((constructor)) static void start(void) {
            if (mark_attach("spin", 0, slow, 0) < 1) _exit(8);
            while (!inside) usleep(100);
        }
        __attribute__((destructor)) static void finish(void) { if (inside) _exit(9); }
    """
    library = build_text(tmp_path, text, *SHARED)
    process = start("unruly")
    assert ask(process, "spin") == ask(process, "spin") == 0
    for _ in range(30):
        markpatch.load(process.pid, library)
        assert markpatch.unload(process.pid, library) == ()
    assert finish(process) == []


def test_mistakes_are_explained(built, start, tmp_path):
    pid = start("server").pid
    unresolved = build_text(tmp_path, "void absent(void); void f(void) { absent(); }", *SHARED)
    (tmp_path / "cut.so").write_bytes((built / "log.so").read_bytes()[:5000])
    os.mkfifo(tmp_path / "fifo")
    assert "undefined symbol: absent" in refused("load", "--pid", pid, unresolved)
    assert "No such file" in refused("load", "--pid", pid, tmp_path / "missing.so")
    assert "truncated" in refused("load", "--pid", pid, tmp_path / "cut.so")
    assert "not a regular file" in refused("load", "--pid", pid, tmp_path / "fifo")
    assert "already in the process" in refused("load", "--pid", pid, built / "libmarkpatch.so")
    markpatch.load(pid, built / "log.so")
    assert "already loaded" in refused("load", "--pid", pid, built / "log.so")
    message = refused("unload", "--pid", pid, built / "count.so")
    assert "is not loaded" in message and str(built / "log.so") in message
    assert "no such process" in refused("load", "--pid", 2**22 + 1, built / "log.so")


def test_a_library_that_cannot_leave_memory_is_detached(start, tmp_path):
    library = build(tmp_path / "log.so", LIVE / "log.c", *SHARED, "-Wl,-z,nodelete")
    server = start("server")
    markpatch.load(server.pid, library)
    assert "stays in memory" in cli("unload", "--pid", server.pid, library).err
    ask(server, "unseen")
    assert finish(server) == []


def test_the_channel_is_off_unless_asked_for(built, start):
    pid = start("server", control="0").pid
    assert os.listdir(f"/proc/{pid}/task") == [str(pid)]
    assert "markpatch run --" in refused("load", "--pid", pid, built / "log.so")


def test_the_channel_is_off_in_a_setgid_program(built, start):
    need_root("for giving a file away")
    flags = [f"-L{built}", f"-Wl,-rpath,{built},--no-as-needed", "-lmarkpatch"]
    program = build(built / "privileged", LIVE / "server.c", *flags)
    assert len(os.listdir(f"/proc/{start('privileged').pid}/task")) == 2
    os.chown(program, -1, STRANGER)
    program.chmod(0o2755)
    pid = start("privileged").pid
    if f"\t{STRANGER}\t" not in Path(f"/proc/{pid}/status").read_text():
        lacking("a temporary directory that honours setgid")
    assert len(os.listdir(f"/proc/{pid}/task")) == 1


def test_only_the_user_and_root_are_answered(built, start):
    need_root("for changing user")
    pid = start("server", user=STRANGER).pid
    library = built / "log.so"
    assert "only its own user or root" in as_user(STRANGER + 1, lambda: markpatch.load(pid, library))
    assert as_user(STRANGER, lambda: markpatch.load(pid, library)) == "None"
    assert markpatch.unload(pid, library) == ()


def test_another_process_cannot_answer_for_it(built, start):
    pid = start("server", control="0").pid
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as other:
        other.bind(f"\0markpatch.{pid}.{0:016x}")
        other.listen()
        assert "no control channel" in refused("unload", "--pid", pid, built / "log.so")


def test_stalled_and_malformed_clients(built, start):
    server = start("server")
    descriptors = len(os.listdir(f"/proc/{server.pid}/fd"))
    header = struct.Struct("<4sHH").pack
    for message, complaint in {
        b"x": b"not a control message",
        header(b"mkpc", 2, 1): b"another version",
        header(b"mkpc", 1, 1) + b"/" * 9000: b"too long",
        header(b"mkpc", 1, 0): b"no command 0",
        header(b"mkpc", 1, 999): b"no command 999",
        header(b"mkpc", 1, 1) + b"/a\0b": b"absolute path",
    }.items():
        with channel.connect(server.pid) as connection:
            socket.send_fds(connection, [message], [connection.fileno()] * 3)
            assert complaint in connection.recv(5000)
            assert connection.recv(1) == b""
    assert len(os.listdir(f"/proc/{server.pid}/fd")) == descriptors
    with contextlib.ExitStack() as stack:
        for _ in range(50):
            stack.enter_context(channel.connect(server.pid))
        markpatch.load(server.pid, built / "log.so", timeout=3)
        assert ask(server, "alive") == 5


def test_a_stopped_process_times_out(built, start):
    server = start("server")
    server.send_signal(signal.SIGSTOP)
    os.waitpid(server.pid, os.WUNTRACED)
    with pytest.raises(markpatch.MarkpatchError, match="no answer"):
        markpatch.load(server.pid, built / "log.so", timeout=0.1)


def test_descriptors_and_signals_are_the_programs(built, start):
    process = start("unruly", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)))
    assert ask(process, "open") == 3
    assert ask(process, "signal") == signal.SIGUSR1
    # Under a seccomp filter, the channel's thread would open its next socket in the program's table.
    eventually(lambda: all(blocked_call(process.pid, thread) for thread in threads_of(process.pid)))
    ask(process, "trample")
    markpatch.load(process.pid, built / "count.so")
    assert ask(process, "count") == 910 - 3


def can_have_own_table(pid):
    """Return whether a process's channel can move to a descriptor table of its own. That takes `close_range`."""
    if status_of(pid).get("Seccomp", "0") != "0":
        return False
    close_range, unused_descriptor = 436, 1 << 30
    return ctypes.CDLL(None).syscall(close_range, unused_descriptor, unused_descriptor, 0) == 0


@pytest.fixture(params=["as it is", "under seccomp"])
def closer(request, built, start, tmp_path):
    """A program that has closed the channel's listener, and has opened a file just as the runtime made another."""
    wrapper = []
    if request.param == "under seccomp":
        preload = f"LD_PRELOAD={built}/libmarkpatch.so"
        wrapper = ["env", "-u", "LD_PRELOAD", program(tmp_path, WITHOUT_PTRACE), shutil.which("env"), preload]
    process = start("closer", wrapper=wrapper)
    ask(process, "close")
    eventually(lambda: list(channel._listeners(process.pid)))
    return process


def test_a_program_that_closes_the_listener_loses_a_file_only_if_the_table_is_shared(built, closer):
    source = '#include <stdio.h>\n__attribute__((constructor)) static void greet(void) { fputs("hello", stderr); }'
    markpatch.load(closer.pid, build_text(built, source, *SHARED, name="greeting.so"))
    assert ask(closer, "read") == (0 if can_have_own_table(closer.pid) else -1)
    markpatch.unload(ask(closer, "fork"), built / "greeting.so")
    assert finish(closer) == ["hello"]


def test_a_channel_that_has_been_reopened_does_not_keep_a_process_alive(closer):
    assert (closer.communicate("leave\n", timeout=60), closer.returncode) == (("left\n", ""), 0)


def test_a_forked_child_has_its_own_channel(built, start):
    process = start("unruly")
    markpatch.load(process.pid, built / "log.so")
    child = ask(process, "fork")
    assert child != process.pid
    markpatch.unload(child, built / "log.so")
    ask(process, "unseen")
    assert "already loaded" in refused("load", "--pid", process.pid, built / "log.so")
    assert finish(process) == ["log: request 0 is other"]


def test_the_channel_does_not_keep_a_process_alive(start):
    process = start("unruly")
    print("leave", file=process.stdin, flush=True)
    assert process.wait(10) == 0


def test_a_process_whose_first_thread_has_left(built, start):
    process = start("unruly")
    ask(process, "spin")
    print("leave", file=process.stdin, flush=True)
    while process.poll() is None and os.path.exists(f"/proc/{process.pid}/exe"):
        time.sleep(0.01)
    markpatch.load(process.pid, built / "log.so")
    assert markpatch.unload(process.pid, built / "log.so") == ()


@pytest.mark.parametrize("namespace", ["--pid", "--net"])
def test_other_namespaces(built, start, namespace):
    if capture("unshare", namespace, "true").returncode:
        lacking("the right to make a namespace")
    preload = f"LD_PRELOAD={built}/libmarkpatch.so"
    wrapper = ["env", "-u", "LD_PRELOAD", "unshare", namespace, "--kill-child", "env", preload]
    process = start("unruly", wrapper=wrapper)
    pid = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())
    if namespace == "--net":
        assert "nsenter --net" in refused("load", "--pid", pid, built / "log.so")
    else:
        markpatch.load(pid, built / "log.so")
        assert ask(process, "pid") == 1
        assert finish(process) == ["log: request 0 is other"]


def test_the_parser_under_sanitizers(tmp_path):
    runtime = ROOT / "c_src/runtime"
    flags = ["-DSTANDALONE", f"-I{runtime}", "-fsanitize=address,undefined", "-fno-sanitize-recover"]
    fuzzer = build(tmp_path / "fuzz", LIVE / "fuzz_message.c", runtime / "control_message.c", *flags)
    assert int(check(fuzzer)) == channel.MAX_BODY + 1  # one message of each length that is allowed
