"""markpatch enable, markpatch disable"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import markpatch
from markpatch.cli.common.edits import add_destination, destination, print_edits
from markpatch.cli.common.terminal import Verbs, add_children, add_despite_seccomp, add_pid, counted, say, say_all

_REFUSED = 2  # the exit status


def register(verbs: Verbs) -> None:
    """Add this module's verbs to the command line."""
    on = verbs.add_parser(
        "enable", help="switch markers on", epilog="example: markpatch enable server 'req_*' -o server.on"
    )
    off = verbs.add_parser("disable", help="switch markers off", epilog="example: markpatch disable --pid 1234 'req_*'")
    for parser in (on, off):
        parser.usage = (
            "%(prog)s (FILE PATTERN... (-o OUT | --in-place | --dry-run) | --pid PID... PATTERN...) [options]"
        )
        parser.add_argument(
            "words",
            nargs="+",
            metavar="FILE PATTERN",
            help="a marker's name, or a shell pattern; PATTERN=FORMAT gives USDT probes a format",
        )
        add_pid(parser)
        add_children(parser)
        add_destination(parser, required=False)
    probe = on.add_mutually_exclusive_group()
    probe.add_argument("--inline", action="store_true", help="run the probe that MARK_INLINE compiled in")
    probe.add_argument("--probe", metavar="SYMBOL", help="call this function, not the built-in probe")
    on.add_argument("--format", metavar="FORMAT", help="print a USDT probe's operands with this printf format")
    on.add_argument(
        "--load", action="append", default=[], metavar="LIB", help="make the file load this library at start"
    )
    add_despite_seccomp(on)
    on.set_defaults(run=_enable)
    off.set_defaults(run=_disable)


def _is_for_file(arguments: argparse.Namespace) -> bool:
    if arguments.pids:
        if arguments.output or arguments.in_place:
            raise markpatch.MarkpatchError("--pid changes a process's memory, and takes neither -o nor --in-place")
        return False
    if arguments.children:
        raise markpatch.MarkpatchError("--children is for the descendants of the process that --pid names")
    if not any(destination(arguments).values()):
        raise markpatch.MarkpatchError(
            f"{arguments.words[0]}: say where the result goes: -o OUT, --in-place or --dry-run"
        )
    return True


def _enable(arguments: argparse.Namespace) -> int:
    options: dict[str, Any] = {"inline": arguments.inline, "probe": arguments.probe, "format": arguments.format}
    options["despite_seccomp"] = arguments.despite_seccomp
    if _is_for_file(arguments):
        options |= {"load": arguments.load} | destination(arguments)
        outcome = markpatch.enable(*arguments.words, **options)
        _report(arguments, arguments.words[0], outcome, "on")
        return 0
    if arguments.load:
        raise markpatch.MarkpatchError("--load is for files; `markpatch load --pid` loads a library into a process")
    options |= {"children": arguments.children}
    return _switch_processes(arguments, functools.partial(markpatch.enable_process, **options), "on")


def _disable(arguments: argparse.Namespace) -> int:
    if _is_for_file(arguments):
        _report(arguments, arguments.words[0], markpatch.disable(*arguments.words, **destination(arguments)), "off")
        return 0
    switch = functools.partial(markpatch.disable_process, children=arguments.children)
    return _switch_processes(arguments, switch, "off")


def _switch_processes(arguments: argparse.Namespace, switch: Callable[..., markpatch.Outcome], state: str) -> int:
    """Switch each process in turn. Several are all planned first, so that a wrong id or pattern changes none."""
    pids = list(dict.fromkeys(arguments.pids))
    if len(pids) > 1:
        for pid in pids:
            switch(pid, *arguments.words, dry_run=True)
    status = 0
    for pid in pids:
        try:
            _report(arguments, f"process {pid}", switch(pid, *arguments.words, dry_run=arguments.dry_run), state)
        except markpatch.MarkpatchError as error:
            say_all(error.lines())
            status = _REFUSED
    return status


def _report(arguments: argparse.Namespace, where: str, outcome: markpatch.Outcome, state: str) -> None:
    if arguments.dry_run and outcome.edits:
        print_edits(outcome.edits)
    else:
        say(f"{(outcome.edits and arguments.output) or where}: {_summary(outcome, state)}")
    say_all(outcome.notices)


def _summary(outcome: markpatch.Outcome, state: str) -> str:
    parts = []
    if outcome.changed:
        parts.append(
            f"switched {state} {counted(len(outcome.changed), 'marker')} with {counted(len(outcome.edits), 'edit')}"
        )
    if unchanged := len(outcome.markers) - len(outcome.changed):
        parts.append(f"{counted(unchanged, 'marker')} already {state}")
    if outcome.libraries:
        parts.append(f"now loads {', '.join(outcome.libraries)}")
    return "; ".join(parts) or "already loads that at start"
