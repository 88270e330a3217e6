"""What an off site costs, counted in instructions by callgrind."""

import re

import pytest
from support.tools import build_text, capture, need

LOOP = """#include <markpatch.h>
#include <stdlib.h>
volatile unsigned long sum;
__attribute__((noinline)) unsigned long work(unsigned long rounds) {
    for (unsigned long i = 0; i < rounds; i++) {
        sum += i;
        MARK(step, "%lu %lu", i ^ 0x55, sum / 7);
    }
    return sum;
}
int main(int argc, char **argv) { return work(strtoul(argv[argc - 1], 0, 10)) == 1; }"""


def instructions_per_round(program):
    counts = []
    for rounds in (100_000, 200_000):
        log = capture("valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null", program, rounds).stderr
        counts.append(int(re.search(r"Collected : (\d+)", log)[1]))
    return (counts[1] - counts[0]) / 100_000


@pytest.mark.parametrize("layout", ["-DNOP", "-DMARK_SLOTS"])
@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_an_off_site_adds_one_instruction(cc, layout, tmp_path):
    need("valgrind")
    flags = "-O2", "-fno-unroll-loops", layout
    bare = build_text(tmp_path, LOOP, *flags, "-DMARK_DISABLE", name="bare", cc=cc)
    marked = build_text(tmp_path, LOOP, *flags, name="marked", cc=cc)
    assert instructions_per_round(marked) - instructions_per_round(bare) == 1
