"""SPIN checks the grace period, and finds the fault when a step is taken out."""

import pytest
from support.tools import ROOT, capture, check, need


def verify(directory, *defines):
    need("spin", "gcc")
    check("spin", *(f"-D{define}" for define in defines), "-a", ROOT / "models" / "grace.pml", cwd=directory)
    check("gcc", "-w", "-DSAFETY", "pan.c", "-o", "pan", cwd=directory)
    return capture(directory / "pan", "-w20", cwd=directory).stdout


@pytest.mark.parametrize("defines", [[], ["FALLBACK"]], ids=["membarrier", "fallback"])
def test_the_model_holds(tmp_path, defines):
    report = verify(tmp_path, *defines)
    assert "errors: 0" in report
    assert "Search not completed" not in report and "too small" not in report


@pytest.mark.parametrize("fault", ["NO_WAIT", "NO_BARRIER", "EARLY_PUBLISH", "NESTED_EXIT"])
def test_the_model_fails_without_each_step(tmp_path, fault):
    assert "assertion violated alive" in verify(tmp_path, fault)
