"""Probes as payloads: at each point of a probe, a jump to the stub that calls the probe dispatcher."""

import functools
from collections.abc import Mapping

from markpatch.classes import NamedTuple
from markpatch.patching.insertions import (
    Group,
    Insertion,
    Leeway,
    OutlinedPayloads,
    PatchPoint,
    PlacedPayload,
    Timing,
    Turn,
)
from markpatch.patching.instructions import CodeMap
from markpatch.patching.planner import Plan, plan_what_fits
from markpatch.patching.site_finder import RunningCode
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import Probe, ProbeKind, ProbePoint

# The order of the stubs at one instruction: a traced function's runs before a tail target's, and an exit's last of all.
_ENTRY_RANK, _OTHER_RANK, _EXIT_RANK = 0, 2, 3


class StubJump(PlacedPayload):
    """The jump to the stub of one probe point, which is the payload's body. The stub jumps back to just after it."""

    reads_stack = True
    fits_in_it_block = False

    def __init__(self, key: ProbeKey, probe: Probe, point: ProbePoint, code_map: CodeMap) -> None:
        self.key, self.point, self.address, self._probe, self._code_map = key, point, point.address, probe, code_map
        if boundary := point.boundary:
            self.rank = (_ENTRY_RANK if boundary.is_entry else _EXIT_RANK) + key.kind.is_tail_target
        else:
            self.rank = _OTHER_RANK

    @functools.cached_property
    def reads_link(self) -> bool:  # type: ignore[override]
        return self.point.reads_link_register

    @property
    def subject(self) -> str:
        return f"{self.key.name}: site"

    def insertion(self) -> Insertion:
        place = _patch_point(self.key, self.point, self._code_map)
        return Insertion(place, self, _group_of(self.key, self._probe), self.subject, self.rank)


class ProbePlan(NamedTuple):
    """A plan for some probes of one image. Each probe is either in `probes` or in `refusals`."""

    plan: Plan
    probes: dict[ProbeKey, Probe]
    jumps: list[StubJump]  # one for each point of those probes, in their order
    refusals: dict[ProbeKey, str]  # the reason for each probe that is left out


def plan_probes(code_map: CodeMap, probes: Mapping[ProbeKey, Probe], running: RunningCode | None = None) -> ProbePlan:
    """Plan as many of some probes as can be patched. A function's entry and return are kept or left out together."""
    jumps: list[StubJump] = []
    insertions: list[Insertion] = []
    outlined: dict[int, OutlinedPayloads] = {}  # by the entry of the function
    irregular = {key.place for key, probe in probes.items() if probe.outline is None}
    at_nops: list[StubJump] = []
    for key, probe in probes.items():
        own = [StubJump(key, probe, point, code_map) for point in probe.points]
        jumps += own
        if (outline := probe.outline) and key.place not in irregular:
            turn = Turn.OPTIONAL_FUNCTIONS if _is_optional(key, probe) else Turn.FUNCTIONS
            if (function := outlined.get(outline.entry)) is None:
                outlined[outline.entry] = OutlinedPayloads(outline, [*own], turn)
            else:
                function.payloads += own
                function.turn = min(function.turn, turn)
        elif running is None and key.kind is ProbeKind.USDT:
            at_nops += own
        else:
            insertions += [jump.insertion() for jump in own]
    outlined_nops, others = _outline_nops(code_map, at_nops)
    plan = plan_what_fits(code_map, insertions + others, running, [*outlined_nops, *outlined.values()])
    if not plan.refusals:
        return ProbePlan(plan, dict(probes), jumps, {})
    refusals = {
        key: f"the patch site is too small at {refusal.insertion.point.address:#x}: {refusal.reason}"
        for key, probe in probes.items()
        if (refusal := plan.refusals.get(_group_of(key, probe)))
    }
    kept = {key: probe for key, probe in probes.items() if key not in refusals}
    return ProbePlan(plan, kept, [jump for jump in jumps if jump.key in kept], refusals)


def _outline_nops(code_map: CodeMap, jumps: list[StubJump]) -> tuple[list[OutlinedPayloads], list[Insertion]]:
    """Sort the jumps for a file's USDT probes by their functions. Returns insertions for those without an outline."""
    if not jumps:
        return [], []
    outlines = code_map.outlines.around(code_map.usdt_nops.intersection(jump.address for jump in jumps))
    outlined: dict[int, OutlinedPayloads] = {}
    insertions = []
    for jump in jumps:
        if (outline := outlines.get(jump.address)) is None:
            insertions.append(jump.insertion())
        elif outline.entry in outlined:
            outlined[outline.entry].payloads.append(jump)
        else:
            outlined[outline.entry] = OutlinedPayloads(outline, [jump], Turn.SINGLE_POINTS)
    return list(outlined.values()), insertions


def _is_optional(key: ProbeKey, probe: Probe) -> bool:
    return key.kind.is_tail_target and not probe.is_essential


def _group_of(key: ProbeKey, probe: Probe) -> Group:
    """Return the group with which a probe is accepted or refused. A function's entry and return share one."""
    if key.place is not None and key.kind is not ProbeKind.SOURCE_LINE:
        return Group(key.place, True, _is_optional(key, probe))
    return Group(key, is_function=any(point.boundary for point in probe.points))


def _patch_point(key: ProbeKey, point: ProbePoint, code_map: CodeMap) -> PatchPoint:
    """Say where a probe point's stub must run, and how far from its instruction that may be."""
    if boundary := point.boundary:
        if boundary.is_entry:
            return PatchPoint(point.address, Timing.BEFORE, point.isa, Leeway.NONE, boundary.loops)
        return PatchPoint(point.address, Timing.IF_TAKEN if boundary.if_taken else Timing.JUST_BEFORE, point.isa)
    if point.address in code_map.usdt_nops:
        leeway = Leeway.USDT_NOP
    elif key.kind is ProbeKind.SOURCE_LINE:
        leeway = Leeway.NONE
    else:  # a lifecycle hook, which has fields only at a system call
        leeway = Leeway.SYSTEM_CALL if point.fields else Leeway.FUNCTION_START
    return PatchPoint(point.address, Timing.BEFORE, point.isa, leeway)
