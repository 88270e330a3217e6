"""Adds rows to a kernel module's ORC tables, of which one section has the addresses and another their states.

A row holds up to the next one. The kernel sorts the rows when it loads the module, in no fixed order for two that have
the same address and a state.
"""

import functools
import struct
from collections import defaultdict

from markpatch.arch.cfi import FrameRules
from markpatch.elf.code_references import ORC_PLACES
from markpatch.targets.objects.changes import ObjectChanges
from markpatch.targets.objects.table_rows import TableRow, row_at, rows_into, sections_named

_STATES = ".orc_unwind"
_STATE = struct.Struct("<hhH")  # the frame's offset from its register; the frame pointer's; registers and flags
_NO_STATE = bytes(_STATE.size)
_FROM_STACK_POINTER = 5


class OrcRows:
    """Adds the rows for the code that is added to one section. It does nothing if no ORC row covers that section."""

    def __init__(self, changes: ObjectChanges, code: int) -> None:
        self._changes, self._elf, self._code = changes, changes.elf, code

    def add(self, frame: FrameRules) -> None:
        """Add the rows for a trampoline."""
        if not self._own_rows:
            return
        latest = None
        for stand_in in frame.stand_ins:
            state = self._state_at(stand_in.original, stand_in.pushed)
            if state != latest:
                self._set_state(stand_in.address, state)
                latest = state
        self._set_state(frame.end, _NO_STATE)

    def add_relay(self, relay: FrameRules) -> None:
        """Give a relay the state of the instruction that it stands for. The code after it keeps its own."""
        if not self._own_rows:
            return
        if relay.end not in self._state_offsets:
            self._set_state(relay.end, self._state_at(relay.end))
        state = self._state_at(relay.stand_ins[0].original)
        for address in range(relay.start, relay.end):
            if address == relay.start or address in self._state_offsets:
                self._set_state(address, state)

    @functools.cached_property
    def _own_states(self) -> bytes:
        return self._elf.contents_named(_STATES)

    @functools.cached_property
    def _own_rows(self) -> list[TableRow]:
        """The rows that the section had before this run, sorted.

        Where one function ends and the next starts, the row that ends the first has an empty state and comes first.
        """
        if not sections_named(self._elf, _STATES):
            return []
        rows = rows_into(self._elf, self._code, sections_named(self._elf, ORC_PLACES)[:1])
        whole = [row for row in rows if len(self._state_of(row)) == _STATE.size]
        return sorted(whole, key=lambda row: (row.start, self._state_of(row)))

    @functools.cached_property
    def _state_offsets(self) -> dict[int, list[int]]:
        """For each address that has rows by now, where their states are in their section."""
        offsets = defaultdict(list)
        for row in self._own_rows:
            offsets[row.start].append(self._offset_of_state(row))
        return dict(offsets)

    def _offset_of_state(self, row: TableRow) -> int:
        return self._elf.public_address(row.relocation.address) // 4 * _STATE.size

    def _state_of(self, row: TableRow) -> bytes:
        start = self._offset_of_state(row)
        return self._own_states[start : start + _STATE.size]

    def _state_at(self, address: int, pushed: int = 0) -> bytes:
        """Return the state that an address had before this run, with so many more bytes on the stack."""
        row = row_at(self._own_rows, address)
        if row is None:
            return _NO_STATE
        offset, frame_pointer, flags = _STATE.unpack(self._state_of(row))
        if flags & 15 == _FROM_STACK_POINTER:
            offset += pushed
        return _STATE.pack(offset, frame_pointer, flags) if abs(offset) < 1 << 15 else _NO_STATE

    def _set_state(self, address: int, state: bytes) -> None:
        """Give a state to every row at an address, and add a row if there is none."""
        states = sections_named(self._elf, _STATES)[0]
        if address not in self._state_offsets:
            model = self._own_rows[0]
            self._state_offsets[address] = [len(self._changes.section(states))]
            self._changes.append(model.section, bytes(4), [model.relocation_to(0, address)])
            self._changes.append(states, state)
        for offset in self._state_offsets[address]:
            self._changes.section(states)[offset : offset + _STATE.size] = state
