"""Where in its repository a file is that a compiler named from the directory of some build."""

from collections.abc import Iterator
from pathlib import Path


def in_repository(name: str, binary: str, root: Path | None) -> Path | None:
    """The path from `root`, or with None from the top of its work tree. `binary` is the file that has the name."""
    built = Path(binary).absolute().parent
    roots = [root.resolve()] if root else [_work_tree(start) or Path.cwd() for start in (Path.cwd(), built)]
    for found in _candidates(Path(name), built, roots):
        if _is_file(found):
            found = found.resolve()
            for top in roots if root else [_work_tree(found), *roots]:
                if top and found.is_relative_to(top):
                    return found.relative_to(top)
    return None


def _candidates(name: Path, built: Path, roots: list[Path]) -> Iterator[Path]:
    """The compiler ran in or above the binary's directory. If the sources have moved since, the name's end fits."""
    yield from (start / name for start in (built, *built.parents, Path.cwd()))
    parts = [part for part in name.parts if part not in ("..", name.anchor)]
    yield from (root.joinpath(*parts[skipped:]) for skipped in range(len(parts)) for root in roots)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a name from a binary may be too long, or lead where we may not look
        return False


def _work_tree(path: Path) -> Path | None:
    """A submodule, whose .git is a file, counts as part of any repository around it."""
    folders = [folder for folder in (path, *path.parents) if (folder / ".git").exists()]
    return next((folder for folder in folders if (folder / ".git").is_dir()), folders[-1] if folders else None)
