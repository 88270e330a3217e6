"""`markpatch run` starts a program with markers or flags on, and probe libraries loaded."""

import argparse
import os

import markpatch
from markpatch.api.run import cannot_start
from markpatch.cli.common.environment import given_environment
from markpatch.cli.common.options import Verbs, add_despite_seccomp, command_of
from markpatch.cli.common.terminal import say_all
from markpatch.targets.process.launch.signals import ignored_by_caller, restore_signals


def register(verbs: Verbs) -> None:
    """Add `run` to the command line."""
    parser = verbs.add_parser(
        "run",
        help="start a program with markers on and probe libraries loaded",
        epilog="example: markpatch run -e 'req_*' -- ./server",
        usage="%(prog)s [-e PATTERN]... [--load LIB]... [--[no-]control] [--cc COMPILER] [options] -- COMMAND...",
    )
    parser.add_argument(
        "-e",
        dest="patterns",
        action="append",
        default=[],
        metavar="PATTERN",
        help="print the markers that match, or switch on the flag of this name",
    )
    parser.add_argument(
        "--load", action="append", default=[], metavar="LIB", help="load this probe library before main"
    )
    parser.add_argument(
        "--control",
        action=argparse.BooleanOptionalAction,
        help="start a thread in the program, through which load, unload and trace reach it without ptrace; or never "
        "start one (default: only with neither -e nor --load, or once load or unload needs it)",
    )
    parser.add_argument(
        "--cc", metavar="COMPILER", help="what builds the runtime, with any flags (default: $CC, or cc)"
    )
    add_despite_seccomp(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    """Replace this process with the command. It keeps our pid, so its signals and status need no forwarding."""
    launch = markpatch.prepare_run(
        command_of(arguments),
        enable=arguments.patterns,
        load=arguments.load,
        cc=arguments.cc,
        env=given_environment(),
        control=arguments.control,
        despite_seccomp=arguments.despite_seccomp,
    )
    say_all(launch.notices)
    restore_signals(ignored_by_caller())
    try:
        os.execve(launch.executable, launch.arguments, launch.environment)
    except OSError as error:
        raise cannot_start(launch, error) from error
