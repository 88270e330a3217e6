"""Formats findings as JSON."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from markpatch.checks.findings import Finding


def audit_document(findings: Iterable[Finding]) -> dict[str, Any]:
    """Return the document that `markpatch audit --json` prints."""
    rows = [dataclasses.asdict(finding) for finding in findings]
    for row in rows:
        del row["repair"]
    return {"schema": 1, "findings": [row | {"instructions": list(row["instructions"])} for row in rows]}
