"""Correct builds draw no complaint, and the audit's verdicts match what the programs do."""

import dataclasses
import os
import re

import pytest
from support import server
from support.auditing import complaints, findings
from support.tools import (
    FIXTURES,
    ISAS,
    binutil,
    build,
    build_text,
    check,
    exhaustive_if,
    fixture_build,
    matrix,
    run,
)

from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.checks.fast_path import is_obviously_sound
from markpatch.elf.opening import open_linked
from markpatch.markers import find_markers


# Where there are slots, all of a static libc is searched for loaders.
@pytest.mark.parametrize("name", [exhaustive_if("static" in name and "-nop" not in name, name) for name in matrix()])
def test_matrix(name, tmp_path):
    files = fixture_build(name, tmp_path)
    assert complaints(*files) == []
    if "classic" not in name:
        for file in files:
            check(binutil("strip", name.split("-")[0]), file)
        assert complaints(*files) == []


@pytest.mark.parametrize("layout", ["-DNOP", "-DMARK_SLOTS"])
@pytest.mark.parametrize(
    ("isa", "cc", "ld"), [*((isa, "gcc", "bfd") for isa in ISAS), ("x86_64", "gcc", "mold"), ("thumb", "clang", "lld")]
)
def test_cxx_with_exceptions(isa, cc, ld, layout, tmp_path):
    sources = FIXTURES / "header/copies.cpp", FIXTURES / "header/copies_other.cpp"
    program = build(tmp_path / "copies", *sources, "-O2", layout, isa=isa, cc=cc, ld=ld)
    assert [text for text in complaints(program) if "'repeated' has the format" not in text] == []


SWITCH = """#include "markers.h"
#include <stdlib.h>
int step(int);
int work(int n, int rounds) {
    while (rounds--) switch (n) {
        case 0: n = step(3); MARK(zero, "%d", n); break;
        case 1: n = step(n) + 5; /* fall through */
        case 2: MARK(two, "%d", n); n = step(n * 9); break;
        case 3: if (step(n) == 77) { MARK(dying, "%d", n); abort(); } break;
        case 4: n = step(4) ^ 9; break;
        case 5: n = step(5) - n; break;
        case 7: MARK(seven, "%d", rounds); return 1;
        default: n = step(0);
    }
    return n;
}"""


@pytest.mark.parametrize("layout", ["-DCLASSIC=1", "-DMARK_SLOTS"])
@pytest.mark.parametrize(
    ("cc", "level"), [("gcc", "-O0"), ("gcc", "-O2"), ("gcc", "-Os"), ("clang", "-O0"), ("clang", "-O2")]
)
@pytest.mark.parametrize("isa", ISAS)
def test_jump_tables_and_cold_parts(isa, cc, level, layout, tmp_path):
    assert complaints(build_text(tmp_path, SWITCH, level, layout, "-shared", "-fPIC", isa=isa, cc=cc)) == []


@pytest.mark.parametrize("variant", ["classic", "fault2006", "unkept", "plain", "unkept-gc"])
@pytest.mark.parametrize("way", ["gcc-bfd-O0", "gcc-bfd-O2", "gcc-bfd-Os", "clang-lld-O0", "clang-lld-O2"])
@pytest.mark.parametrize("isa", ISAS)
def test_switchable_exactly_when_writing_the_slot_fires_the_probe(isa, way, variant, tmp_path):
    (program,) = fixture_build(f"{isa}-{way}-pie-{variant}-poke", tmp_path)
    rows = re.findall(r"^(\w+) \w (\w+)", check(binutil("nm", isa), program), re.MULTILINE)
    symbols = {name: int(address, 16) for address, name in rows}
    fired = set()
    for name in server.NAMES:
        slots = [symbols.get(f"__mark_{name}_{role}") for role in ("call", "jump_over", "jump_call")]
        if None not in slots:
            poke = " ".join(str(slot - symbols["poke_origin"]) for slot in slots)
            lines = run(program, isa=isa, env=os.environ | {"POKE": poke}).stderr.splitlines()
            fired |= {name} if lines == [f"log_probe: {hit.split(': ', 1)[1]}" for hit in server.hits(name)] else set()
    found = findings(program)
    blocked = {f.marker for f in found if f.rule in ("slots-missing", "dispatch-folded", "bad-target", "slot-readonly")}
    assert set(server.NAMES) - blocked == fired
    assert [f.message for f in found if f.rule == "undecided"] == []


@pytest.mark.parametrize("cc", ["gcc", "clang"])
@pytest.mark.parametrize("isa", ["x86_64", "aarch64", "thumb"])
def test_a_usual_site_is_shown_sound_with_no_analysis_of_its_function(isa, cc, tmp_path):
    """That is what keeps `audit` and `enable` quick on thousands of markers."""
    text = '#include <markpatch.h>\nint main(int n, char **words) { MARK(usual, "%d %s", n + 7, *words); return 0; }'
    elf = open_linked(str(build_text(tmp_path, text, "-O2", isa=isa, cc=cc)))[0]
    (marker,) = find_markers(elf)
    analysis = ProgramAnalysis(Program(elf), [marker])
    assert is_obviously_sound(analysis, marker)
    assert not is_obviously_sound(analysis, dataclasses.replace(marker, controls=(marker.controls[0] + 64,)))
