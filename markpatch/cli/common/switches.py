"""What `enable` and `disable` share: their arguments, the loop over --pid, and their report."""

import argparse
from collections.abc import Callable

import markpatch
from markpatch.cli.common.edits import add_destination, destination, print_edits
from markpatch.cli.common.options import add_children, add_pid
from markpatch.cli.common.terminal import counted, say, say_all

_REFUSED_STATUS = 2


def add_target_and_patterns(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that say which markers to switch, in which file or processes."""
    parser.usage = "%(prog)s (FILE PATTERN... (-o OUT | --in-place | --dry-run) | --pid PID... PATTERN...) [options]"
    parser.add_argument(
        "words",
        nargs="+",
        metavar="FILE PATTERN",
        help="the file, unless --pid is given; then a flag's name, or a glob for markers and USDT probes. In enable, "
        "PATTERN=FORMAT gives USDT probes a format",
    )
    add_pid(parser)
    add_children(parser)
    add_destination(parser, required=False)


def is_for_file(arguments: argparse.Namespace) -> bool:
    """Return whether the target is a file rather than processes. Refuses options that do not fit that target."""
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


def switch_processes(arguments: argparse.Namespace, switch: Callable[..., markpatch.Outcome], state: str) -> int:
    """Switch each process in turn. Several are all planned first, so that a wrong id or pattern changes none."""
    pids = list(dict.fromkeys(arguments.pids))
    if len(pids) > 1:
        for pid in pids:
            switch(pid, *arguments.words, dry_run=True)
    status = 0
    for pid in pids:
        try:
            report(arguments, f"process {pid}", switch(pid, *arguments.words, dry_run=arguments.dry_run), state)
        except markpatch.MarkpatchError as error:
            say_all(error.lines())
            status = _REFUSED_STATUS
    return status


def report(arguments: argparse.Namespace, where: str, outcome: markpatch.Outcome, state: str) -> None:
    """Print the edits of a dry run, or else a summary. `state` is "on" or "off"."""
    if arguments.dry_run and outcome.edits:
        print_edits(outcome.edits)
    else:
        say(f"{(outcome.edits and arguments.output) or where}: {_summary(outcome, state)}")
    say_all(outcome.notices)


def _summary(outcome: markpatch.Outcome, state: str) -> str:
    parts = []
    if outcome.changed:
        changed = _counted_by_kind(set(outcome.changed), outcome)
        parts.append(f"switched {state} {changed} with {counted(len(outcome.edits), 'edit')}")
    if unchanged := set(outcome.markers) - set(outcome.changed):
        parts.append(f"{_counted_by_kind(unchanged, outcome)} already {state}")
    if outcome.libraries:
        parts.append(f"now loads {', '.join(outcome.libraries)}")
    return "; ".join(parts) or "already loads that at start"


def _counted_by_kind(names: set[str], outcome: markpatch.Outcome) -> str:
    """Return a text such as "2 markers and 1 flag"."""
    flags = len(names.intersection(outcome.flags))
    counts = {"marker": len(names) - flags, "flag": flags}
    return " and ".join(counted(count, kind) for kind, count in counts.items() if count)
