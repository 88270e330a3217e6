"""`markpatch patch` puts the user's C, assembly or bytes in a file or in running processes."""

import argparse
from typing import Any

import markpatch
from markpatch.allocator import keep_freed_memory
from markpatch.cli.common.collector import making_lasting_objects
from markpatch.cli.common.edits import destination, report_patch
from markpatch.cli.common.options import Verbs
from markpatch.cli.common.patch_options import TARGET_USAGE, add_target, live_arguments
from markpatch.cli.common.terminal import counted
from markpatch.native.preloading import preload_disassembler

_USAGE = f"""%(prog)s TARGET [--name NAME] [--json] [--with FIX]... [--define SYMBOL=PLACE]... [--ignore-copies]
       [--at PLACE [--expect HEX] (--replace ASM | --insert ASM | --call 'F(VALUE, ...)' | --bytes HEX)]...

{TARGET_USAGE}"""
_ORDER = "each patch is --at PLACE, then any --expect HEX, then --replace ASM, --insert ASM, --call CALL or --bytes HEX"
_Patch = markpatch.Replace | markpatch.Insert | markpatch.Call | markpatch.Bytes
_KINDS: dict[str, type[_Patch]] = {
    "replace": markpatch.Replace,
    "insert": markpatch.Insert,
    "call": markpatch.Call,
    "bytes": markpatch.Bytes,
}


class _InOrder(argparse.Action):
    """Keeps the options of all the patches in one list, as their order says which belong together."""

    def __call__(
        self, _: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, option: str | None = None
    ) -> None:
        namespace.options = [*namespace.options, (self.dest, value)]


def register(verbs: Verbs) -> None:
    """Add `patch` to the command line."""
    parser = verbs.add_parser(
        "patch",
        help="put your own code in a file or in a running process",
        usage=_USAGE,
        epilog="example: markpatch patch server --with fix.c -o server.fixed",
    )
    add_target(parser)
    for option, value, text in (
        ("--at", "PLACE", "an instruction: its address, NAME[+OFFSET], FILE:NAME, FILE:LINE or bytes:HEX"),
        ("--expect", "HEX", "change nothing unless these bytes are there"),
        ("--replace", "ASM", "run this in its place; `;` goes between instructions"),
        ("--insert", "ASM", "run this before it"),
        (
            "--call",
            "CALL",
            "call a function of FIX before it, as in 'check(req->size, $sp, 10)'",
        ),
        ("--bytes", "HEX", "overwrite it with these bytes; PLACE may then be data too"),
    ):
        parser.add_argument(option, metavar=value, help=text, action=_InOrder)
    parser.add_argument("--name", help="what `list` and `revert` call the patch; by default the first FIX or PLACE")
    parser.add_argument(
        "--with",
        dest="fixes",
        metavar="FIX",
        action="append",
        default=[],
        help="a C or C++ file, or an object made from one; its __wrap_F takes the calls of the function F",
    )
    parser.add_argument(
        "--define", metavar="SYMBOL=PLACE", action="append", default=[], help="say where a name that FIX uses is"
    )
    parser.add_argument(
        "--ignore-copies",
        action="store_true",
        help="go on even if the patch misses a function's clones or inlined copies",
    )
    parser.set_defaults(run=_run, options=[])


def _patches(options: list[tuple[str, str]]) -> list[_Patch]:
    """Group the options into patches. Each --at begins a new one."""
    groups: list[dict[str, str]] = []
    for name, value in options:
        if name == "at":
            groups.append({})
        if not groups or name in groups[-1]:
            raise markpatch.MarkpatchError(f"--{name} {value!r} has no --at of its own; {_ORDER}")
        groups[-1][name] = value
    patches = []
    for group in groups:
        kinds = [name for name in _KINDS if name in group]
        if len(kinds) != 1:
            choices = "--replace, --insert, --call and --bytes"
            raise markpatch.MarkpatchError(f"--at {group['at']} needs just one of {choices}; {_ORDER}")
        patches.append(_KINDS[kinds[0]](group["at"], group[kinds[0]], group.get("expect")))
    return patches


def _defines(texts: list[str]) -> dict[str, str]:
    """Return the PLACE that each --define gives a name."""
    defines: dict[str, str] = {}
    for text in texts:
        symbol, _, place = (part.strip() for part in text.partition("="))
        if not symbol or not place:
            raise markpatch.MarkpatchError(f"--define {text!r} is not SYMBOL=PLACE")
        if defines.setdefault(symbol, place) != place:
            raise markpatch.MarkpatchError(f"--define gives '{symbol}' two places, {defines[symbol]} and {place}")
    return defines


def _run(arguments: argparse.Namespace) -> int:
    patches = _patches(arguments.options)
    if not patches and not arguments.fixes:
        raise markpatch.MarkpatchError(f"no patch was given; give --with FIX, or else: {_ORDER}")
    keep_freed_memory()  # A file's tables are copied several times over.
    if arguments.file:
        preload_disassembler()
    with making_lasting_objects():
        outcome = markpatch.patch(
            arguments.file,
            patches,
            fixes=arguments.fixes,
            name=arguments.name,
            defines=_defines(arguments.define),
            ignore_copies=arguments.ignore_copies,
            **destination(arguments),
            **live_arguments(arguments),
        )
    assert outcome.patch
    summary = f"patched in {counted(len(outcome.patch.places), 'place')}, as '{outcome.patch.name}'"
    report_patch(arguments, outcome, summary if outcome.edits else "has that code already")
    return 0
