"""Finds the rows of an object file's unwind tables by their relocations.

A new row copies its relocation from an existing row for the same section of code.
"""

import bisect

from markpatch.classes import NamedTuple
from markpatch.elf.objects import ObjectFile, ObjectRelocation


class TableRow(NamedTuple):
    """A row of an unwind table, known by its relocation, which points at the code where the row starts."""

    start: int
    section: int  # the table's
    relocation: ObjectRelocation

    def relocation_to(self, offset: int, address: int) -> ObjectRelocation:
        """Return a copy of the row's relocation, at an offset in a new row, for another address in the same section."""
        return ObjectRelocation(
            offset, self.relocation.type, self.relocation.symbol, self.relocation.addend + address - self.start
        )


def row_at(rows: list[TableRow], address: int) -> TableRow | None:
    """Return the last of some sorted rows that starts at or before an address."""
    position = bisect.bisect(rows, address, key=lambda row: row.start) - 1
    return rows[position] if position >= 0 else None


def sections_named(elf: ObjectFile, name: str) -> list[int]:
    """Return the indexes of the sections that have a name."""
    return [index for index, section in enumerate(elf.sections) if section.name == name]


def rows_into(elf: ObjectFile, code: int, tables: list[int]) -> list[TableRow]:
    """Return the rows of some tables that point into one section of code."""
    rows = []
    for table in tables:
        for relocation in elf.relocations_of(table):
            start = elf.code_address(elf.target_of(relocation))
            kind = elf.architecture.linking.kinds.get(relocation.type)
            if kind and kind.is_distance and kind.field.size == 4 and elf.section_at(start) == code:
                rows.append(TableRow(start, table, relocation))
    return rows
