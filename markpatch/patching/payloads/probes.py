"""Probes as payloads: at each point of a probe, a jump to the stub that calls the probe dispatcher."""

from collections.abc import Mapping

from markpatch.classes import NamedTuple
from markpatch.patching.insertions import Group, Insertion, Leeway, PatchPoint, Payload, Timing
from markpatch.patching.instructions import CodeMap
from markpatch.patching.planner import Plan, plan_what_fits
from markpatch.patching.site_finder import RunningCode
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import Probe, ProbeKind, ProbePoint


class StubJump(Payload):
    """The jump to the stub of one probe point, which is the payload's body. The stub jumps back to just after it."""

    reads_stack = True
    fits_in_it_block = False

    def __init__(self, key: ProbeKey, point: ProbePoint) -> None:
        self.key, self.point = key, point
        self.reads_link = point.reads_link_register


class ProbePlan(NamedTuple):
    """A plan for some probes of one image. Each probe is either in `probes` or in `refusals`."""

    plan: Plan
    probes: dict[ProbeKey, Probe]
    jumps: list[StubJump]  # one for each point of those probes, in their order
    refusals: dict[ProbeKey, str]  # the reason for each probe that is left out


def plan_probes(code_map: CodeMap, probes: Mapping[ProbeKey, Probe], running: RunningCode | None = None) -> ProbePlan:
    """Plan as many of some probes as can be patched. A function's entry and return are kept or left out together."""
    jumps: list[StubJump] = []
    by_rank: tuple[list[Insertion], ...] = [], [], []
    for key, probe in probes.items():
        group, subject = _group_of(key, probe), f"{key.name}: site"
        for point in probe.points:
            jumps.append(jump := StubJump(key, point))
            # At one instruction, a traced function's stub runs first, then a tail target's, and then all others.
            rank = 2 if point.boundary is None else key.kind.is_tail_target
            by_rank[rank].append(Insertion(_patch_point(key, point, code_map), jump, group, subject))
    plan = plan_what_fits(code_map, [insertion for ranked in by_rank for insertion in ranked], running)
    if not plan.refusals:
        return ProbePlan(plan, dict(probes), jumps, {})
    refusals = {
        key: f"the patch site is too small at {refusal.insertion.point.address:#x}: {refusal.reason}"
        for key, probe in probes.items()
        if (refusal := plan.refusals.get(_group_of(key, probe)))
    }
    kept = {key: probe for key, probe in probes.items() if key not in refusals}
    return ProbePlan(plan, kept, [jump for jump in jumps if jump.key in kept], refusals)


def _group_of(key: ProbeKey, probe: Probe) -> Group:
    """Return the group with which a probe is accepted or refused. A function's entry and return share one."""
    if key.place is not None and key.kind is not ProbeKind.SOURCE_LINE:
        return Group(key.place, True, key.kind.is_tail_target and not probe.is_essential)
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
