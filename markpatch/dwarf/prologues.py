"""Finds where DWARF says that a function's prologue ends, which is where gdb puts its breakpoint for `break NAME`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from markpatch.dwarf.lines import LineTable
from markpatch.elf.file import ElfFile

_MARKING_COMPILERS = b"clang", b"rustc"  # GCC marks no prologue's end, and gdb then goes by the instructions

# Opcodes of a line program: DWARF's DW_LNS_* constants, and DW_LNE_set_address.
_EXTENDED, _COPY, _ADVANCE_PC, _CONST_ADD_PC, _FIXED_ADVANCE_PC, _SET_PROLOGUE_END = 0, 1, 2, 8, 9, 10
_SET_ADDRESS = 2


class PrologueEnds:
    """The addresses that one file's line tables mark with `prologue_end`. Damaged DWARF has none."""

    def __init__(self, elf: ElfFile) -> None:
        dwarf = elf.dwarf_file
        is_marked = dwarf.has_debug_information and any(
            name in dwarf.contents_named(".comment") for name in _MARKING_COMPILERS
        )
        self._lines = LineTable(dwarf.data) if is_marked else None
        self._by_unit: dict[int, set[int]] = {}

    def has_any(self, addresses: range) -> bool:
        """Return whether a prologue ends at any of some addresses."""
        return self._lines is not None and any(address in self for address in addresses)

    def __contains__(self, address: int) -> bool:
        if self._lines is None or (unit := self._lines.unit_at(address)) is None:
            return False
        if unit.cu_offset not in self._by_unit:
            found = self._by_unit[unit.cu_offset] = set()
            with contextlib.suppress(Exception):  # pyelftools has no single exception for bad input
                found.update(_prologue_ends(unit.dwarfinfo.line_program_for_CU(unit)))
        return address in self._by_unit[unit.cu_offset]


def _prologue_ends(program: Any) -> Iterator[int]:
    """Run a line program, keeping track of the address alone. That is many times faster than pyelftools's own run."""
    program.stream.seek(program.program_start_offset)
    code = iter(program.stream.read(program.program_end_offset - program.program_start_offset))
    unit_size, first_special, line_range = (
        program[name] for name in ("minimum_instruction_length", "opcode_base", "line_range")
    )
    address, is_marked = 0, False
    for opcode in code:
        if opcode >= first_special or opcode == _COPY:  # these add a row to the table
            address += unit_size * (max(opcode - first_special, 0) // line_range)
            if is_marked:
                yield address
            is_marked = False
        elif opcode == _SET_PROLOGUE_END:
            is_marked = True
        elif opcode == _ADVANCE_PC:
            address += unit_size * _number(code)
        elif opcode == _CONST_ADD_PC:
            address += unit_size * ((255 - first_special) // line_range)
        elif opcode == _FIXED_ADVANCE_PC:
            address += next(code) | next(code) << 8
        elif opcode == _EXTENDED:
            extended = bytes(next(code) for _ in range(_number(code)))
            if extended[0] == _SET_ADDRESS:
                address = int.from_bytes(extended[1:], "little")
        else:
            for _ in range(program["standard_opcode_lengths"][opcode - 1]):
                _number(code)


def _number(code: Iterator[int]) -> int:
    """Read an unsigned LEB128 number, or skip a signed one."""
    value = 0
    for shift in range(0, 70, 7):
        byte = next(code)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number is too long")
