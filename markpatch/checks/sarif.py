"""Formats findings as SARIF 2.1.0, in the form that GitHub's code scanning needs.

GitHub wants a path inside the repository and a region for every result. It matches results between runs by
primaryLocationLineHash alone.
"""

import functools
import hashlib
import os
import urllib.parse
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from markpatch.checks.baseline import identity_of
from markpatch.checks.findings import RULES, Finding
from markpatch.checks.source_paths import in_repository

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"

_Locate = Callable[[str, str], dict[str, str]]  # gives an artifactLocation from a file's name and its binary's path


def sarif_document(findings: Iterable[Finding], version: str, root: Path | None) -> dict[str, Any]:
    """Return the SARIF log of some findings. `version` is markpatch's, and `root` the repository's top, if given."""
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
    locate = functools.cache(functools.partial(_artifact, root))
    seen = Counter[str]()
    results = []
    for finding in findings:
        identity = _hashed(*identity_of(finding))[:16]
        seen[identity] += 1
        results.append(_result(finding, locate, f"{identity}:{seen[identity]}"))
    tool = {"driver": {"name": "markpatch", "version": version, "rules": rules}}
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [{"tool": tool, "results": results}]}


def _hashed(*parts: str | None) -> str:
    return hashlib.sha256("\0".join(part or "" for part in parts).encode(errors="replace")).hexdigest()


def _artifact(root: Path | None, name: str, binary: str) -> dict[str, str]:
    """Return the SARIF artifactLocation of a file, relative to the repository if it is found there."""
    if found := in_repository(name, binary, root):
        return {"uri": urllib.parse.quote(os.fsencode(found)), "uriBaseId": "%SRCROOT%"}
    is_absolute = os.path.isabs(name)
    return {"uri": Path(name).as_uri() if is_absolute else urllib.parse.quote(os.fsencode(os.path.normpath(name)))}


def _result(finding: Finding, locate: _Locate, fingerprint: str) -> dict[str, Any]:
    """Return the SARIF result for one finding."""
    binary: dict[str, Any] = {"artifactLocation": locate(finding.path, finding.path), "region": {"startLine": 1}}
    if finding.address is not None:
        binary["address"] = {"absoluteAddress": finding.address}
    location: dict[str, Any] = {"physicalLocation": binary}
    if finding.file and finding.line:
        source = {"artifactLocation": locate(finding.file, finding.path), "region": {"startLine": finding.line}}
        location = {"physicalLocation": source}
    if finding.function:
        location["logicalLocations"] = [{"name": finding.function, "kind": "function"}]
    code = "".join(f"\n{line.address:#x}: {line.text}" for line in finding.instructions)
    text = f"{finding.message}. {finding.consequence}. Fix: {finding.fix}.{code}"
    result = {
        "ruleId": finding.rule,
        "ruleIndex": list(RULES).index(finding.rule),
        "level": finding.severity,
        "occurrenceCount": finding.count,
        "message": {"text": text.replace("{", "{{").replace("}", "}}")},  # single braces are placeholders
        "locations": [location],
        "relatedLocations": [{"physicalLocation": binary}] if location["physicalLocation"] is not binary else [],
        "partialFingerprints": {
            "primaryLocationLineHash": fingerprint,
            "markerAndFunction/v1": _hashed(finding.rule, finding.marker, finding.function),
        },
    }
    # SARIF 2.1.0, 3.27.23: either every result of a run has this property, or none has.
    in_baseline = {"kind": "external", "justification": "It is in the baseline."}
    result["suppressions"] = [in_baseline] if finding.in_baseline else []
    return result
