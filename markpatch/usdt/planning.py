"""Decides which probes can be patched, and where."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PF_W, Machine
from markpatch.errors import RefusedError
from markpatch.flow.knowledge import Knowledge
from markpatch.flow.program import Program
from markpatch.model import Marker, Operand, Site
from markpatch.printf import conversions
from markpatch.progress import tracked
from markpatch.rewrite.detours import Detours, NoRoomError, Window, fixed_sites
from markpatch.usdt.aarch64 import AArch64Probes
from markpatch.usdt.formats import Fitted, UnpatchableError, default_formats, fit_format
from markpatch.usdt.machine import ProbeMachine
from markpatch.usdt.naming import UnknownOperandError
from markpatch.usdt.operands import NULL, Resolved, Resolver
from markpatch.usdt.x86 import X86Probes

_MACHINES: dict[Machine, ProbeMachine] = {Machine.X86_64: X86Probes(), Machine.AARCH64: AArch64Probes()}
_MOST_OPERANDS = 12
_SCALABLE = re.compile(r"\b[zp]\d+\b")


class PlannedSite(NamedTuple):
    site: Site
    format: Fitted
    operands: list[Resolved]
    unknown: list[str]  # a notice for each operand that the format wants, and that cannot be read


class ProbePlan:
    """A marker is planned at all its sites, or is in `refusals`."""

    def __init__(
        self, elf: ElfFile, everything: Sequence[Marker], chosen: Sequence[Marker], formats: Mapping[str, str]
    ) -> None:
        """`formats` are by marker name. A marker that has none prints numbers."""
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
        knowledge = Knowledge(self._program, everything)
        self._resolver = Resolver(knowledge, self.machine)
        self.detours = Detours(knowledge, self._fixed)
        for marker in chosen:
            try:
                self.markers[marker.name] = self._describe(marker, formats.get(marker.name))
            except UnpatchableError as why:
                self._refuse(marker.name, str(why))
        while not self._place():
            pass

    @property
    def notices(self) -> list[str]:
        """The refusals, and each operand that will print as unknown, once."""
        unknown = (notice for sites in self.markers.values() for planned in sites for notice in planned.unknown)
        return [*self.refusals.values(), *dict.fromkeys(unknown)]

    def _refuse(self, name: str, why: str) -> None:
        self.markers.pop(name, None)
        self.refusals[name] = f"{self._elf.path}: cannot switch '{name}': {why}"

    def _describe(self, marker: Marker, format: str | None) -> list[PlannedSite]:
        operands = [site.usdt.operands if site.usdt else () for site in marker.sites]
        formats = default_formats(operands) if format is None else [format] * len(operands)
        return [self._describe_site(marker.name, *parts) for parts in zip(marker.sites, operands, formats, strict=True)]

    def _describe_site(self, name: str, site: Site, operands: Sequence[Operand], format: str) -> PlannedSite:
        try:
            self._check(site)
        except UnpatchableError as why:
            raise UnpatchableError(f"at {site.address:#x}, {why}") from None
        resolved, unknown = [], {}
        for index, operand in enumerate(operands):
            try:
                resolved.append(self._resolver.resolve(operand, site.address))
            except UnknownOperandError as why:
                resolved.append(NULL)
                unknown[index] = (
                    f"{self._elf.path}: operand {index + 1} of '{name}', {operand.text}, prints as ?: {why}"
                )
        fitted = fit_format(format, operands, unknown.keys())
        wanted = {argument.number for conversion in conversions(format) for argument in conversion.arguments}
        return PlannedSite(site, fitted, resolved, [notice for index, notice in unknown.items() if index in wanted])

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
        moved: set[int] = set()
        for address in tracked(sorted(owners), "finding room"):
            try:
                if address not in moved:
                    windows = self.detours.plan_redirecting(address)
                    moved.update(instruction.address for window in windows for instruction in window.instructions)
                    self.windows += windows
            except NoRoomError as why:
                self._refuse(owners[address], f"there is no room for a jump at {address:#x}: {why}")
                complete = False
        return complete
