import markpatch


def findings(*paths):
    """All but the note that every marker without operands gets."""
    return markpatch.audit(*paths, ignore=["label-unbound"])


def rules(*paths):
    return sorted({finding.rule for finding in findings(*paths)})


def complaints(*paths):
    """What a clean build must have none of."""
    return [
        f"{f.rule}: {f.message} at {f.address}"
        for f in findings(*paths)
        if f.severity != "note" or f.rule == "undecided"
    ]
