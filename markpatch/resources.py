"""Where the C sources that ship with the package are."""

from pathlib import Path


def c_source_dir() -> Path:
    package = Path(__file__).resolve().parent
    installed = package / "c_src"
    return installed if installed.is_dir() else package.parent / "c_src"


def include_dir() -> Path:
    """The directory that holds markpatch.h."""
    return c_source_dir() / "include"


def cflags() -> list[str]:
    """The compiler flags that a marked program needs."""
    return [f"-I{include_dir()}"]
