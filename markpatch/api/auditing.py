"""audit"""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import Any

from markpatch import __version__
from markpatch.api import PathLike
from markpatch.api.sources import line_table
from markpatch.arch.code import lift
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.checks.documents import sarif_document
from markpatch.checks.findings import RULES, Evidence, Finding
from markpatch.checks.running import audit_file
from markpatch.elf.file import ElfFile
from markpatch.elf.objects import ObjectFile
from markpatch.elf.opening import open_all
from markpatch.errors import MarkpatchError
from markpatch.flow.wording import instruction_text, with_places
from markpatch.progress import tracked


def audit(*paths: PathLike, ignore: Iterable[str] = ()) -> list[Finding]:
    """The findings of each file in turn, but for the rules in `ignore`."""
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    for rule in sorted(ignored - RULES.keys()):
        raise MarkpatchError(f"there is no rule '{rule}'; the rules are {', '.join(RULES)}")
    files = (elf for path in tracked(paths, "auditing") for elf in open_all(os.fspath(path)))
    findings = (_published(elf, finding) for elf in files for finding in _with_lines(elf, audit_file(elf)))
    return [finding for finding in findings if finding.rule not in ignored]


def _with_lines(elf: ElfFile, findings: list[Finding]) -> Iterator[Finding]:
    """With the source lines that no table gave, from debug information."""
    lines = line_table(elf) if any(finding.file is None for finding in findings) else None
    for finding in findings:
        found = lines.find(finding.address) if lines and finding.file is None and finding.address is not None else None
        yield dataclasses.replace(finding, file=found.file, line=found.line) if found else finding


def _published(elf: ElfFile, finding: Finding) -> Finding:
    """In an object file, with offsets in sections for its addresses."""
    if not isinstance(elf, ObjectFile):
        return finding
    address = None if finding.address is None else elf.public_address(finding.address)
    evidence = tuple(_stored_evidence(elf, line) for line in finding.instructions)
    message = with_places(elf, finding.message)
    return dataclasses.replace(finding, address=address, instructions=evidence, message=message)


def _stored_evidence(elf: ObjectFile, line: Evidence) -> Evidence:
    isa, text = elf.isa_at(line.address), with_places(elf, line.text)
    for instruction in lift(isa, elf.read_up_to(line.address, LOOKAHEAD), line.address)[:1]:
        if elf.links_in(instruction.address, instruction.end):
            text = instruction_text(elf, isa, instruction.address, len(instruction.code))
    return Evidence(elf.public_address(line.address), text)


def sarif(findings: Iterable[Finding]) -> dict[str, Any]:
    """What `markpatch audit --sarif` prints: SARIF 2.1.0."""
    return sarif_document(findings, __version__)
