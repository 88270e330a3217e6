"""`markpatch list` lists the markers and the patches of files or of processes, and with -f their functions."""

import argparse
import itertools
import os
from collections.abc import Iterator

import markpatch
from markpatch.classes import replace
from markpatch.cli.common.options import Verbs, add_pid, only_one
from markpatch.cli.common.terminal import location, print_json, print_table, quoted, say_all, styled
from markpatch.markers import NO_MARKERS
from markpatch.model import size_text

_HEADING = ("NAME", "LAYOUT", "STATE", "FORMAT", "FUNCTION", "LOCATION", "ADDRESS")
_PATCH_HEADING = ("PATCH", "PLACES")
_FUNCTION_HEADING = ("NAME", "ADDRESS", "LOCATION", "SIGNATURE")


def register(verbs: Verbs) -> None:
    """Add `list` to the command line."""
    parser = verbs.add_parser(
        "list",
        help="list the markers, flags, USDT probes and patches, or the functions, of files or a process",
        epilog="example: markpatch list --libs /usr/bin/python3.11",
    )
    parser.add_argument(
        "files", nargs="*", metavar="FILE", help="an executable, library, object file, archive or kernel module"
    )
    parser.add_argument(
        "-f",
        dest="functions",
        action="append",
        nargs="+",
        default=[],
        metavar="FUNCTION",
        help="list the functions that match PATTERN[@MODULE], with their signatures and why any cannot be traced",
    )
    add_pid(parser)
    parser.add_argument("--libs", action="store_true", help="also the libraries that each needs; FILE may be a command")
    parser.add_argument("--json", action="store_true", help="print a JSON manifest")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    functions = _take_functions(arguments)
    if bool(arguments.files) == bool(arguments.pids):
        raise markpatch.MarkpatchError("list: give either files or --pid")
    if functions:
        return _list_functions(functions, arguments)
    if arguments.files:
        listings = markpatch.list_markers(*arguments.files, origins=arguments.json, libs=arguments.libs)
    else:
        listings = [listing for pid in dict.fromkeys(arguments.pids) for listing in _list_process(pid, arguments)]
    marked = [listing for listing in listings if listing.markers or listing.patches]
    for listing in listings:
        is_named = listing.path in arguments.files or arguments.pids or arguments.libs
        # Most members of an archive have nothing but the notice that they have no markers.
        is_empty = not listing.markers and not listing.patches and len(listing.notices) == 1
        say_all(listing.notices if is_named or not is_empty else ())
    if not marked and not arguments.libs and not any(listing.path in arguments.files for listing in listings):
        say_all(f"{path}: {NO_MARKERS}" for path in arguments.files)
    if arguments.json:
        print_json(markpatch.manifest(listings))
        return 0
    for index, listing in enumerate(marked):
        if [listing.path] != arguments.files:
            print("\n" * bool(index) + styled(f"{listing.path}:", "bold"))
        if listing.markers:
            print_table(_HEADING, _rows(listing))
        if listing.patches:
            print("\n" * bool(listing.markers), end="")
            print_table(_PATCH_HEADING, ((patch.name, ", ".join(patch.places)) for patch in listing.patches))
    return 0


def _take_functions(arguments: argparse.Namespace) -> list[str]:
    """Return the patterns of -f, after moving to `files` any of them that are files.

    argparse gives all the words of `-f NAME... FILE...` to -f. The last is a file, and so are those before it that
    exist, but for the first.
    """
    if arguments.functions and not arguments.files and not arguments.pids:
        words = arguments.functions[-1]
        while len(words) > 1 and (not arguments.files or os.path.isfile(words[-1])):
            arguments.files = [words.pop(), *arguments.files]
    return list(itertools.chain.from_iterable(arguments.functions))


def _list_functions(functions: list[str], arguments: argparse.Namespace) -> int:
    pid = only_one("--pid", arguments.pids) if arguments.pids else None
    listing = markpatch.list_functions(*functions, paths=arguments.files, pid=pid, libs=arguments.libs)
    say_all(listing.notices)
    if arguments.json:
        print_json(markpatch.functions_document(listing))
        return 0
    for index, (module, own) in enumerate(itertools.groupby(listing.functions, lambda function: function.module)):
        if [module] != arguments.files:
            print("\n" * bool(index) + styled(f"{module}:", "bold"))
        print_table(_FUNCTION_HEADING, (row for function in own for row in _function_rows(function)))
    return 0


def _function_rows(function: "markpatch.ListedFunction") -> Iterator[tuple[str, ...]]:
    """Yield a function's row, and one more if it cannot be traced. Signatures can be long, so they come last."""
    source = f"{function.file}:{function.line}" if function.file else "?"
    yield function.name, f"{function.address:#x}", source, function.signature or "?"
    if function.refusal:
        yield "", "", "", f"cannot be traced: {function.refusal}"


def _list_process(pid: int, arguments: argparse.Namespace) -> list[markpatch.Listing]:
    """List one process. Several may run the same file, so then each path gets its process's id."""
    listings = markpatch.list_process(pid)
    if len(set(arguments.pids)) == 1:
        return listings
    return [replace(listing, path=f"{listing.path} (process {pid})") for listing in listings]


def _rows(listing: markpatch.Listing) -> Iterator[tuple[str, ...]]:
    for marker in listing.markers:
        for site in marker.sites:
            state = site.state or "damaged"
            place = (site.function or "-", location(site), f"{site.address:#x}")
            yield marker.name, marker.layout, state, _format(marker, site), *place


def _format(marker: markpatch.Marker, site: markpatch.Site) -> str:
    """Return the FORMAT cell. A USDT probe shows the sizes of its operands, and a format once it is patched."""
    if marker.is_flag:
        return "-"
    parts = []
    if site.usdt:
        sizes = [size_text(operand.size, operand.signed, operand.is_float) for operand in site.usdt.operands]
        parts.append(f"({', '.join(sizes)})")
    if marker.is_patched_probe:
        parts.append("patched:")
    if not marker.is_unpatched_probe:
        parts.append(quoted(site.format))
    return " ".join(parts)
