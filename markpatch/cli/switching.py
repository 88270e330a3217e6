"""markpatch enable, markpatch disable"""

import argparse

import markpatch
from markpatch.cli.edits import add_destination, destination, print_edits
from markpatch.cli.terminal import Verbs, counted, say, say_all


def register(verbs: Verbs) -> None:
    on = verbs.add_parser("enable", help="switch markers on")
    off = verbs.add_parser("disable", help="switch markers off")
    for parser in (on, off):
        parser.add_argument("file", metavar="FILE")
        parser.add_argument("patterns", nargs="+", metavar="PATTERN", help="a marker's name, or a shell pattern")
        add_destination(parser)
    probe = on.add_mutually_exclusive_group()
    probe.add_argument("--inline", action="store_true", help="run the probe that MARK_INLINE compiled in")
    probe.add_argument("--probe", metavar="SYMBOL", help="call this function, not the built-in probe")
    on.set_defaults(run=_enable)
    off.set_defaults(run=_disable)


def _enable(arguments: argparse.Namespace) -> int:
    outcome = markpatch.enable(
        arguments.file, *arguments.patterns, inline=arguments.inline, probe=arguments.probe, **destination(arguments)
    )
    return _report(arguments, outcome, "on")


def _disable(arguments: argparse.Namespace) -> int:
    return _report(arguments, markpatch.disable(arguments.file, *arguments.patterns, **destination(arguments)), "off")


def _report(arguments: argparse.Namespace, outcome: markpatch.Outcome, state: str) -> int:
    if arguments.dry_run:
        print_edits(outcome.edits)
    markers = counted(len(outcome.markers), "marker")
    if not outcome.edits:
        say(f"{arguments.file}: {markers} already {state}")
    elif not arguments.dry_run:
        edits = counted(len(outcome.edits), "edit")
        say(f"{arguments.output or arguments.file}: switched {state} {markers} with {edits}")
    say_all(outcome.notices)
    return 0
