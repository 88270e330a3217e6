"""`audit` checks the placement and the memory barriers of markers."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from markpatch import __version__
from markpatch.analysis.object_text import instruction_text, with_places
from markpatch.api import PathLike
from markpatch.api.common.saved import parse_saved, read_saved
from markpatch.api.common.sources import Sources
from markpatch.arch.code import lift
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.checks.audit import audit_file
from markpatch.checks.baseline import Identity, identity_of, read_baseline
from markpatch.checks.findings import RULES, Evidence, Finding
from markpatch.checks.sarif import sarif_document
from markpatch.checks.table_rules import markers_missing
from markpatch.classes import replace
from markpatch.elf.file import ElfFile
from markpatch.elf.objects import ObjectFile
from markpatch.elf.opening import open_all
from markpatch.errors import MarkpatchError
from markpatch.markers import find_markers
from markpatch.progress import tracked, working


@working("auditing")
def audit(
    *paths: PathLike, ignore: Iterable[str] = (), require: Iterable[str] = (), baseline: PathLike | None = None
) -> list[Finding]:
    """Return the findings of each file in turn, except for the rules in `ignore`.

    Each pattern of `require` must match a marker of one of the files. Findings that `baseline`, a saved
    `audit --json`, has too are marked as `in_baseline`.
    """
    ignored, patterns = ([given] if isinstance(given, str) else list(given) for given in (ignore, require))
    if unknown := ignored - RULES.keys():
        raise MarkpatchError(f"there is no rule '{min(unknown)}'; the rules are {', '.join(RULES)}")
    known = set() if baseline is None else _baseline(os.fspath(baseline))
    findings: list[Finding] = []
    names: set[str] = set()
    for elf in (elf for path in tracked(paths, "auditing") for elf in open_all(os.fspath(path))):
        findings += (_published(elf, finding) for finding in _with_lines(elf, audit_file(elf)))
        if patterns:
            names.update(marker.name for marker in find_markers(elf))
    findings += markers_missing(os.fspath(paths[0]) if paths else "", names, patterns)
    kept = [finding for finding in findings if finding.rule not in ignored]
    if baseline is None:
        return kept
    return [replace(finding, in_baseline=identity_of(finding) in known) for finding in kept]


def _baseline(path: str) -> set[Identity]:
    return read_baseline(path, parse_saved(path, read_saved(path) or b"", "not a baseline from `audit --json`"))


def _with_lines(elf: ElfFile, findings: list[Finding]) -> Iterator[Finding]:
    """Yield the findings, with a source line from debug information wherever the marker table gave none."""
    sources = Sources(elf)
    for finding in findings:
        found = sources.line_at(finding.address) if finding.file is None and finding.address is not None else None
        yield replace(finding, file=found.file, line=found.line) if found else finding


def _published(elf: ElfFile, finding: Finding) -> Finding:
    """Return a finding with the addresses that users see, which in an object file are offsets in sections."""
    if not isinstance(elf, ObjectFile):
        return finding
    address = None if finding.address is None else elf.public_address(finding.address)
    evidence = tuple(_stored_evidence(elf, line) for line in finding.instructions)
    message = with_places(elf, finding.message)
    return replace(finding, address=address, instructions=evidence, message=message)


def _stored_evidence(elf: ObjectFile, line: Evidence) -> Evidence:
    """Return a line of evidence as an object file stores it: at an offset, and naming its relocations' symbols."""
    isa, text = elf.isa_at(line.address), with_places(elf, line.text)
    for instruction in lift(isa, elf.read_up_to(line.address, LOOKAHEAD), line.address)[:1]:
        if elf.relocations_in(instruction.address, instruction.end):
            text = instruction_text(elf, isa, instruction.address, len(instruction.code))
    return Evidence(elf.public_address(line.address), text)


def sarif(findings: Iterable[Finding], *, source_root: PathLike | None = None) -> dict[str, Any]:
    """Return what `markpatch audit --sarif` prints: SARIF 2.1.0, with paths from the top of the repository.

    The top is `source_root`, or else the git work tree that a source file is in, or else the current directory.
    """
    root = None if source_root is None else Path(source_root)
    if root and not root.is_dir():
        raise MarkpatchError(f"{root}: is not a directory, so it cannot be the root of the sources")
    return sarif_document(findings, __version__, root)
