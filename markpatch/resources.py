"""Where the C sources and the compiled code that ship with the package are."""

from pathlib import Path


def c_source_dir() -> Path:
    """In the package once that is installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "c_src"
    return installed if installed.is_dir() else package.parent / "c_src"


def c_files(*folders: str) -> list[Path]:
    """The C files in some folders of that."""
    return [path for folder in folders for path in sorted((c_source_dir() / folder).glob("*.c"))]


def include_dir() -> Path:
    """The directory that holds markpatch.h."""
    return c_source_dir() / "include"


def cmake_dir() -> Path:
    """The directory that holds markpatchConfig.cmake."""
    return c_source_dir() / "cmake"


def pkgconfig_dir() -> Path:
    """The directory that holds markpatch-header.pc."""
    return c_source_dir() / "pkgconfig"


def cflags() -> list[str]:
    """The compiler flags that a marked program needs."""
    return [f"-I{include_dir()}"]


def packaged_file(architecture: str, name: str) -> Path | None:
    """A file that was compiled when the package was built. A checkout has none."""
    path = Path(__file__).resolve().parent / "built" / architecture / name
    return path if path.is_file() else None
