"""Holds a process from just before an exec until its new program is ready to run its first instruction."""

import functools
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable

from markpatch.arch.threads import Registers
from markpatch.targets.process.launch.command import Launch, gains_privileges
from markpatch.targets.process.launch.signals import ignored_by_caller, restore_signals
from markpatch.targets.process.modules import Process
from markpatch.targets.process.ptrace.tracee import BusyError, Stop, Tracee, as_tracer

_ON_THE_WAY, _IN_EXEC = 2.0, 60.0  # seconds to wait for a thread to reach its exec call, and to get through it
_MOST_STOPS = 1000  # ptrace stops to wait through for the exec call, as a signal handler may lead the thread elsewhere
_CURRENT_DIRECTORY = -100
_LONGEST_PATH = 4096


class PrivilegedError(Exception):
    """A thread is about to run a program that would not get its privileges under ptrace. The message is its path."""


class Command(subprocess.Popen[bytes]):
    """A child process that we trace now and then. A plain Popen would take a ptrace stop for its end."""

    def poll(self) -> int | None:
        try:
            event = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return super().poll()
        has_ended = event is not None and event.si_code in (os.CLD_EXITED, os.CLD_KILLED, os.CLD_DUMPED)
        return super().poll() if has_ended else self.returncode

    def wait(self, timeout: float | None = None) -> int:
        started = time.monotonic()
        while (status := self.poll()) is None:
            waited = time.monotonic() - started
            if timeout is not None and waited > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(min(0.0005 + waited / 4, 0.02))
        return status


def start_held(launch: Launch, prepare: Callable[[Tracee], None]) -> Command:
    """Start a command, and call `prepare` before it runs. If that raises, the command never does."""
    (ready, say_ready), (go, say_go) = os.pipe(), os.pipe()
    errors: list[BaseException] = []

    def hold() -> None:
        try:
            as_tracer(functools.partial(_hold_child, ready, say_go, prepare))
        except BaseException as error:
            errors.append(error)

    holder = threading.Thread(target=hold, name="markpatch-holder")
    holder.start()
    try:
        # The command gets the descriptors that we were given, as from a shell.
        command = Command(
            launch.arguments,
            executable=launch.executable,
            env=launch.environment,
            close_fds=False,
            preexec_fn=functools.partial(_await_tracer, say_ready, go, say_go, ignored_by_caller()),
        )
    finally:
        os.close(say_ready)
        os.close(go)
        holder.join()
    if errors:
        command.wait()
        raise errors[0]
    return command


def _await_tracer(say_ready: int, go: int, say_go: int, ignored: frozenset[signal.Signals]) -> None:
    """In the child, before its exec: report our pid, and wait until the parent has become our tracer."""
    restore_signals(ignored)
    os.close(say_go)
    os.write(say_ready, b"%d" % os.getpid())
    if not os.read(go, 1):
        os._exit(127)


def _hold_child(ready: int, say_go: int, prepare: Callable[[Tracee], None]) -> None:
    """Trace the child through its exec, and call `prepare` there. The child is killed if that raises."""
    with open(ready, "rb", buffering=0) as reader, open(say_go, "wb", buffering=0) as writer:
        pid = int(reader.read(32) or 0)
        tracee = Tracee(pid, pid)
        if not pid or not tracee.seize():
            return
        writer.write(b"!")
    while tracee.wait(_IN_EXEC) not in (Stop.EXEC, Stop.GONE):
        tracee.resume()
    try:
        if tracee.stop is Stop.EXEC:
            prepare(tracee)
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        raise
    tracee.release()


def cross_exec(pid: int, thread: int, let_go_on: Callable[[], None], prepare: Callable[[Tracee], None]) -> None:
    """Trace a thread that waits just before an exec through that call, and call `prepare` if the exec succeeds.

    `let_go_on` ends the thread's wait. Raises PrivilegedError.
    """

    def work() -> None:
        tracee = Tracee(pid, thread)
        if not tracee.seize():
            return
        try:
            tracee.interrupt()
            tracee.wait()
            with Process(thread) as process:
                let_go_on()
                has_new_program = _run_to_call(process, tracee) and _run_call(tracee)
            if has_new_program:
                prepare(tracee)
        finally:
            tracee.release()

    as_tracer(work)


def _run_to_call(process: Process, tracee: Tracee) -> bool:
    """Run a thread until it enters execve or execveat. Returns False if it does not get there."""
    rules, is_inside = process.architecture.threads, False
    for _ in range(_MOST_STOPS):
        tracee.resume(to_system_call=True)
        try:
            stop = tracee.wait(_ON_THE_WAY)
        except BusyError:
            return False
        if stop is Stop.GONE:
            return False
        is_inside ^= stop is Stop.SYSTEM_CALL
        if stop is Stop.SYSTEM_CALL and is_inside:
            registers = tracee.registers(process.architecture)
            if registers[rules.entered_number] in (rules.calls.execve, rules.calls.execveat):
                _check_program(process, tracee.thread, registers)
                return True
    return False


def _check_program(process: Process, thread: int, registers: Registers) -> None:
    """Raise PrivilegedError if the exec call in these registers is for a program that gains privileges."""
    rules = process.architecture.threads
    first, second = (registers[name] for name in rules.arguments[:2])
    has_directory = registers[rules.entered_number] == rules.calls.execveat
    directory = first & 0xFFFFFFFF if has_directory else _CURRENT_DIRECTORY & 0xFFFFFFFF
    path = os.fsdecode(process.read(second if has_directory else first, _LONGEST_PATH).partition(b"\0")[0])
    base = f"/proc/{thread}/cwd" if directory == _CURRENT_DIRECTORY & 0xFFFFFFFF else f"/proc/{thread}/fd/{directory}"
    root = f"/proc/{thread}/root"
    if gains_privileges(root + path if path.startswith("/") else f"{base}/{path}".removesuffix("/"), root):
        raise PrivilegedError(path or os.readlink(base))


def _run_call(tracee: Tracee) -> bool:
    """Run a thread through its exec call, and return whether that has succeeded."""
    tracee.resume(to_system_call=True)
    if tracee.wait(_IN_EXEC) is Stop.GONE and tracee.thread != tracee.pid:
        tracee.thread, tracee.stop = tracee.pid, None  # an exec gives a thread the id of its process
        tracee.wait(_IN_EXEC)
    return tracee.stop is Stop.EXEC
