"""The runtime's files call one way: down the table in docs/architecture.md."""

import re

from support.tools import ROOT, check, compiler

import markpatch

RUNTIME = ROOT / "c_src/runtime"


def documented_order():
    """The table's files, from the top."""
    section = (ROOT / "docs/architecture.md").read_text().partition("## The runtime's layers")[2].partition("\n## ")[0]
    rows = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    return re.findall(r"`(\w+)`", " ".join(rows))


def upward_uses(sources, order, directory):
    """Each (user, symbol, definer) where the definer does not come after the user."""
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


def test_every_file_has_one_place():
    assert sorted(documented_order()) == sorted(source.stem for source in RUNTIME.glob("*.c"))


def test_no_file_uses_one_above_it(tmp_path):
    assert upward_uses(RUNTIME.glob("*.c"), documented_order(), tmp_path) == []


def test_a_weak_reference_upward_is_found(tmp_path):
    (tmp_path / "top.c").write_text("void below(void); void above(void) { below(); }")
    (tmp_path / "bottom.c").write_text("__attribute__((weak)) void above(void); void below(void) { above(); }")
    assert upward_uses(tmp_path.glob("*.c"), ["top", "bottom"], tmp_path) == [("bottom", "above", "top")]
