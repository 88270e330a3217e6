"""Applies a plan for probes: writes the stubs that take a thread from a trampoline to the dispatcher, and back."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from markpatch.arch.code import ENCODERS, STUBS
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.stubs import Stub, StubAddresses, StubWriter
from markpatch.errors import RefusedError
from markpatch.model import IsaName
from markpatch.patching.insertions import Payload
from markpatch.patching.payloads.probes import ProbePlan
from markpatch.patching.probes.site_descriptors import SiteWriter
from markpatch.patching.target import ScratchRegion
from markpatch.patching.trampolines import AppliedPlan, apply_plan
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import ProbePoint
from markpatch.probes.tail_calls import followed


class PlacedStub(NamedTuple):
    """The stub of one probe point, in its scratch region."""

    key: ProbeKey
    point: ProbePoint
    start: int
    stub: Stub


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
    elf, has_switch = planned.plan.code_map.elf, not is_running
    descriptors = SiteWriter(region, is_in_process=is_running)

    def encode(isa: IsaName, start: int, places: StubAddresses) -> Stub:
        return STUBS[isa].write(StubWriter(ENCODERS[isa], start, places.site, region.load_bias(elf)), places)

    stubs = []
    try:
        # A trampoline jumps to a stub, and the stub jumps back. So the stubs get their addresses before their code.
        size_of = functools.cache(lambda isa: len(encode(isa, 0, StubAddresses(0, 0, 0, 0, has_switch)).code))
        starts: dict[Payload, int] = {jump: region.add_code(bytes(size_of(jump.point.isa))) for jump in planned.jumps}
        applied = apply_plan(planned.plan, lambda _: region, starts)
        for jump in planned.jumps:
            key, start, point = jump.key, starts[jump], followed(jump.key, jump.point, planned.probes)
            descriptor = descriptors.write(planned.probes[key].kind, point, markers[key])
            places = StubAddresses(point.address, descriptor, enter, applied.resumes[jump], has_switch)
            stubs.append(PlacedStub(key, point, start, encode(point.isa, start, places)))
            _fill_in(region, stubs[-1])
    except CannotEncodeError as why:
        raise RefusedError(f"{elf.path}: the added code cannot be joined to the file's own: {why}") from None
    return AppliedProbes(applied, stubs)


def _fill_in(region: ScratchRegion, placed: PlacedStub) -> None:
    """Write a stub's code into the space that was kept for it, and describe it to unwinders and debuggers."""
    key, point, start, stub = placed
    region.rewrite_code(start, stub.code)
    for frame in stub.frames:
        region.add_frame(frame)
    name = f"markpatch_probe_{key.name.replace(':', '_')}"
    region.add_symbol(name, start | STUBS[point.isa].isa.mode_bit, len(stub.code))
