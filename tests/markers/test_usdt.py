"""USDT notes, held against readelf."""

import re
import struct

import pytest
from support.schemas import validated
from support.tools import (
    ISAS,
    binutil,
    build_text,
    check,
    cli,
    fixture_build,
    isa_name,
    markers,
    need,
    overwrite,
    with_sdt,
)

import markpatch
from markpatch.arch.aarch64 import AARCH64
from markpatch.arch.arm import ARM
from markpatch.arch.operands import parse_operands
from markpatch.arch.x86 import I386, X86_64
from markpatch.elf.opening import open_linked
from markpatch.markers.usdt import read_usdt
from markpatch.model import Immediate, Memory, Register

SOURCE = """
#define _SDT_HAS_SEMAPHORES 1
#include <sys/sdt.h>
#define SEMAPHORE(name) __attribute__((used, section(".probes"))) unsigned short app_##name##_semaphore
SEMAPHORE(none); SEMAPHORE(values); SEMAPHORE(memory); SEMAPHORE(dead);
int table[64];
void dead(void) { STAP_PROBE(app, dead); }
__attribute__((noinline)) void work(signed char c, unsigned short *p, int i, long long big, double real) {
    STAP_PROBE(app, none);
    STAP_PROBE5(app, values, c, i, big, real, -1);
    STAP_PROBE4(app, memory, p[i], p[-3], table[10], table[i]);
}
int main(int count, char **words) { work(count, (unsigned short *)words + 3, 0, count, count); return 0; }
"""


def probed(directory, *flags, **options):
    return build_text(directory, SOURCE, *with_sdt(directory), *flags, **options)


def by_readelf(path, isa="x86_64"):
    pattern = r"Provider: (.*)\n\s*Name: (.*)\n\s*Location: (\w+), Base: \w+, Semaphore: (\w+)\n\s*Arguments: ?(.*)"
    mask = ~1 if isa == "thumb" else ~0
    return sorted(
        (f"{provider}:{name}", int(address, 16) & mask, int(semaphore, 16), arguments)
        for provider, name, address, semaphore, arguments in re.findall(pattern, check("readelf", "-n", path))
    )


def spelled(operand):
    return f"{'-' * operand.signed}{operand.size}{'f' * operand.is_float}@{operand.text}"


def sites(path):
    return [(name, site) for name, marker in markers(path).items() for site in marker.sites]


def by_markpatch(path):
    return sorted(
        (n, s.address, s.usdt.semaphore or 0, " ".join(map(spelled, s.usdt.operands))) for n, s in sites(path)
    )


def assert_understood(path, isa):
    assert {(site.isa, site.state) for _, site in sites(path)} == {(isa_name(isa), "off")}
    assert [each.text for _, site in sites(path) for each in site.usdt.operands if each.place is None] == []


@pytest.mark.parametrize(
    "path", ["/usr/bin/python3.11", "/usr/lib/x86_64-linux-gnu/libstdc++.so.6", "/usr/lib/postgresql/15/bin/postgres"]
)
def test_debian_binaries(path):
    need(path)
    assert by_markpatch(path) == by_readelf(path) != []
    assert_understood(path, "x86_64")
    validated("list", cli("list", "--json", path).out)


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize("cc", ["gcc", "clang"])
@pytest.mark.parametrize("isa", ISAS)
def test_every_instruction_set(isa, cc, level, tmp_path):
    program = probed(tmp_path, level, isa=isa, cc=cc)
    expected = by_readelf(program, isa)
    assert by_markpatch(program) == expected and len(expected) == 4
    assert_understood(program, isa)
    check(binutil("strip", isa), program)
    assert by_markpatch(program) == expected
    assert_understood(program, isa)


@pytest.mark.parametrize("isa", ISAS)
def test_object_files(isa, tmp_path):
    file = probed(tmp_path, "-O2", "-c", "-ffunction-sections", isa=isa)
    assert [site.function for _, site in sites(file)] == ["dead", "work", "work", "work"]
    assert markers(file)["app:dead"].sites[0].address < 16
    assert sorted(site.usdt.semaphore for _, site in sites(file)) == [0, 2, 4, 6]
    assert_understood(file, isa)


@pytest.mark.parametrize(
    ("machine", "text", "place"),
    [
        (X86_64, "%r8b", Register("r8b")),
        (X86_64, "$-1", Immediate(-1)),
        (X86_64, "-80(%rbx)", Memory("rbx", displacement=-80)),
        (X86_64, "(%rdx,%rcx,2)", Memory("rdx", "rcx", 2)),
        (X86_64, "t(,%rax,4)", Memory(None, "rax", 4, symbol="t")),
        (X86_64, "40+t(%rip)", Memory("rip", displacement=40, symbol="t")),
        (X86_64, "t+8(%rip)", Memory("rip", displacement=8, symbol="t")),
        (I386, "t", Memory(symbol="t")),
        (I386, "40+t@GOTOFF(%ebx)", Memory("ebx", displacement=40, symbol="t", modifier="GOTOFF")),
        (AARCH64, "v0", Register("v0")),
        (AARCH64, "1", Immediate(1)),
        (AARCH64, "[sp, 64]", Memory("sp", displacement=64)),
        (AARCH64, "[x0, x1]", Memory("x0", "x1")),
        (AARCH64, "[x0, w1, sxtw 2]", Memory("x0", "w1", 4, "sxtw")),
        (AARCH64, "[x21, #:lo12:.LANCHOR2]", Memory("x21", symbol=".LANCHOR2", modifier="lo12")),
        (ARM, "fp", Register("fp")),
        (ARM, "#1", Immediate(1)),
        (ARM, "[r4, #-32]", Memory("r4", displacement=-32)),
        (ARM, "[r2, r1, lsl #1]", Memory("r2", "r1", 2)),
        (X86_64, "%fs:4+t@tpoff", Memory(displacement=4, symbol="t", modifier="tpoff", segment="fs")),
        (I386, "%gs:(%eax)", Memory("eax", segment="gs")),
        (AARCH64, "[x8, :tprel_lo12_nc:t]", Memory("x8", symbol="t", modifier="tprel_lo12_nc")),
        *((X86_64, text, None) for text in ("%es:t", "8(%rip)", "$t", "010(%rax)", "a-b", "%r16", "()")),
        (I386, "(%rax)", None),
        *((AARCH64, text, None) for text in ("[x0, 8]!", "[x0, w1]", "x31")),
        *((ARM, text, None) for text in (".L5+4", "[pc, #8]", "[r0, -r1]", "[r0, r1, lsr #2]")),
    ],
)
def test_operand_forms(machine, text, place):
    operands = parse_operands(f"-4@{text} 8f@{text} {text}", machine)
    assert [(each.size, each.signed, each.is_float) for each in operands] == [
        (4, True, False),
        (8, False, True),
        (None, None, False),
    ]
    assert {(each.text, each.place) for each in operands} == {(text, place)}


def test_addresses_shift_with_the_base(tmp_path):
    program = probed(tmp_path, "-O2")
    expected = by_markpatch(program)
    for _, site in sites(program):
        words = struct.unpack_from("<3Q", program.read_bytes(), site.usdt.note_offset)
        overwrite(program, site.usdt.note_offset, struct.pack("<3Q", *(word + 0x5000 for word in words)))
    assert by_markpatch(program) == expected != by_readelf(program)


def test_discarded_code_is_left_out(tmp_path):
    program = probed(tmp_path, "-O2", "-ffunction-sections", "-Wl,--gc-sections", cc="clang", ld="lld")
    assert list(markers(program)) == ["app:memory", "app:none", "app:values"]
    assert read_usdt(open_linked(str(program))[0]).discarded == [("app:dead", 0)]


def test_a_note_that_points_at_no_nop(tmp_path):
    program = probed(tmp_path, "-O2")
    overwrite(program, open_linked(str(program))[0].offset_of(markers(program)["app:none"].sites[0].address), b"\xcc")
    assert [name for name, site in sites(program) if site.state is None and "not a nop" in site.damage] == ["app:none"]


def test_one_damaged_note_hides_no_other(tmp_path):
    program = probed(tmp_path, "-O2")
    original, start = program.read_bytes(), markers(program)["app:none"].sites[0].usdt.note_offset
    for offset in range(start - 20, start + 36):
        for byte in (b"\0", b"\xff"):
            program.write_bytes(original[:offset] + byte + original[offset + 1 :])
            assert {"app:dead", "app:memory", "app:values"} <= markers(program).keys()
    program.write_bytes(original[: start - 8] + b"?" + original[start - 7 :])
    assert "1 damaged USDT notes" in cli("list", program).err


def test_command_line(tmp_path):
    program = probed(tmp_path, "-O2")
    assert re.search(r"app:values +usdt +off +\(-1, -4, -8, 8f, -4\) +work", cli("list", program).out)
    assert re.search(r"semaphore +0x.*arg4 +-4@\$-1\n.*nop", cli("show", program, "app:values").out, re.DOTALL)
    assert "app:none: site" in cli("enable", program, "app:none", "--dry-run").out


@pytest.mark.parametrize("name", ["x86_64-gcc-bfd-O2-pie-nop-usdt", "i386-gcc-bfd-O2-static-nop-usdt"])
def test_globs_pass_over_a_markers_own_probe(name, tmp_path):
    (program,) = fixture_build(name, tmp_path)
    assert {"req_start", "mark:req_start"} <= markers(program).keys()
    assert "mark:" not in "".join(markpatch.enable(program, "*", dry_run=True).markers)
    for pattern in ("mark:req_start", "mark:*"):
        assert "mark:" in "".join(cli("enable", program, pattern, "--dry-run")[1:])
