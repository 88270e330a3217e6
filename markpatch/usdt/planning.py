"""Decides which probes can be patched, and where."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PF_W, Machine
from markpatch.errors import RefusedError
from markpatch.flow.knowledge import Knowledge
from markpatch.flow.program import Program
from markpatch.model import Marker, Site
from markpatch.progress import tracked
from markpatch.rewrite.detours import Detours, NoRoomError, Window, fixed_sites
from markpatch.usdt.aarch64 import AArch64Probes
from markpatch.usdt.formats import UnpatchableError, default_formats, string_operands
from markpatch.usdt.machine import ProbeMachine
from markpatch.usdt.operands import Resolved, resolve
from markpatch.usdt.x86 import X86Probes

_MACHINES: dict[Machine, ProbeMachine] = {Machine.X86_64: X86Probes(), Machine.AARCH64: AArch64Probes()}
_MOST_OPERANDS = 12
_SCALABLE = re.compile(r"\b[zp]\d+\b")


class PlannedSite(NamedTuple):
    site: Site
    format: str
    operands: list[Resolved]
    strings: set[int]


class ProbePlan:
    """A marker is planned at all its sites, or is in `refusals`."""

    def __init__(
        self, elf: ElfFile, everything: Sequence[Marker], chosen: Sequence[Marker], format: str | None
    ) -> None:
        if elf.machine not in _MACHINES:
            raise RefusedError(
                f"{elf.path}: cannot switch '{chosen[0].name}': USDT probes can be switched on x86-64 and AArch64, "
                "not yet in 32-bit files; gdb, bpftrace and perf can attach to it"
            )
        self.machine = _MACHINES[elf.machine]
        self.markers: dict[str, list[PlannedSite]] = {}
        self.refusals: dict[str, str] = {}
        self.windows: list[Window] = []
        self._elf = elf
        self._fixed = fixed_sites(everything)
        self._program = Program(elf)
        self.detours = Detours(Knowledge(self._program, everything), self._fixed)
        for marker in chosen:
            try:
                self.markers[marker.name] = self._describe(marker, format)
            except UnpatchableError as why:
                self._refuse(marker.name, str(why))
        while not self._place():
            pass

    def _refuse(self, name: str, why: str) -> None:
        self.markers.pop(name, None)
        self.refusals[name] = f"{self._elf.path}: cannot switch '{name}': {why}"

    def _describe(self, marker: Marker, format: str | None) -> list[PlannedSite]:
        operands = [site.usdt.operands if site.usdt else () for site in marker.sites]
        resolved = []
        for site, own in zip(marker.sites, operands, strict=True):
            try:
                self._check(site)
                resolved.append([resolve(self._elf, self.machine, operand) for operand in own])
            except UnpatchableError as why:
                raise UnpatchableError(f"at {site.address:#x}, {why}") from None
        formats = default_formats(operands) if format is None else [format] * len(operands)
        strings = map(string_operands, formats, operands)
        return [PlannedSite(*parts) for parts in zip(marker.sites, formats, resolved, strings, strict=True)]

    def _check(self, site: Site) -> None:
        assert site.usdt is not None
        if site.damage:
            raise UnpatchableError(site.damage)
        if len(site.usdt.operands) > _MOST_OPERANDS:
            raise UnpatchableError(f"it has more than {_MOST_OPERANDS} operands")
        if site.usdt.semaphore and not self._elf.holds(site.usdt.semaphore, 2, PF_W):
            raise UnpatchableError("its semaphore is not in the file's writable data")
        routine = self._program.routine_at(site.address) if self._elf.machine == Machine.AARCH64 else None
        for span in routine.ranges if routine else ():
            if any(i and _SCALABLE.search(i.operands) for i in self._program.sweep("aarch64", *span).values()):
                raise UnpatchableError("its function uses SVE registers, which the added code does not save")

    def _place(self) -> bool:
        """Choose the instructions to move. A refusal fixes its marker's other sites, so the rest start again."""
        owners = {planned.site.address: name for name, sites in self.markers.items() for planned in sites}
        if len(owners) != sum(map(len, self.markers.values())):
            address = next(
                p.site.address for name, sites in self.markers.items() for p in sites if owners[p.site.address] != name
            )
            self._refuse(owners[address], f"it shares the site at {address:#x} with another probe")
            return False
        self.detours.start(owners, self._fixed - owners.keys())
        self.windows, complete = [], True
        for address in tracked(sorted(owners), "finding room"):
            try:
                if not any(window.start <= address < window.end for window in self.windows[-1:]):
                    self.windows.append(self.detours.plan(address))
            except NoRoomError as why:
                self._refuse(owners[address], f"there is no room for a jump at {address:#x}: {why}")
                complete = False
        return complete
