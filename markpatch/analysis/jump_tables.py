"""Reads the targets of jump tables."""

from collections.abc import Iterator

from markpatch.analysis.program import Function, Program
from markpatch.analysis.values import JumpTable
from markpatch.arch import ISAS

MOST_ENTRIES = 1 << 16


def table_targets(program: Program, function: Function, table: JumpTable, count: int | None) -> Iterator[int]:
    """Yield the targets of a table's first `count` entries, stopping at one that cannot be a target.

    With no count this gives at least the true targets, and often some that belong to the next table.
    """
    elf = program.elf
    mask = (1 << 8 * elf.pointer_size) - 1
    end = mask  # a table among the code ends where its first target begins
    for index in range(min(count or MOST_ENTRIES, MOST_ENTRIES)):
        at = table.base + index * table.size
        if at >= end or not elf.holds(at, table.size):
            return
        entry = int.from_bytes(elf.read(at, table.size), "little", signed=table.signed)
        if table.size == elf.pointer_size and isinstance(pointer := elf.pointer(at), int):
            entry = pointer
        target = elf.code_address((entry << table.shift) + table.origin & mask)
        if target % ISAS[function.isa].alignment or not elf.is_code(target):
            return
        if target not in function and not (count or _may_be_part(program, function, target)):
            return
        end = min(end, target) if target > table.base else end
        yield target


def _may_be_part(program: Program, function: Function, target: int) -> bool:
    """Return whether a target outside a function may be in its cold part, which only symbols could rule out."""
    return function.name is None or not program.elf.has_symbol_table
