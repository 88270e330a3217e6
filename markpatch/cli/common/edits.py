"""What the verbs that change a file share: where the result goes, and how edits are shown."""

import argparse
from collections.abc import Iterable
from typing import Any

import markpatch
from markpatch.cli.common.terminal import print_json, say, say_all, styled
from markpatch.model import Edit, Outcome

_MOST_BYTES = 16
_STYLES = {"-": "red", "+": "green"}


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
    """Show the bytes of each edit before and after, with their meaning, on one line each."""
    for edit in edits:
        _print_heading(edit)
        _print_whole("-", edit.old, edit.before)
        _print_whole("+", edit.new, edit.after)


def print_plan(edits: Iterable[Edit]) -> None:
    """Show each edit before and after. Code is disassembled, with one instruction on each line."""
    for edit in edits:
        _print_heading(edit)
        for sign, instructions in (("-", edit.old_instructions), ("+", edit.new_instructions)):
            for address, code, text in instructions:
                print(styled(f"  {sign} {address:>8x}  {code.hex(' '):<21} {text}", _STYLES[sign]))
            if not instructions:
                _print_whole(sign, *((edit.old, edit.before) if sign == "-" else (edit.new, edit.after)))


def _print_heading(edit: Edit) -> None:
    places = [
        f"{name} {at:#x}"
        for name, at in (("address", edit.address), ("offset", edit.offset))
        if at is not None and at >= 0
    ]
    print(styled(edit.subject, "bold"), *[f"({', '.join(places)})"] * bool(places))


def _print_whole(sign: str, data: bytes, text: str) -> None:
    shown = data.hex(" ") if len(data) <= _MOST_BYTES else f"({len(data)} bytes)"
    if data:
        print(styled(f"  {sign} {shown:<23}  {text}".rstrip(), _STYLES[sign]))


def report_patch(arguments: argparse.Namespace, outcome: Outcome, summary: str) -> None:
    """Print what `patch` or `revert` has done: as JSON, as the plan of a dry run, or else in a few words."""
    if arguments.json:
        print_json(markpatch.patch_document(outcome, arguments.dry_run))
    elif arguments.dry_run and outcome.edits:
        print_plan(outcome.edits)
    else:
        say(f"{_target_name(arguments, outcome)}: {summary}")
    say_all(outcome.notices)


def _target_name(arguments: argparse.Namespace, outcome: Outcome) -> str:
    """Name what has been changed, for the summary."""
    if not (processes := outcome.processes):
        return str((outcome.edits and arguments.output) or arguments.file)
    return f"process{'es' * (len(processes) > 1)} {', '.join(map(str, processes))}"
