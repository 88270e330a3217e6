"""audit"""

import os
from collections.abc import Iterable
from typing import Any

from markpatch.api import PathLike
from markpatch.checks.documents import sarif_document
from markpatch.checks.findings import RULES, Finding
from markpatch.checks.running import audit_file
from markpatch.elf.opening import open_all
from markpatch.errors import MarkpatchError
from markpatch.progress import tracked


def audit(*paths: PathLike, ignore: Iterable[str] = ()) -> list[Finding]:
    """The findings of each file in turn, but for the rules in `ignore`."""
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    for rule in sorted(ignored - RULES.keys()):
        raise MarkpatchError(f"there is no rule '{rule}'; the rules are {', '.join(RULES)}")
    files = (elf for path in tracked(paths, "auditing") for elf in open_all(os.fspath(path)))
    return [finding for elf in files for finding in audit_file(elf) if finding.rule not in ignored]


def sarif(findings: Iterable[Finding]) -> dict[str, Any]:
    """What `markpatch audit --sarif` prints: SARIF 2.1.0."""
    from markpatch import __version__

    return sarif_document(findings, __version__)
