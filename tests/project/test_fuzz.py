"""A quick, seeded run of `make fuzz`."""

import pytest
from fuzzing.mutation import run_cases
from fuzzing.targets import TARGETS


@pytest.fixture
def _second_reader():
    """LIEF is left out: two readers need not agree on what was damaged before markpatch saw it."""


@pytest.mark.parametrize("name", TARGETS)
def test_no_traceback_hang_or_runaway_memory(name, tmp_path):
    accepted = run_cases(TARGETS[name](tmp_path), range(150 if name == "assembly" else 300))
    assert accepted > 10  # so the damage is light enough to get past the first check
