"""Processes for the tool to attach to, and running the tool without privileges."""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import markpatch.api.disable
import markpatch.api.enable
import markpatch.api.list
import markpatch.checks.preflight
import markpatch.cli.disable
import markpatch.cli.enable
import markpatch.targets.process.ptrace.tracee
import markpatch.targets.process.transaction  # noqa: F401 - imported now, as an unprivileged child may not be able to read them
from support.tools import FIXTURES, build, cli

NOBODY = 65534 if os.geteuid() == 0 else None
# The unprivileged user cannot write to the checkout. markpatch creates this cache, and checks that it is safe.
NOBODYS_CACHE = f"{tempfile.gettempdir()}/markpatch-cache-of-nobody"


@contextlib.contextmanager
def open_directory():
    """Yield a temporary directory that any user can read."""
    path = Path(tempfile.mkdtemp(prefix="markpatch-test-"))
    try:
        path.chmod(0o755)
        yield path
    finally:
        shutil.rmtree(path)


def native(isa):
    """Return the flags that let the kernel run a build of this instruction set without an emulator."""
    cross = "/usr/i686-linux-gnu/lib"
    return [f"-Wl,--dynamic-linker={cross}/ld-linux.so.2,--disable-new-dtags,-rpath={cross}"] if isa == "i386" else []


def build_target(directory, *flags, isa="x86_64"):
    """Build fixtures/outside/target.c and its library, and return the program."""
    flags = "-O2", "-Wno-maybe-uninitialized", *flags
    library = build(directory / "libplugin.so", FIXTURES / "outside/plugin.c", "-shared", "-fPIC", *flags, isa=isa)
    return build(
        directory / "target", FIXTURES / "outside/target.c", library, "-pthread", *native(isa), *flags, isa=isa
    )


class Target:
    """A running program that answers each line of its input. It is killed when the `with` block ends."""

    def __init__(self, *command, user=NOBODY, **options):
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self.process = subprocess.Popen(command, text=True, user=user, group=user, **pipes, **options)
        self.pid = self.process.pid
        self.ask()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        self._errors.close()

    def ask(self):
        """Have the program hit its markers. Returns its answer, and the lines that the markers printed."""
        errors = self._errors.fileno()
        start = os.fstat(errors).st_size
        self.process.stdin.write("\n")
        self.process.stdin.flush()
        answer = self.process.stdout.readline().strip()
        return answer, os.pread(errors, 1 << 20, start).decode().splitlines()


def fork_unprivileged(action):
    """Start `action` in a child of the unprivileged user. Gives its id, and a pipe with the action's result."""
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        return child, os.fdopen(reader)
    try:
        if NOBODY:
            os.setgroups([])
            os.setresgid(NOBODY, NOBODY, NOBODY)
            os.setresuid(NOBODY, NOBODY, NOBODY)
            ctypes.CDLL(None).prctl(4, 1)  # dumpable, as after an exec
            os.environ["XDG_CACHE_HOME"] = NOBODYS_CACHE
        os.write(writer, json.dumps(action()).encode())
    finally:
        os._exit(0)


def unprivileged_cli(*arguments):
    """Run the command line in a child of the unprivileged user. Returns its status, output and errors."""
    cli("list", "--json", "/proc/self/exe")  # loads what the command line imports late
    child, pipe = fork_unprivileged(lambda: cli(*arguments))
    with pipe:
        result = json.load(pipe)
    os.waitpid(child, 0)
    return result


class SharedList:
    """A list to which a forked process, such as the helper that stops threads, can append JSON values."""

    def __init__(self, directory):
        self._path = directory / "shared-list"
        self._path.touch()

    def append(self, value):
        with self._path.open("a") as file:
            print(json.dumps(value), file=file)

    def __iter__(self):
        return map(json.loads, self._path.read_text().splitlines())

    def __len__(self):
        return len(list(iter(self)))
