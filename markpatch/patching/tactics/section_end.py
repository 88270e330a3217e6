"""Lets the last function of a section use the unused bytes before the next section."""

from collections.abc import Sequence

from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Instruction, Trait
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PF_X, SHF_ALLOC
from markpatch.elf.objects import ObjectFile


def with_gap_after(elf: ElfFile, code: Sequence[Instruction]) -> Sequence[Instruction]:
    """Return a function's code, followed by padding that stands for any gap after the section that it ends."""
    last = code[-1]
    if isinstance(elf, ObjectFile) or elf.is_code(last.end) or (last.falls_through and not last.traits & Trait.PADDING):
        return code
    ends = (section.address + section.size for section in elf.sections if section.flags & SHF_ALLOC)
    starts = (section.address for section in elf.sections if section.flags & SHF_ALLOC and section.size)
    next_start = min((start for start in starts if start >= last.end), default=last.end)
    size = min(next_start - last.end, ENCODERS[last.isa].jump_size)
    if not size or last.end not in ends or not elf.holds(last.address, len(last.code) + size, PF_X):
        return code
    return [*code, Instruction(last.isa, last.end, elf.read(last.end, size), "nop", "", traits=Trait.PADDING)]
