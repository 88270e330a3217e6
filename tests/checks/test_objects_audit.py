"""audit, fence and show on object files."""

import re

import pytest
from support.assembly import FAULTS, assembled_site
from support.auditing import findings, rules
from support.loaders import OUTPUT, SOURCES
from support.objects import instructions
from support.tools import (
    ARM_ISAS,
    FIXTURES,
    ISAS,
    build,
    build_text,
    check,
    cli,
    exhaustive_if,
    markers,
    run,
)

import markpatch

UNORDERED = ["install-unordered", "reader-unordered", "remove-unordered"]


def verdicts(*paths):
    return sorted((it.rule, it.severity, it.marker, it.function, it.line) for it in findings(*paths))


@pytest.mark.parametrize("isa", ISAS)
def test_each_placement_fault_gets_the_verdict_of_the_linked_file(isa, tmp_path):
    for rule, changes in FAULTS.values():
        program = assembled_site(tmp_path, isa, "-Wl,-z,relro", **changes)
        found = verdicts(build(tmp_path / "site.o", tmp_path / "site.s", "-c", isa=isa))
        assert (found, rule in [verdict[0] for verdict in found]) == (verdicts(program), True), changes


def loader_objects(directory, *flags, **options):
    flags = *flags, "-c", "-DCLASSIC=1", "-DCLASSIC_UNORDERED"
    return [build(directory / f"{name}.o", SOURCES / f"{name}.c", *flags, **options) for name in ("site", "loader")]


@pytest.mark.parametrize(
    ("isa", "cc", "ld", "flags"),
    [
        exhaustive_if(index > 1, isa, *way)
        for isa in ARM_ISAS
        for index, way in enumerate(
            [
                ("gcc", "bfd", "-O2 -fPIE"),
                ("clang", "lld", "-O2 -fPIC -ffunction-sections -fdata-sections"),
                ("gcc", "gold", "-O0 -fno-pie"),
                ("gcc", "mold", "-Os -fpic"),
                ("clang", "bfd", "-O1 -fno-pie"),
            ]
        )
    ],
)
def test_a_vendor_s_objects_are_repaired_before_the_link(isa, cc, ld, flags, tmp_path):
    objects = loader_objects(tmp_path, "-g", *flags.split(), isa=isa, cc=cc)
    linking = "-Wl,--gc-sections", *["-no-pie"] * ("no-pie" in flags)

    def link():
        return build(tmp_path / "program", SOURCES / "main.c", *objects, *linking, isa=isa, cc=cc, ld=ld)

    assert verdicts(*objects) == verdicts(link())
    assert [rule for rule in rules(*objects) if rule != "label-adrift"] == UNORDERED
    for file in objects:
        assert cli("fence", file, "--in-place").status == 0
        assert markpatch.fence(file, dry_run=True).edits == ()
    program = link()
    assert {*rules(*objects), *rules(program)} <= {"label-adrift"}
    assert run(program, isa=isa).stdout == OUTPUT


@pytest.mark.parametrize("flag", ["-fno-pie", "-fPIC"])
@pytest.mark.parametrize("isa", ARM_ISAS)
def test_a_loader_that_names_another_file_s_slots(isa, flag, tmp_path):
    text = """extern void *volatile __mark_m_call, *volatile __mark_m_jump_over, *volatile __mark_m_jump_call;
    void probe(void);
    void install(void) { __mark_m_call = probe; __mark_m_jump_over = __mark_m_jump_call; }"""
    path = build_text(tmp_path, text, "-O2", "-c", flag, isa=isa)
    assert rules(path) == ["install-unordered"]
    markpatch.fence(path, in_place=True)
    assert rules(path) == []


def test_an_archive_is_repaired_and_keeps_its_index(tmp_path):
    loader_objects(tmp_path, "-O2", isa="aarch64")
    (tmp_path / "notes.txt").write_text("odd")
    for index, tool in enumerate(["aarch64-linux-gnu-ar", "llvm-ar-19 --format=bsd"]):
        archive = tmp_path / f"lib{index}.a"
        check(*tool.split(), "rcs", archive, "site.o", "notes.txt", "loader.o", cwd=tmp_path)
        assert {it.path for it in findings(archive)} == {f"{archive}(site.o)", f"{archive}(loader.o)"}
        markpatch.fence(archive, in_place=True)
        program = build(tmp_path / "program", SOURCES / "main.c", archive, isa="aarch64", ld=["bfd", "lld"][index])
        assert ({*rules(archive), *rules(program)} - {"label-adrift"}, run(program, isa="aarch64").stdout) == (
            set(),
            OUTPUT,
        )
        assert check("llvm-ar-19", "p", archive, "notes.txt") == "odd"
        assert "install in loader.o" in check("llvm-nm-19", "--print-armap", archive)


def test_a_finding_gives_offsets_in_sections_and_names(tmp_path):
    assembled_site(tmp_path, "x86_64", between="CALL elsewhere", after="LONG", to_call=".Lpast + 2")
    path = build(tmp_path / "site.o", tmp_path / "site.s", "-c")
    out = cli("audit", path).out
    assert " 3 | call elsewhere" in out
    assert "the call target of 'm', .text+0x1c, is inside an instruction" in out
    assert {it.address for it in findings(path)} == {markers(path)["m"].sites[0].address}


@pytest.mark.parametrize(
    ("isa", "call"), [("x86_64", "call"), ("i386", "call"), ("aarch64", "bl"), ("arm", "bl"), ("thumb", "bl")]
)
def test_show_names_what_relocations_point_at(isa, call, tmp_path):
    text = """#include "markers.h"
    void work(const char *); int counter;
    void site(void) { MARK(m, "seen %d", counter); work("x"); __asm__ volatile(""); }"""
    out = cli("show", build_text(tmp_path, text, "-O1", "-c", "-fno-pie", "-DCLASSIC=1", isa=isa), "m").out
    assert f" {call} work" in out
    assert '<"x">' in out or '<"seen %d">' in out
    assert re.search(r"<(counter|__mark_m_\w+)>", out)
    assert "0x4d4" not in out


@pytest.mark.parametrize("isa", ISAS)
def test_a_call_that_never_returns_is_known_by_its_relocation(isa, tmp_path):
    changes = {"before": "LOAD __mark_m_jump_over; .Lagain:", "dispatch": "JUMP", "after": "CALL abort; GOTO .Lagain"}
    assembled_site(tmp_path, isa, **changes)
    assert rules(build(tmp_path / "site.o", tmp_path / "site.s", "-c", isa=isa)) == []


def test_a_thread_local_sequence_is_not_taken_apart(tmp_path):
    path = build_text(tmp_path, "__thread int n; int get(void) { return n; }", "-O2", "-c", "-fPIC")
    for place, instruction in instructions(path, "get").items():
        if instruction.mnemonic.endswith(("lea", "call")):
            status, _, err = cli("fence", path, "--before", place, "--in-place")
            assert (status, "the linker may rewrite it" in err) == (2, True)


def test_the_audit_says_that_it_cannot_read_an_lto_object(tmp_path):
    path = build(tmp_path / "store.o", FIXTURES / "store.c", "-c", "-flto")
    assert [(it.rule, "LTO" in it.message) for it in findings(path)] == [("undecided", True)]
