"""The recorder's files call one way: down the list at the top of c_src/recorder/recorder.h."""

import re

from support.layers import upward_uses
from support.tools import ROOT

RECORDER = ROOT / "c_src/recorder"


def listed_order():
    return re.findall(r"^ \*   (\w+)\.c ", (RECORDER / "recorder.h").read_text(), re.MULTILINE)


def test_every_file_has_one_place():
    assert sorted(listed_order()) == sorted(source.stem for source in RECORDER.glob("*.c"))


def test_no_file_uses_one_above_it(tmp_path):
    assert upward_uses(RECORDER.glob("*.c"), listed_order(), tmp_path) == []
