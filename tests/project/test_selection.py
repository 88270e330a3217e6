"""The choice of cases for `make test` and `make test-exhaustive`."""

import itertools
import re

from support import selection
from support.tools import ROOT


def test_the_tables_name_tests_that_exist():
    names = {
        f"{path.stem.removeprefix('test_')}::{function}"
        for path in (ROOT / "tests").rglob("test_*.py")
        for function in re.findall(r"^def test_(\w+)", path.read_text(), re.MULTILINE)
    }
    tables = selection.ON_EVERY_ISA, selection.SLOW, selection.LONG, selection.PAIRWISE, selection.EACH_VALUE
    assert set().union(*tables) - names == set()


def test_few_cases_cover_every_pair_of_values():
    def pairs(cases):
        return {pair for case in cases for pair in itertools.combinations(case, 2)}

    cases = list(itertools.product("abcde", "fgh", "ijkl", "mno"))
    chosen = selection.covering({case: set(case) for case in cases}, strength=2)
    assert pairs(chosen) == pairs(cases)
    assert len(chosen) < 30
