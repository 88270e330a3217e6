"""Decides which probes can be patched, and where."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.code import STUBS
from markpatch.arch.neutral import Instruction
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PF_W
from markpatch.model import Marker, Memory, Register
from markpatch.patching.detours import Detours, Need, PatchSite, fixed_sites
from markpatch.patching.instructions import SiteTooSmallError
from markpatch.printf import conversions
from markpatch.probes.formats import Fitted, UnpatchableError, default_formats, fit_format
from markpatch.probes.operands import NULL, Resolved, Resolver
from markpatch.probes.probe import Probe, ProbePoint
from markpatch.probes.variables import UnknownOperandError
from markpatch.progress import tracked

MOST_OPERANDS = 12
_FORGETTING = 1000  # points after which the code around the earlier ones is dropped, so that memory stays small


class PlannedPoint(NamedTuple):
    """A point whose operands can be given to the agent."""

    point: ProbePoint
    format: Fitted
    operands: list[Resolved]
    unknown: list[str]  # a notice for each operand that the format wants, and that cannot be read


@dataclass
class ProbePlan:
    """Each probe is either in `probes`, with all its points, or in `refusals`."""

    elf: ElfFile
    detours: Detours
    probes: dict[str, list[PlannedPoint]] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    windows: list[PatchSite] = field(default_factory=list)

    @property
    def notices(self) -> list[str]:
        """Each operand that will print as unknown, once."""
        return unknown_operands(self.probes.values())

    @property
    def owners(self) -> dict[int, str]:
        """The name of the probe at each planned address."""
        return {planned.point.address: name for name, points in self.probes.items() for planned in points}

    def refuse(self, name: str, why: str) -> None:
        """Leave a probe out."""
        self.probes.pop(name, None)
        self.refusals[name] = refusal_of(self.elf.path, name, why)


def refusal_of(path: str, name: str, why: str) -> str:
    """The message for a probe that is left out."""
    return f"{path}: cannot switch '{name}': {why}"


def unknown_operands(probes: Iterable[Sequence[PlannedPoint]]) -> list[str]:
    """Their notices, each once."""
    return list(dict.fromkeys(notice for points in probes for planned in points for notice in planned.unknown))


def plan_probes(elf: ElfFile, markers: Sequence[Marker], probes: Sequence[Probe]) -> ProbePlan:
    """`markers` are all that the file has, as their sites must stay where they are."""
    fixed, analysis = fixed_sites(markers), ProgramAnalysis(Program(elf), markers)
    plan, resolver = ProbePlan(elf, Detours(analysis, fixed)), Resolver(analysis)
    for probe in probes:
        try:
            plan.probes[probe.name] = describe_probe(analysis.program, resolver, probe)
        except UnpatchableError as why:
            plan.refuse(probe.name, str(why))
    _refuse_shared_points(plan)
    while not _place(plan, fixed):
        pass
    return plan


def describe_probe(program: Program, resolver: Resolver, probe: Probe) -> list[PlannedPoint]:
    """Raises UnpatchableError."""
    formats = [probe.format or ""] * len(probe.points)
    if probe.format is None:
        formats = default_formats([point.operands for point in probe.points], program.elf.pointer_size)
    pairs = zip(probe.points, formats, strict=True)
    return [_describe(program, resolver, probe.name, point, point.format or format) for point, format in pairs]


def _describe(program: Program, resolver: Resolver, name: str, point: ProbePoint, format: str) -> PlannedPoint:
    if why := _obstacle(program, point):
        raise UnpatchableError(f"at {point.address:#x}, {why}")
    resolved, unknown = [], {}
    for index, operand in enumerate(point.operands):
        try:
            resolved.append(resolver.resolve(operand, point))
        except UnknownOperandError as why:
            resolved.append(NULL)
            unknown[index] = f"{program.elf.path}: operand {index + 1} of '{name}', {operand.text}, prints as ?: {why}"
    fitted = _fitted(format, tuple(point.operands), program.elf.pointer_size, frozenset(unknown))
    wanted = {argument.number for it in conversions(format) for argument in it.arguments} if unknown else set()
    return PlannedPoint(point, fitted, resolved, [notice for index, notice in unknown.items() if index in wanted])


_fitted = functools.lru_cache(maxsize=1024)(fit_format)


def _obstacle(program: Program, point: ProbePoint) -> str | None:
    if point.damage:
        return point.damage
    if len(point.operands) > MOST_OPERANDS:
        return f"it has more than {MOST_OPERANDS} operands"
    if point.semaphore and not program.elf.holds(point.semaphore, 2, PF_W):
        return "its semaphore is not in the file's writable data"
    stubs = STUBS[point.isa]
    return stubs.file_refusal(program.elf.contents_named) or stubs.function_refusal(_function_of(program, point))


def _function_of(program: Program, point: ProbePoint) -> Iterator[Instruction]:
    routine = program.function_containing(point.address)
    if routine is None:
        return
    for span in routine.ranges:
        yield from filter(None, program.sweep(point.isa, *span).values())


def _refuse_shared_points(plan: ProbePlan) -> None:
    """The first probe at an address keeps it."""
    taken: set[int] = set()
    for name, points in list(plan.probes.items()):
        addresses = {planned.point.address for planned in points}
        if shared := addresses & taken:
            plan.refuse(name, f"it shares the site at {min(shared):#x} with another probe")
        else:
            taken |= addresses


def need_of(point: ProbePoint) -> Need:
    """What the window at a point must allow for."""
    names: list[str | None] = []
    for operand in point.operands:
        if isinstance(operand.place, Register):
            names.append(operand.place.name)
        elif isinstance(operand.place, Memory):
            names += [operand.place.base, operand.place.index]
    link = STUBS[point.isa].link_register
    return Need(point.isa, reads_link=link is not None and link in names)


def _place(plan: ProbePlan, fixed: set[int]) -> bool:
    """Choose the instructions to move. A refusal fixes its probe's other points, so the rest must start again."""
    owners = plan.owners
    needs = {planned.point.address: need_of(planned.point) for points in plan.probes.values() for planned in points}
    plan.detours.start(needs, fixed - owners.keys())
    plan.windows, is_complete = [], True
    moved: dict[int, Instruction] = {}
    for count, address in enumerate(tracked(sorted(owners), "finding room"), 1):
        if count % _FORGETTING == 0:
            plan.detours.forget()
        try:
            if address not in moved:
                windows = plan.detours.plan_redirecting(address)
                moved |= {instruction.address: instruction for window in windows for instruction in window.instructions}
                plan.windows += windows
            if moved[address].condition_name and moved[address].block:
                raise SiteTooSmallError("it is in an IT block")
        except SiteTooSmallError as why:
            plan.refuse(owners[address], f"there is no room for a jump at {address:#x}: {why}")
            is_complete = False
    return is_complete
