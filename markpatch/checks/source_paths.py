"""Finds a source file in its repository, given the name that the compiler recorded in some build directory."""

from collections.abc import Iterator
from pathlib import Path


def in_repository(name: str, binary: str, root: Path | None) -> Path | None:
    """Return a source file's path relative to the top of its repository, or None if it is not found.

    `binary` is the file that records `name`. `root` is the top of the repository, or None to look for a git work tree.
    """
    built = Path(binary).absolute().parent
    roots = [root.resolve()] if root else [_work_tree(start) or Path.cwd() for start in (Path.cwd(), built)]
    for found in _candidates(Path(name), built, roots):
        if _is_file(found):
            found = found.resolve()
            tops = roots if root else [_work_tree(found), *roots]
            for top in tops:
                if top and found.is_relative_to(top):
                    return found.relative_to(top)
    return None


def _candidates(name: Path, built: Path, roots: list[Path]) -> Iterator[Path]:
    """Yield the paths that a recorded name may stand for.

    The compiler ran in or above the binary's directory. If the sources have moved since, the end of the name still
    fits.
    """
    yield from (start / name for start in (built, *built.parents, Path.cwd()))
    parts = [part for part in name.parts if part not in ("..", name.anchor)]
    yield from (root.joinpath(*parts[skipped:]) for skipped in range(len(parts)) for root in roots)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a name from a binary may be too long, or lead where we may not look
        return False


def _work_tree(path: Path) -> Path | None:
    """Return the top of the git work tree around a path. A submodule counts as part of the repository around it."""
    folders = [folder for folder in (path, *path.parents) if (folder / ".git").exists()]
    return next((folder for folder in folders if (folder / ".git").is_dir()), folders[-1] if folders else None)
