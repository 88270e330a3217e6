"""The rules that can be decided from symbols, notes and the marker table, without analysing code."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from markpatch.arch.code import lift
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.checks.findings import RULES, Finding, Reporter
from markpatch.checks.flag_rules import flag_findings
from markpatch.elf.file import ElfFile
from markpatch.globs import matching
from markpatch.markers.table import MarkerTable
from markpatch.markers.usdt import UsdtNotes
from markpatch.model import Marker, Site, Slots


def declared_findings(
    elf: ElfFile, table: MarkerTable, notes: UsdtNotes, markers: Sequence[Marker]
) -> Iterator[Finding]:
    """Yield the findings of this module's rules for one file, other than marker-missing."""
    report = Reporter(elf)
    described = {marker.name for marker in table.markers}
    probed = {site.address for marker in markers if marker.layout == "usdt" for site in marker.sites}
    for marker in markers:
        yield from site_corrupt(elf, report, marker)
        if marker.layout == "static-key":  # it has no probe, and the kernel sets its state as it loads the module
            continue
        if marker.is_flag:
            yield from flag_findings(report, marker, markers)
            continue
        is_label_of_table_marker = marker.layout == "label" and marker.name in described
        if not marker.controls and marker.layout != "usdt" and not is_label_of_table_marker:
            yield from slots_missing(report, marker)
        yield from left_enabled(report, marker)
        yield from label_unbound(report, marker, probed)
    yield from format_conflict(report, markers)
    yield from lost_records(report, table, notes)


def markers_missing(path: str, names: set[str], patterns: Sequence[str]) -> Iterator[Finding]:
    """Report each required pattern that matches none of the names."""
    rule = RULES["marker-missing"]
    for pattern in dict.fromkeys(patterns):
        if not matching(names, pattern):
            yield Finding(
                rule="marker-missing",
                severity=rule.severity,
                path=path,
                marker=pattern,
                function=None,
                address=None,
                message=f"no marker matches '{pattern}', which is required",
                file=None,
                line=None,
                instructions=(),
                consequence=rule.consequence,
                fix=rule.fix,
            )


def slots_missing(report: Reporter, marker: Marker) -> Iterator[Finding]:
    """Report the sites of the 2006 convention that lack a slot that they need."""
    for site in marker.sites:
        if not isinstance(site.switch, Slots):
            lacks = ["_jump_over"] if marker.call_slots else ["slots"]
        else:
            has = {"_jump_call": site.switch.jump_call is not None, "_call": bool(marker.call_slots)}
            lacks = [slot for slot, is_there in has.items() if not is_there]
        if lacks:
            message = f"'{marker.name}' has no {' and no '.join(lacks)}; the compiler or linker may have removed them"
            yield report("slots-missing", marker.name, site, message)


def site_corrupt(elf: ElfFile, report: Reporter, marker: Marker) -> Iterator[Finding]:
    """Report the sites whose bytes or slots are in no known state."""
    for site in marker.sites:
        if site.damage:
            at = site.image_address or site.address
            code = lift(site.isa, elf.read_up_to(at, LOOKAHEAD), site.address)[:1]
            yield report(
                "site-corrupt", marker.name, site, f"a site of '{marker.name}' is damaged: {site.damage}", code
            )


def lost_records(report: Reporter, table: MarkerTable, notes: UsdtNotes) -> Iterator[Finding]:
    """Report the table records and USDT notes that lead to no site."""
    for name, address in [(name, record.code) for name, record in table.discarded] + notes.discarded:
        yield report(
            "site-corrupt",
            name,
            None,
            f"a record of '{name}' points at {address:#x}, which is not code; the linker may have discarded it",
            severity="warning",
            consequence="markpatch passes over the record, but another tracer may try to write there",
            fix="remove the unused function that holds the marker, or link with another linker",
        )
    for offset in notes.unreadable:
        yield report("site-corrupt", None, None, f"the USDT note at file offset {offset:#x} cannot be read")
    for record in table.unreadable:
        yield report(
            "site-corrupt", None, None, f"the record at {record.address:#x} of the marker table names no marker"
        )


def left_enabled(report: Reporter, marker: Marker) -> Iterator[Finding]:
    """Report a marker that is switched on in the file, once."""
    site = next((site for site in marker.sites if site.state in ("call", "inline")), None)
    if site:
        yield report("left-enabled", marker.name, site, f"'{marker.name}' is switched on in the file ({marker.state})")


def label_unbound(report: Reporter, marker: Marker, probed: set[int]) -> Iterator[Finding]:
    """Report a marker that has a site with no description of its values, once. `probed` are the USDT sites."""
    site = next((site for site in marker.sites if not site.has_operands and site.address not in probed), None)
    if site:
        yield report("label-unbound", marker.name, site, f"nothing ties the values of '{marker.name}' to its label")


def format_conflict(report: Reporter, markers: Sequence[Marker]) -> Iterator[Finding]:
    """Report the sites that use one marker name with different formats."""
    uses: dict[str, dict[str, Site]] = defaultdict(dict)
    for marker in markers:
        for site in marker.sites:
            if site.format is not None and marker.layout != "usdt":
                uses[marker.name].setdefault(site.format, site)
    for name, by_format in uses.items():
        first, *others = by_format.values()
        for site in others:
            message = f"'{name}' has the format {site.format!r} here, and {first.format!r} at {first.file}:{first.line}"
            yield report("format-conflict", name, site, message)
