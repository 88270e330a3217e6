"""Scratch regions: the memory that markpatch maps into a process, and how a later run finds it (docs/formats.md).

A region is writable data and then code, with no file. Its code starts with a header, which leads to a list of
records in JSON. Regions are only added to, and never unmapped: a thread may be in one long after it was unhooked.
"""

import itertools
import mmap
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence

from markpatch.arch.cfi import FrameRules, FrameSeries
from markpatch.arch.interface import Architecture
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.patching.target import Announcement, ScratchRegion
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.maps import DeniedError
from markpatch.targets.process.ptrace.tracee import OutOfDateError
from markpatch.targets.process.ptrace.unlocked_memory import map_unlocked
from markpatch.targets.process.records import Record, record_text, stored_record
from markpatch.targets.process.unwinding.code_image import CodeDescription, CodeImage, Relay

MAGIC, FORMAT = b"markpatch room\0\0", 2
HEADER = struct.Struct("<16s4I")  # magic, format, data_size, code_size, and the offset of the last record
CODE_OFFSET = 4096
OVERHEAD = CODE_OFFSET + (32 << 10)  # the header, and more than the unwind tables and symbols of our compiled C take
PATCH_KEY = "patch"  # a region whose first record has this holds a part of a named patch
GRAIN = mmap.PAGESIZE  # sizes and addresses are multiples of this

_RECORD_HEADER = struct.Struct("<3I")  # the offset of the previous record, this one's size, and the data used so far
_LOWEST = 1 << 16
_LEFT_FOR_HEAP = 64 << 20


class Free(NamedTuple):
    """The addresses at which a region's next data and code go."""

    data: int
    code: int


class Additions(NamedTuple):
    """The bytes that have been added to a region since some moment."""

    data: bytes
    code: bytearray  # the region's own, since a copy would take megabytes
    part: slice  # of `code`
    unwind_entry: int  # the run-time address of what describes that code


class ProcessRegion(ScratchRegion):
    """One scratch region of a process. What is added to it does not reach the process until `fill`.

    The addresses that it takes and gives count from `bias`, like those of the module that it serves.
    """

    def __init__(self, architecture: Architecture, start: int, data_size: int, code_size: int) -> None:
        self._architecture = architecture
        self.start, self.data_size, self.code_size = start, data_size, code_size  # `start` is the header's address
        self.bias = 0
        self.is_outdated = False  # an earlier release made it, so it is read and never added to
        self.is_mapped = False
        self.spare_code = 0  # the bytes that `trim` leaves free
        self.records: list[Record] = []
        self._last = self._data_used = 0
        self._code_used = CODE_OFFSET
        self._code, self._data = bytearray(), bytearray()
        self._undescribed = CodeDescription()
        self._unwind_entry = 0

    @classmethod
    def read(cls, process: Process, start: int) -> "ProcessRegion":
        """Read the region whose header is at a run-time address. Raises RefusedError."""
        _, version, data_size, code_size, at = HEADER.unpack(process.read(start, HEADER.size))
        if not 1 <= version <= FORMAT:
            raise RefusedError(
                f"process {process.pid}: markpatch has added code of format {version} to it, and this one reads "
                f"format {FORMAT}; upgrade markpatch"
            )
        region, limit = cls(process.architecture, start, data_size, code_size), code_size
        region.is_mapped, region.is_outdated, region._last = True, version < FORMAT, at
        try:
            while at:
                previous, size, data_used = _RECORD_HEADER.unpack(process.read(start + at, _RECORD_HEADER.size))
                if at + _RECORD_HEADER.size + size > limit:
                    raise ValueError
                if not region.records:
                    region._code_used, region._data_used = at + _RECORD_HEADER.size + size, data_used
                region.records.insert(0, stored_record(process.read(start + at + _RECORD_HEADER.size, size)))
                at, limit = previous, at
        except (ValueError, struct.error):
            raise RefusedError(f"process {process.pid}: markpatch's own record at {start + at:#x} is damaged") from None
        return region

    @property
    def span(self) -> range:
        """The run-time addresses of the whole region, data and code."""
        return range(self.start - self.data_size, self.start + self.code_size)

    @property
    def has_additions(self) -> bool:
        """Whether `fill` has anything to do."""
        return bool(self._code)

    @property
    def holds_patch(self) -> bool:
        """Whether the region is that of a named patch."""
        return bool(self.records) and PATCH_KEY in self.records[0]

    @property
    def unwind_entries(self) -> list[int]:
        """The run-time address of each `struct added_code`. The oldest regions have none."""
        return [record["unwind"] for record in self.records if "unwind" in record]

    @property
    def recording_stubs(self) -> list[range]:
        """The run-time addresses of each patch set's recording stubs, which use the memory of a trace."""
        extents = (record["recording_stubs"] for record in self.records if "recording_stubs" in record)
        return [range(start, start + size) for start, size in extents if size]

    def has_free(self, data_size: int, code_size: int) -> bool:
        """Return whether so much more fits. An outdated region takes nothing, as its sites have an older layout."""
        if self.is_outdated:
            return False
        data_used, code_used = self._data_used + len(self._data), self._code_used + len(self._code)
        return data_used + data_size <= self.data_size and code_used + code_size <= self.code_size

    @property
    def free(self) -> Free:
        """Where the next additions go. They could be copied to any region for which this is the same."""
        return Free(self.span.start + self._data_used + len(self._data) - self.bias, self.next_address(1))

    def added_since(self, before: Free) -> Additions:
        """Return what has been added since `free` had some value, for `add_again` in another process."""
        data = self.unwritten(before.data, self.free.data - before.data) or b""
        part = slice(before.code + self.bias - self.start - self._code_used, len(self._code))
        return Additions(data, self._code, part, self._unwind_entry)

    def add_again(self, additions: Additions) -> None:
        """Add the same bytes that were added to a region of another process, at the same addresses."""
        self._data += additions.data
        self.add_code(additions.code[additions.part], 1)
        self._unwind_entry = additions.unwind_entry

    def allot_data(self, size: int) -> None:
        """Add some writable bytes, all zero, and set `data_address` to their start."""
        self.data_address = self.free.data
        self._data += bytes(size + -size % 16)

    def write_data(self, address: int, data: bytes) -> None:
        at = address + self.bias - self.span.start - self._data_used
        self._data[at : at + len(data)] = data

    def unwritten(self, address: int, size: int) -> bytes | None:
        """Return bytes that have been added and are not yet in the process, or None if these are not such bytes."""
        for start, added in (
            (self.span.start + self._data_used, self._data),
            (self.start + self._code_used, self._code),
        ):
            if 0 <= (at := address + self.bias - start) < len(added):
                return bytes(memoryview(added)[at : at + size])
        return None

    def next_address(self, align: int = 16) -> int:
        end = self.start + self._code_used + len(self._code)
        return end + -end % align - self.bias

    def add_code(self, data: bytes | bytearray, align: int = 16) -> int:
        used = self._code_used + len(self._code)
        padding = -(self.start + used) % align
        self._check_fits(padding + len(data))
        self._code += bytes(padding)
        self._code += data
        return self.start + used + padding - self.bias

    def _check_fits(self, size: int) -> None:
        """Raise RefusedError unless the code so far, and so many more bytes, fit into the region."""
        if self.is_outdated or self._code_used + len(self._code) + size > self.code_size:
            raise RefusedError("the added code is larger than its scratch region; give fewer patterns")

    def code_at(self, address: int, size: int) -> bytes:
        return self.unwritten(address, size) or b""

    def rewrite_code(self, address: int, data: bytes) -> None:
        at = address + self.bias - self.start - self._code_used
        self._code[at : at + len(data)] = data

    def add_unwind_tables(self, elf: ElfFile | None) -> None:
        """Describe the newest code to unwinders. `elf` is what its trampolines stand for, if it has any."""
        if self._undescribed.frames:
            address = self.start + self._code_used - self.bias
            image = CodeImage(self._architecture, elf, self._undescribed, self._code, address, self.bias)
            self._check_fits(0)
            self._undescribed, self._unwind_entry = CodeDescription(), image.entry

    def add_record(self, record: Record) -> None:
        """Describe what has been added, for whoever reads the region later. Call it after each addition."""
        self.add_unwind_tables(None)
        text = record_text({**record, "unwind": self._unwind_entry})
        header = _RECORD_HEADER.pack(self._last, len(text), self._data_used + len(self._data))
        self._check_fits(self.next_address(4) - self.next_address(1) + len(header) + len(text))
        self._last = self.add_code(header, 4) + self.bias - self.start
        self.add_code(text, 1)
        self.records.append(stored_record(text))

    def trim(self) -> None:
        """Give up the pages of code that are not used, if the region is not mapped yet.

        A region stays mapped for good, and counts against the program's limits on memory.
        """
        if not self.is_mapped:
            used = self._code_used + len(self._code) + self.spare_code
            self.code_size = min(self.code_size, used + -used % GRAIN)

    def fill(self, process: Process) -> None:
        """Write the additions to the process. The header goes last, since readers see only what that leads to."""
        process.write(self.span.start + self._data_used, bytes(self._data))
        process.write(self.start + self._code_used, self._code)
        process.write(self.start, HEADER.pack(MAGIC, FORMAT, self.data_size, self.code_size, self._last))
        self.mark_filled()

    def mark_filled(self) -> None:
        """Take note that the process has the region and all its additions, as it does after a helper's `fill`."""
        self.is_mapped = True
        self._data_used += len(self._data)
        self._code_used += len(self._code)
        self._code, self._data = bytearray(), bytearray()

    def load_bias(self, elf: ElfFile) -> int:
        return self.bias

    def add_frame(self, frame: FrameRules) -> None:
        self._undescribed.frames.single.append(frame)

    def add_frames(self, series: Iterable[FrameSeries]) -> None:
        self._undescribed.frames.series += series

    def add_relay(self, frame: FrameRules, code: bytes) -> None:
        start = (frame.start + self.bias) % (1 << 8 * self._architecture.pointer_size) - self.bias  # as in `unwrapped`
        self._undescribed.relays.append(Relay(frame._replace(start=start, end=start + frame.end - frame.start), code))

    @property
    def relays(self) -> list[FrameRules]:
        """The rules that `add_relay` has been given since the last `add_unwind_tables`."""
        return [relay.frame for relay in self._undescribed.relays]

    def add_symbol(self, name: str, pointer: int, size: int) -> None:
        self.add_symbols([name], [pointer], [size])

    def add_symbols(self, names: Sequence[str], pointers: Sequence[int], sizes: Sequence[int]) -> None:
        self._undescribed.symbols.extend(names, pointers, sizes)

    def added_symbols(self) -> Iterable[tuple[str, int, int]]:
        return self._undescribed.symbols

    # The runtime learns of markers from files, so it is told nothing of a process's regions.

    def add_note(self, type: int, contents: Callable[[int], bytes]) -> None:
        pass

    def announcement(self) -> Announcement | None:
        return None

    def run_at_load(self, init: int, fini: int) -> None:
        pass


def read_regions(process: Process, code_size: int | None = None) -> list[ProcessRegion]:
    """Return all the scratch regions that a process has, or those with one size of code."""
    return [ProcessRegion.read(process, start) for start, size in _headers(process) if code_size in (None, size)]


def has_patch_regions(process: Process) -> bool:
    """Return whether a process has had any named patch. This reads no record whole."""
    beginning = f'{{"{PATCH_KEY}":'.encode()
    for start, _ in _headers(process):
        last = HEADER.unpack(process.read(start, HEADER.size).ljust(HEADER.size))[-1]
        if process.read(start + last + _RECORD_HEADER.size, len(beginning)) == beginning:
            return True
    return False


def writable_region_spans(process: Process) -> list[range]:
    """Return the run-time addresses of the data of each of a process's scratch regions."""
    return [range(region.span.start, region.start) for region in read_regions(process)]


def _headers(process: Process) -> Iterator[tuple[int, int]]:
    """Yield the address of each region's header, and the size of its code.

    That starts a mapping: a region's code follows its data, so the kernel never joins it to the end of another mapping.
    """
    for mapping in process.mappings:
        if not mapping.inode and mapping.permissions == "r-xp":
            magic, _, _, code_size, _ = HEADER.unpack(process.read(mapping.start, HEADER.size).ljust(HEADER.size))
            if magic == MAGIC:
                yield mapping.start, code_size


def map_region(process: Process, region: ProcessRegion, system_call: Callable[..., int]) -> None:
    """Have a process map a new region. Raises DeniedError, or OutOfDateError if the addresses have been taken.

    No page is ever both writable and executable, or becomes executable later, since some systems forbid that.
    """
    calls, start = process.architecture.threads.calls, region.span.start
    result = map_unlocked(process, system_call, region.span, mmap.PROT_READ | mmap.PROT_EXEC, replace=False)
    if result == start:
        data = range(start, region.start)
        result = map_unlocked(process, system_call, data, mmap.PROT_READ | mmap.PROT_WRITE, replace=True)
    if result < 0:
        raise DeniedError(f"process {process.pid}: it cannot map memory for markpatch's code: {os.strerror(-result)}")
    if result != start:  # something else has taken the place
        system_call(calls.munmap, result, len(region.span))
        raise OutOfDateError
    region.is_mapped = True


def free_address(process: Process, size: int, near: range | None, reach: int, planned: Sequence[range]) -> int | None:
    """Find unmapped memory within reach of all of `near`, and out of the way of the heap and the stack."""
    mappings, heap = process.mappings, process.heap_start()
    stack = next((mapping.start for mapping in reversed(mappings) if mapping.path == "[stack]"), mappings[-1].start)
    if near is None:  # then it goes among the libraries, where the kernel would put it
        highest = next(mapping for mapping in reversed(mappings) if mapping.end <= stack)
        near, reach = range(highest.start, highest.end), 2**64
    spans = [(0, _LOWEST), *((mapping.start, mapping.end) for mapping in mappings)]
    spans += [(span.start, span.stop) for span in planned]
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
