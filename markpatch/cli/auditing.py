"""markpatch audit"""

import argparse
from collections import Counter

import markpatch
from markpatch.cli.terminal import Verbs, counted, print_json, say, styled

_STYLES = {"error": "red", "warning": "magenta", "note": "cyan"}


def register(verbs: Verbs) -> None:
    """Add this module's verbs to the command line."""
    parser = verbs.add_parser("audit", help="check the markers' placement and memory barriers")
    parser.add_argument("files", nargs="+", metavar="FILE")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--sarif", action="store_true", help="print SARIF 2.1.0")
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="RULE", help="leave out a rule; may be repeated"
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    ignored = [rule for given in arguments.ignore for rule in given.split(",")]
    findings = markpatch.audit(*arguments.files, ignore=ignored)
    counts = Counter(finding.severity for finding in findings)
    if arguments.json or arguments.sarif:
        print_json(markpatch.audit_document(findings) if arguments.json else markpatch.sarif(findings))
    else:
        _print_text(findings)
        say(", ".join(counted(counts[severity], severity) for severity in ("error", "warning", "note")))
    return 1 if counts["error"] or counts["warning"] else 0


def _print_text(findings: list[markpatch.Finding]) -> None:
    # Every marker without MARK_USDT has this note, so it is spelled out once for each file.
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
