"""Reads a baseline: the findings that a team already knows of, saved from `audit --json`."""

from markpatch.checks.findings import Finding
from markpatch.classes import NamedTuple
from markpatch.errors import BadFileError
from markpatch.regexes import regex

_SCHEMA = 1
_PLACE = regex(r"(?:\S*\+)?\b0x[0-9a-f]+|\S+:\d+\b")  # an address, in a section or not, or a source line


class Identity(NamedTuple):
    """The parts of a finding that stay the same when its file is rebuilt, even if its code or its source has moved."""

    rule: str
    marker: str | None
    function: str | None
    message: str  # without addresses and source lines


def identity_of(finding: Finding) -> Identity:
    """Return a finding's identity. A baseline treats findings of one identity as one, however many copies exist."""
    return Identity(finding.rule, finding.marker, finding.function, _PLACE.sub("", finding.message))


def read_baseline(path: str, document: object) -> set[Identity]:
    """Return the identities of the findings in a parsed baseline. Raises BadFileError."""
    if not isinstance(document, dict) or not isinstance(rows := document.get("findings"), list):
        raise BadFileError(f"{path}: not a baseline from `audit --json`: it has no list of findings")
    if document.get("schema") != _SCHEMA:
        raise BadFileError(
            f"{path}: the baseline has schema {document.get('schema')}, and this markpatch reads schema {_SCHEMA}; "
            "upgrade markpatch, or save it again"
        )
    known = set()
    for index, row in enumerate(rows):
        rule, marker, function, message = (row.get(key) if isinstance(row, dict) else None for key in Identity._fields)
        are_names = all(name is None or isinstance(name, str) for name in (marker, function))
        if not isinstance(rule, str) or not isinstance(message, str) or not are_names:
            raise BadFileError(
                f"{path}: not a baseline from `audit --json`: finding {index} must have a rule and a message, "
                "and its marker and function must be text or null"
            )
        known.add(Identity(rule, marker, function, _PLACE.sub("", message)))
    return known
