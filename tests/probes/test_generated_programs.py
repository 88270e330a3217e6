"""A differential test: with every function traced, a generated program prints the same, and we count what it counts.

To try more programs, set MARKPATCH_SEEDS to a range such as 100-200. Each seed also chooses a compiler and its flags.
"""

import itertools
import os
import random

import pytest
from support.generated_programs import generate
from support.generated_traces import compare_with_own_counts
from support.processes import native
from support.tools import build_text, exhaustive, exhaustive_if

LEVELS = ["-O0", "-O1", "-O2", "-O3", "-Os"]
POSITIONS = ["-fPIE -pie", "-fno-pie -no-pie"]
STRIPPED = "-rdynamic -s -DNO_CLONES"  # This is how distributions ship programs such as PostgreSQL.
EXTRAS = [
    *2 * ["", STRIPPED],
    "-fcf-protection=full",
    "-fno-asynchronous-unwind-tables",
    "-fno-omit-frame-pointer -fstack-protector-all",
    "-fno-plt -ffunction-sections",
    "-fpatchable-function-entry=7,2",
]
EXTRAS_BY_COMPILER = {
    "gcc": ["-mindirect-branch=thunk -mfunction-return=thunk", "-fno-gcse -fno-crossjumping -g"],
    "clang": ["-mretpoline", "-g", "-Oz"],
    "clang14": [],
}
# The usual cases have no refusal. Among other seeds a few functions in a thousand are refused, for these reasons.
ALLOWED = ["the patch site is too small", "as a retpoline does"] if "MARKPATCH_SEEDS" in os.environ else []
ALLOWED += ["inlined calls are missed"]  # This is no refusal. It may come with -g.


def case_of(seed):
    """Return a seed with the instruction set, the compiler and the flags that it chooses."""
    choose = random.Random(seed).choice
    isa, cc = choose(["x86_64", "x86_64", "i386"]), choose(["gcc", "gcc", "gcc", "clang", "clang", "clang14"])
    extras = [*EXTRAS, *EXTRAS_BY_COMPILER[cc], *["-mcmodel=large"] * (isa == "x86_64")]
    return seed, isa, cc, f"{choose(LEVELS)} {choose(POSITIONS)} {choose(extras)}"


def cases():
    if seeds := os.environ.get("MARKPATCH_SEEDS"):
        first, last = map(int, seeds.split("-"))
        yield from map(case_of, range(first, last + 1))
        return
    for seed, (cc, level, position) in enumerate(itertools.product(["gcc", "clang"], LEVELS, POSITIONS)):
        yield exhaustive_if(level != "-O2", seed, "x86_64", cc, f"{level} {position}")
    for seed, (cc, position) in enumerate(itertools.product(["gcc", "clang"], POSITIONS), 20):
        yield exhaustive(seed, "i386", cc, f"-O2 {position}")
    yield exhaustive(24, "x86_64", "gcc", f"-O2 {STRIPPED}")


@pytest.mark.parametrize(("seed", "isa", "cc", "flags"), list(cases()))
def test_the_output_and_the_calls_are_the_programs_own(seed, isa, cc, flags, tmp_path):
    path = build_text(tmp_path, generate(seed), "-w", *flags.split(), *native(isa), isa=isa, cc=cc)
    notices = compare_with_own_counts(path, is_stripped=STRIPPED in flags)
    print(*notices, sep="\n")
    assert [notice for notice in notices if not any(reason in notice for reason in ALLOWED)] == []
