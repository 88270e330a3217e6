"""Decides which probes can be patched, and where."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.neutral import Instruction
from markpatch.elf.file import ElfFile
from markpatch.model import Marker
from markpatch.patching.detours import Detours, Need, PatchSite, fixed_sites
from markpatch.patching.instructions import SiteTooSmallError
from markpatch.probes.probe import Probe, ProbePoint, UnpatchableError, refusal_of
from markpatch.probes.sources import ProbeSources
from markpatch.probes.usdt import Declaration
from markpatch.progress import tracked

_FORGETTING = 1000  # points after which the code around the earlier ones is dropped, so that memory stays small


@dataclass
class ProbePlan:
    """Each probe is either in `probes`, with all its points, or in `refusals`."""

    elf: ElfFile
    detours: Detours
    probes: dict[str, Probe] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    windows: list[PatchSite] = field(default_factory=list)

    @property
    def notices(self) -> list[str]:
        """Each operand that will print as unknown, once."""
        return list(dict.fromkeys(notice for probe in self.probes.values() for notice in probe.notices))

    @property
    def owners(self) -> dict[int, str]:
        """The name of the probe at each planned address."""
        return {point.address: name for name, probe in self.probes.items() for point in probe.points}

    def refuse(self, name: str, why: str) -> None:
        """Leave a probe out."""
        self.probes.pop(name, None)
        self.refusals[name] = refusal_of(self.elf.path, name, why)


def plan_probes(elf: ElfFile, markers: Sequence[Marker], probes: Sequence[Declaration]) -> ProbePlan:
    """`markers` are all that the file has, as their sites must stay where they are."""
    fixed, analysis = fixed_sites(markers), ProgramAnalysis(Program(elf), markers)
    plan, sources = ProbePlan(elf, Detours(analysis, fixed)), ProbeSources(analysis, markers)
    for probe in probes:
        try:
            plan.probes[probe.name] = sources.declared(probe)
        except UnpatchableError as why:
            plan.refuse(probe.name, str(why))
    _refuse_shared_points(plan)
    while not _place(plan, fixed):
        pass
    return plan


def _refuse_shared_points(plan: ProbePlan) -> None:
    """The first probe at an address keeps it."""
    taken: set[int] = set()
    for name, probe in list(plan.probes.items()):
        addresses = {point.address for point in probe.points}
        if shared := addresses & taken:
            plan.refuse(name, f"it shares the site at {min(shared):#x} with another probe")
        else:
            taken |= addresses


def need_of(point: ProbePoint) -> Need:
    """What the window at a point must allow for."""
    return Need(point.isa, reads_link=point.reads_link_register)


def _place(plan: ProbePlan, fixed: set[int]) -> bool:
    """Choose the instructions to move. A refusal fixes its probe's other points, so the rest must start again."""
    owners = plan.owners
    needs = {point.address: need_of(point) for probe in plan.probes.values() for point in probe.points}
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
