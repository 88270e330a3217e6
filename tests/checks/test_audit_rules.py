"""Each placement rule, tripped by a fault."""

import pytest
from support import server as expected
from support.assembly import FAULTS, assembled_site
from support.auditing import findings, rules
from support.tools import ISAS, binutil, build_text, check, cli, fixture_build, markers, overwrite, run, switched_on

import markpatch
import markpatch.arch
from markpatch.elf.opening import open_linked

every_isa = pytest.mark.parametrize("isa", ISAS)


def refused(program, *arguments):
    status, _, err = cli("enable", program, *arguments, "--dry-run")
    assert status == 2
    return err


@every_isa
def test_the_assembled_site_is_clean_and_works(isa, tmp_path):
    program = assembled_site(tmp_path, isa)
    assert rules(program) == []
    assert run(switched_on(program, probe="probe"), isa=isa).stdout == "hit\n"


@pytest.mark.parametrize("fault", FAULTS)
@every_isa
def test_assembled_fault(isa, fault, tmp_path):
    rule, changes = FAULTS[fault]
    program = assembled_site(tmp_path, isa, "-Wl,-z,relro", **changes)
    assert [(f.rule, f.marker, f.function) for f in findings(program) if f.severity != "note"][:1] == [
        (rule, "m", "site")
    ]
    assert rules(program) == [rule]
    assert cli("audit", program).status == 1
    assert cli("audit", program, "--ignore", rule).status == 0
    if rule in ("dispatch-folded", "bad-target"):
        assert f"[{rule}]" in refused(program, "m")


@every_isa
def test_a_loop_that_reloads_is_not_hoisted(isa, tmp_path):
    assert rules(assembled_site(tmp_path, isa, before="COUNT; .Lloop:", after="REPEAT .Lloop")) == []


@every_isa
def test_arithmetic_after_the_label_is_a_note(isa, tmp_path):
    (finding,) = findings(assembled_site(tmp_path, isa, between="SUM"))
    assert (finding.rule, finding.severity) == ("label-adrift", "note")


@pytest.mark.parametrize(
    ("isa", "changes"),
    [("arm", {"to_call": ".Lcalling + 1"}), ("thumb", {"dispatch": "LOAD __mark_m_jump_over; bx r5"})],
)
def test_wrong_arm_mode(isa, changes, tmp_path):
    assert {"other mode" in f.message for f in findings(assembled_site(tmp_path, isa, **changes))} == {True}


@pytest.mark.parametrize(
    ("isa", "flag", "pad"),
    [("x86_64", "ibt", "endbr64"), ("i386", "ibt", "endbr32"), ("aarch64", "force-bti", "hint #36")],
)
def test_landing_pads(isa, flag, pad, tmp_path):
    calling = "ORDER; LOAD __mark_m_call; ORDER; INVOKE"
    assert rules(assembled_site(tmp_path, isa, f"-Wl,-z,{flag}", after=pad, calling=f"{pad}; {calling}")) == []
    (finding,) = findings(assembled_site(tmp_path, isa, f"-Wl,-z,{flag}", after=pad))
    assert (finding.rule, "no landing pad" in finding.message) == ("bad-target", True)


@pytest.mark.parametrize(
    "changes",
    [
        {"between": ".byte 0x62, 0xf5, 0x7c, 0x48, 0x58, 0xc0"},
        {"dispatch": "LOAD __mark_m_jump_over; bswap %rbp; JUMP"},
    ],
    ids=["AVX512-FP16", "mangled pointer"],
)
def test_what_cannot_be_decided_is_said(changes, tmp_path):
    assert rules(assembled_site(tmp_path, "x86_64", **changes)) == ["undecided"]


@every_isa
def test_the_2006_declaration_loses_its_slots(isa, tmp_path):
    (program,) = fixture_build(f"{isa}-gcc-bfd-O2-pie-fault2006-g", tmp_path)
    found = findings(program)
    assert {(f.rule, f.marker) for f in found} == {("slots-missing", name) for name in expected.NAMES}
    assert all(f.file and f.line for f in found)


LOOP = """#include "markers.h"
#undef CLASSIC_SLOT
#define CLASSIC_SLOT static void *QUALIFIER
int sum(const int *values, int count) {
    static void *QUALIFIER over __asm__("__mark_m_jump_over") = &&past;
    static void *volatile CLASSIC_KEPT to_call __asm__("__mark_m_jump_call") = &&calling;
    static classic_probe *volatile CLASSIC_KEPT call __asm__("__mark_m_call") = __mark_empty_function;
    int total = 0;
    for (int i = 0; i < count; i++) {
        goto *over;
    calling:
        CLASSIC_ACQUIRE();
        classic_probe *chosen = call;
        CLASSIC_ACQUIRE();
        chosen("%d", i);
    past:
        total += values[i];
    }
    return total;
}"""


@every_isa
def test_a_compiler_hoists_a_slot_that_is_not_volatile(isa, tmp_path):
    flags = "-O2", "-shared", "-fPIC", "-DCLASSIC=1"
    kept = build_text(tmp_path, LOOP, *flags, "-DQUALIFIER=volatile CLASSIC_KEPT", isa=isa, cc="clang")
    assert rules(kept) == []
    plain = build_text(tmp_path, LOOP, *flags, "-DQUALIFIER=CLASSIC_KEPT", isa=isa, cc="clang")
    assert rules(plain) == ["dispatch-hoisted"]


@every_isa
def test_clang_folds_a_slot_that_is_not_kept(isa, tmp_path):
    text = LOOP.replace("to_call __asm__", "unused __asm__").replace("= &&calling", "= &&past").replace("calling:", "")
    flags = "-O2", "-shared", "-fPIC", "-DCLASSIC=1", "-DQUALIFIER=volatile"
    assert "dispatch-folded" in rules(build_text(tmp_path, text, *flags, isa=isa, cc="clang"))


@pytest.mark.parametrize("variant", ["nop", "slot"])
@every_isa
def test_one_damaged_site_hides_no_other_finding(isa, variant, tmp_path):
    (program,) = fixture_build(f"{isa}-gcc-bfd-O2-nopie-{variant}", tmp_path)
    markpatch.enable(program, "req_done", in_place=True)
    site = markers(program)["req_start"].sites[0]
    address = site.address if variant == "nop" else site.switch.jump_over
    overwrite(program, open_linked(str(program))[0].offset_of(address), b"\xff\xff")
    found = [(f.rule, f.marker, f.line) for f in findings(program) if f.severity != "note"]
    assert found == [("left-enabled", "req_done", 51), ("site-corrupt", "req_start", 40)]


def test_a_record_of_discarded_code(server):
    elf = open_linked(str(server))[0]
    table = elf.section_named("markpatch1")
    record = next(at for at in range(table.address, table.address + table.size, 24) if elf.read(at, 1) == b"\2")
    overwrite(server, elf.offset_of(record + 12), (-record - 12).to_bytes(4, "little", signed=True))
    assert "discarded" in next(f.message for f in findings(server) if f.rule == "site-corrupt")


def test_a_usdt_note_at_no_nop(tmp_path):
    (program,) = fixture_build("x86_64-gcc-bfd-O2-pie-nop-usdt", tmp_path)
    assert markpatch.audit(program) == []  # operands bind the labels, so not even a note
    overwrite(program, open_linked(str(program))[0].offset_of(markers(program)["mark:boot"].sites[0].address), b"\xfc")
    assert [(f.rule, f.marker) for f in findings(program)] == [("site-corrupt", "mark:boot")]


@pytest.mark.parametrize("flags", [[], ["-c"], ["-flto"], ["-s", "-DMARK_SLOTS"]])
def test_format_conflict(flags, tmp_path):
    text = (
        '#include <markpatch.h>\nint main(void) {\nMARK(m, "%d", 1);\nMARK(m, "%s", "");\nMARK(n, "x"); MARK(n, "x"); }'
    )
    (finding,) = [f for f in findings(build_text(tmp_path, text, "-O2", *flags)) if f.severity != "note"]
    assert (finding.rule, finding.marker) == ("format-conflict", "m")
    assert "'%d'" in finding.message
    assert "'%s'" in finding.message


def test_a_label_without_operands_is_a_note(server):
    found = markpatch.audit(server)
    assert {(f.rule, f.severity, f.marker) for f in found} == {
        ("label-unbound", "note", name) for name in expected.NAMES
    }
    assert cli("audit", server).status == 0


@pytest.mark.parametrize("isa", ["x86_64", "aarch64"])
def test_unwind_tables_give_the_bounds_that_symbols_do(isa, tmp_path):
    (program,) = fixture_build(f"{isa}-gcc-bfd-O2-pie-classic", tmp_path)
    check(binutil("objcopy", isa), "--strip-symbol=handle", "--strip-symbol=store_fetch", program)
    assert markers(program)["req_start"].sites[0].function is None
    assert [f for f in findings(program) if f.rule != "label-adrift"] == []


@pytest.mark.parametrize("isa", ["x86_64", "aarch64"])
def test_a_nop_site_that_leads_elsewhere(isa, tmp_path):
    (program,) = fixture_build(f"{isa}-gcc-bfd-O2-pie-nop", tmp_path)
    elf, found = open_linked(str(program))[0], markers(program)
    site, stranger = found["boot"].sites[0], found["store_scan"].sites[0].call_path
    table = elf.section_named("markpatch1")
    fields = range(table.address + 12, table.address + table.size, 24)
    field = next(at for at in fields if at + int.from_bytes(elf.read(at, 4), "little", signed=True) == site.address)
    overwrite(program, elf.offset_of(field + 4), (stranger - field - 4).to_bytes(4, "little", signed=True))
    overwrite(program, elf.offset_of(site.address), markpatch.arch.ISAS[site.isa].idle(site.address, stranger))
    assert [(f.rule, f.marker) for f in findings(program) if f.severity == "error"][:1] == [("bad-target", "boot")]
    assert "outside the function" in refused(program, "boot")
