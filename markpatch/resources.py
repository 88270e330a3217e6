"""Finds the C sources and the compiled code that ship with the package."""

from pathlib import Path


def c_source_dir() -> Path:
    """Return the c_src directory, which is inside an installed package and next to the package in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "c_src"
    return installed if installed.is_dir() else package.parent / "c_src"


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
    """Return the path of a file that was compiled when the package was built, or None, as in a checkout."""
    path = Path(__file__).resolve().parent / "built" / architecture / name
    return path if path.is_file() else None
