"""The findings of `markpatch.audit`, in the forms that tests compare."""

import markpatch


def findings(*paths):
    """Return the audit's findings, without the note that every marker without operands gets."""
    return markpatch.audit(*paths, ignore=["label-unbound"])


def rules(*paths):
    """Return the sorted names of the rules that have findings."""
    return sorted({finding.rule for finding in findings(*paths)})


def complaints(*paths):
    """Return the findings that a clean build must not have, as text."""
    return [
        f"{f.rule}: {f.message} at {f.address}"
        for f in findings(*paths)
        if f.severity != "note" or f.rule == "undecided"
    ]
