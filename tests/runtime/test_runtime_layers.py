"""The runtime's files call one way: down the table in docs/architecture.md."""

import re

from support.layers import upward_uses
from support.tools import ROOT

RUNTIME = ROOT / "c_src/runtime"


def documented_order():
    """The table's files, from the top."""
    section = (ROOT / "docs/architecture.md").read_text().partition("## The runtime's layers")[2].partition("\n## ")[0]
    rows = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    return re.findall(r"`(\w+)`", " ".join(rows))


def test_every_file_has_one_place():
    assert sorted(documented_order()) == sorted(source.stem for source in RUNTIME.glob("*.c"))


def test_no_file_uses_one_above_it(tmp_path):
    assert upward_uses(RUNTIME.glob("*.c"), documented_order(), tmp_path) == []


def test_a_weak_reference_upward_is_found(tmp_path):
    (tmp_path / "top.c").write_text("void below(void); void above(void) { below(); }")
    (tmp_path / "bottom.c").write_text("__attribute__((weak)) void above(void); void below(void) { above(); }")
    assert upward_uses(tmp_path.glob("*.c"), ["top", "bottom"], tmp_path) == [("bottom", "above", "top")]
