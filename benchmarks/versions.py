"""The last release, taken from the git history, so that it can be measured beside this checkout."""

import compileall
import functools
import sys
from pathlib import Path

from benchmarks.tools import ROOT, WORK, Word, run

RELEASE = "25f354f"


@functools.cache
def release_directory() -> Path:
    """Return the directory that holds the release's package, with its bytecode compiled."""
    directory = WORK / f"release-{RELEASE}"
    if not directory.exists():
        archive = WORK / "release.tar"
        run("git", "-C", ROOT, "archive", "-o", archive, RELEASE, "markpatch", "c_src")
        directory.mkdir()
        run("tar", "-xf", archive, "-C", directory)
        compileall.compile_dir(directory / "markpatch", quiet=1)
    return directory


def command_of(version: Path) -> tuple[Word, ...]:
    """Return the words that start the markpatch in a directory. `python -m` looks in the current directory first."""
    return "env", "-C", version, sys.executable, "-m", "markpatch"
