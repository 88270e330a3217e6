"""Findings as JSON and as SARIF."""

import dataclasses
import hashlib
import os
import pathlib
import urllib.parse
from collections.abc import Iterable
from typing import Any

from markpatch.checks.findings import RULES, Finding

_SARIF_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def audit_document(findings: Iterable[Finding]) -> dict[str, Any]:
    """What `markpatch audit --json` prints."""
    rows = [dataclasses.asdict(finding) for finding in findings]
    for row in rows:
        del row["repair"]
    return {"schema": 1, "findings": [row | {"instructions": list(row["instructions"])} for row in rows]}


def sarif_document(findings: Iterable[Finding], version: str) -> dict[str, Any]:
    """The findings as SARIF 2.1.0. `version` is markpatch's."""
    rules = [
        {
            "id": name,
            "shortDescription": {"text": rule.summary},
            "fullDescription": {"text": f"{rule.summary}. {rule.consequence}."},
            "help": {"text": f"Fix: {rule.fix}."},
            "defaultConfiguration": {"level": rule.severity},
        }
        for name, rule in RULES.items()
    ]
    tool = {"driver": {"name": "markpatch", "version": version, "rules": rules}}
    return {
        "$schema": _SARIF_SCHEMA,
        "version": "2.1.0",
        "runs": [{"tool": tool, "results": [*map(_result, findings)]}],
    }


def _uri(path: str) -> str:
    return (
        pathlib.PurePath(path).as_uri()
        if os.path.isabs(path)
        else urllib.parse.quote(os.fsencode(os.path.normpath(path)))
    )


def _result(finding: Finding) -> dict[str, Any]:
    binary: dict[str, Any] = {"artifactLocation": {"uri": _uri(finding.path)}}
    if finding.address is not None:
        binary["address"] = {"absoluteAddress": finding.address}
    location: dict[str, Any] = {"physicalLocation": binary}
    if finding.file and finding.line:
        source = {"artifactLocation": {"uri": _uri(finding.file)}, "region": {"startLine": finding.line}}
        location = {"physicalLocation": source}
    if finding.function:
        location["logicalLocations"] = [{"name": finding.function, "kind": "function"}]
    code = "".join(f"\n{line.address:#x}: {line.text}" for line in finding.instructions)
    text = f"{finding.message}. {finding.consequence}. Fix: {finding.fix}.{code}"
    identity = "\0".join([finding.rule, finding.marker or "", finding.function or ""])
    return {
        "ruleId": finding.rule,
        "ruleIndex": list(RULES).index(finding.rule),
        "level": finding.severity,
        "occurrenceCount": finding.count,
        "message": {"text": text.replace("{", "{{").replace("}", "}}")},  # single braces are placeholders
        "locations": [location],
        "relatedLocations": [{"physicalLocation": binary}] if location["physicalLocation"] is not binary else [],
        "partialFingerprints": {"markerAndFunction/v1": hashlib.sha256(identity.encode(errors="replace")).hexdigest()},
    }
