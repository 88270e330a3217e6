"""What has been patched into one module's memory, as its scratch regions record it.

A patch set is the trampolines and stubs for one set of probes, and the writes that lead to them. At most one is in
place, and memory alone says which. So nothing is lost if markpatch is killed, and a forked child has all that its
parent had. Another set of probes takes another patch set, and the old one stays in its region for reuse.
"""

import ctypes
import functools
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from markpatch.arch.code import lift
from markpatch.classes import NamedTuple, dataclass
from markpatch.elf.headers import PF_X, PT_NOTE
from markpatch.errors import RefusedError
from markpatch.layouts.abi import MARKPATCH_MARKER_STRUCTS, MARKPATCH_WISH_ON
from markpatch.model import Semaphore
from markpatch.patching.steps import Write
from markpatch.probes.keys import ProbeKey
from markpatch.targets.process.modules import Module
from markpatch.targets.process.records import Record
from markpatch.targets.process.scratch_regions import ProcessRegion
from markpatch.targets.process.unwinding import lookups

if TYPE_CHECKING:
    from markpatch.targets.process.live_patches.records import LivePart

UNWIND_ENTRY = "unwind entry"  # the subject of a write that gives one rules for a relay
_IDENTIFYING_BYTES = 1024


@dataclass(slots=True, unsafe_hash=True)
class Control:
    """What switches one probe: its struct markpatch_marker and its semaphores. All patch sets share it."""

    address: int
    semaphores: tuple[Semaphore, ...]


class DispatcherCopy(NamedTuple):
    """The addresses in a scratch region's copy of the probe dispatcher."""

    start: int
    enter: int  # its markpatch_enter
    hooks: dict[str, int]  # its functions in lookups.c, by name; an old copy that cannot be unwound has none


class PatchSet(NamedTuple):
    """The patches for one set of probes."""

    controls: dict[ProbeKey, Control]
    writes: list[Write]  # in an order in which each leaves code that runs
    resume_points: frozenset[int]  # where its trampolines lead back to
    dispatcher: DispatcherCopy
    is_outdated: bool = False  # its sites are an earlier release's, and only that release's tracing agent reads them
    live_patches: tuple[str, ...] = ()  # those that the module had, and that it was planned for
    points_in_patches: frozenset[int] = frozenset()  # more resume points, which are inside those patches' writes
    recording_stubs: range = range(0)  # where those are; only `record_of` needs it


class Listeners(NamedTuple):
    """Who wants a probe's hits. It is false if nobody does."""

    traces: int = 0  # a bit for each trace
    is_enabled: bool = False
    function: int | None = None  # what `enable` has the probe call, in place of printing
    is_lookup: bool = False  # it is a libc function, hooked so that unwinders find the tables of added code

    def __bool__(self) -> bool:
        return bool(self.traces or self.is_enabled or self.is_lookup)


def _identity_of(module: Module) -> list[Any]:
    """Return what a region's records know their module by. The checksum covers its build ID, and no code."""
    if not module.loads[0].flags & PF_X:
        return _identity_by_start(module)
    notes = (segment for segment in module.segments if segment.type == PT_NOTE)
    data = b"".join(module.read_up_to(note.address, min(note.file_size, _IDENTIFYING_BYTES)) for note in notes)
    return [*module.version.file, module.bias, zlib.crc32(data)]


def _identity_by_start(module: Module) -> list[Any]:
    """Return an identity from a module's first bytes. Earlier releases stored this even where those include code."""
    first = module.loads[0]
    data = module.read(first.address, min(first.file_size, _IDENTIFYING_BYTES))
    return [*module.version.file, module.bias, zlib.crc32(data)]


def regions_of(module: Module, regions: Iterable[ProcessRegion]) -> list[ProcessRegion]:
    """Return those of some scratch regions that hold a module's patch sets."""
    patched = [region for region in regions if region.records and "module" in region.records[0]]
    identities = [_identity_of(module), _identity_by_start(module)] if patched else []
    return [region for region in patched if region.records[0]["module"] in identities]


def record_of(module: Module, patch_set: PatchSet) -> Record:
    """Return the form in which a scratch region stores a patch set (docs/formats.md)."""
    return {
        "module": _identity_of(module),
        "agent": patch_set.dispatcher.start,  # This stored key means the dispatcher, not the tracing agent.
        "enter": patch_set.dispatcher.enter,
        "hooks": patch_set.dispatcher.hooks,
        "probes": ([*key.stored(), control.address, control.semaphores] for key, control in patch_set.controls.items()),
        "writes": (
            (it.subject, it.address, it.old.hex(), it.new.hex(), [*it.moves_in.items()], [*it.moves_out.items()])
            for it in patch_set.writes
        ),
        "exits": list(patch_set.resume_points),
        "patches": patch_set.live_patches,
        "patched_exits": sorted(patch_set.points_in_patches),
        "recording_stubs": [module.bias + patch_set.recording_stubs.start, len(patch_set.recording_stubs)],
    }


def _patch_set_in(record: Record, is_outdated: bool) -> PatchSet:
    """Read what `record_of` gave. Raises KeyError, TypeError or ValueError if it is damaged."""
    controls = {
        ProbeKey.from_stored(key): Control(address, tuple(Semaphore(*pair) for pair in semaphores))
        for *key, address, semaphores in record["probes"]
    }
    writes = [
        Write(subject, address, bytes.fromhex(old), bytes.fromhex(new), dict(moves_in), dict(moves_out))
        for subject, address, old, new, moves_in, moves_out in record["writes"]
    ]
    dispatcher = DispatcherCopy(record["agent"], record["enter"], record.get("hooks", {}))
    patches = tuple(record.get("patches", ())), frozenset(record.get("patched_exits", ()))
    return PatchSet(controls, writes, frozenset(record["exits"]), dispatcher, is_outdated, *patches)


class PatchSets:
    """All the patch sets that one module has, and which of their writes are in its memory."""

    def __init__(self, module: Module, regions: Iterable[ProcessRegion]) -> None:
        self._module, self._regions = module, list(regions)
        try:
            own = regions_of(module, self._regions)
            self._has_patches = any(region.holds_patch for region in self._regions)
            self._patches_writes = self._applied_writes() if own and self._has_patches else ()
            self.all = [_patch_set_in(record, region.is_outdated) for region in own for record in region.records]
        except (KeyError, TypeError, ValueError):
            raise RefusedError(f"{module.path}: markpatch's own records of it in the process are damaged") from None
        self.controls = {key: control for patch_set in self.all for key, control in patch_set.controls.items()}
        self.to_undo = self._present_writes()

    def _applied_writes(self) -> set[tuple[int, bytes]]:
        from markpatch.targets.process.live_patches.records import applied_writes

        return set(applied_writes(self._module, self._regions))

    @functools.cached_property
    def _parts(self) -> list["LivePart"]:
        """The parts of named patches that the module has, or has had."""
        if not self._has_patches:
            return []
        from markpatch.targets.process.live_patches.records import read_parts

        return [part for part in read_parts(self._module.process, [self._module], self._regions) if part.module]

    @functools.cached_property
    def live_parts(self) -> list["LivePart"]:
        """The parts of named patches that are in the module."""
        return [part for part in self._parts if part.is_in_place]

    @property
    def live_patches(self) -> tuple[str, ...]:
        """What tells those parts from any others."""
        return tuple(part.identity for part in self.live_parts)

    @functools.cached_property
    def points_in_patches(self) -> frozenset[int]:
        """Where any patch set leads back to, inside the bytes that those parts have written."""
        spans = [write.span for part in self.live_parts for write in part.record.writes]
        points = (point for patch_set in self.all for point in patch_set.points_in_patches)
        return frozenset(point for point in points if any(point in span for span in spans))

    def _present_writes(self) -> list[Write]:
        """Return the writes that are in the module's memory, in a safe order for undoing them.

        Two patch sets can have the same bytes at an address, such as a short jump. The order and the moves that count
        are those of the set that is in place, which has the most writes in memory.
        """
        present = [list(filter(self.has, reversed(patch_set.writes))) for patch_set in self.all]
        by_address: dict[int, Write] = {}
        for writes in sorted(present, key=len, reverse=True):
            for write in writes:
                by_address.setdefault(write.address, write)
        return list(by_address.values())

    @functools.cached_property
    def overwritten(self) -> dict[int, int]:
        """Each byte that undoing the writes would put back, by its address."""
        return {at: byte for write in self.to_undo for at, byte in enumerate(write.old, write.address)}

    @functools.cached_property
    def resume_points(self) -> frozenset[int]:
        """Where any patch set or named patch leads back to. A thread may be in one long after it was taken out."""
        return self.unseen_resume_points.union(*(part.record.resume_points for part in self.live_parts))

    @functools.cached_property
    def unseen_resume_points(self) -> frozenset[int]:
        """Those of them that a view of the module does not show, as they belong to no patch that is in place."""
        points = frozenset[int]().union(*(patch_set.resume_points for patch_set in self.all))
        traced = {patch for patch_set in self.all for patch in patch_set.live_patches}
        for part in self._parts:  # A thread in a patch set's trampoline may go on through a patch's code.
            if not part.is_in_place and (part.may_be_in_use or part.identity in traced):
                points |= part.record.resume_points
        outdated = (write for patch_set in self.all if patch_set.is_outdated for write in patch_set.writes)
        return points.union(self.points_in_patches, *map(self._displaced_targets, outdated))

    def _displaced_targets(self, write: Write) -> Iterator[int]:
        """Yield the targets of the branches that a write has displaced, which an earlier release did not record."""
        isa, offset = self._module.isa_at(write.address), 0
        while offset < len(write.old) and (decoded := lift(isa, write.old[offset:], write.address + offset)):
            yield from (branch.target for branch in decoded if isinstance(branch.target, int))
            offset = decoded[-1].end - write.address

    def has(self, write: Write) -> bool:
        """Return whether a write is in the module's memory. A named patch may have made the same short jump."""
        is_there = self._module.read(write.address, len(write.new)) == write.new
        return is_there and not (self._patches_writes and (write.address, write.new) in self._patches_writes)

    def is_in_place(self, patch_set: PatchSet) -> bool:
        """Return whether all of a patch set's writes are in the module's memory."""
        return all(map(self.has, patch_set.writes))

    def listeners(self) -> dict[ProbeKey, Listeners]:
        """Return who listens to each probe that is on.

        With no write in place none is on, whatever its `struct markpatch_marker` says: the library may have been closed
        and opened again.
        """
        if not self.to_undo:
            return {}
        found, pointer_size = {}, self._module.pointer_size
        layout = MARKPATCH_MARKER_STRUCTS[pointer_size]
        for key, control in self.controls.items():
            marker = layout.from_buffer_copy(self._module.read(control.address, ctypes.sizeof(layout)))
            distance = int.from_bytes(marker.call.to_bytes(pointer_size, "little"), "little", signed=True)
            function = control.address + distance if distance else None
            is_lookup = key in lookups.HOOKS and marker.hook != 0
            if listeners := Listeners(marker.traces, marker.wish == MARKPATCH_WISH_ON, function, is_lookup):
                found[key] = listeners
        return found
