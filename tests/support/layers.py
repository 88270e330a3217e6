"""Finds the calls that go the wrong way among some C files."""

import markpatch
from support.tools import check, compiler


def upward_uses(sources, order, directory):
    """Return each (user, symbol, definer) where the definer does not come after the user."""
    definers, uses = {}, []
    for source in sorted(sources):
        compiled = directory / f"{source.stem}.o"
        check(*compiler(), "-c", *markpatch.cflags(), source, "-o", compiled)
        for line in check("nm", "--extern-only", "--portability", compiled).splitlines():
            symbol, kind = line.split()[:2]
            if kind in "Uwv":
                uses.append((source.stem, symbol))
            else:
                definers[symbol] = source.stem
    inner = [(user, symbol, definers[symbol]) for user, symbol in uses if symbol in definers]
    assert inner
    return [(user, symbol, definer) for user, symbol, definer in inner if order.index(definer) < order.index(user)]
