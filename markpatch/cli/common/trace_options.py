"""The command-line options that `trace`, `stat` and `record` share."""

import argparse
import re

from markpatch.api.common.traces import TraceOptions
from markpatch.cli.common.environment import given_environment
from markpatch.cli.common.options import add_children, add_despite_seccomp, command_of, only_one
from markpatch.tracing.buffers.shared_file import DEFAULT_THREADS

QUERY_USAGE = "[-e PATTERN[=FORMAT]]... [-f FUNCTION]... [-a] [--show VALUE]... [--where EXPR] [--stack]\n      "

_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60}
_SECONDS_IN |= {"h": 60 * 60, "d": 24 * 60 * 60}


def add_trace_options(parser: argparse.ArgumentParser, can_replay: bool = True) -> None:
    """Add the options that say what to record, and from where."""
    add = parser.add_argument
    add(
        "-e",
        dest="patterns",
        action="extend",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="the markers and USDT probes that match; PATTERN=FORMAT gives USDT probes a format",
    )
    add(
        "-f",
        dest="functions",
        action="extend",
        nargs="+",
        default=[],
        metavar="FUNCTION",
        help="the entries and returns of PATTERN[@MODULE][=FORMAT], where the format reads the arguments; "
        "or a source line, FILE:LINE",
    )
    add("-a", "--args", action="store_true", help="record every parameter and the result of a function, by its type")
    add("--show", action="append", default=[], metavar="VALUE", help="record a variable, such as 'req->path' or errno")
    add(
        "--where",
        action="append",
        default=[],
        metavar="EXPR",
        help="only what passes a test, such as 'arg0 == 3 and duration > 10ms'; several must all pass",
    )
    add("--stack", action="store_true", help="record each event's callers")
    add("--count", type=int, metavar="N", help="stop after this many events")
    add("--duration", type=_seconds, metavar="TIME", help="stop after this long, such as 500ms, 10s or 2m")
    add(
        "--buffer-size",
        type=_size,
        metavar="BYTES",
        help="the size of each thread's ring buffer (default: 8M; the first four have 64M, unless trace is on a tty)",
    )
    add(
        "--threads",
        type=int,
        default=DEFAULT_THREADS,
        metavar="N",
        help="how many threads can record at once (default: 256)",
    )
    add("--cc", metavar="COMPILER", help="what builds the runtime, where ptrace is forbidden (default: $CC, or cc)")
    add("--pid", dest="pids", type=int, action="append", metavar="PID", help="a running process; it can be repeated")
    add_children(parser)
    add_despite_seccomp(parser)
    if can_replay:
        add("-i", "--input", action="append", metavar="RECORDING", help="read what `record` wrote; - is standard input")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")
    parser.set_defaults(input=None)


def _size(text: str) -> int:
    """Read a number of bytes, such as 4096, 64K or 8M."""
    if not (match := re.fullmatch(r"([0-9]{1,12})(?:([KMG])(?:i?B)?)?", text, re.IGNORECASE | re.ASCII)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64K or 8M")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def _seconds(text: str) -> float:
    """Read a length of time. A number with no unit is in seconds."""
    number = re.sub(r"[A-Za-zµμ]+$", "", text.strip())
    unit = text.strip().removeprefix(number).lower() or "s"
    try:
        return float(number) * _SECONDS_IN[unit]
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time such as 500ms, 10s or 2m; the units are ns, us, ms, s, m, h and d"
        ) from None


def _all_of(conditions: list[str]) -> str | None:
    """Join the expressions of several --where. Each is parsed alone first, so that an error points into it."""
    if len(conditions) < 2:
        return conditions[0] if conditions else None
    from markpatch.tracing.filter.parser import parse_where

    for condition in conditions:
        parse_where(condition)
    return " and ".join(f"({condition})" for condition in conditions)


def options_of(arguments: argparse.Namespace) -> TraceOptions:
    """Return the options of `add_trace_options` as the API's keyword arguments."""
    return TraceOptions(
        functions=arguments.functions,
        show=arguments.show,
        args=arguments.args,
        where=_all_of(arguments.where),
        stack=arguments.stack,
        count=arguments.count,
        duration=arguments.duration,
        command=command_of(arguments) or None,
        pid=arguments.pids,
        input=only_one("--input", arguments.input) if arguments.input else None,
        children=arguments.children,
        despite_seccomp=arguments.despite_seccomp,
        buffer_size=arguments.buffer_size,
        threads=arguments.threads,
        cc=arguments.cc,
        env=given_environment(),
        adopt_orphans=True,
    )
