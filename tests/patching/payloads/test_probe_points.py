"""A probe point needs no note and no nop. Here they lie at random instructions, of files with and without symbols."""

import random
import shutil

import pytest
from support.objects import instructions_by_address
from support.tools import FIXTURES, ISAS, binutil, build, build_text, check, cli, markers, run

import markpatch
from markpatch.api.common.files import change_file
from markpatch.arch.operands import parse_operands
from markpatch.elf.opening import open_linked
from markpatch.patching.instructions import CodeMap
from markpatch.patching.probes.marker_table import add_probes
from markpatch.probes.usdt import Declaration, DeclaredSite

NOTE = '#include "usdt/note.h"\n#include <stdio.h>\n'


def patch(path, probes, output):
    """Returns the names of those that could be patched."""
    planned = set()

    def job(target):
        patch = add_probes(target.elf, [], probes, None, target.reserve).patch
        planned.update(patch.names)
        target.commit([patch])

    change_file(str(path), str(output), job)
    return planned


def stripped(path, isa):
    copy = shutil.copy(path, path.with_name("stripped"))
    check(binutil("strip", isa), copy)
    return copy


FIRST_ARGUMENT = {"x86_64": "%edi", "i386": "4(%esp)", "aarch64": "x0", "arm": "r0", "thumb": "r0"}


@pytest.mark.parametrize("isa", ISAS)
def test_a_functions_entry_becomes_a_marker(isa, tmp_path):
    text = """#include <stdio.h>
    __attribute__((noipa)) int work(int n) { return n * 1234567 + 89; }
    int main(void) { printf("%d", work(-3) + work(4)); }"""
    program = build_text(tmp_path, text, "-O2", isa=isa)
    entry = min(instructions_by_address(program, "work").values(), key=lambda instruction: instruction.address)
    operands = parse_operands(f"-4@{FIRST_ARGUMENT[isa]}", open_linked(str(program))[0].architecture)
    patch(
        program,
        [Declaration("work:entry", [DeclaredSite(entry.address, entry.isa, operands)], "n=%d")],
        tmp_path / "on",
    )
    result = run(tmp_path / "on", isa=isa)
    assert (result.stdout, result.stderr) == ("1234745", "work:entry: n=-3\nwork:entry: n=4\n")
    assert markers(tmp_path / "on")["work:entry"].sites[0].address == entry.address


@pytest.mark.parametrize(("cc", "flags"), [("gcc", "-O2 -fPIE -pie"), ("clang", "-Os -fno-pie -no-pie")])
@pytest.mark.parametrize(
    ("isa", "strip"), [("i386", False), ("i386", True), ("arm", True), ("thumb", False), ("thumb", True)]
)
def test_points_at_random_instructions(isa, strip, cc, flags, tmp_path):
    program = build(tmp_path / "workload", FIXTURES / "workload.c", *flags.split(), isa=isa, cc=cc)
    expected, chance = run(program, isa=isa).stdout, random.Random(12)
    code = [it for it in instructions_by_address(program, ("work_", "main")).values() if not it.block]
    for _ in range(3):
        sample = chance.sample(code, len(code) // 12)
        probes = [Declaration(f"p:{it.address}", [DeclaredSite(it.address, it.isa)]) for it in sample]
        patched = patch(stripped(program, isa) if strip else program, probes, tmp_path / "on")
        markpatch.disable(tmp_path / "on", "*", in_place=True)  # the moved code still runs, and far sooner
        result = run(tmp_path / "on", isa=isa, timeout=30)
        assert (result.returncode, result.stdout) == (0, expected)
        assert len(patched) > 0.7 * len(sample)


def test_what_is_taken_for_certain_in_stripped_thumb_code_is_what_the_symbols_say(tmp_path):
    """A static program has libc's code, with its tables and its assembly."""
    program = build(tmp_path / "workload", FIXTURES / "workload.c", "-O2", "-static", isa="thumb")
    truth = {at: it for at, it in instructions_by_address(program, "").items() if it}
    blind = CodeMap(open_linked(str(stripped(program, "thumb")))[0], [])
    jumps = [it for it in truth.values() if it.mnemonic in ("b", "cbz", "cbnz") and it.isa == "thumb"]
    chance, neighbours = random.Random(3), 0
    for jump in chance.sample(jumps, 300):
        assert blind.branch_finder.guessed("thumb", range(jump.target, jump.target + 2)) == {jump.target}
        if jump.block or jump.target not in truth:
            continue
        function, code, _ = blind.locate(jump.address, "thumb")
        certain = [it for it in code if it.address in function and (it.address in truth or it.mnemonic != "nop")]
        assert [(it.code, it.text) for it in certain] == [
            (truth[it.address].code, truth[it.address].text) for it in certain
        ]
        neighbours += len(certain) - 1
    assert neighbours > 1000


# Each leads to label 2, just after the site, when r0 is 1. Label 1 is the site, which a branch leads to as well.
ENTERED = {
    "a short branch": "cmp r0, #1; beq 2f; b 1f",
    "cbnz": "cbnz r0, 2f; b 1f",
    "a long branch": "cmp r0, #1; beq.w 2f; b.w 1f; .space 3000",
    "tbb": "tbb [pc, r0]; 3: .byte (1f - 3b) / 2, (2f - 3b) / 2",
    "tbh": "tbh [pc, r0, lsl #1]; 3: .short (1f - 3b) / 2, (2f - 3b) / 2; .space 3000",
    "a table of offsets": "adr r1, 3f; ldr r0, [r1, r0, lsl #2]; add r1, r0; bx r1;"
    ".balign 4; 3: .long 1f + 1 - 3b, 2f + 1 - 3b",
    "a table of pointers": "ldr r1, 4f; 5: add r1, pc; ldr r1, [r1, r0, lsl #2]; mov pc, r1;"
    ".balign 4; 4: .long 3f - 5b - 4;"
    ".pushsection .data; .balign 4; 3: .long 1f, 2f; .popsection",
    "adr": "cbz r0, 1f; adr.w r1, 2f; mov pc, r1",
    "a label's distance": "ldr r1, 4f; 5: add r1, pc; add r1, r1, r0, lsl #1; mov pc, r1;"
    ".balign 4; 4: .long 1f - 5b - 4",
}


@pytest.mark.parametrize("way", ENTERED)
def test_an_entered_neighbour_in_a_stripped_thumb_file_does_not_move(way, tmp_path):
    """The site either extends further on, or is refused."""
    text = f"""{NOTE}__attribute__((noipa)) int hemmed(int n) {{
        register int way __asm__("r0") = n;
        __asm__ volatile("movs r2, #0; {ENTERED[way]}; 1: " NOTE("m", "0", "")
                         "2: .rept 8; adds r2, #1; .endr; mov r0, r2"
                         : "+r"(way) : : "r1", "r2", "cc");
        return way;
    }}
    int main(void) {{ printf("%d %d", hemmed(0), hemmed(1)); }}"""
    program = build_text(tmp_path, text, "-O2", "-s", isa="thumb")
    status, _, err = cli("enable", program, "app:m", "--in-place")
    if way == "a label's distance":
        assert (status, "computes from a label" in err) == (2, True)
    elif way == "adr":  # it could as well be a constant's address, so nothing from there on is certain
        assert (status, "the patch site is too small" in err) == (2, True)
    else:
        result = run(program, isa="thumb")
        assert (status, result.stdout, result.stderr) == (0, "8 8", "app:m: \n")


@pytest.mark.parametrize("isa", ["arm", "thumb"])
def test_a_stripped_file_is_fenced_where_an_export_gives_the_mode(isa, tmp_path):
    program = build(tmp_path / "workload", FIXTURES / "workload.c", "-O2", "-rdynamic", isa=isa)
    blind, expected = stripped(program, isa), run(program, isa=isa).stdout
    exported = [at for at, it in instructions_by_address(program, "main").items() if not it.block][4::24]
    accepted = [at for at in exported if cli("fence", blind, "--before", at, "--dry-run").status == 0]
    assert len(accepted) > 0.7 * len(exported) > 1
    markpatch.fence(blind, before=accepted, in_place=True)
    assert run(blind, isa=isa).stdout == expected
    status, _, err = cli("fence", blind, "--before", min(instructions_by_address(program, "work_")), "--dry-run")
    assert (status, "not certain" in err) == (2, True)
