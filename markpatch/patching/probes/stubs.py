"""Applies a plan for probes: writes the stubs that take a thread from a trampoline to the dispatcher, and back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from markpatch.arch.code import STUBS
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.stubs import StubTemplate
from markpatch.errors import RefusedError
from markpatch.patching.insertions import Payload
from markpatch.patching.payloads.probes import ProbePlan
from markpatch.patching.probes.site_descriptors import SiteWriter
from markpatch.patching.target import ScratchRegion
from markpatch.patching.trampolines import AppliedPlan, apply_plan
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import ProbePoint
from markpatch.probes.tail_calls import followed
from markpatch.progress import tracked

_ALIGNMENT = 16


@dataclass(slots=True)
class PlacedStub:
    """The stub of one probe point, in its scratch region."""

    key: ProbeKey
    point: ProbePoint
    start: int
    template: StubTemplate


class AppliedProbes(NamedTuple):
    """The applied plan, and the stubs to which its trampolines jump."""

    plan: AppliedPlan
    stubs: list[PlacedStub]


def apply_probes(
    planned: ProbePlan, region: ScratchRegion, enter: int, markers: Mapping[ProbeKey, int], *, is_running: bool
) -> AppliedProbes:
    """Write the trampolines and the stubs of some probes into a scratch region. Raises RefusedError.

    `enter` is the address of the dispatcher's markpatch_enter, and `markers` has that of each probe's struct
    markpatch_marker. In a file, each stub starts with a switch, so that `disable` can turn it off later.
    """
    elf, jumps = planned.plan.code_map.elf, planned.jumps
    isas = {jump.point.isa for jump in jumps}
    templates = {isa: STUBS[isa].template(not is_running, region.load_bias(elf)) for isa in isas}
    # A trampoline jumps to a stub, and the stub jumps back. So the stubs get their addresses before their code.
    size = max(template.size + -template.size % _ALIGNMENT for template in templates.values())
    first = region.add_code(bytes(size * len(jumps)), _ALIGNMENT)
    starts: dict[Payload, int] = dict(zip(jumps, range(first, first + size * len(jumps), size), strict=True))
    descriptors, code, stubs = SiteWriter(region, is_in_process=is_running), bytearray(), []
    try:
        applied = apply_plan(planned.plan, lambda _: region, starts)
        for jump in tracked(jumps, "writing stubs"):
            key, point = jump.key, followed(jump.key, jump.point, planned.probes)
            start, template = starts[jump], templates[point.isa]
            descriptor = descriptors.write(key.kind, point, markers[key])
            code += template.code(start, (point.address, descriptor, enter, applied.resumes[jump])).ljust(size, b"\0")
            for frame in template.frames(start, point.address):
                region.add_frame(frame)
            region.add_symbol(f"markpatch_probe_{key.name.replace(':', '_')}", start | template.mode_bit, template.size)
            stubs.append(PlacedStub(key, point, start, template))
    except CannotEncodeError as why:
        raise RefusedError(f"{elf.path}: the added code cannot be joined to the file's own: {why}") from None
    region.rewrite_code(first, bytes(code))
    return AppliedProbes(applied, stubs)
