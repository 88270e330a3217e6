"""`markpatch diff` compares the markers of two releases."""

import argparse

import markpatch
from markpatch.cli.common.options import Verbs
from markpatch.cli.common.terminal import counted, print_json, say, styled
from markpatch.globs import matching


def register(verbs: Verbs) -> None:
    """Add `diff` to the command line."""
    parser = verbs.add_parser(
        "diff",
        help="compare the markers and flags of two releases",
        epilog="example: markpatch diff markers.json server",
    )
    parser.add_argument("old", metavar="OLD", help="a binary, or a manifest saved from `list --json`")
    parser.add_argument("new", metavar="NEW", help="the same, for the later release")
    parser.add_argument("--json", action="store_true", help="print the changes as JSON")
    parser.add_argument(
        "--allow", action="append", default=[], metavar="PATTERN", help="let these markers change; may be repeated"
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    changes = markpatch.diff(arguments.old, arguments.new, allow=arguments.allow)
    breaking = sum(change.breaking and not change.allowed for change in changes)
    if arguments.json:
        print_json(markpatch.diff_document(changes))
    else:
        for change in changes:
            kind = styled(f"{change.change:<8}", "red" if change.breaking and not change.allowed else "green")
            print(kind, styled(_describe(change) + " (allowed)" * (change.breaking and change.allowed)))
        say(f"{counted(len(changes), 'change')}, {breaking} breaking" if changes else "no changes")
    for pattern in arguments.allow:
        if not matching({change.marker for change in changes}, pattern):
            say(f"--allow '{pattern}' matches no marker that has changed")
    return 1 if breaking else 0


def _describe(change: markpatch.Change) -> str:
    old, new = ", ".join(change.old), ", ".join(change.new)
    if old and new:
        return f"{change.marker}: {old} -> {new}"
    return f"{change.marker}: in {old or new}" if old or new else change.marker
