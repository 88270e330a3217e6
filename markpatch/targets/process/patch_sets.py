"""What has been patched into one module's memory, as its rooms record it.

An edition is the trampolines and stubs for one set of probes, and the writes that lead to them. At most one
is in place, and memory alone says which: so nothing is lost with a markpatch that is killed, and a forked child
has all that its parent had. Another set of probes takes another edition, and the old one stays for reuse.
"""

import functools
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from markpatch.errors import RefusedError
from markpatch.markers import records
from markpatch.model import Semaphore
from markpatch.probes.keys import ProbeKey
from markpatch.targets.process.modules import Module
from markpatch.targets.process.scratch_regions import ProcessRegion, Record
from markpatch.targets.process.unwinding import lookups


class Control(NamedTuple):
    """A probe's struct markpatch_marker, which all the editions share."""

    address: int
    semaphores: tuple[Semaphore, ...]


class Write(NamedTuple):
    """One change to the module's code, and where the threads in its way go as it is made and undone."""

    subject: str
    address: int
    old: bytes
    new: bytes
    moves_in: dict[int, int]
    moves_out: dict[int, int]


class PatchSet(NamedTuple):
    """Its writes are in an order in which each leaves code that runs."""

    controls: dict[ProbeKey, Control]
    writes: list[Write]
    exits: frozenset[int]  # where its trampolines lead back to
    agent: int  # the address of the copy that it calls
    enter: int  # and of its markpatch_enter
    hooks: dict[str, int]  # and of its functions in lookups.c; an agent that cannot be unwound has none


class Listeners(NamedTuple):
    """Who wants a probe's hits."""

    traces: int = 0  # a bit for each
    is_enabled: bool = False
    function: int | None = None  # what `enable` has it call, in place of printing
    is_lookup: bool = False  # it is hooked for the sake of unwinders

    def __bool__(self) -> bool:
        return bool(self.traces or self.is_enabled or self.is_lookup)


def owner_of(module: Module) -> list[Any]:
    """What a room's records name their module by. Its first bytes have its build ID."""
    first = module.loads[0]
    return [*module.version.file, module.bias, zlib.crc32(module.read(first.address, min(first.file_size, 1024)))]


def rooms_of(module: Module, rooms: Iterable[ProcessRegion]) -> list[ProcessRegion]:
    """Those that serve it."""
    near = [room for room in rooms if room.records and "module" in room.records[0]]
    owner = owner_of(module) if near else None
    return [room for room in near if room.records[0]["module"] == owner]


def record_of(module: Module, patch_set: PatchSet) -> Record:
    """The form in which a room keeps it."""
    return {
        "module": owner_of(module),
        "agent": patch_set.agent,
        "enter": patch_set.enter,
        "hooks": patch_set.hooks,
        "probes": [[*key.stored(), control.address, control.semaphores] for key, control in patch_set.controls.items()],
        "writes": [
            [it.subject, it.address, it.old.hex(), it.new.hex(), [*it.moves_in.items()], [*it.moves_out.items()]]
            for it in patch_set.writes
        ],
        "exits": sorted(patch_set.exits),
    }


def _patch_set_in(record: Record) -> PatchSet:
    controls = {
        ProbeKey.from_stored(key): Control(address, tuple(Semaphore(*pair) for pair in semaphores))
        for *key, address, semaphores in record["probes"]
    }
    writes = [
        Write(subject, address, bytes.fromhex(old), bytes.fromhex(new), dict(moves_in), dict(moves_out))
        for subject, address, old, new, moves_in, moves_out in record["writes"]
    ]
    return PatchSet(
        controls, writes, frozenset(record["exits"]), record["agent"], record["enter"], record.get("hooks", {})
    )


class PatchSets:
    """All that one module has, and what of that is in place."""

    def __init__(self, module: Module, rooms: Iterable[ProcessRegion]) -> None:
        self._module = module
        try:
            self.all = [_patch_set_in(record) for room in rooms_of(module, rooms) for record in room.records]
        except (KeyError, TypeError, ValueError):
            raise RefusedError(f"{module.path}: markpatch's own records of it in the process are damaged") from None
        self.controls = {key: control for patch_set in self.all for key, control in patch_set.controls.items()}
        present = (write for patch_set in self.all for write in reversed(patch_set.writes) if self.has(write))
        self.to_undo = list({write.address: write for write in present}.values())

    @functools.cached_property
    def overwritten(self) -> dict[int, int]:
        """By address, each byte that undoing would put back."""
        return {at: byte for write in self.to_undo for at, byte in enumerate(write.old, write.address)}

    def has(self, write: Write) -> bool:
        """Whether it is in the module's memory."""
        return self._module.read(write.address, len(write.new)) == write.new

    def listeners(self) -> dict[ProbeKey, Listeners]:
        """With no write in place there are none, whatever the rooms say: the library may have been opened anew."""
        if not self.to_undo:
            return {}
        found, pointer_size = {}, self._module.pointer_size
        for key, control in self.controls.items():
            data = self._module.read(control.address, records.marker_field("attached", pointer_size))
            traces, wish = (data[records.marker_field(name, pointer_size)] for name in ("traces", "wish"))
            distance = int.from_bytes(data[:pointer_size], "little", signed=True)
            is_lookup = key in lookups.HOOKS and any(data[records.marker_field("hook", pointer_size) :][:pointer_size])
            function = control.address + distance if distance else None
            found[key] = Listeners(traces, wish == records.WISH_ON, function, is_lookup)
        return {key: listeners for key, listeners in found.items() if listeners}
