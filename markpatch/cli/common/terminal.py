"""Prints messages and tables. Text from a binary is escaped by `printable` before it reaches the terminal."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from markpatch.cli.common.streams import give_up_on
from markpatch.names import printable
from markpatch.progress import set_aside

if TYPE_CHECKING:
    from markpatch.model import Site

_STYLES = {"bold": "1", "red": "1;31", "green": "32", "magenta": "1;35", "cyan": "36"}


def say(message: str) -> None:
    """Print a message to standard error. A failure to write it changes neither the job nor the exit status."""
    try:
        with set_aside():
            print(f"markpatch: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:
        give_up_on(sys.stderr)


def say_all(messages: Iterable[str]) -> None:
    """Print each of the messages to standard error."""
    for message in messages:
        say(message)


def styled(text: str, style: str | None = None) -> str:
    """Return text that is safe to print. It is coloured if standard output is a terminal that wants colour."""
    text = printable(text)
    if style and sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
    return text


def print_json(document: object) -> None:
    """Print a document as indented JSON."""
    import json

    print(json.dumps(document, indent=2))


def print_table(heading: Sequence[str], rows: Iterable[Sequence[str]], widest: int = 48) -> None:
    """Print aligned columns. A cell wider than `widest` widens only its own row, not the whole column."""
    cells = [list(heading), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(len(cell) for cell in column if len(cell) <= widest) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    print(styled(lines[0], "bold"), *lines[1:], sep="\n")


def quoted(text: str | None) -> str:
    """Return the text in double quotes, or a dash for None."""
    return "-" if text is None else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def location(site: "Site") -> str:
    """Return a site's FILE:LINE, as far as that is known."""
    return f"{site.file}:{site.line}" if site.file and site.line else site.file or "-"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 edit` or `2 edits`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
