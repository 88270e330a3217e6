"""The memory that markpatch maps into a process, and how a later markpatch finds it (docs/formats.md).

A room is writable data and then code, with no file. Its code starts with a header, which leads to a list of
records in JSON. Rooms are only ever added to, and never unmapped: a thread may be in one long after it was unhooked.
"""

import itertools
import json
import mmap
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from markpatch.arch.cfi import FrameRules
from markpatch.arch.interface import Architecture
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.patching.target import Announcement, ScratchRegion
from markpatch.targets.file.symbols import AddedSymbol
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.maps import DeniedError
from markpatch.targets.process.ptrace.tracee import OutOfDateError
from markpatch.targets.process.ptrace.unlocked_memory import map_unlocked
from markpatch.targets.process.unwinding.code_image import CodeDescription, CodeImage, Relay

MAGIC, FORMAT = b"markpatch room\0\0", 2
HEADER = struct.Struct("<16s4I")  # magic, format, data_size, code_size, and the offset of the last record
CODE_OFFSET = 4096
OVERHEAD = CODE_OFFSET + (32 << 10)  # the header, and more than the unwind tables and symbols of our compiled C take
GRAIN = 1 << 16  # of sizes and addresses, so that they suit any page size

_LINK = struct.Struct("<3I")  # the offset of the previous record, this one's size, and the data used so far
_LOWEST = 1 << 16
_LEFT_FOR_HEAP = 64 << 20

Record = dict[str, Any]


class Free(NamedTuple):
    """Where a room's next data and code go."""

    data: int
    code: int


class Additions(NamedTuple):
    """What has gone there."""

    data: bytes
    code: bytes
    unwind_entry: int  # the run-time address of what describes that code


class ProcessRegion(ScratchRegion):
    """What is added stays with us until `fill`. Its addresses count from `bias`, as those of its module do."""

    def __init__(self, architecture: Architecture, start: int, data_size: int, code_size: int) -> None:
        self._architecture = architecture
        self.start, self.data_size, self.code_size = start, data_size, code_size  # `start` is the header's address
        self.bias = 0
        self.is_outdated = False  # an earlier release made it, so it is read and never added to
        self.is_mapped = False
        self.records: list[Record] = []
        self._last = self._data_used = 0
        self._code_used = CODE_OFFSET
        self._code, self._data = bytearray(), bytearray()
        self._undescribed = CodeDescription()
        self._unwind_entry = 0

    @classmethod
    def read(cls, process: Process, start: int) -> "ProcessRegion":
        """The room whose header is at a run-time address."""
        _, version, data_size, code_size, at = HEADER.unpack(process.read(start, HEADER.size))
        if not 1 <= version <= FORMAT:
            raise RefusedError(
                f"process {process.pid}: markpatch has added code of format {version} to it, and this one reads "
                f"format {FORMAT}; upgrade markpatch"
            )
        room, limit = cls(process.architecture, start, data_size, code_size), code_size
        room.is_mapped, room.is_outdated, room._last = True, version < FORMAT, at
        try:
            while at:
                previous, size, data_used = _LINK.unpack(process.read(start + at, _LINK.size))
                if at + _LINK.size + size > limit:
                    raise ValueError
                if not room.records:
                    room._code_used, room._data_used = at + _LINK.size + size, data_used
                room.records.insert(0, json.loads(process.read(start + at + _LINK.size, size)))
                at, limit = previous, at
        except (ValueError, struct.error):
            raise RefusedError(f"process {process.pid}: markpatch's own record at {start + at:#x} is damaged") from None
        return room

    @property
    def span(self) -> range:
        """Its run-time addresses."""
        return range(self.start - self.data_size, self.start + self.code_size)

    @property
    def has_additions(self) -> bool:
        """Whether `fill` has anything to do."""
        return bool(self._code)

    @property
    def unwind_entries(self) -> list[int]:
        """The run-time address of each `struct added_code`. A room from before those were written has none."""
        return [record["unwind"] for record in self.records if "unwind" in record]

    def has_free(self, data_size: int, code_size: int) -> bool:
        """Whether that much more fits. An outdated region takes nothing, as its dispatcher reads other sites."""
        if self.is_outdated:
            return False
        data_used, code_used = self._data_used + len(self._data), self._code_used + len(self._code)
        return data_used + data_size <= self.data_size and code_used + code_size <= self.code_size

    @property
    def free(self) -> Free:
        """What is added from here on suits any room with the same."""
        return Free(self.span.start + self._data_used + len(self._data) - self.bias, self.next_address(1))

    def added_since(self, before: Free) -> Additions:
        """For `add_again`."""
        data, code = (self.unwritten(start, end - start) or b"" for start, end in zip(before, self.free, strict=True))
        return Additions(data, code, self._unwind_entry)

    def add_again(self, additions: Additions) -> None:
        """Add what another room has had."""
        self._data += additions.data
        self.add_code(additions.code, 1)
        self._unwind_entry = additions.unwind_entry

    def allot_data(self, size: int) -> None:
        """Make `data_address` that of some new writable bytes."""
        self.data_address = self.free.data
        self._data += bytes(size + -size % 16)

    def write_data(self, address: int, data: bytes) -> None:
        at = address + self.bias - self.span.start - self._data_used
        self._data[at : at + len(data)] = data

    def unwritten(self, address: int, size: int) -> bytes | None:
        """Bytes that have been added, and are not yet in the process."""
        for start, added in (
            (self.span.start + self._data_used, self._data),
            (self.start + self._code_used, self._code),
        ):
            if 0 <= (at := address + self.bias - start) < len(added):
                return bytes(added[at : at + size])
        return None

    def next_address(self, align: int = 16) -> int:
        end = self.start + self._code_used + len(self._code)
        return end + -end % align - self.bias

    def add_code(self, data: bytes, align: int = 16) -> int:
        address = self.next_address(align)
        self._code += bytes(address - self.next_address(1)) + data
        if not self.has_free(0, 0):
            raise RefusedError("the added code is larger than the room that was made for it; give fewer patterns")
        return address

    def code_at(self, address: int, size: int) -> bytes:
        return self.unwritten(address, size) or b""

    def rewrite_code(self, address: int, data: bytes) -> None:
        at = address + self.bias - self.start - self._code_used
        self._code[at : at + len(data)] = data

    def add_unwind_tables(self, elf: ElfFile | None) -> None:
        """Describe the newest code to unwinders. `elf` is what its trampolines stand for, if it has any."""
        if self._undescribed.frames:
            image = CodeImage(self._architecture, elf, self._undescribed, self.next_address(8), self.bias)
            self.add_code(bytes(image.contents), 8)
            self._undescribed, self._unwind_entry = CodeDescription(), image.entry

    def add_record(self, record: Record) -> None:
        """Describe what has been added, for whoever reads the room later. Call it after each addition."""
        self.add_unwind_tables(None)
        record = {**record, "unwind": self._unwind_entry}
        text = json.dumps(record, separators=(",", ":")).encode()
        link = _LINK.pack(self._last, len(text), self._data_used + len(self._data))
        self._last = self.add_code(link + text, 4) + self.bias - self.start
        self.records.append(record)

    def fill(self, process: Process) -> None:
        """Write the additions, and last the header, which makes them count."""
        process.write(self.span.start + self._data_used, bytes(self._data))
        process.write(self.start + self._code_used, bytes(self._code))
        process.write(self.start, HEADER.pack(MAGIC, FORMAT, self.data_size, self.code_size, self._last))
        self._data_used += len(self._data)
        self._code_used += len(self._code)
        self._code, self._data = bytearray(), bytearray()

    def load_bias(self, elf: ElfFile) -> int:
        return self.bias

    def add_frame(self, frame: FrameRules) -> None:
        self._undescribed.frames.append(frame if self._architecture.unwind_index else frame._replace(stand_ins=()))

    def add_relay(self, frame: FrameRules, code: bytes) -> None:
        self._undescribed.relays.append(Relay(frame, code))

    @property
    def relays(self) -> list[FrameRules]:
        """The rules that `add_relay` has been given since the last `add_unwind_tables`."""
        return [relay.frame for relay in self._undescribed.relays]

    def add_symbol(self, name: str, pointer: int, size: int) -> None:
        self._undescribed.symbols.append(AddedSymbol(name, pointer, size))

    # The runtime learns of markers from files, so it is told nothing of a room.

    def add_note(self, type: int, contents: Callable[[int], bytes]) -> None:
        pass

    def announcement(self) -> Announcement | None:
        return None

    def run_at_load(self, init: int, fini: int) -> None:
        pass


def read_rooms(process: Process) -> list[ProcessRegion]:
    """All that the process has."""
    return [ProcessRegion.read(process, start) for start in _headers(process)]


def room_data(process: Process) -> list[range]:
    """The writable parts of those."""
    return [range(room.span.start, room.start) for room in read_rooms(process)]


def _headers(process: Process) -> Iterator[int]:
    """A room's code follows its data, so the kernel never joins it to the end of another mapping."""
    for mapping in process.mappings:
        if not mapping.inode and mapping.permissions == "r-xp" and process.read(mapping.start, len(MAGIC)) == MAGIC:
            yield mapping.start


def map_room(process: Process, room: ProcessRegion, system_call: Callable[..., int]) -> None:
    """No page is ever both writable and executable, or gains execution, which some systems forbid."""
    calls, start = process.architecture.threads.calls, room.span.start
    result = map_unlocked(process, system_call, room.span, mmap.PROT_READ | mmap.PROT_EXEC, replace=False)
    if result == start:
        data = range(start, room.start)
        result = map_unlocked(process, system_call, data, mmap.PROT_READ | mmap.PROT_WRITE, replace=True)
    if result < 0:
        raise DeniedError(f"process {process.pid}: it cannot map memory for markpatch's code: {os.strerror(-result)}")
    if result != start:  # something else has taken the place
        system_call(calls.munmap, result, len(room.span))
        raise OutOfDateError
    room.is_mapped = True


def free_address(process: Process, size: int, near: range | None, reach: int, planned: Sequence[range]) -> int | None:
    """The start of unmapped memory within reach of all of `near`, and out of the way of the heap and the stack."""
    mappings, heap = process.mappings, process.heap_start()
    stack = next((it.start for it in reversed(mappings) if it.path == "[stack]"), mappings[-1].start)
    if near is None:  # then it goes among the libraries, where the kernel would put it
        near, reach = next(range(it.start, it.end) for it in reversed(mappings) if it.end <= stack), 2**64
    spans = [(0, _LOWEST), *((it.start, it.end) for it in mappings), *((it.start, it.stop) for it in planned)]
    gaps = [(range(*below), range(*above)) for below, above in itertools.pairwise(sorted(spans)) if below[1] < above[0]]
    usual: list[int] = []
    last_resort: list[int] = []
    for below, above in gaps:
        low, high = below.stop + -below.stop % GRAIN, (min(above.start, near.start + reach) - size) & -GRAIN
        if low > high or above.start > stack:
            continue
        if below.stop <= heap < above.start or below.start <= heap < below.stop:  # the heap grows into this gap
            (usual if high > max(heap, below.stop) + _LEFT_FOR_HEAP and high < near.start else last_resort).append(high)
        elif above.start == stack:
            last_resort.append(low)
        else:
            usual += [low, high]
    for starts in (usual, last_resort):
        reachable = [start for start in starts if max(start + size, near.stop) - min(start, near.start) <= reach]
        if reachable:
            return min(reachable, key=lambda start: abs(start - near.start))
    return None
