"""A pattern means the same in every verb, in Python and in C."""

import json
import random
import sys

import pytest
from support.tools import ROOT, build_text, capture, check, cli, run, switched_on

from markpatch.globs import matching

CASES = [
    ("*", "red", True),
    ("r?d", "red", True),
    ("r?d", "r\u00e9d", True),
    ("r??d", "r\u00e9d", False),
    ("[^r]*", "red", False),
    ("[^r]*", "blue", True),
    ("[!r]*", "blue", True),
    ("[a-c]lue", "blue", True),
    ("[a-c]lue", "Blue", False),
    ("[c-a]lue", "blue", False),
    ("[\u00e0-\u4e00]", "\u00e9", True),
    ("ev[[:digit:]]", "ev7", True),
    ("ev[![:digit:]_]", "ev_", False),
    ("[[:upper:]]*", "blue", False),
    ("[]a]", "]", True),
    ("[a-]", "-", True),
    ("a[b", "a[b", True),
    ("a\\*", "a\\b", True),
    ("a\\*", "a*", False),
    ("*a*a*a*a*a*a*a*a*a*a*b", "a" * 200, False),
]
MATCHER = r"""#include <stdio.h>
#include <string.h>
#include "registry.h"
int main(void) {
    for (char line[999] = ""; fgets(line, sizeof line - 2, stdin); memset(line, 0, sizeof line)) {
        char *pattern = strchr(line, '\t');
        *strchr(line, '\n') = 0;
        *pattern++ = 0;
        putchar('0' + markpatch_matches_any(pattern, line));
    }
}"""


@pytest.fixture
def in_c(tmp_path):
    runtime = ROOT / "c_src/runtime"
    program = build_text(tmp_path, MATCHER, runtime / "glob.c", f"-I{runtime}", "-fsanitize=address,undefined")
    return lambda cases: [bit == "1" for bit in check(program, input="".join(f"{n}\t{p}\n" for p, n, *_ in cases))]


def test_the_table(in_c):
    expected = [matches for _, _, matches in CASES]
    assert [bool(matching([name], pattern)) for pattern, name, _ in CASES] == expected
    assert in_c(CASES) == expected


def test_random_patterns(in_c):
    chance = random.Random(11)
    pieces = [*"ab1-[[]]!^**?\\:\u00e9", "[:digit:]", "[:alpha:]", "[:punct:]", "[:space:]", "[:nothing:]"]
    cases = [
        ("".join(chance.choices(pieces, k=chance.randint(1, 7))), "".join(chance.choices("ab1-[]^ \u00e9", k=length)))
        for length in [1, 1, 2, 3] * 2500
    ]
    in_python = [bool(matching([name], pattern)) for pattern, name in cases]
    assert in_c(cases) == in_python
    assert sum(in_python) > 200


@pytest.mark.parametrize("pattern", ["[^r]*", "*[[:digit:]]"])
def test_every_verb_selects_the_same(pattern, tmp_path):
    program = build_text(tmp_path, '#include <markpatch.h>\nint main(void) { MARK(red, "x"); MARK(blue2, "x"); }')
    tool = sys.executable, "-m", "markpatch"
    assert run(switched_on(program, pattern)).stderr == "blue2: x\n"
    assert capture(*tool, "run", "-e", pattern, "--", program).stderr == "blue2: x\n"
    assert json.loads(check(*tool, "trace", "--json", "-e", pattern, "--", program))["marker"] == "blue2"
    shown = cli("show", program, pattern).out
    assert ("blue2 in" in shown, "red in" in shown) == (True, False)
