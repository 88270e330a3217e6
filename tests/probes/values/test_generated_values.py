"""What -a shows of generated functions is what the program prints. The Arm guest runs this on the other three sets."""

import pytest
from support.generated_values import compare_with_own_values
from support.tools import exhaustive
from support.values import build_with_generated_values


@pytest.mark.parametrize("isa", ["x86_64", "i386"])
@pytest.mark.parametrize("seed", [0, exhaustive(1), exhaustive(2)])
def test_no_value_is_wrong_and_nearly_all_are_known(isa, seed, tmp_path):
    known, unknown = compare_with_own_values(build_with_generated_values(tmp_path, seed, isa))
    assert known >= 0.95, unknown
