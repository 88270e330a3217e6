"""`markpatch show` prints a marker's slots and code, or the code around a place."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

import markpatch
from markpatch.api.show import SiteView, SlotView
from markpatch.cli.common.options import Verbs
from markpatch.cli.common.terminal import counted, location, quoted, say_all, styled
from markpatch.model import Usdt, size_text

if TYPE_CHECKING:
    from markpatch.api.show_place import PlaceLine


def register(verbs: Verbs) -> None:
    """Add `show` to the command line."""
    parser = verbs.add_parser(
        "show",
        help="disassemble the sites of a marker, flag or USDT probe, or the code at a place",
        epilog="example: markpatch show server req_start",
    )
    parser.add_argument("file", metavar="FILE")
    parser.add_argument(
        "patterns", nargs="*", metavar="PATTERN", help="a marker's, flag's or USDT probe's name, or a glob"
    )
    parser.add_argument(
        "--at",
        dest="places",
        action="append",
        default=[],
        metavar="PLACE",
        help="disassemble around an address, NAME+OFFSET or FILE:LINE, with its source lines and patches",
    )
    parser.add_argument(
        "--context", type=int, metavar="N", help="with --at, the number of instructions to show on each side"
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    if bool(arguments.patterns) == bool(arguments.places):
        raise markpatch.MarkpatchError("show: give either a marker's PATTERN or --at PLACE")
    if arguments.places:
        return _show_places(arguments)
    if arguments.context is not None:
        raise markpatch.MarkpatchError("show: --context goes with --at")
    for index, view in enumerate(markpatch.show(arguments.file, *arguments.patterns)):
        marker = view.marker
        kind = "flag" if marker.is_flag else f"{marker.layout} layout"
        facts = f"{kind}, {marker.state or 'damaged'}, {counted(len(marker.sites), 'site')}"
        print("\n" * bool(index) + styled(marker.name, "bold"), styled(f"in {view.path}: {facts}"))
        if marker.format is not None:
            print(styled(f"  {'format':<12} {quoted(marker.format)}"))
        _print_slots(view.probes)
        for site in view.sites:
            _print_site(site)
    return 0


def _show_places(arguments: argparse.Namespace) -> int:
    views = [view for at in arguments.places for view in markpatch.show_place(arguments.file, at, arguments.context)]
    say_all(dict.fromkeys(notice for view in views for notice in view.notices))
    for index, view in enumerate(views):
        title = styled(view.name or f"{view.address:#x}", "bold")
        print("\n" * bool(index) + title, styled(f"in {view.path}: {view.address:#x} ({view.isa})"))
        _print_code(view.code)
        for number, run_of_lines in enumerate(view.added):
            print("    ..." if number else "\n  added by markpatch:")
            _print_code(run_of_lines)
    return 0


def _print_code(lines: Iterable["PlaceLine"]) -> None:
    """Print instructions, each below its source line unless the one before has the same."""
    source = None
    for line in lines:
        earlier, source = source, line.file and f"{line.file}:{line.line}"
        if source != earlier:
            print(styled(f"  {source or '?'}", "green") + styled(f"  {line.source}" if line.source else ""))
        text = styled(f" {'=>' if line.is_place else '  '} {line.address:>8x}  {line.code.hex(' '):<21} {line.text}")
        print(f"{text:<76} " + styled(f"<- {'; '.join(line.notes)}", "cyan") if line.notes else text)


def _print_slots(slots: Iterable[SlotView]) -> None:
    for slot in slots:
        print(styled(f"  {slot.role:<12} {slot.address:#x} -> {slot.value}"))


def _print_usdt(usdt: Usdt) -> None:
    if usdt.semaphore is not None:
        print(f"  {'semaphore':<12} {usdt.semaphore:#x}")
    for index, operand in enumerate(usdt.operands):
        size = "" if operand.size is None else size_text(operand.size, operand.signed, operand.is_float) + "@"
        print(styled(f"  {f'arg{index}':<12} {size}{operand.text}{'' if operand.place else '  (form not understood)'}"))


def _print_site(view: SiteView) -> None:
    site = view.site
    print("\n" + styled(f"  site {site.address:#x} ({site.isa}) in {site.function or '?'} at {location(site)}"))
    if site.damage:
        print(styled(f"  damaged: {site.damage}", "red"))
    if site.usdt:
        _print_usdt(site.usdt)
    _print_slots(view.slots)
    for index, run_of_lines in enumerate(view.code):
        if index:
            print("    ...")
        for line in run_of_lines:
            text = f"    {line.address:>8x}  {line.code.hex(' '):<21} {line.text}"
            print(f"{text:<76} " + styled(f"<- {line.note}", "cyan") if line.note else text)
