"""Finds the C sources and the compiled code that ship with the package."""

import functools
import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
BUILT = PACKAGE / "built"  # Installing compiles our C into this directory, with a folder for each architecture.
STAMP = BUILT / "stamp"  # An editable install keeps its `source_stamp` here.


def c_source_dir() -> Path:
    """Return the c_src directory, which is inside an installed package and next to the package in a checkout."""
    installed = PACKAGE / "c_src"
    return installed if installed.is_dir() else PACKAGE.parent / "c_src"


def c_source_files() -> list[str]:
    """Return the path of every file below c_src, relative to that directory and in order."""
    root = os.path.join(c_source_dir(), "")
    return sorted(os.path.join(folder, name)[len(root) :] for folder, _, names in os.walk(root) for name in names)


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


def packaged_file(architecture: str, name: str) -> Path | None:
    """Return the path of a file that was compiled for this installation, or None if there is none or it is stale."""
    path = BUILT / architecture / name
    return path if path.is_file() and _is_built_from_these_sources() else None


def source_stamp() -> str:
    """Return the size and the time of last change of our C sources, and of the modules that give their flags."""
    sources = c_source_dir()
    paths = [f"{sources}/{name}" for name in c_source_files()]
    paths += sorted(map(str, (*PACKAGE.glob("native/*.py"), *PACKAGE.glob("arch/*/__init__.py"))))
    return "".join(f"{status.st_size} {status.st_mtime_ns}\n" for status in map(os.stat, paths))


@functools.cache
def _is_built_from_these_sources() -> bool:
    """Return whether the compiled code is current. Only in a checkout can the sources change after installing."""
    if c_source_dir().parent == PACKAGE:
        return True
    try:
        return STAMP.read_text() == source_stamp()
    except OSError:
        return False
