"""Finds the C sources and the compiled code that ship with the package.

A trace uses only the functions that return strings, and so does without pathlib, which is slow to import.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

PACKAGE = os.path.dirname(os.path.realpath(__file__))
BUILT = f"{PACKAGE}/built"  # Installing compiles our C into this directory, with a folder for each architecture.
STAMP = f"{BUILT}/stamp"  # An editable install keeps its `source_stamp` here.


def _c_source_root() -> str:
    installed = f"{PACKAGE}/c_src"
    return installed if os.path.isdir(installed) else f"{os.path.dirname(PACKAGE)}/c_src"


def c_source_dir() -> Path:
    """Return the c_src directory, which is inside an installed package and next to the package in a checkout."""
    from pathlib import Path

    return Path(_c_source_root())


def c_source_files() -> list[str]:
    """Return the path of every file below c_src, relative to that directory and in order."""
    root = _c_source_root()
    return sorted(path[len(root) + 1 :] for path in _files_below(root))


def _files_below(directory: str) -> Iterator[str]:
    for entry in list(os.scandir(directory)):
        if entry.is_dir():
            yield from _files_below(entry.path)
        else:
            yield entry.path


def c_files(*folders: str) -> list[Path]:
    """Return the C files in some subdirectories of c_src."""
    return [path for folder in folders for path in sorted((c_source_dir() / folder).glob("*.c"))]


def include_dir() -> Path:
    """Return the directory that holds markpatch.h."""
    return c_source_dir() / "include"


def cmake_dir() -> Path:
    """Return the directory that holds markpatchConfig.cmake."""
    return c_source_dir() / "cmake"


def pkgconfig_dir() -> Path:
    """Return the directory that holds markpatch-header.pc."""
    return c_source_dir() / "pkgconfig"


def cflags() -> list[str]:
    """Return the compiler flags that a marked program needs."""
    return [f"-I{include_dir()}"]


def packaged_file(architecture: str, name: str) -> str | None:
    """Return the path of a file that was compiled for this installation, or None if there is none or it is stale."""
    path = f"{BUILT}/{architecture}/{name}"
    return path if os.path.isfile(path) and _is_built_from_these_sources() else None


def has_packaged_code(architecture: str) -> bool:
    """Return whether our C was compiled for an architecture when it was installed, and is not stale."""
    return os.path.isdir(f"{BUILT}/{architecture}") and _is_built_from_these_sources()


def source_stamp() -> str:
    """Return the size and the time of last change of our C sources, and of the modules that give their flags."""
    paths = list(_files_below(_c_source_root()))
    paths += [entry.path for entry in os.scandir(f"{PACKAGE}/native") if entry.name.endswith(".py")]
    paths += filter(os.path.isfile, [f"{entry.path}/__init__.py" for entry in os.scandir(f"{PACKAGE}/arch")])
    return "".join(f"{status.st_size} {status.st_mtime_ns}\n" for status in map(os.stat, sorted(paths)))


@functools.cache
def _is_built_from_these_sources() -> bool:
    """Return whether the compiled code is current. Only in a checkout can the sources change after installing."""
    if os.path.dirname(_c_source_root()) == PACKAGE:
        return True
    try:
        with open(STAMP) as stamp:
            return stamp.read() == source_stamp()
    except OSError:
        return False
