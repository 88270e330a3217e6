"""What the scratch regions of a process record of its named patches (docs/formats.md).

A part's record never changes. Whether the part is in place is read from the first byte of its region's data, and from
the module's own memory. So nothing is lost if markpatch is killed, and a forked child has all that its parent had.
"""

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from markpatch import enums
from markpatch.classes import NamedTuple
from markpatch.errors import RefusedError
from markpatch.targets.process.modules import Module, Process
from markpatch.targets.process.patch_sets import PatchSets
from markpatch.targets.process.records import Record
from markpatch.targets.process.scratch_regions import PATCH_KEY, ProcessRegion

STATE_SIZE = 16  # the bytes of data that a region keeps for its PartState


class PartState(enums.IntEnum):
    """The values of the first byte of a part's region."""

    VACANT = 0  # the part is out, and no thread is in its code
    APPLIED = 1  # it has been put in, though its library may have been closed since
    REVERTED = 2  # it is out, and a thread may still be in its code


class WriteKind(enum.StrEnum):
    """What a write changes."""

    JUMP = "jump"  # instructions that have a copy in a trampoline, to which a thread can be moved
    CODE = "code"  # instructions that have no copy
    CONSTANT = "constant"  # read-only data
    VARIABLE = "variable"  # data that the program may change too


class PartWrite(NamedTuple):
    """One change to the memory of a part's module."""

    subject: str
    address: int
    old: bytes
    new: bytes
    kind: WriteKind
    moves_in: dict[int, int]  # from an old program counter to the new one, as the change is made
    moves_out: dict[int, int]  # from an old program counter to the new one, as the change is undone

    @property
    def span(self) -> range:
        """The addresses of the bytes."""
        return range(self.address, self.address + len(self.new))


class PartRecord(NamedTuple):
    """Describes what a named patch does to one module. Its addresses count from the module's bias."""

    name: str
    module: list[Any]  # from `module_identity`
    places: list[str]
    writes: list[PartWrite]  # in an order in which each leaves code that runs
    functions: list[range]  # the code of the functions whose behaviour changes
    resume_points: frozenset[int]  # where its code leads back into the module's
    is_passed_once: bool  # the whole patch is one place, which no call of its function passes twice
    has_code: bool  # whether its region has any
    data_size: int  # of its variables, which follow the first `STATE_SIZE` bytes of its region
    data_checksum: int  # the CRC-32 of their first values
    may_run_at_exit: bool  # whether its code may register a function that the program runs as it exits
    layout: Any  # of its added code, as JSON data for elf/patch_layout.py
    request: str  # a digest of what the user asked for
    contents: str = ""  # a digest of the other fields, and of the region's code and first data

    def stored(self) -> Record:
        """Return the form in which a scratch region stores the record."""
        return {
            PATCH_KEY: self.name,
            "patched_module": self.module,
            "places": self.places,
            "writes": [
                [subject, address, old.hex(), new.hex(), kind, list(moves_in.items()), list(moves_out.items())]
                for subject, address, old, new, kind, moves_in, moves_out in self.writes
            ],
            "functions": [[span.start, span.stop] for span in self.functions],
            "exits": sorted(self.resume_points),
            "passed_once": self.is_passed_once,
            "has_code": self.has_code,
            "data": [self.data_size, self.data_checksum],
            "at_exit": self.may_run_at_exit,
            "layout": self.layout,
            "request": self.request,
            "contents": self.contents,
        }


class LivePart(NamedTuple):
    """A part of a named patch that a process has, or has had."""

    record: PartRecord
    region: ProcessRegion
    state: PartState
    module: Module | None  # None if that has been closed
    is_in_place: bool  # whether any of it is
    present_writes: Sequence[PartWrite] = ()  # those that its module has, even if under a probe

    @property
    def identity(self) -> str:
        """What tells the part from any other, in this process or another."""
        return f"{self.record.contents}@{self.region.start:x}"

    @property
    def added_code(self) -> range:
        """The run-time addresses of the part's own code."""
        return range(self.region.start, self.region.span.stop) if self.record.has_code else range(0)

    @property
    def variables(self) -> range:
        """The run-time addresses of the part's own writable data."""
        start = self.region.span.start + STATE_SIZE
        return range(start, start + self.record.data_size)

    @property
    def may_be_in_use(self) -> bool:
        """Whether a thread may be in the part's own code, now or later."""
        return self.record.has_code and self.state is not PartState.VACANT

    @property
    def is_partial(self) -> bool:
        """Whether only some of the part is in place, as it may be after both markpatch and its helper were killed."""
        stable = (write for write in self.record.writes if write.kind is not WriteKind.VARIABLE)
        return self.is_in_place and not all(write in self.present_writes for write in stable)


def module_identity(module: Module) -> list[Any]:
    """Return what a record knows its module by."""
    return [*module.version.file, module.bias]


def has_write(module: Module, write: PartWrite) -> bool:
    """Return whether a module's memory has the new bytes of a write."""
    return module.read(write.address, len(write.new)) == write.new


def read_parts(process: Process, modules: Iterable[Module], regions: Sequence[ProcessRegion]) -> list[LivePart]:
    """Return the parts in some scratch regions, by name. One whose module is not given counts as closed."""
    by_identity = {tuple(module_identity(module)): module for module in modules}
    parts = []
    for region in regions:
        if region.holds_patch and region.is_mapped:
            try:
                record = _part_record(region.records[0])
                state = PartState(process.read(region.span.start, 1)[0])
                module = by_identity.get(tuple(record.module))
            except (LookupError, TypeError, ValueError):
                raise RefusedError(
                    f"process {process.pid}: markpatch's own record at {region.start:#x} is damaged"
                ) from None
            if module is None or state is not PartState.APPLIED:
                parts.append(LivePart(record, region, state, module, is_in_place=False))
                continue
            present = _present_writes(module, record.writes, regions)
            parts.append(LivePart(record, region, state, module, _is_present(module, record.writes, present), present))
    return sorted(parts, key=lambda part: part.record.name)


def applied_writes(module: Module, regions: Iterable[ProcessRegion]) -> Iterator[tuple[int, bytes]]:
    """Yield the address and the new bytes of each write of the parts that have been put in a module."""
    for region in regions:
        is_own = region.holds_patch and region.records[0]["patched_module"] == module_identity(module)
        if is_own and region.is_mapped and module.process.read(region.span.start, 1) == bytes([PartState.APPLIED]):
            yield from ((write.address, write.new) for write in _part_record(region.records[0]).writes)


def _present_writes(module: Module, writes: list[PartWrite], regions: Sequence[ProcessRegion]) -> list[PartWrite]:
    """Return those of some writes that a module has, or would have again once its probes were taken out."""
    if all(has_write(module, write) for write in writes):
        return writes
    traced = PatchSets(module, regions).overwritten

    def without_probes(span: range) -> bytes:
        return bytes(traced.get(at, byte) for at, byte in zip(span, module.read(span.start, len(span)), strict=True))

    return [write for write in writes if without_probes(write.span) == write.new]


def _is_present(module: Module, writes: list[PartWrite], present: list[PartWrite]) -> bool:
    """Return whether a module still has some writes that were made. It has lost them if it was closed and opened."""
    if stable := [write for write in writes if write.kind is not WriteKind.VARIABLE]:
        return any(write in present for write in stable)
    return module.is_executable or any(module.read(write.address, len(write.old)) != write.old for write in writes)


def _part_record(stored: Record) -> PartRecord:
    """Read what `PartRecord.stored` gave. Raises KeyError, TypeError or ValueError if it is damaged."""
    writes = [
        PartWrite(subject, address, bytes.fromhex(old), bytes.fromhex(new), WriteKind(kind), dict(into), dict(out_of))
        for subject, address, old, new, kind, into, out_of in stored["writes"]
    ]
    return PartRecord(
        name=str(stored[PATCH_KEY]),
        module=stored["patched_module"],
        places=stored["places"],
        writes=writes,
        functions=[range(*bounds) for bounds in stored["functions"]],
        resume_points=frozenset(stored["exits"]),
        is_passed_once=stored["passed_once"],
        has_code=stored["has_code"],
        data_size=stored["data"][0],
        data_checksum=stored["data"][1],
        may_run_at_exit=stored["at_exit"],
        layout=stored["layout"],
        request=stored["request"],
        contents=stored["contents"],
    )


def overwritten_bytes(module: Module, parts: Iterable[LivePart]) -> dict[int, int]:
    """Return each byte that reverting a module's parts would put back, by its address."""
    own = (part for part in parts if part.is_in_place and part.module is module)
    writes = (write for part in own for write in part.record.writes if has_write(module, write))
    return {at: byte for write in writes for at, byte in enumerate(write.old, write.address)}
