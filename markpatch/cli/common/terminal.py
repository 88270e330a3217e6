"""Printing. Text from a binary passes through `printable` on its way out."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from markpatch.cli.common.streams import give_up_on
from markpatch.errors import MarkpatchError
from markpatch.model import Site
from markpatch.names import printable

if TYPE_CHECKING:
    Verbs: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Verbs = Any

T = TypeVar("T")

_STYLES = {"bold": "1", "red": "1;31", "green": "32", "magenta": "1;35", "cyan": "36"}


def add_pid(parser: argparse.ArgumentParser) -> None:
    """Add --pid, which gives the list `pids`."""
    text = "act on this running process, not on a file; it can be repeated"
    parser.add_argument("--pid", dest="pids", type=int, action="append", default=[], metavar="PID", help=text)


def only_one(option: str, values: Sequence[T]) -> T:
    """Return the value of an option that names what to act on, and refuse if it was given several."""
    if len(set(values)) > 1:
        given = " and ".join(map(str, dict.fromkeys(values)))
        raise MarkpatchError(f"{option} takes one value here, and was given {given}; run the command once for each")
    return values[0]


def add_children(parser: argparse.ArgumentParser) -> None:
    """Add --children."""
    parser.add_argument("--children", action="store_true", help="with --pid: also the descendants that it has now")


def add_despite_seccomp(parser: argparse.ArgumentParser) -> None:
    """Add --despite-seccomp."""
    parser.add_argument("--despite-seccomp", action="store_true", help="go on though a seccomp filter could kill it")


def say(message: str) -> None:
    """A message that cannot be written changes neither the job nor its status."""
    try:
        print(f"markpatch: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:
        give_up_on(sys.stderr)


def say_all(messages: Iterable[str]) -> None:
    """As `say`, for each."""
    for message in messages:
        say(message)


def styled(text: str, style: str | None = None) -> str:
    """Text that is safe to print, and coloured if a terminal wants that."""
    text = printable(text)
    if style and sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
    return text


def print_json(document: object) -> None:
    """Print a document, indented."""
    print(json.dumps(document, indent=2))


def print_table(heading: Sequence[str], rows: Iterable[Sequence[str]], widest: int = 48) -> None:
    """Aligned columns. A cell wider than `widest` pushes its own row out, not the whole column."""
    cells = [list(heading), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(len(cell) for cell in column if len(cell) <= widest) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    print(styled(lines[0], "bold"), *lines[1:], sep="\n")


def quoted(text: str | None) -> str:
    """In double quotes, or a dash for None."""
    return "-" if text is None else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def location(site: Site) -> str:
    """FILE:LINE, as far as that is known."""
    return f"{site.file}:{site.line}" if site.file and site.line else site.file or "-"


def counted(count: int, noun: str) -> str:
    """Such as `1 edit` or `2 edits`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
