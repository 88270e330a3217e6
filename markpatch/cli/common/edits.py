"""What the verbs that change a file share: where the result goes, and how edits are shown."""

import argparse
from collections.abc import Iterable
from typing import Any

from markpatch.cli.common.terminal import styled
from markpatch.model import Edit

_MOST_BYTES = 16


def add_destination(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Add -o, --in-place and --dry-run."""
    group = parser.add_mutually_exclusive_group(required=required)
    group.add_argument("-o", "--output", metavar="OUT", help="write the result to OUT")
    group.add_argument("--in-place", action="store_true", help="replace the file")
    group.add_argument("--dry-run", action="store_true", help="show each edit and change nothing")


def destination(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return -o, --in-place and --dry-run as the API's keyword arguments."""
    return {"output": arguments.output, "in_place": arguments.in_place, "dry_run": arguments.dry_run}


def print_edits(edits: Iterable[Edit]) -> None:
    """Show the bytes of each edit before and after, with their meaning."""
    for edit in edits:
        places = [
            f"{name} {at:#x}"
            for name, at in (("address", edit.address), ("offset", edit.offset))
            if at is not None and at >= 0
        ]
        print(styled(edit.subject, "bold"), f"({', '.join(places)})")
        for sign, data, text, style in (("-", edit.old, edit.before, "red"), ("+", edit.new, edit.after, "green")):
            shown = data.hex(" ") if len(data) <= _MOST_BYTES else f"({len(data)} bytes)"
            if data:
                print(styled(f"  {sign} {shown:<23}  {text}", style))
