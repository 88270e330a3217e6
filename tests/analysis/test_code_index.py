"""The code index: it agrees with the lifter, finds every way into a function, and survives damaged modules."""

import dataclasses
import os
import random
from pathlib import Path

import pytest
from support.tools import FIXTURES, ISAS, ROOT, TRIPLES, build, build_text, check, isa_name, need

from markpatch.analysis.listing import DIRECT_JUMPS, Role
from markpatch.analysis.program import Program
from markpatch.arch import capstone_library
from markpatch.arch.code import ENCODERS, STUBS, lift
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.elf.frame_rules import FrameInterpreter, frame_instructions
from markpatch.elf.opening import open_linked
from markpatch.elf.unwind import FrameSearch, dwarf_frames
from markpatch.native.code_index import index_sources
from markpatch.patching.instructions import CodeMap

SAMPLE_SIZE = 1 << 18


def c_library(isa):
    path = "/lib/x86_64-linux-gnu/libc.so.6" if isa == "x86_64" else f"/usr/{TRIPLES[isa]}/lib/libc.so.6"
    need(path)
    return path


def sample_of(isa, directory):
    """Return some real code. Debian's C library for 32-bit Arm is in Thumb mode, so Arm mode needs a build."""
    path = c_library(isa)
    if isa == "arm":
        path = build(directory / "arm.so", ROOT / "c_src/drain/text.c", "-O2", "-shared", "-fPIC", isa=isa)
    return open_linked(str(path))[0].contents_named(".text")[:SAMPLE_SIZE]


def program_of(isa, directory, code):
    """Return a program whose code starts with some bytes, and the address of those."""
    (directory / "code").write_bytes(code)
    text = f'.text\n.balign 4\n.incbin "{directory}/code"\n'
    path = build_text(
        directory, f"/* {hash(tuple(code))} */\n{text}", "-shared", "-nostdlib", "-s", suffix=".S", isa=isa
    )
    elf = open_linked(str(path))[0]
    return Program(elf), elf.section_named(".text").address


def assert_roles_fit(listing, position, lifted):
    def has(roles):
        return listing.positions(roles, position, position + 1) != []

    is_direct = isinstance(lifted.target, int)
    if lifted.transfer is Transfer.JUMP:
        assert has(DIRECT_JUMPS | Role.INDIRECT_JUMP if is_direct else Role.INDIRECT_JUMP), lifted
    if lifted.transfer is Transfer.RETURN:
        assert has(Role.RETURN), lifted
    if lifted.traits & (Trait.OPENS_EXCLUSIVE | Trait.CLOSES_EXCLUSIVE) or STUBS[lifted.isa].function_refusal([lifted]):
        assert has(Role.FRAGILE), lifted
    assert has(Role.CALL) == (lifted.transfer is Transfer.CALL), lifted
    if has(DIRECT_JUMPS):
        assert lifted.transfer is Transfer.JUMP and listing.at(position) in listing.jumps_to(lifted.target), lifted


@pytest.mark.parametrize("isa", ISAS)
def test_a_row_says_what_the_lifter_does(isa, tmp_path):
    name, chance = isa_name(isa), random.Random(isa)
    code = sample_of(isa, tmp_path)[-12_000:] + chance.randbytes(12_000)
    program, address = program_of(isa, tmp_path, code)
    end, step, compared = address + len(code) - 32, {"x86_64": 1, "i386": 1, "thumb": 2}.get(isa, 4), 0
    while address < end:
        listing, waiting = program.listing(name, address, min(address + 600, end)), []
        for position, indexed in enumerate(listing):
            waiting = waiting or lift(name, program.elf.read_up_to(indexed.address, 32), indexed.address)
            lifted = waiting.pop(0)
            for field in dataclasses.fields(Instruction):
                assert getattr(indexed, field.name) == getattr(lifted, field.name), (field.name, lifted)
            assert (indexed.end, indexed.falls_through) == (lifted.end, lifted.falls_through)
            assert_roles_fit(listing, position, lifted)
            if indexed.moves_freely:
                assert dataclasses.replace(indexed, address=0x7000) == lift(name, indexed.code, 0x7000)[0]
            if indexed.is_plain:
                assert ENCODERS[name].relocate(lifted, lifted.address)
            compared += 1
        if listing.undecodable is None:
            address = listing[-1].end
        else:
            assert lift(name, program.elf.read_up_to(listing.undecodable, 32), listing.undecodable) == []
            address = listing.undecodable + step
    assert compared > 3000


# Each label in `victim` has one way to it, and none of those is in `victim` itself.
WAYS_IN = """
.macro function name; .globl \\name; .hidden \\name; .type \\name, @function; \\name: ; .endm
.macro end name; .size \\name, . - \\name; .endm
.text
function before; jz .Lnear; jz .Linside + 1; ret; end before
function victim
    nop
.Lnear: nop
.Lfar: nop
.Lpointed: nop
.Lcase: nop
.Lcalled: nop
.Lunreached: nop
.Linside: lock incl (%rdi)
    ret
end victim
function after; call .Lcalled; ret; end after
    .fill 4096, 1, 0xcc
function distant; lea .Ltable(%rip), %rax; jz .Lfar; ret; end distant
.section .rodata; .Ltable: .long .Lcase - .Ltable
.data; .balign 8; .quad .Lpointed
"""


@pytest.mark.parametrize(
    "flags", [["-shared"], ["-shared", "-Wl,-z,pack-relative-relocs"], ["-static", "-Wl,-ebefore"]]
)
def test_every_way_in_from_elsewhere_is_found(flags, tmp_path):
    elf = open_linked(str(build_text(tmp_path, WAYS_IN, "-nostdlib", *flags, suffix=".S")))[0]
    code_map, start = CodeMap(elf, []), elf.symbols.named("victim")[0].value
    victim, finder = code_map.program.function_containing(start), code_map.branch_finder
    found = finder.of(victim)
    assert sorted(address - start for address in found.all if address in victim) == [0, 1, 2, 3, 4, 5, 8]
    assert sorted(address - start for address in found.pinned if address in victim) == [0, 3, 4, 5]
    sources = [elf.symbols.function_at(finder.jumps_to(victim, start + at)[0].address).name for at in (1, 2)]
    assert (sources, finder.jumps_to(victim, start + 3)) == (["before", "distant"], None)


@pytest.mark.parametrize(("jump", "entry"), [("tbb [pc, r0]", ".byte"), ("tbh [pc, r0, lsl #1]", ".hword")])
def test_a_table_that_follows_its_jump_is_read_without_data_flow(jump, entry, tmp_path, monkeypatch):
    text = f""".syntax unified; .thumb; .globl f; .type f, %function
    f: {jump}; 0: {entry} (1f - 0b) / 2, (2f - 0b) / 2; 1: nop; nop; 2: nop; bx lr; .size f, . - f
    """
    elf = open_linked(str(build_text(tmp_path, text, "-shared", "-nostdlib", suffix=".S", isa="thumb")))[0]
    monkeypatch.delattr("markpatch.analysis.dataflow.analyse")
    code_map = CodeMap(elf, [])
    function = code_map.program.function_containing(elf.symbols.named("f")[0].value)
    (listing,) = code_map.program.listings(function)
    pinned = code_map.branch_finder.of(function).pinned
    assert [instruction.address in pinned for instruction in listing] == [True, True, False, True, False]


@pytest.mark.parametrize(
    ("between", "is_filler"),
    [(".fill 6, 1, 5", True), (".fill 3, 1, 6", True), (".byte 6, 0xc3", False), (".byte 0xf0", False)],
)
def test_only_a_run_of_one_byte_is_taken_for_filler(between, is_filler, tmp_path):
    text = f".globl f; .type f, @function; f: jz 1f; call *%rax; {between}; 1: incl (%rdi); nop; ret; .size f, . - f\n"
    elf = open_linked(str(build_text(tmp_path, text, "-shared", "-nostdlib", suffix=".S")))[0]
    program, start = Program(elf), elf.symbols.named("f")[0].value
    (listing,) = program.listings(program.function_containing(start))
    assert program.is_data(start + 4) == is_filler
    assert (listing.position_of(listing[0].target) == 2) == is_filler


@pytest.mark.parametrize("isa", ["x86_64", "i386", "aarch64"])
def test_stack_depths_are_those_of_the_whole_rules(isa):
    elf = open_linked(c_library(isa))[0]
    program, search, stack = Program(elf), FrameSearch(elf), elf.architecture.columns.stack
    for frame in list(dwarf_frames(elf))[::20]:
        rules, depths = search.rules(frame), {}
        interpreter = FrameInterpreter(rules.data_unit)
        for instruction in frame_instructions(rules.instructions, frame.start, rules.code_unit):
            interpreter.run(instruction)
            depths[instruction.address] = interpreter.state.offset if interpreter.state.register == stack else -1
        depths.pop(frame.end, None)
        assert {address: program.stack_depth(address) for address in depths} == depths


def test_damaged_modules_under_the_sanitizers(tmp_path):
    """`make fuzz` runs the same program for longer, and with libFuzzer."""
    library = Path(capstone_library.library_path())
    flags = "-DSTANDALONE", "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover"
    includes = f"-I{ROOT}/c_src/index", *capstone_library.header_flags()
    program = build(tmp_path / "fuzz", FIXTURES / "index/fuzz_index.c", *index_sources(), library, *flags, *includes)
    (tmp_path / "libcapstone.so.5").symlink_to(library)
    for isa in ISAS:
        (tmp_path / isa).write_bytes(sample_of(isa, tmp_path))
    printed = check(program, 1, 1500, *ISAS, cwd=tmp_path, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    rows, targets, outlines = map(int, printed.split())
    assert rows > 100_000 and targets > 10_000 and outlines > 30
