"""The planner: decides which instructions are displaced so that payloads can run at their patch points.

It serves every payload and every target. A plan has no address of added code in it, so it is made before any space is
reserved, and one plan can serve many processes. `trampolines.apply_plan` turns it into code and steps.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence

from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.classes import NamedTuple, dataclass, replace
from markpatch.model import IsaName
from markpatch.patching.anchors import Anchor, anchors_for, displaces_nop
from markpatch.patching.claims import Claims
from markpatch.patching.insertions import Group, Insertion, PatchPoint, Timing
from markpatch.patching.instructions import CannotPatchError, CodeMap
from markpatch.patching.relocations import Code
from markpatch.patching.site_finder import Need, RunningCode, SiteFinder
from markpatch.patching.tactics import displace, redirect_past_payloads, tactics_for
from markpatch.progress import tracked

_PROGRESS = "choosing patch sites"
_FORGET_EVERY = 1000  # insertions after which a file's decoded code is dropped, so that memory stays small
_NO_WAY_AROUND = "other code leads to both sides of it"


class Refusal(NamedTuple):
    """Why a group was left out: the first of its insertions that could not be placed, and the reason."""

    insertion: Insertion
    reason: str


@dataclass(frozen=True)
class Plan:
    """The patch sites for some insertions into one image, and where each payload goes."""

    code_map: CodeMap
    claims: Claims
    anchors: dict[Insertion, PatchPoint]  # where each payload runs that is in a trampoline, in the order given
    in_place: dict[Insertion, Code]  # the payloads that simply overwrite their instruction
    refusals: dict[Group, Refusal]
    relied_on: list[range]  # the spans of running code that must be as in the file for the plan to hold
    has_met_changes: bool  # whether some of those were not, so that the plan is for just one process
    is_running: bool  # whether the code may be running as it is changed
    has_shadow_stack: bool = False  # if so, a site that emulates its call makes a real one from its trampoline

    def holds_in(self, running: RunningCode) -> bool:
        """Return whether all the code that the planner has looked at is as in the file, in some process."""
        return all(running.is_intact(span.start, span.stop) for span in self.relied_on)

    @property
    def resume_points(self) -> frozenset[int]:
        """The addresses at which a thread may come back from the plan's trampolines."""
        points = {site.end for site in self.claims.sites}.union(self.claims.by_start)
        for site in self.claims.sites:
            if site.run and site.run.moves_freely:  # so it has no branch
                continue
            for instruction in site.instructions:
                if isinstance(instruction.target, int) and instruction.address not in self.claims.redirected:
                    points.add(instruction.target)
        return frozenset(points)


def plan_all(code_map: CodeMap, insertions: Sequence[Insertion], running: RunningCode | None = None) -> Plan:
    """Plan some insertions, for a caller that gives up on any refusal. A plan with refusals must not be applied."""
    return _Planner(code_map, insertions, running).plan()


def plan_what_fits(code_map: CodeMap, insertions: Sequence[Insertion], running: RunningCode | None = None) -> Plan:
    """Plan some insertions, and leave out each group that cannot be placed as a whole."""
    refusals: dict[Group, Refusal] = {}
    relied_on: list[range] = []
    has_met_changes = False
    while True:
        plan = plan_all(code_map, insertions, running)
        refusals |= plan.refusals
        relied_on += plan.relied_on
        has_met_changes |= plan.has_met_changes
        # A refused function has given its sites back. Any other group may have left some, so the rest start again.
        if all(group.is_function for group in plan.refusals):
            return replace(plan, refusals=refusals, relied_on=relied_on, has_met_changes=has_met_changes)
        insertions = [insertion for insertion in insertions if insertion.group not in refusals]


@functools.cache
def _need_of(isa: IsaName | None, timing: Timing, reads_link: bool, leaves: bool, is_function: bool) -> Need:
    """Return what one insertion needs of the site that displaces its instruction."""
    return Need(
        isa=isa,
        reads_link=reads_link,
        reads_locals=not is_function,
        is_replaced=timing is Timing.INSTEAD,
        has_own_copy=timing in (Timing.INSTEAD, Timing.IF_TAKEN),
        leaves=leaves,
    )


class _Planner:
    """One pass over the insertions: single points by address, and then function by function."""

    def __init__(self, code_map: CodeMap, insertions: Sequence[Insertion], running: RunningCode | None) -> None:
        self._code_map, self._insertions, self._is_running = code_map, insertions, running is not None
        self._finder = SiteFinder(code_map, running)
        self._claims = self._finder.claims
        self._anchors: dict[Insertion, PatchPoint] = {}
        self._refusals: dict[Group, Refusal] = {}

    def plan(self) -> Plan:
        fitting: dict[Insertion, Code] = {}
        singles: list[Insertion] = []
        functions: dict[Group, list[Insertion]] = defaultdict(list)
        for insertion in sorted(self._insertions, key=operator.attrgetter("point.address")):
            self._announce(insertion)
            if insertion.point.timing is Timing.INSTEAD and (code := insertion.payload.in_place()):
                fitting[insertion] = code
            elif insertion.group.is_function:
                functions[insertion.group].append(insertion)
            else:
                singles.append(insertion)
        self._place_singles(singles)
        self._place_functions([own for group, own in functions.items() if not group.is_optional])
        self._place_functions([own for group, own in functions.items() if group.is_optional])
        for insertion in list(fitting):
            if self._claims.displaced_at(insertion.point.address):  # so its payload goes along into the trampoline
                self._anchors[insertion] = insertion.point
                del fitting[insertion]
        anchors = {insertion: anchor for insertion in self._insertions if (anchor := self._anchors.get(insertion))}
        finder = self._finder
        surroundings = finder.relied_on, finder.has_met_changes, self._is_running, finder.has_shadow_stack
        return Plan(self._code_map, self._claims, anchors, fitting, self._refusals, *surroundings)

    def _announce(self, insertion: Insertion) -> None:
        """Tell the finder of an insertion before any site is chosen, so that no other site gets in its way."""
        finder, point = self._finder, insertion.point
        self._note_need(point.address, insertion)
        for jump in point.skipped_by:  # Without symbols, nothing else may show that an instruction starts there.
            finder.needs.setdefault(jump, Need(point.isa))
        if insertion.payload.branch_targets:
            finder.new_branch_targets |= insertion.payload.branch_targets
        if point.address in finder.fixed and displaces_nop(point, self._is_running):
            finder.fixed.discard(point.address)
        if insertion.group.is_function and point.isa:
            # An entry's site most likely starts with its instruction, and an exit's ends with it.
            size = ENCODERS[point.isa].jump_size
            start = point.address if point.timing is Timing.BEFORE else point.address + 1 - size
            finder.reserved.add(start)

    def _note_need(self, address: int, insertion: Insertion) -> None:
        """Add what a payload needs to what the finder knows of the instruction at an address."""
        point, payload, needs = insertion.point, insertion.payload, self._finder.needs
        need = _need_of(point.isa, point.timing, payload.reads_link, payload.leaves, insertion.group.is_function)
        if address in needs:
            need = Need._make(earlier or later for earlier, later in zip(needs[address], need, strict=True))
        needs[address] = need

    def _refuse(self, insertion: Insertion, reason: str) -> None:
        self._refusals.setdefault(insertion.group, Refusal(insertion, reason))

    def _place_singles(self, insertions: list[Insertion]) -> None:
        """Place insertions one by one, each at the first of its possible anchors that can be displaced."""
        choices: dict[Insertion, list[Anchor]] = {}
        for insertion in insertions:
            try:
                choices[insertion] = anchors_for(self._finder, insertion.point)
            except CannotPatchError as why:
                self._refuse(insertion, str(why))
                continue
            for anchor in choices[insertion]:
                self._note_need(anchor.address, insertion)
        hard = []
        for count, (insertion, anchors) in enumerate(tracked(choices.items(), _PROGRESS), 1):
            if count % _FORGET_EVERY == 0 and not self._is_running:
                self._code_map.forget()
            if self._place_single(insertion, anchors, is_thorough=False):
                hard.append(insertion)
        for insertion in hard:
            if refusal := self._place_single(insertion, choices[insertion], is_thorough=True):
                self._refuse(*refusal)

    def _place_single(self, insertion: Insertion, anchors: list[Anchor], is_thorough: bool) -> Refusal | None:
        """Place an insertion at the first anchor that can be displaced, or return why there is none."""
        reasons = []
        for anchor in anchors:
            try:
                with self._claims.all_or_nothing():
                    self._place(insertion, anchor, is_thorough)
            except CannotPatchError as why:
                reasons.append(str(why))
            else:
                self._anchors[insertion] = PatchPoint(anchor.address, anchor.timing)
                return None
        return Refusal(insertion, reasons[0] if reasons else _NO_WAY_AROUND)

    def _place_functions(self, functions: list[list[Insertion]]) -> None:
        """Place the insertions of some functions. The hard ones come last, and can so use what the rest leave."""
        hard = []
        for insertions in tracked(functions, _PROGRESS):
            if not self._place_by_outline(insertions) and self._place_function(insertions, is_thorough=False):
                hard.append(insertions)
        for insertions in hard:
            if refusal := self._place_function(insertions, is_thorough=True):
                self._refuse(*refusal)

    def _place_by_outline(self, insertions: list[Insertion]) -> bool:
        """Place a function's insertions in the runs of its outline, and return whether that could be done."""
        sites = self._finder.outlined_sites([insertion.point.address for insertion in insertions])
        if sites is None:
            return False
        self._claims.add_for_good(sites)
        for insertion in insertions:
            self._anchors[insertion] = insertion.point
        return True

    def _place_function(self, insertions: list[Insertion], is_thorough: bool) -> Refusal | None:
        """Place all of a function's insertions, or place none and return why.

        In a short function the entry's site may take bytes that a return needs. In the opposite order, the return's
        site can hold both.
        """
        refusal = self._place_in_order(insertions, is_thorough)
        return refusal if refusal and self._place_in_order(insertions[::-1], is_thorough) else None

    def _place_in_order(self, insertions: list[Insertion], is_thorough: bool) -> Refusal | None:
        """Place some insertions at their own points, or place none and return why."""
        try:
            with self._claims.all_or_nothing():
                for insertion in insertions:
                    self._place(insertion, Anchor(insertion.point.address, insertion.point.timing), is_thorough)
        except CannotPatchError as why:
            return Refusal(insertion, str(why))
        self._anchors |= {insertion: insertion.point for insertion in insertions}
        return None

    def _place(self, insertion: Insertion, anchor: Anchor, is_thorough: bool) -> None:
        """Claim the sites that are needed to run a payload at an anchor. The caller undoes that if this raises."""
        finder, tactics = self._finder, tactics_for(insertion, self._is_running, is_thorough)
        skipping = self._jumps_to(anchor.address) if anchor.is_entered else self._loops_to_redirect(insertion.point)
        if not self._claims.displaced_at(anchor.address):
            displace(finder, anchor.address, tactics)
        if skipping:
            redirect_past_payloads(finder, skipping, tactics)
        instruction = self._claims.displaced_at(anchor.address)
        assert instruction is not None
        if instruction.block and instruction.condition_name and not insertion.payload.fits_in_it_block:
            raise CannotPatchError("it is in an IT block")

    def _jumps_to(self, address: int) -> list[Instruction]:
        """Return all the jumps to an instruction. Raises CannotPatchError unless each of them can be redirected."""
        function, code, index = self._finder.locate(address)
        jumps = self._code_map.branch_finder.jumps_to(function, address)
        if jumps is None or code[index].transfer is Transfer.CALL:
            raise CannotPatchError(_NO_WAY_AROUND)
        if any(jump.address in self._finder.fixed for jump in jumps):
            raise CannotPatchError(_NO_WAY_AROUND)
        return jumps

    def _loops_to_redirect(self, point: PatchPoint) -> list[Instruction]:
        """Return the jumps that must skip a payload."""
        if not point.skipped_by or point.isa is None:
            return []
        program = self._code_map.program
        jumps = (program.instruction(point.isa, address) for address in point.skipped_by)
        loops = [jump for jump in jumps if jump]
        instruction = program.instruction(point.isa, point.address)
        if loops and instruction and instruction.transfer is Transfer.CALL:
            raise CannotPatchError("a loop begins there, with a call")
        return loops
