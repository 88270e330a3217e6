"""fence, on what the audit finds."""

import re

import pytest
import unicorn
from support.assembly import assembled_site
from support.auditing import rules
from support.loaders import OUTPUT, loader_library, loader_program
from support.tools import ARM_ISAS, binutil, build_text, check, cli, exhaustive_if, need, run
from unicorn import arm64_const, arm_const

import markpatch
from markpatch.arch.code import disassemble
from markpatch.elf.opening import open_linked

WAYS = [
    exhaustive_if("static" in mode, isa, mode, *way)
    for isa in ARM_ISAS
    for mode in ("pie", "nopie", "static", "shared", *["staticpie"] * (isa == "aarch64"))
    for way in [("gcc", "bfd", "-O2"), ("gcc", "bfd", "-O0"), ("clang", "lld", "-O2")]
    if "static" not in mode or way == ("gcc", "bfd", "-O2")
]


@pytest.mark.parametrize(("isa", "mode", "cc", "ld", "level"), WAYS)
def test_a_2006_loader_and_site(isa, mode, cc, ld, level, tmp_path):
    need("llvm-strip-19")
    files = loader_program(tmp_path, mode, level, "-g", isa=isa, cc=cc, ld=ld)
    assert run(files[0], isa=isa).stdout == OUTPUT
    assert [rule for rule in rules(*files) if rule != "label-adrift"] == [
        "install-unordered",
        "reader-unordered",
        "remove-unordered",
    ]
    for file in files:
        assert cli("fence", file, "--in-place").status == 0
        fenced = file.read_bytes()
        assert markpatch.fence(file, in_place=True).edits == ()
        assert file.read_bytes() == fenced
    assert [rule for rule in rules(*files) if rule != "label-adrift"] == []
    assert run(files[0], isa=isa).stdout == OUTPUT
    for file in files:
        check(binutil("strip", isa) if cc == "gcc" else "llvm-strip-19", file)
    assert run(files[0], isa=isa).stdout == OUTPUT


def trace(path, isa, functions):
    """Run functions in Unicorn. Gives the barriers and the accesses to slots, in the order they ran."""
    elf = open_linked(str(path))[0]
    symbols = {s.name: s.value for s in elf.symbols.starting_with(b"")}
    slots = {symbols[f"__mark_rx_{role}"]: role for role in ("call", "jump_over")}
    wide = isa == "aarch64"
    machine = unicorn.Uc(
        *((unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM) if wide else (unicorn.UC_ARCH_ARM, unicorn.UC_MODE_ARM))
    )
    machine.mem_map(0, 1 << 24)
    for segment in elf.loads:
        machine.mem_write(segment.address, elf.read_up_to(segment.address, segment.file_size))
    for variable, role in (("call", "call"), ("jump_over", "jump_over"), ("jump_call", "jump_call")):
        machine.mem_write(symbols[variable], symbols[f"__mark_rx_{role}"].to_bytes(elf.pointer_size, "little"))
    events, ending = [], 0x100

    def on_code(_machine, address, size, _data):
        if address == symbols["probe"] & ~1:
            events.append("probe")
            machine.emu_stop()
        for line in disassemble(isa, bytes(machine.mem_read(address, size)), address):
            events.extend(
                [str(line)] if line.mnemonic == "dmb" else [line.mnemonic] * (line.mnemonic in ("stlr", "ldar"))
            )

    def on_memory(_machine, access, address, _size, _value, _data):
        if address in slots:
            events.append(f"{'store' if access == unicorn.UC_MEM_WRITE else 'load'} {slots[address]}")

    machine.hook_add(unicorn.UC_HOOK_CODE, on_code)
    machine.hook_add(unicorn.UC_HOOK_MEM_READ | unicorn.UC_HOOK_MEM_WRITE, on_memory)
    for function in functions:
        machine.reg_write(arm64_const.UC_ARM64_REG_SP if wide else arm_const.UC_ARM_REG_SP, 0xF00000)
        machine.reg_write(arm64_const.UC_ARM64_REG_LR if wide else arm_const.UC_ARM_REG_LR, ending)
        machine.emu_start(symbols[function], ending, count=500)
        events.append("|")
    return ", ".join(events)


@pytest.mark.parametrize("isa", ARM_ISAS)
def test_the_barriers_run_between_the_accesses(isa, tmp_path):
    (program,) = loader_program(tmp_path, "nopie", "-O2", isa=isa)
    functions = "install", "receive", "uninstall"
    plain = "store call, store jump_over, |, load jump_over, load call, probe, |, store jump_over, store call, |"
    assert trace(program, isa, functions) == plain
    markpatch.fence(program, in_place=True)
    write, read = "(dmb ishst|stlr)", "dmb ishld" if isa == "aarch64" else "dmb ish"
    expected = (
        rf"store call, {write}, store jump_over, \|, (ldar, load jump_over|load jump_over, {read}), "
        rf"(ldar, load call|load call, {read}), probe, \|, store jump_over, {write}, store call, \|"
    )
    assert re.fullmatch(expected, trace(program, isa, functions))


def test_acquire_and_release_forms_need_no_added_code(tmp_path):
    program = assembled_site(tmp_path, "aarch64", calling="LOAD __mark_m_call; INVOKE")
    size = program.stat().st_size
    edits = markpatch.fence(program, in_place=True).edits
    assert [(edit.before, edit.after) for edit in edits] == [("ldr x20, [x3]", "ldar x20, [x3]")] * 2
    assert (program.stat().st_size, rules(program)) == (size, [])


@pytest.mark.parametrize(
    ("isa", "merged"),
    [
        ("aarch64", "ldr x0, =probe; ldr x1, =__mark_m_jump_call; ldr x2, [x1]; stp x2, x0, [x1, #-16]"),
        ("arm", "ldr r1, =probe; ldr r2, =__mark_m_jump_call; ldr r0, [r2]; strd r0, r1, [r2, #-8]"),
        ("thumb", "ldr r1, =probe; ldr r2, =__mark_m_jump_over; ldr r0, [r2, #8]; strd r0, r1, [r2]"),
    ],
)
def test_a_merged_pair_is_split_with_the_probe_first(isa, merged, tmp_path):
    program = assembled_site(tmp_path, isa, before=merged)
    assert rules(program) == ["install-unordered"]
    markpatch.fence(program, in_place=True)
    assert (rules(program), run(program, isa=isa).stdout) == ([], "hit\n")


def test_a_non_temporal_store_gets_an_sfence(tmp_path):
    text = """#include "markers.h"
    #include <stdio.h>
    void probe(const char *format, ...) { puts(format); }
    __attribute__((noinline)) void site(void) { MARK(m, "hit"); }
    int main(void) {
        __asm__("movnti %0, __mark_m_call(%%rip);"
                "mov __mark_m_jump_call(%%rip), %%rax; mov %%rax, __mark_m_jump_over(%%rip)"
                : : "r"(probe) : "rax", "memory");
        site();
    }"""
    program = build_text(tmp_path, text, "-O2", "-DCLASSIC=1")
    assert rules(program) == ["install-unordered"]
    assert "sfence" in cli("fence", program, "--dry-run").out
    markpatch.fence(program, in_place=True)
    assert (rules(program), run(program).stdout) == ([], "hit\n")


@pytest.mark.parametrize("isa", ["x86_64", *ARM_ISAS])
def test_swapped_stores_are_refused(isa, tmp_path):
    library = loader_library(tmp_path, "-O2", "-DSWAPPED", isa=isa)
    status, _, err = cli("fence", library, "-o", tmp_path / "out")
    assert (status, "swapped" in err, "release store" in err, (tmp_path / "out").exists()) == (2, True, True, False)


@pytest.mark.parametrize("isa", ARM_ISAS)
def test_an_exclusive_sequence_is_refused(isa, tmp_path):
    text = """void *lookup_name(const char *);
    void install(void *probe) {
        void **call = lookup_name("__mark_m_call"), **over = lookup_name("__mark_m_jump_over");
        void *on = *(void **)lookup_name("__mark_m_jump_call");
        *(void *volatile *)call = probe;
        (void)__atomic_exchange_n(over, on, __ATOMIC_RELAXED);
    }"""
    flags = ["-mno-outline-atomics"] * (isa == "aarch64")
    library = build_text(tmp_path, text, "-O2", "-shared", "-fPIC", *flags, isa=isa)
    status, _, err = cli("fence", library, "--in-place")
    assert (status, "exclusive-access" in err, "in the source" in err) == (2, True, True)
