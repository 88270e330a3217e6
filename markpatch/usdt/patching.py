"""Writes a plan's probes into an extension, switched on, with a table that makes them ordinary markers."""

import functools
import struct
from collections.abc import Iterator

from markpatch.arch.moving import MOVERS
from markpatch.elf.file import ElfFile
from markpatch.model import Edit, IsaName
from markpatch.rewrite.extension import Extension
from markpatch.rewrite.trampolines import Insertion, Trampolines
from markpatch.sites import records
from markpatch.sites.spelling import spelling_of
from markpatch.usdt.operands import pack_operand
from markpatch.usdt.planning import PlannedSite, ProbePlan
from markpatch.usdt.support import Support

PHASE, STATE_CACHE, _MARKERS = 0, 8, 16  # in the added data
_SITE = struct.Struct("<iiII")
_CONTROL = struct.Struct("<q24xiB3x")  # a struct markpatch_marker: call, name, wish


def _semaphores(sites: list[PlannedSite]) -> list[int]:
    return sorted(
        {planned.site.usdt.semaphore for planned in sites if planned.site.usdt and planned.site.usdt.semaphore}
    )


def _marker_size(sites: list[PlannedSite]) -> int:
    """A struct markpatch_marker, and a byte for each semaphore that says whether we have raised it."""
    return _CONTROL.size + len(_semaphores(sites)) + 7 & ~7


def data_size(plan: ProbePlan) -> int:
    return _MARKERS + sum(map(_marker_size, plan.markers.values())) + 15 & ~15


class ProbePatcher:
    def __init__(self, elf: ElfFile, plan: ProbePlan, extension: Extension, support: Support) -> None:
        self._elf, self._plan, self._extension, self._support = elf, plan, extension, support
        self._records: list[tuple[int, int, int, int, int, int, int]] = []
        self._stubs: dict[int, int] = {}  # by site
        self.shown: list[Edit] = []
        self._resumes: dict[int, int] = {}
        self._constant = functools.cache(lambda data: extension.add_code(data + b"\0", 1))

    def edits(self, probe: int | None) -> list[Edit]:
        plan, extension = self._plan, self._extension
        size = len(plan.machine.stub(0, 0, 0, 0, 0, False).code)
        owners = {planned.site.address: name for name, sites in plan.markers.items() for planned in sites}
        self._stubs = {address: extension.add_code(bytes(size), 16) for address in owners}
        insertions = {address: Insertion(functools.partial(self._to_stub, address)) for address in owners}
        edits: list[Edit] = []
        trampolines = Trampolines(plan.detours, extension, insertions)
        for window in plan.windows:
            names = [owners[moved.address] for moved in window.instructions if moved.address in owners]
            trampolines.add(window, f"{names[0]}: site" if names else "branch to moved code")
        for window in plan.windows:
            edits += trampolines.edits(window)
        edits += trampolines.redirect()
        self.shown = list(trampolines.shown())
        control = extension.data_address + _MARKERS
        raised: dict[int, list[str]] = {}
        for name, sites in plan.markers.items():
            self._write_control(control, name, sites, probe)
            edits += [self._add_site(control, name, planned) for planned in sites]
            for index, semaphore in enumerate(_semaphores(sites)):
                self._records.append(
                    (records.SEMAPHORE, 0, 2, control, semaphore, control + _CONTROL.size + index, semaphore)
                )
                raised.setdefault(semaphore, []).append(name)
            control += _marker_size(sites)
        self._add_table()
        return [*edits, *self._raise(raised)]

    def _to_stub(self, site: int, isa: IsaName, at: int) -> bytes:
        jump = MOVERS[isa].jump(at, self._stubs[site])
        self._resumes[site] = at + len(jump)
        return jump

    def _write_control(self, control: int, name: str, sites: list[PlannedSite], probe: int | None) -> None:
        """No relocation covers it, so its probe is an offset from itself, and 0 is none."""
        to_name = self._constant(name.encode()) - control - records.marker_field("name", 8)
        data = _CONTROL.pack(0 if probe is None else probe - control, to_name, records.WISH_AS_SITES)
        self._extension.write_data(control, data + b"\1" * len(_semaphores(sites)))

    def _add_site(self, control: int, name: str, planned: PlannedSite) -> Edit:
        """Returns the edit that moves its note."""
        extension, machine, site = self._extension, self._plan.machine, planned.site
        text = planned.format.text.encode(errors="surrogateescape")
        format_at, spelled, no_file = map(self._constant, (text, spelling_of(text), b'""'))
        at = extension.next_address(8)
        description = _SITE.pack(control - at, format_at - at - 4, len(planned.operands), machine.stack_pointer)
        for operand, use in zip(planned.operands, planned.format.uses, strict=True):
            description += pack_operand(operand, use, at + len(description))
        extension.add_code(description, 8)
        start = self._stubs[site.address]
        resume, is_pic = self._resumes[site.address], self._elf.is_position_independent
        stub = machine.stub(start, site.address, at, self._support.enter, resume, is_pic)
        extension.rewrite_code(start, stub.code)
        extension.add_frame(start, start + len(stub.code), stub.frame.rules, stub.frame.return_column)
        extension.add_symbol(f"markpatch_probe_{name.replace(':', '_')}", start, len(stub.code))
        flags = records.HAS_USDT | records.WAS_USDT
        self._records.append((records.NOP, flags, machine.gate_width, control, stub.gate, stub.call_path, site.address))
        self._records.append((records.USE, 0, 0, control, stub.call_path, spelled, no_file))
        assert site.usdt is not None
        old = self._elf.bytes_at(site.usdt.note_offset, 8)
        new = ((int.from_bytes(old, "little") + start - site.address) % (1 << 64)).to_bytes(8, "little")
        return Edit(f"{name}: note", None, site.usdt.note_offset, old, new, f"{site.address:#x}", f"{start:#x}")

    def _add_table(self) -> None:
        start, table = self._extension.next_address(4), bytearray()
        for kind, flags, width, *places in self._records:
            fields = (place - (start + len(table) + 8 + 4 * index) for index, place in enumerate(places))
            table += records.RECORD.pack(kind, flags, width, 0, 0, *fields)
        self._extension.add_code(bytes(table), 4)
        end, phase = start + len(table), self._extension.data_address + PHASE
        self._extension.add_note(
            records.NOTE_MODULE,
            lambda at: records.MODULE.pack(records.FORMAT, start - at - 4, end - at - 8, phase - at - 12),
        )

    def _raise(self, raised: dict[int, list[str]]) -> Iterator[Edit]:
        for address, names in raised.items():
            old = self._elf.read(address, 2)
            before = int.from_bytes(old, "little")
            after = before + len(names) & 0xFFFF
            yield Edit(
                f"{names[0]}: semaphore",
                address,
                self._elf.offset_of(address),
                old,
                after.to_bytes(2, "little"),
                str(before),
                str(after),
            )
