"""A relay in a kernel module has the ORC state of the instruction that it stands for."""

import struct

import pytest
from support.tools import build_text, capture

import markpatch
from markpatch.elf.opening import open_all

# `cramped` starts with two pushes that a branch target follows, so only a short jump fits there.
MODULE = r"""
.macro orc offset
9:  .pushsection .orc_unwind_ip, "a"; .long 9b - .; .popsection
    .pushsection .orc_unwind, "a"; .short \offset, 0, 5 * !!\offset; .popsection
.endm
.macro function name
    .globl \name; .type \name, @function
\name: orc 8
.endm
.text
function cramped
    push %rbx; orc 16; push %rbp; orc 24
2:  pop %rbp; orc 16; pop %rbx; orc 8; ret; orc 0
    .size cramped, . - cramped
    .nops PADDING
function main
    sub $40, %rsp; orc 48; push %rax; orc 56; pop %rax; orc 48; push %rax; orc 56; pop %rax; orc 48
    movabs $1, %rax; movabs $2, %rax; call cramped; add $40, %rsp; orc 8; ret; orc 0
    .size main, . - main
function last
    .rept 16; movabs $2, %rax; .endr; ret; orc 0
    .size last, . - last
.section .data.rel.ro, "aw"
    .quad 2b
.section .note.GNU-stack, ""
"""


def frame_sizes(path):
    """Return what the kernel would take for the size of the frame at each offset of .text."""
    (elf,) = open_all(str(path))
    places = next(index for index, section in enumerate(elf.sections) if section.name == ".orc_unwind_ip")
    sizes = [size for size, _, _ in struct.iter_unpack("<hhH", elf.contents_named(".orc_unwind"))]
    rows = {}
    for relocation in elf.relocations_of(places):
        at = elf.public_address(elf.target_of(relocation))
        rows.setdefault(at, set()).add(sizes[elf.public_address(relocation.address) // 4])
    assert all(len(found - {0}) <= 1 for found in rows.values())
    return [max(rows[max(at for at in rows if at <= offset)]) for offset in range(elf.section_named(".text").size)]


@pytest.mark.parametrize("padding", [0, 16])
def test_the_rows_of_a_relay(padding, tmp_path):
    path = build_text(tmp_path, MODULE, "-c", f"-DPADDING={padding}", name="module", suffix=".S")
    before = frame_sizes(path)
    markpatch.fence(path, before=["cramped"], in_place=True)
    after, code = frame_sizes(path), next(open_all(str(path))).contents_named(".text")
    relay = 2 + code[1]
    assert (code[0], code[relay], before[relay] != 8) == (0xEB, 0xE9, True)
    assert after[: len(before)] == [*before[:relay], 8, *before[relay + 1 :]]  # only its first byte is ever a pc
    assert capture(build_text(tmp_path, "", path, name="linked")).returncode == 2
