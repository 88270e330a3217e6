"""Times the making of a fix in C, a call through its wrapper, and the pause as it goes live."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.inputs import POSTGRES
from benchmarks.report import Row, faster, grows
from benchmarks.stopping import milliseconds_held, milliseconds_stopped
from benchmarks.tools import MARKPATCH, PROGRAMS, WORK, CannotRun, Word, attempt, build, need, run, started

_PATCHEREX = "patcherex2==0.2.14"
_OLDER_DEPENDENCIES = "bitstring<4.4", "pycparser==3.0"  # Its angr does not start with later ones.

TITLE = "Patching in C"
METHOD = f"""Each figure is the median of nine runs, taken by turns with the peer's, and each patched program is run to
see that the fix took effect. A command's time includes its start, and markpatch has an empty cache directory each time.
For the small program both tools compile the fix; the peer is `{_PATCHEREX}` with clang 19, in a virtual environment of
its own. For PostgreSQL, markpatch is given an object, and the peer is `cp` of the file followed by `gcc -O2 -c -fPIC`
of the fix. The wrapped function is three instructions of arithmetic, called in a loop. Its wrapper tests the argument,
and then either adds to the original's result or jumps to the original. The pause is measured by the target, as for
`stopping`: one thread reads the clock through the function that is wrapped, and 30 sleep. The hold is by the tool's own
clock, as for `attaching`: eight threads spend half their time in two nested functions, which are wrapped or traced."""

_TURNS = 9
_OUTPUT = WORK / "patching.out"


def _seconds(*commands: tuple[Word, ...]) -> float:
    began = time.perf_counter()
    for command in commands:
        run(*command)
    return time.perf_counter() - began


def _patch(*words: Word) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return _seconds(("env", f"XDG_CACHE_HOME={cache}", *MARKPATCH, "patch", *words, "-o", _OUTPUT))


def _by_turns(ours: Callable[[], float], theirs: Callable[[], float]) -> tuple[float, float]:
    turns = [(ours(), theirs()) for _ in range(_TURNS)]
    return statistics.median(turn[0] for turn in turns), statistics.median(turn[1] for turn in turns)


def _check_output(text: str, *command: Word) -> None:
    if text not in run(*command).stdout:
        raise CannotRun(f"the fix had no effect on {Path(str(command[0])).name}")


def _patcherex_python() -> Path:
    """Return a Python that has Patcherex2, whose dependencies clash with markpatch's."""
    need("clang-19", "ld.lld-19")
    home = WORK / "patcherex"
    if not (home / "installed").exists():
        run(sys.executable, "-m", "venv", home)
        run(home / "bin/pip", "install", "--quiet", _PATCHEREX, *_OLDER_DEPENDENCIES)
        (home / "installed").touch()
    return home / "bin/python"


def _small_program() -> Row:
    program, theirs = build("names", PROGRAMS / "names.c"), WORK / "names.patcherex"
    python = attempt(_patcherex_python)

    def peer() -> float:
        return _seconds((python, PROGRAMS / "names_fix.py", program, theirs)) if isinstance(python, Path) else 0

    figures = _by_turns(lambda: _patch(program, "--with", PROGRAMS / "names_fix.c"), peer)
    for fixed in (_OUTPUT, theirs) if isinstance(python, Path) else (_OUTPUT,):
        _check_output("-1", fixed, "a name of over fifteen characters")
    their_figure = python if isinstance(python, CannotRun) else figures[1]
    return Row("`patch --with`, a small program", figures[0], "s", "Patcherex2", their_figure, faster(1))


def _postgres() -> Row:
    program, fix = POSTGRES / "postgres", WORK / "postgres_fix.o"
    compile_fix = "gcc", "-O2", "-c", "-fPIC", PROGRAMS / "postgres_fix.c", "-o", fix
    run(*compile_fix)
    ours, theirs = _by_turns(
        lambda: _patch(program, "--with", fix), lambda: _seconds(("cp", program, WORK / "postgres.copy"), compile_fix)
    )
    _check_output("fixed is the PostgreSQL server", _OUTPUT, "--help")
    return Row("`patch --with` an object, PostgreSQL", ours, "s", "`cp` and `gcc -c`", theirs, grows(3), inverted=True)


def _wrapped_call(measure: str, added: int) -> Row:
    source = PROGRAMS / "wrapped.c"
    callee = build("wrapped_callee.o", "-c", "-DCALLEE", source)
    wrapper = build("wrapped_wrapper.o", "-c", "-fPIC", "-DWRAPPER", f"-DADDED={added}", source)
    linked = build("wrapped_linked", source, callee, wrapper, "-Wl,--wrap=scale")
    _patch(build("wrapped", source, callee), "--with", wrapper)
    _check_output(run(linked).stdout.partition(" ")[2], _OUTPUT)
    ours, theirs = _by_turns(lambda: _nanoseconds(_OUTPUT), lambda: _nanoseconds(linked))
    return Row(measure, ours, "ns", "`ld --wrap`", theirs, grows(1.5), inverted=True)


def _nanoseconds(program: Path) -> float:
    return float(run(program).stdout.split()[0])


def _going_live() -> Row:
    program = build("gaps_threads", PROGRAMS / "gaps.c", "-DSLEEPERS=30")
    ours = milliseconds_stopped(program, *MARKPATCH, "patch", "--with", PROGRAMS / "gaps_fix.c", "--pid")
    theirs = milliseconds_stopped(program, *MARKPATCH, "trace", "-e", "bench:*", "--duration", "0.1", "--pid")
    return Row("longest pause under `patch --pid`, 31 threads", ours, "ms", "`trace --pid`", theirs, faster(1))


def _going_live_under_busy_threads() -> Row:
    program = build("busy", PROGRAMS / "busy.c", "-pthread")

    def held(*words: Word) -> float:
        with started(program, stdout=subprocess.PIPE) as target:
            assert target.stdout
            target.stdout.readline()
            return milliseconds_held(*words, "--pid", target.pid)

    ours, theirs = _by_turns(
        lambda: held("patch", "--with", PROGRAMS / "busy_fix.c"),
        lambda: held("trace", "-f", "outer", "-f", "inner", "--count", 1),
    )
    return Row("longest hold for two wrappers, 8 busy threads", ours, "ms", "`trace --pid`", theirs, faster(1))


def rows() -> Iterator[Row]:
    yield _small_program()
    yield _postgres()
    yield _wrapped_call("a call through a wrapper that calls the original", 1)
    yield _wrapped_call("the same with a wrapper that jumps to it", 0)
    yield _going_live()
    yield _going_live_under_busy_threads()
