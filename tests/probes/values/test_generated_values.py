"""What -a shows of generated functions is what the program prints. The Arm guest runs this on the other three sets."""

import pytest
from support.generated_values import compare_with_own_values
from support.values import build_with_generated_values


@pytest.mark.exhaustive
@pytest.mark.parametrize("isa", ["x86_64", "i386"])
def test_no_value_is_wrong_and_nearly_all_are_known(isa, tmp_path, pytestconfig):
    seeds = range(40 if pytestconfig.option.all_combinations else 5)
    found = [compare_with_own_values(build_with_generated_values(tmp_path, seed, isa)) for seed in seeds]
    unknown = [parameter for each in found for parameter in each.unknown]
    assert len(unknown) <= 0.05 * sum(each.total for each in found), unknown
