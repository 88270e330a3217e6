"""Runs all the rules of the audit over one file."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from markpatch.analysis.loaders import touches_slots
from markpatch.analysis.program import Function, Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.checks import placement
from markpatch.checks.bad_targets import bad_targets
from markpatch.checks.fast_path import is_obviously_sound
from markpatch.checks.findings import Finding, Reporter
from markpatch.checks.load_order import reader_unordered
from markpatch.checks.sites import sites_in_code
from markpatch.checks.store_order import writer_findings
from markpatch.checks.table_rules import declared_findings
from markpatch.classes import replace
from markpatch.elf.file import DEBUG_FILE, ElfFile
from markpatch.elf.objects import ObjectFile
from markpatch.markers import find_markers, why_no_markers
from markpatch.markers.table import read_table
from markpatch.markers.usdt import read_usdt
from markpatch.model import Marker


def audit_file(elf: ElfFile) -> list[Finding]:
    """Return the findings of every rule, sorted. Source lines come only from the marker table, not from DWARF."""
    if elf.is_debug_file:
        return [Reporter(elf).undecided("the file", None, None, DEBUG_FILE)]
    table, notes = read_table(elf), read_usdt(elf)
    markers = find_markers(elf, table, notes)
    findings = list(declared_findings(elf, table, notes, markers))
    code_markers = [marker for marker in markers if marker.layout not in ("usdt", "static-key")]
    keys = [marker for marker in markers if marker.layout == "static-key"]
    if isinstance(elf, ObjectFile) and elf.is_for_lto and not markers:
        findings.append(Reporter(elf).undecided("the file", None, None, why_no_markers(elf)))
    if code_markers or _may_be_loader(elf):
        findings += _code_findings(ProgramAnalysis(Program(elf), code_markers + keys), code_markers)
    return _with_notes_counted(sorted(set(findings), key=lambda f: (f.marker or "", f.address or 0, f.rule, f.message)))


def _with_notes_counted(findings: Sequence[Finding]) -> list[Finding]:
    """Merge the notes that say the same of one marker into one note with a count."""
    groups: dict[object, list[Finding]] = defaultdict(list)
    for finding in findings:
        key = (finding.rule, finding.marker, finding.message) if finding.severity == "note" else finding
        groups[key].append(finding)
    return [replace(first, count=1 + len(rest)) if rest else first for first, *rest in groups.values()]


def _may_be_loader(elf: ElfFile) -> bool:
    """Return whether a file names a _jump_over slot, and so may have code that switches markers."""
    return elf.data.find(b"_jump_over\0") >= 0


def _code_findings(analysis: ProgramAnalysis, markers: Sequence[Marker]) -> Iterator[Finding]:
    """Yield the findings of the rules that analyse code."""
    elf = analysis.elf
    described = {marker.name for marker in markers if marker.controls}
    for marker in markers:
        yield from placement.slot_memory(analysis, marker)
        for site in marker.sites:
            if site.switch and not site.damage and not elf.is_code(site.address):
                yield Reporter(elf).undecided(
                    "what the code does", marker.name, site, "no label or slot points at code"
                )
    innocent: dict[Function, bool] = {}
    judged = set()
    keeps_order = ISAS[elf.isa_at(0)].keeps_order  # else the call path's barriers have to be followed too
    doubtful = [marker for marker in markers if not (keeps_order and is_obviously_sound(analysis, marker))]
    for context in sites_in_code(analysis, doubtful):
        function = context.graph.function
        if function not in innocent:
            innocent[function] = not touches_slots(context.graph)
        if (function, context.name) not in judged and not context.marker.is_flag:
            judged.add((function, context.name))
            yield from reader_unordered(context)
        targets = [finding for _, finding in bad_targets(context)]
        yield from targets
        yield from placement.dispatch_folded(context)
        if not targets:
            yield from placement.call_folded(context)
        yield from placement.dispatch_hoisted(context)
        yield from placement.label_adrift(context, context.name in described)
    if analysis.slot_targets or _may_be_loader(elf):
        yield from writer_findings(analysis, [function for function, clear in innocent.items() if clear])
