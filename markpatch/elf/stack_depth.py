"""Reads from .eh_frame how deep a function's stack is at each instruction."""

import io

from elftools.dwarf.callframe import FDE, CallFrameInfo
from elftools.dwarf.structs import DWARFStructs

from markpatch.elf.file import ElfFile
from markpatch.elf.unwind import Frame

_LONGEST_ENTRY = 1 << 20


class StackDepths:
    """The stack depths within one unwind entry.

    pyelftools would decode the whole section, so it is given a section that has only this entry and its CIE.
    """

    def __init__(self, elf: ElfFile, frame: Frame) -> None:
        self._rows: list[tuple[int, int | None]] = []
        try:
            own = _entry_at(elf, frame.entry)
            common = _entry_at(elf, frame.entry + 4 - int.from_bytes(own[4:8], "little"))
            data = common + own[:4] + (len(common) + 4).to_bytes(4, "little") + own[8:]
            section = CallFrameInfo(
                io.BytesIO(data), len(data), 0, DWARFStructs(True, 32, elf.pointer_size), for_eh_frame=True
            )
            (table,) = (entry.get_decoded().table for entry in section.get_entries() if isinstance(entry, FDE))
            for row in table:
                rule = row["cfa"]
                depth = rule.offset if rule.expr is None and rule.reg == elf.architecture.columns.stack else -1
                self._rows.append((frame.start + row["pc"] - table[0]["pc"], depth))
        except Exception:  # damaged, or of another kind; pyelftools has no one error for that
            self._rows = []

    def at(self, address: int) -> int | None:
        """Return the distance from the stack pointer up to the caller's stack pointer, at an instruction.

        The result is -1 if the frame is found through another register, and None if it is not known.
        """
        return next((depth for start, depth in reversed(self._rows) if start <= address), None)


def _entry_at(elf: ElfFile, address: int) -> bytes:
    """Return the bytes of the CIE or FDE at an address, with its length field."""
    return elf.read(address, 4 + min(int.from_bytes(elf.read(address, 4), "little"), _LONGEST_ENTRY))
