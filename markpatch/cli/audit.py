"""`markpatch audit` checks the markers' placement and memory barriers."""

import argparse
import logging
from collections import Counter

import markpatch
from markpatch.cli.common.options import Verbs
from markpatch.cli.common.terminal import counted, print_json, say, styled

_STYLES = {"error": "red", "warning": "magenta", "note": "cyan"}


def register(verbs: Verbs) -> None:
    """Add `audit` to the command line."""
    parser = verbs.add_parser(
        "audit",
        help="check the placement of markers and flags, and their memory barriers",
        epilog="example: markpatch audit server --require 'req_*' --strict",
    )
    parser.add_argument("files", nargs="+", metavar="FILE")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--sarif", action="store_true", help="print SARIF 2.1.0")
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="RULE", help="leave out a rule; may be repeated"
    )
    parser.add_argument(
        "--require",
        action="append",
        default=[],
        metavar="PATTERN",
        help="fail unless a marker matches; may be repeated",
    )
    parser.add_argument("--strict", action="store_true", help="fail also where a check could not be made")
    parser.add_argument("--baseline", metavar="FILE", help="a saved `audit --json`, whose findings do not fail")
    parser.add_argument("--notes", action="store_true", help="print the notes of a clean build, and the baseline's too")
    parser.add_argument("--source-root", metavar="DIR", help="for --sarif: the top of the repository")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    logging.disable()  # hashlib, which SARIF needs, logs a traceback for each hash that it has no memory to load.
    ignored = [rule for given in arguments.ignore for rule in given.split(",")]
    findings = markpatch.audit(*arguments.files, ignore=ignored, require=arguments.require, baseline=arguments.baseline)
    if arguments.json:
        print_json(markpatch.audit_document(findings))
    elif arguments.sarif:
        print_json(markpatch.sarif(findings, source_root=arguments.source_root))
    else:
        shown = [finding for finding in findings if arguments.notes or not _is_hidden(finding)]
        _print_text(shown)
        counts = Counter(finding.severity for finding in shown)
        known = sum(finding.in_baseline and finding.rule != "label-unbound" for finding in findings)
        summary = ", ".join(counted(counts[severity], severity) for severity in ("error", "warning", "note"))
        say(summary + f"; {known} in the baseline" * bool(known))
    return int(any(finding.fails(arguments.strict) for finding in findings))


def _is_hidden(finding: markpatch.Finding) -> bool:
    """Return whether a finding is printed only with --notes. Every marker without MARK_USDT has label-unbound."""
    return finding.in_baseline or finding.rule == "label-unbound"


def _print_text(findings: list[markpatch.Finding]) -> None:
    """Print the findings. The note label-unbound is printed only once for each file."""
    unbound = Counter(finding.path for finding in findings if finding.rule == "label-unbound")
    for finding in findings:
        if finding.rule != "label-unbound":
            _print_finding(finding, f", in {finding.count} places" if finding.count > 1 else "")
        elif count := unbound.pop(finding.path, 0):
            _print_finding(finding, f", nor those of {counted(count - 1, 'other marker')}" if count > 1 else "")


def _print_finding(finding: markpatch.Finding, more: str = "") -> None:
    source = f"{finding.file}:{finding.line}" if finding.file and finding.line else finding.path
    heading = styled(f"{source}:", "bold"), styled(f"{finding.severity}:", _STYLES[finding.severity])
    print(*heading, styled(f"{finding.message}{more} [{finding.rule}]"))
    if finding.address is not None:
        print(styled(f"  in {finding.function or 'unnamed code'} at {finding.address:#x} of {finding.path}"))
    for line in finding.instructions:
        print(styled(f"  {line.address:>10x} | {line.text}"))
    print(styled(f"  effect: {finding.consequence}"))
    print(styled(f"  fix: {finding.fix}"))
