"""Applies a plan for probes: writes the stubs that take a thread from a trampoline to the dispatcher, and back."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from markpatch.arch.code import STUBS
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.stubs import Referent, StubTemplate
from markpatch.classes import NamedTuple
from markpatch.errors import RefusedError
from markpatch.model import IsaName
from markpatch.patching.insertions import Payload
from markpatch.patching.payloads.probes import ProbePlan, StubJump
from markpatch.patching.probes.site_descriptors import SiteWriter
from markpatch.patching.target import ScratchRegion
from markpatch.patching.trampolines import AppliedPlan, apply_plan
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import ProbePoint
from markpatch.probes.tail_calls import TailJumps

if TYPE_CHECKING:
    from markpatch.patching.probes.recording_stubs import RecordingStubs

_ALIGNMENT = 16


class PlacedStub(NamedTuple):
    """The stub of one probe point, in its scratch region."""

    key: ProbeKey
    point: ProbePoint
    start: int
    template: StubTemplate


class _StubArray(NamedTuple):
    """The stubs that have one template, which lie side by side and are written together."""

    template: StubTemplate
    starts: range
    jumps: list[StubJump]
    points: list[ProbePoint]  # those of the jumps, as they are patched
    recording: "RecordingStubs | None"  # if they call those, and not the dispatcher


class AppliedProbes(NamedTuple):
    """The applied plan, and the stubs to which its trampolines jump."""

    plan: AppliedPlan
    arrays: list[_StubArray]

    def stubs(self) -> Iterator[PlacedStub]:
        """Yield each stub."""
        for template, starts, jumps, points, _ in self.arrays:
            for start, jump, point in zip(starts, jumps, points, strict=True):
                yield PlacedStub(jump.key, point, start, template)


def apply_probes(
    planned: ProbePlan,
    region: ScratchRegion,
    enter: int,
    markers: Mapping[ProbeKey, int],
    *,
    is_running: bool,
    recording: "RecordingStubs | None" = None,
) -> AppliedProbes:
    """Write the trampolines and the stubs of some probes into a scratch region. Raises RefusedError.

    `enter` is the address of the dispatcher's markpatch_enter, and `markers` has that of each probe's struct
    markpatch_marker. In a file, each stub starts with a switch, so that `disable` can turn it off later. In a process,
    `recording` is for the points whose hits can be recorded without the dispatcher.
    """
    # A trampoline jumps to a stub, and the stub jumps back. So the stubs get their addresses before their code.
    arrays = _reserve(planned, region, not is_running, recording)
    starts: dict[Payload, int] = {}
    for array in arrays:
        starts.update(zip(array.jumps, array.starts, strict=True))
    descriptors = SiteWriter(region, is_in_process=is_running)
    try:
        applied = apply_plan(planned.plan, lambda _: region, starts)
        for array in arrays:
            keys, resumes = [jump.key for jump in array.jumps], [applied.resumes[jump] for jump in array.jumps]
            callees, states = [enter] * len(keys), range(0)
            if array.recording:
                callees = array.recording.write(region, enter, array.jumps, resumes)
                states = array.recording.states(region)
            addresses = {
                Referent.SITE: [point.address for point in array.points],
                Referent.DESCRIPTOR: descriptors.write(keys, array.points, markers, states),
                Referent.ENTER: callees,
                Referent.RESUME: resumes,
            }
            _fill_in(region, array, addresses)
    except CannotEncodeError as why:
        path = planned.plan.code_map.elf.path
        raise RefusedError(f"{path}: the added code cannot be joined to the file's own: {why}") from None
    return AppliedProbes(applied, arrays)


def _reserve(
    planned: ProbePlan, region: ScratchRegion, has_switch: bool, recording: "RecordingStubs | None"
) -> list[_StubArray]:
    """Keep space for the stubs of all the points, in one array for each template."""
    code_map, followed = planned.plan.code_map, TailJumps(planned.probes).followed
    bias, recorded = region.load_bias(code_map.elf), recording.records if recording else {}
    groups: dict[tuple[IsaName, bool], list[StubJump]] = defaultdict(list)
    for jump in planned.jumps:
        groups[jump.point.isa, jump in recorded].append(jump)
    arrays = []
    for (isa, is_recorded), jumps in sorted(groups.items()):
        points = [followed(jump.key, jump.point) for jump in jumps]
        if stand_in := code_map.stand_in:  # A hit in a patch's trampoline is shown in the patched function.
            points = [point._replace(address=stand_in(point.address)[0]) for point in points]
        template = STUBS[isa].recording_template(bias) if is_recorded else STUBS[isa].template(has_switch, bias)
        size = template.size + -template.size % _ALIGNMENT
        first = region.add_code(bytes(size * len(jumps)), _ALIGNMENT)
        starts = range(first, first + size * len(jumps), size)
        arrays.append(_StubArray(template, starts, jumps, points, recording if is_recorded else None))
    return arrays


def _fill_in(region: ScratchRegion, array: _StubArray, addresses: Mapping[Referent, list[int]]) -> None:
    """Write some stubs into the space that was kept for them, and describe them to unwinders and debuggers."""
    template, starts = array.template, array.starts
    region.rewrite_code(starts.start, template.code(starts, addresses))
    region.add_frames(template.frames(starts, addresses[Referent.SITE]))
    names = [f"markpatch_probe_{jump.key.name.replace(':', '_')}" for jump in array.jumps]
    pointers = range(starts.start | template.mode_bit, starts.stop, starts.step)
    region.add_symbols(names, pointers, [template.size] * len(names))
