"""Building programs, running them, and measuring them from outside."""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "benchmarks/programs"
INCLUDE = ROOT / "c_src/include"
WORK = ROOT / "build/benchmarks"
MARKPATCH = (str(Path(sys.executable).with_name("markpatch")),)
PATIENCE = 120  # seconds for any one command

Word = str | int | Path
T = TypeVar("T")


class CannotRun(Exception):
    """Why there is no figure."""


def attempt(measure: Callable[..., T], *arguments: Any) -> T | CannotRun:
    """A peer's figure, or the reason that there is none."""
    try:
        return measure(*arguments)
    except CannotRun as reason:
        return reason


def need(*programs: str) -> None:
    for program in programs:
        if not shutil.which(program):
            raise CannotRun(f"{program} is not installed")


def complaint(command: Sequence[Word], errors: str) -> CannotRun:
    name = "markpatch" if MARKPATCH[0] in command else Path(str(command[0])).name
    lines = errors.replace(f"{ROOT}/", "").strip().splitlines() or ["no message"]
    telling = [line for line in lines if "error" in line.lower()] or lines
    return CannotRun(f"{name} failed: {telling[-1].strip()[:200]}")


def run(*command: Word, **options: Any) -> subprocess.CompletedProcess[str]:
    need(str(command[0]))
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    try:
        done = subprocess.run([str(word) for word in command], text=True, timeout=PATIENCE, **options)
    except subprocess.TimeoutExpired:
        raise complaint(command, f"not finished after {PATIENCE} s") from None
    if done.returncode:
        raise complaint(command, done.stderr or f"status {done.returncode}")
    return done


@contextlib.contextmanager
def started(*command: Word, **options: Any) -> Iterator[subprocess.Popen[str]]:
    """A process that lasts no longer than the block."""
    need(str(command[0]))
    with subprocess.Popen([str(word) for word in command], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


def build(name: str, *arguments: Word, cc: str = "gcc") -> Path:
    run(cc, "-O2", "-pthread", f"-I{INCLUDE}", f"-I{PROGRAMS}", *arguments, "-o", WORK / name)
    return WORK / name


def cached(name: str, recipe: str, make: Callable[[Path], object]) -> Path:
    """A file that is made again only when its recipe, markpatch's header or the compiler changes."""
    headers = [path.read_text() for path in sorted(INCLUDE.rglob("*.h"))]
    key = hashlib.sha256("\0".join([recipe, run("gcc", "--version").stdout, *headers]).encode()).hexdigest()
    path, stamp = WORK / name, WORK / f"{name}.key"
    if not (path.exists() and stamp.exists() and stamp.read_text() == key):
        stamp.unlink(missing_ok=True)
        make(path)
        stamp.write_text(key)
    return path


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def cost(*command: Word, tries: int = 6, budget: float = 4.0) -> Cost:
    """The best wall time of as many runs as start within the budget, and the private memory of the first."""
    began = time.perf_counter()
    megabytes = _private_megabytes(*command)
    times = [time.perf_counter() - began]
    while len(times) < tries and sum(times) < budget:
        began = time.perf_counter()
        run(*command, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    return Cost(min(times), megabytes)


def _private_megabytes(*command: Word) -> float:
    """The peak of RssAnon. The kernel's own high-water mark would count the pages of mapped files."""
    peak = 0
    deadline = time.monotonic() + PATIENCE
    with started(*command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and time.monotonic() < deadline:
            _, found, rest = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")
            peak = max(peak, int(rest.split()[0]) if found else 0)
            time.sleep(0.001)
        if process.poll() is None:
            raise complaint(command, f"not finished after {PATIENCE} s")
    if process.returncode:
        run(*command)  # for its message
        raise complaint(command, f"status {process.returncode}")
    return peak * 1024 / 1e6


def apart(*command: Word) -> tuple[Word, ...]:
    """The command with no network, and its own /run and /dev/shm, where LTTng would meet a system daemon."""
    as_root = () if os.geteuid() == 0 else ("--map-root-user",)
    script = 'mount -t tmpfs tmpfs /run && mount -t tmpfs tmpfs /dev/shm && exec "$@"'
    return (
        "env",
        f"LTTNG_HOME={WORK}/lttng",
        "unshare",
        *as_root,
        "--net",
        "--mount",
        "sh",
        "-c",
        script,
        "sh",
        *command,
    )
