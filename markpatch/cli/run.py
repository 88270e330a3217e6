"""markpatch run"""

import argparse
import contextlib
import os
from pathlib import Path

import markpatch
from markpatch.api.run import cannot_start
from markpatch.cli.common.terminal import Verbs, add_despite_seccomp, say_all
from markpatch.targets.process.launch.signals import ignored_by_caller, restore_signals


def register(verbs: Verbs) -> None:
    """Add this module's verbs to the command line."""
    parser = verbs.add_parser(
        "run",
        help="start a program with markers on and probe libraries loaded",
        epilog="example: markpatch run -e 'req_*' -- ./server",
        usage="%(prog)s [-e PATTERN]... [--load LIB]... [--[no-]control] [--cc COMPILER] [options] -- COMMAND...",
    )
    parser.add_argument(
        "-e", dest="patterns", action="append", default=[], metavar="PATTERN", help="print the markers that match"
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
    """Becomes the command, which so has our pid, and its signals and status need no passing on."""
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    launch = markpatch.prepare_run(
        command,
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


def given_environment() -> dict[str, str]:
    """Our environment, without the LC_CTYPE that Python sets for itself in the C locale."""
    environment = dict(os.environ)
    with contextlib.suppress(OSError):
        given = dict(entry.partition(b"=")[::2] for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
        environment.pop("LC_CTYPE", None)
        if b"LC_CTYPE" in given:
            environment["LC_CTYPE"] = os.fsdecode(given[b"LC_CTYPE"])
    return environment
