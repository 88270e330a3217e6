"""A long jump that lies inside another function unwinds by its own rules, and that function keeps its handlers."""

import pytest
from support.tools import FIXTURES, LINKER_FLAGS, build, check, compiler, exhaustive, launcher

import markpatch

OUTPUT = ["caught 1 2 3, 2 cleaned", "inside", "walked"]
CASES = [
    ("thumb", "-pie"),
    ("thumb", "bfd"),
    ("x86_64", "bfd"),
    ("i386", "bfd"),
    exhaustive("thumb", "-static"),
    exhaustive("x86_64", "-pie"),
    exhaustive("x86_64", "gold"),
    exhaustive("x86_64", "lld"),
    exhaustive("x86_64", "mold"),
    exhaustive("thumb", "lld"),
]


@pytest.mark.parametrize("runs", [[["cramped", "cramped_too"]], [["cramped"], ["cramped_too"]]], ids=["once", "twice"])
@pytest.mark.parametrize(("isa", "kind"), CASES)
def test_a_signal_at_a_long_jump_inside_another_function(isa, kind, runs, tmp_path):
    """`kind` is a flag for a file that is linked before it is patched, or else the linker for a patched object."""
    is_object = not kind.startswith("-")
    flags = "-O1", "-fno-toplevel-reorder", "-fPIE", "-c" if is_object else kind
    path = build(tmp_path / "relay", FIXTURES / "unwinding/relay.cpp", *flags, isa=isa)
    for places in runs:
        markpatch.fence(path, before=places, in_place=True)
    if is_object:
        check(*compiler(isa, cxx=True), path, *LINKER_FLAGS[kind], "-o", path := tmp_path / "linked")
    assert check(*launcher(isa), path).splitlines() == OUTPUT
    assert check(*launcher(isa), path, "second").splitlines() == OUTPUT
