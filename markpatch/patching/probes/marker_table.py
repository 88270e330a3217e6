"""Patches USDT probes into a linked file, switched on, with a marker table that makes them ordinary markers."""

import array
import ctypes
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from markpatch.arch.code import STUBS
from markpatch.c_literals import spelling_of
from markpatch.elf.file import ElfFile
from markpatch.layouts import abi
from markpatch.model import Marker
from markpatch.patching.instructions import CodeMap
from markpatch.patching.payloads.probes import ProbePlan, plan_probes
from markpatch.patching.probes.dispatcher import add_dispatcher
from markpatch.patching.probes.marker_structs import marker_size, write_markers
from markpatch.patching.probes.stubs import PlacedStub, apply_probes
from markpatch.patching.steps import MoveNote, SetBytes, Step
from markpatch.patching.target import Patch, ProbePatch, ScratchRegion
from markpatch.probes.keys import ProbeKey
from markpatch.probes.print_guard import PRINT_GUARD
from markpatch.probes.probe import Probe, UnpatchableError, refusal_of
from markpatch.probes.sources import ProbeSources
from markpatch.probes.usdt import Declaration
from markpatch.templates import set_column, wrapped_words

# Offsets in the added data: the `phase` and `state_cache` of the dispatcher's struct file, and the first marker.
_PHASE, _DISPATCHER_STATE, _MARKERS = 0, 16, 32
_SEMAPHORE_SIZE = 2
_MANY_PROBES = 5000
_RECORD = abi.MarkpatchRecordStruct


class _NewTable:
    """Some struct markpatch_record, whose address is not known yet."""

    def __init__(self) -> None:
        self._records = bytearray()
        self._addresses = array.array("q")  # for each record, what its four distances are to lead to

    def add(self, head: bytes, marker: int, code: int, target: int, detail: int) -> None:
        """Add a record. `head` is from `_head`."""
        self._records += head
        self._addresses.extend((marker, code, target, detail))

    def contents(self, start: int) -> bytes:
        """Return the table's bytes for an address."""
        records, size, fields = self._records, ctypes.sizeof(_RECORD), ("marker", "code", "target", "detail")
        for index, name in enumerate(fields):
            offset = getattr(_RECORD, name).offset
            places = range(start + offset, start + offset + len(records), size)
            distances = map(operator.sub, self._addresses[index :: len(fields)], places)
            set_column(records, size, offset, wrapped_words(distances))
        return bytes(records)


@functools.cache
def _head(kind: int, flags: int, width: int) -> bytes:
    """Return a struct markpatch_record without its distances."""
    return bytes(_RECORD(kind=kind, flags=flags, width=width))


def add_probes(
    elf: ElfFile,
    markers: Sequence[Marker],
    declarations: Sequence[Declaration],
    function: int | None,
    reserve: Callable[[int], ScratchRegion],
) -> ProbePatch:
    """Return the patch that switches on as many of some USDT probes as can be patched.

    `markers` are all that the file has. The probes call `function`, or print if that is None. `reserve` adds a segment
    with so many writable bytes, and is not called if every probe is refused.
    """
    planned, refusals = _plan(elf, markers, declarations)
    if not planned.probes:
        return ProbePatch(Patch(elf, []), refusals, [])
    notices = list(dict.fromkeys(notice for probe in planned.probes.values() for notice in probe.notices))
    sizes = [_data_size(probe, elf.pointer_size) for probe in planned.probes.values()]
    data_size = _MARKERS + sum(sizes)
    region = reserve(data_size + -data_size % 16)
    enter = add_dispatcher(elf, region, region.data_address + _PHASE, region.data_address + _DISPATCHER_STATE)
    addresses, table = _write_markers(planned, sizes, region, function)
    applied = apply_probes(planned, region, enter, addresses, is_running=False)
    _add_site_records(table, region, applied.stubs(), addresses)
    _write_table(region, table)
    steps = [*applied.plan.steps, *_raise_semaphores(elf, planned.probes.values())]
    steps += _move_notes(markers, applied.stubs())
    names = [key.name for key in planned.probes]
    return ProbePatch(Patch(elf, steps, names, shown=applied.plan.plain_code), refusals, notices)


def _plan(
    elf: ElfFile, markers: Sequence[Marker], declarations: Sequence[Declaration]
) -> tuple[ProbePlan, dict[str, str]]:
    """Return the plan for some probes, and by name the message for each that is refused."""
    code_map = CodeMap(elf, markers)
    probes, reasons = _describe(ProbeSources(code_map.analysis, markers), declarations)
    planned = plan_probes(code_map, probes)
    if len(probes) > _MANY_PROBES:  # Their patches can use the memory.
        code_map.forget()
        code_map.program.release_index()
    reasons |= {key.name: why for key, why in planned.refusals.items()}
    return planned, {name: refusal_of(elf.path, name, why) for name, why in reasons.items()}


def add_print_guard(elf: ElfFile, markers: Sequence[Marker], reserve: Callable[[int], ScratchRegion]) -> Patch:
    """Return the patch that gives a file the print guard, which is always on. Raises UnpatchableError."""
    code_map = CodeMap(elf, markers)
    planned = plan_probes(code_map, {PRINT_GUARD: ProbeSources(code_map.analysis, markers).print_guard()})
    if planned.refusals:
        raise UnpatchableError(planned.refusals[PRINT_GUARD])
    size = _MARKERS + marker_size(elf.pointer_size)
    region = reserve(size + -size % 16)
    enter = add_dispatcher(elf, region, region.data_address + _PHASE, region.data_address + _DISPATCHER_STATE)
    addresses, _ = _write_markers(planned, [_data_size(planned.probes[PRINT_GUARD], elf.pointer_size)], region, None)
    return Patch(elf, apply_probes(planned, region, enter, addresses, is_running=False).plan.steps)


def _describe(
    sources: ProbeSources, declarations: Sequence[Declaration]
) -> tuple[dict[ProbeKey, Probe], dict[str, str]]:
    """Return the probes that are worth planning, and by name the reason for each of the others."""
    probes, reasons = {}, {}
    taken: set[int] = set()  # a site's note can move to only one stub, so the first probe at an address keeps it
    for declaration in declarations:
        try:
            probe = sources.declared(declaration)
        except UnpatchableError as why:
            reasons[declaration.name] = str(why)
            continue
        addresses = {point.address for point in probe.points}
        if shared := addresses & taken:
            reasons[probe.name] = f"it shares the site at {min(shared):#x} with another probe"
        else:
            taken |= addresses
            probes[ProbeKey(probe.kind, probe.name, declaration.format)] = probe
    return probes, reasons


def _data_size(probe: Probe, pointer_size: int) -> int:
    """Return the size of a probe's marker, and of a byte for each semaphore that says whether we have raised it."""
    size = marker_size(pointer_size) + len(probe.semaphores)
    return size + -size % 8


def _write_markers(
    planned: ProbePlan, sizes: Sequence[int], region: ScratchRegion, function: int | None
) -> tuple[dict[ProbeKey, int], _NewTable]:
    """Write each probe's data, of some sizes. Returns the markers' addresses, and a table that has the semaphores."""
    pointer_size, probes = planned.plan.code_map.elf.pointer_size, planned.probes.values()
    names = [probe.name for probe in probes]
    start, wish = region.data_address + _MARKERS, abi.MARKPATCH_WISH_AS_SITES
    markers = write_markers(region, pointer_size, start, names, sizes, wish=wish, function=function)
    addresses, table = dict(zip(planned.probes, markers, strict=True)), _NewTable()
    for probe, marker in zip(probes, markers, strict=True):
        for index, semaphore in enumerate(probe.semaphores):
            flag = marker + marker_size(pointer_size) + index
            region.write_data(flag, b"\1")
            table.add(_head(abi.MARKPATCH_SEMAPHORE, 0, _SEMAPHORE_SIZE), marker, semaphore, flag, semaphore)
    return addresses, table


def _add_site_records(
    table: _NewTable, region: ScratchRegion, stubs: Iterable[PlacedStub], markers: dict[ProbeKey, int]
) -> None:
    """Add the records that make each stub a marker's site, and the formats that those refer to."""

    @functools.cache
    def literal(text: str) -> int:
        return region.add_code(spelling_of(text.encode(errors="surrogateescape")) + b"\0", 1)

    flags = abi.MARKPATCH_HAS_USDT | abi.MARKPATCH_WAS_USDT | abi.MARKPATCH_CAREFUL_PRINT
    for stub in stubs:
        point, marker, width = stub.point, markers[stub.key], STUBS[stub.point.isa].switch_width
        switch, call_path = stub.start + stub.template.switch, stub.start + stub.template.call_path
        table.add(_head(abi.MARKPATCH_NOP, flags, width), marker, switch, call_path, point.address)
        table.add(_head(abi.MARKPATCH_USE, 0, 0), marker, call_path, literal(point.format), literal(""))


def _write_table(region: ScratchRegion, table: _NewTable) -> None:
    """Add the marker table, and the note that leads to it."""
    start = region.add_code(table.contents(region.next_address(4)), 4)
    places = {"records": start, "records_end": region.next_address(1), "phase": region.data_address + _PHASE}

    def note(address: int) -> bytes:
        distances = _distances(abi.MarkpatchModuleStruct, address, places)
        return bytes(abi.MarkpatchModuleStruct(format=abi.MARKPATCH_FORMAT, **distances))

    region.add_note(abi.MARKPATCH_NOTE_MODULE, note)


def _distances(layout: type[ctypes.Structure], start: int, addresses: dict[str, int]) -> dict[str, int]:
    """Turn addresses into distances from the fields that are to hold them, for a structure that lies at `start`."""
    return {name: address - (start + getattr(layout, name).offset) for name, address in addresses.items()}


def _raise_semaphores(elf: ElfFile, probes: Iterable[Probe]) -> Iterator[Step]:
    """Yield the steps that raise each semaphore by the number of probes that use it."""
    users: dict[int, list[str]] = defaultdict(list)
    for probe in probes:
        for semaphore in probe.semaphores:
            users[semaphore].append(probe.name)
    for address, names in users.items():
        old = elf.read(address, _SEMAPHORE_SIZE)
        before = int.from_bytes(old, "little")
        after = (before + len(names)) & 0xFFFF
        new = after.to_bytes(_SEMAPHORE_SIZE, "little")
        yield SetBytes(f"{names[0]}: semaphore", address, old, new, str(before), str(after))


def _move_notes(markers: Sequence[Marker], stubs: Iterable[PlacedStub]) -> Iterator[Step]:
    """Yield the steps that point each patched probe's note at its stub, which starts with a nop for other tracers."""
    starts = {(placed.key.name, placed.point.address): placed.start for placed in stubs}
    for marker in markers:
        for site in marker.sites:
            if marker.is_unpatched_probe and (marker.name, site.address) in starts:
                yield MoveNote(f"{marker.name}: note", site, starts[marker.name, site.address])
