"""Carries out steps in a process's memory: all of them, or none."""

import bisect
import contextlib
import functools
import itertools
import mmap
import operator
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from markpatch.classes import NamedTuple, dataclass
from markpatch.markers import records
from markpatch.markers.pointer_text import describe_pointer
from markpatch.model import Branch, Edit, Marker, Slots
from markpatch.patching.steps import MemoryEdit, SetBytes, SetPointer, Step, UnshownEdit, Write
from markpatch.targets.process import lifecycle_hooks
from markpatch.targets.process.modules import Module, Process
from markpatch.targets.process.procfs.maps import DeniedError
from markpatch.targets.process.ptrace.parked_frames import ParkedFrames, switches_contexts
from markpatch.targets.process.ptrace.positions import move_threads
from markpatch.targets.process.ptrace.tracee import Tracee
from markpatch.targets.process.scratch_regions import writable_region_spans
from markpatch.targets.process.unwinding import lookups

_NEAR = 4096  # expectations closer than this are checked with one read
_ADDRESS, _BYTES = operator.itemgetter(0), operator.itemgetter(1)  # of an expectation
_OWN_HOOKS = (
    lifecycle_hooks.LIBRARIES,
    lifecycle_hooks.EXEC,
    lifecycle_hooks.VFORK,
    *(key.name for key in lookups.HOOKS),
)


class Expectation(NamedTuple):
    """The bytes that some memory must still hold for planned steps to be right."""

    run_time_address: int
    data: bytes


def all_memory_edits(module: Module, steps: Iterable[Step]) -> list[MemoryEdit]:
    """Do as `memory_edits`, for steps that may include writes which nobody is shown."""
    edits: list[MemoryEdit] = []
    for step in steps:
        if isinstance(step, Write):
            edits.append(UnshownEdit(step.subject, module.bias + step.address, step.old, step.new))
        else:
            edits += memory_edits(module, [step])
    return edits


def memory_edits(module: Module, steps: Iterable[Step]) -> Iterator[Edit]:
    """Yield the writes that carry out some steps. The `offset` of each is a run-time address."""
    for step in steps:
        if isinstance(step, SetBytes):
            at = module.bias + step.address
            yield Edit(step.subject, step.address, at, step.old, step.new, step.before, step.after)
        elif isinstance(step, SetPointer):
            yield from _pointer_edits(module, step)


def _pointer_edits(module: Module, step: SetPointer) -> Iterator[Edit]:
    """Yield the writes that set a pointer. If it is not relocated yet, they set what it will be computed from."""
    old, seed = module.pointer(step.address), module.seed_of(step.address)
    address, value = step.address, module.run_time_value(step.value)
    if seed is not None and isinstance(step.value, int):
        address, value = seed, step.value
    # A probe pointer whose first value is another module's symbol stays as it is: its sites are off by now.
    if old == step.value or value is None:
        return
    before, after = (describe_pointer(module, pointer) for pointer in (old, step.value))
    old_bytes, new_bytes = module.read(address, module.pointer_size), value.to_bytes(module.pointer_size, "little")
    yield Edit(step.subject, step.address, module.bias + address, old_bytes, new_bytes, before, after)
    if seed is None:
        yield from _restored_addend(module, step)


def _restored_addend(module: Module, step: SetPointer) -> Iterator[Edit]:
    """Put back the addend of a pointer's relocation, if the pointer was switched before it was relocated."""
    relocation = module.file.relocations.at(step.address) if module.file and module.bias else None
    if module.file and relocation and relocation.addend is not None:
        seed = relocation.entry + 2 * module.pointer_size
        old, new = module.read(seed, module.pointer_size), module.file.read(seed, module.pointer_size)
        if old != new:
            yield Edit(f"{step.subject}'s relocation", seed, module.bias + seed, old, new, "switched", "as in the file")


def expectations(module: Module, marker: Marker) -> Iterator[Expectation]:
    """Yield all that the steps for a marker depend on, which a runtime may change before the process is stopped."""
    size = records.marker_field("attached", module.pointer_size) + 1
    spans = [(control, size) for control in marker.controls]
    spans += [(slot, module.pointer_size) for slot in marker.call_slots]
    for site in marker.sites:
        if isinstance(site.switch, Branch):
            spans.append((site.switch.address, len(site.switch.off)))
        elif isinstance(site.switch, Slots):
            spans.append((site.switch.jump_over, module.pointer_size))
    return (Expectation(module.bias + address, module.read(address, size)) for address, size in spans)


def runtime_hooks(module: Module, marker: Marker) -> Iterator[Expectation]:
    """Yield the pointers through which a runtime says that it has probes on a marker."""
    for control in marker.controls:
        address = control + records.marker_field("hook", module.pointer_size)
        yield Expectation(module.bias + address, module.read(address, module.pointer_size))


def _may_be_parked_in(process: Process, edits: Sequence[MemoryEdit], moves: Mapping[int, int]) -> bool:
    """Return whether all the process's memory has to be searched for signal frames that lead into these edits.

    Every trace hooks the first instructions of a few functions of the C library that are seldom called. Those alone
    are worth that search only in a process that is known to switch contexts.
    """
    if not moves:
        return False
    moving = (edit for edit in edits if not moves.keys().isdisjoint(range(edit.offset, edit.offset + len(edit.new))))
    has_own_hooks = False
    for edit in moving:
        if not edit.subject.startswith(_OWN_HOOKS):
            return True
        has_own_hooks = True
    return has_own_hooks and switches_contexts(process)


@dataclass(slots=True)
class _JoinedEdits:
    """Consecutive edits that one system call makes. If there are several, they lie in one page."""

    process: Process
    edits: list[MemoryEdit]
    address: int
    end: int

    @property
    def data(self) -> bytes:
        """The bytes to write. Those between the edits are read only now, as another tracer may set or clear traps."""
        if len(self.edits) == 1:
            return self.edits[0].new
        start, data = self.address, bytearray(self.process.read(self.address, self.end - self.address))
        if len(data) != self.end - start:
            raise OSError(0, "the memory has gone")
        for edit in self.edits:
            at, new = edit.offset - start, edit.new
            data[at : at + len(new)] = new
        return bytes(data)


def _batches(process: Process, edits: Iterable[MemoryEdit]) -> list[_JoinedEdits]:
    """Join the edits that follow each other in one page, where the bytes between them cannot change meanwhile.

    That holds while no thread runs, for read-only memory and for our own data. The kernel writes to the program's
    data even then. A page is written whole or not at all, so each batch leaves what its last edit would.
    """

    @functools.cache
    def own_data() -> list[range]:
        return writable_region_spans(process)

    @functools.cache
    def is_still(page: int) -> bool:
        mapping = process.mapping_at(page)
        return mapping is not None and (mapping.permissions[1::2] == "-p" or any(page in span for span in own_data()))

    batches: list[_JoinedEdits] = []
    open_page = None  # the page of the latest batch, if that can take more edits
    for edit in edits:
        start = edit.offset
        end, page = start + len(edit.new), start & -mmap.PAGESIZE
        is_in_one_page = end <= page + mmap.PAGESIZE
        if page == open_page and is_in_one_page and is_still(page):
            batch = batches[-1]
            batch.edits.append(edit)
            if start < batch.address:
                batch.address = start
            if end > batch.end:
                batch.end = end
        else:
            batches.append(_JoinedEdits(process, [edit], start, end))
            open_page = page if is_in_one_page else None
    return batches


def _alone(process: Process, edits: Iterable[MemoryEdit]) -> list[_JoinedEdits]:
    """Return a write for each edit."""
    return [_JoinedEdits(process, [edit], edit.offset, edit.offset + len(edit.new)) for edit in edits]


def _split_at_traps(
    process: Process, modules: Collection[Module], batches: list[_JoinedEdits], present: Sequence[tuple[int, bytes]]
) -> list[_JoinedEdits]:
    """Take apart each batch that spans code which someone else has changed. `present` is from `_present_bytes`.

    The kernel may clear a uprobe's trap even in a stopped process. If the batch wrote that back, nobody would serve it.
    """

    def spans_foreign_code(start: int, end: int) -> bool:
        mapping = process.mapping_at(start)
        if mapping is None or not mapping.inode or "x" not in mapping.permissions:
            return False
        module = next((module for module in modules if start in module.span), None)
        if module is None or module.file is None:
            return True
        memory, known = process.read(start, end - start), module.file.read_up_to(start - module.bias, end - start)
        if memory == known:
            return False
        with_ours = bytearray(known)
        for at, old in present[bisect.bisect_left(present, (start,)) : bisect.bisect_left(present, (end,))]:
            with_ours[at - start : at - start + len(old)] = old
        return not with_ours.startswith(memory)

    split = []
    for batch in batches:
        is_risky = len(batch.edits) > 1 and spans_foreign_code(batch.address, batch.end)
        split += _alone(process, batch.edits) if is_risky else [batch]
    return split


class _JoinedCheck(NamedTuple):
    """Expectations that are checked with one read."""

    start: int
    size: int
    offsets: list[int]  # from `start`
    expected: list[bytes]  # the bytes at each offset


def _neighbours(expectations: Sequence[tuple[int, bytes]]) -> list[_JoinedCheck]:
    """Group some addresses with their expected bytes, which must be in order."""
    addresses, contents = list(map(_ADDRESS, expectations)), list(map(_BYTES, expectations))
    gaps = map(operator.sub, addresses[1:], addresses)
    breaks = itertools.compress(itertools.count(1), map(_NEAR.__lt__, gaps))
    groups = []
    for first, last in itertools.pairwise([0, *breaks, len(addresses)] if addresses else []):
        start, expected = addresses[first], contents[first:last]
        offsets = list(map(operator.sub, addresses[first:last], itertools.repeat(start)))
        groups.append(_JoinedCheck(start, max(map(operator.add, offsets, map(len, expected))), offsets, expected))
    return groups


def _present_bytes(edits: Sequence[MemoryEdit]) -> list[tuple[int, bytes]]:
    """Return, by address, what some edits expect before any is made. A later edit may overlap an earlier one."""
    expected = sorted([(edit.offset, edit.old) for edit in edits], key=_ADDRESS)
    starts = list(map(_ADDRESS, expected))
    if all(map(operator.le, map(operator.add, starts, map(len, map(_BYTES, expected))), starts[1:])):
        return expected
    first = {at: byte for edit in reversed(edits) for at, byte in enumerate(edit.old, edit.offset)}
    return [(at, bytes([byte])) for at, byte in sorted(first.items())]


class Transaction:
    """Some edits to a process, prepared so that it is stopped only for the reads and writes themselves."""

    def __init__(
        self,
        process: Process,
        modules: Collection[Module],
        edits: Sequence[MemoryEdit],
        expected: Iterable[Expectation],
        moves: Mapping[int, int],
    ) -> None:
        """`modules` include those that the edits change.

        `moves` takes threads, and the signal frames that they may return through, out of the way of the edits.
        """
        self._parked = ParkedFrames(process, moves) if _may_be_parked_in(process, edits, moves) else None
        self._process, self._edits, self._moves = process, edits, moves
        present = _present_bytes(edits)
        self._groups = _neighbours(sorted([*present, *expected], key=_ADDRESS))
        self._batches = _split_at_traps(process, modules, _batches(process, edits), present)

    @property
    def displaced(self) -> Collection[int]:
        """The run-time addresses from which threads have to be moved."""
        return self._moves.keys()

    def look_ahead(self) -> None:
        """Do what can be done of the search for parked frames before the stop, which makes that shorter."""
        if self._parked:
            self._parked.look_ahead()

    def commit(self, stopped: Sequence[Tracee] = (), are_threads_clear: bool = False) -> bool:
        """Write all the edits, unless the memory is not as the plan took it to be.

        Each write is whole and leaves a state that runs correctly, so we may die between any two. With
        `are_threads_clear`, the caller has seen that no thread will go on at any of `displaced`.
        """
        if not all(map(self._holds, self._groups)):
            return False
        if not stopped:  # a running thread could see a batch half made
            self._batches = _alone(self._process, self._edits)
        if self._moves and not are_threads_clear:
            move_threads(self._process, stopped, self._moves)
        if self._parked:
            self._parked.move()
        self._write()
        return True

    def _write(self) -> None:
        """Make all the edits, or else undo those that were made and raise."""
        pending = deque(self._batches)
        try:
            self._process.write_all(pending)
        except (OSError, DeniedError):
            made = [edit for batch in self._batches[: len(self._batches) - len(pending)] for edit in batch.edits]
            for written in reversed(made):
                with contextlib.suppress(OSError, DeniedError):
                    self._process.write(written.offset, written.old)
            with self._process.writing(self._edits[min(len(made), len(self._edits) - 1)].subject):
                raise

    def _holds(self, group: _JoinedCheck) -> bool:
        """Return whether the memory is as some neighbouring expectations say, with one read."""
        memory = self._process.read(group.start, group.size)
        return all(map(memory.startswith, group.expected, group.offsets))
