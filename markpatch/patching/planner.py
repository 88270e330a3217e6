"""The planner: decides which instructions are displaced so that payloads can run at their patch points.

It serves every payload and every target. A plan has no address of added code in it, so it is made before any space is
reserved, and one plan can serve many processes. `trampolines.apply_plan` turns it into code and steps.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from markpatch.analysis.listing import jump_targets
from markpatch.analysis.outlines import Outline
from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.classes import NamedTuple, dataclass, replace
from markpatch.model import IsaName
from markpatch.patching.anchors import Anchor, anchors_for, displaces_nop
from markpatch.patching.claims import Claims, PlainSite
from markpatch.patching.insertions import Group, Insertion, OutlinedPayloads, PatchPoint, Timing, Turn
from markpatch.patching.instructions import CannotPatchError, CodeMap
from markpatch.patching.relocations import Code
from markpatch.patching.site_finder import Need, RunningCode, SiteFinder
from markpatch.patching.tactics import displace, redirect_past_payloads, tactics_for
from markpatch.progress import tracked

_PROGRESS = "choosing patch sites"
_FORGET_EVERY = 1000  # insertions after which a file's decoded code is dropped, so that memory stays small
_BY_PLACE = operator.attrgetter("point.address", "rank")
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
    anchors: dict[Insertion, PatchPoint]  # where each payload runs that is in a trampoline of no plain site, in order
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
        return frozenset(self._resume_points())

    def _resume_points(self) -> Iterator[int]:
        claims = self.claims
        yield from claims.by_start
        yield from claims.plain
        for plain in claims.plain.values():
            yield plain.start + len(plain.code)
            if not plain.moves_freely:
                yield from jump_targets(plain.rows)
        for site in claims.sites:
            yield site.end
            for instruction in site.instructions:
                if isinstance(instruction.target, int) and instruction.address not in claims.redirected:
                    yield instruction.target


def plan_all(code_map: CodeMap, insertions: Sequence[Insertion], running: RunningCode | None = None) -> Plan:
    """Plan some insertions, for a caller that gives up on any refusal. A plan with refusals must not be applied."""
    return _Planner(code_map, insertions, (), running).plan()


def plan_what_fits(
    code_map: CodeMap,
    insertions: Sequence[Insertion],
    running: RunningCode | None = None,
    outlined: Sequence[OutlinedPayloads] = (),
) -> Plan:
    """Plan some insertions and some outlined payloads, and leave out each group that cannot be placed as a whole."""
    refusals: dict[Group, Refusal] = {}
    relied_on: list[range] = []
    has_met_changes = False
    while True:
        plan = _Planner(code_map, insertions, outlined, running).plan()
        refusals |= plan.refusals
        relied_on += plan.relied_on
        has_met_changes |= plan.has_met_changes
        # A refused function has given its sites back. Any other group may have left some, so the rest start again.
        if all(group.is_function for group in plan.refusals):
            return replace(plan, refusals=refusals, relied_on=relied_on, has_met_changes=has_met_changes)
        insertions = [insertion for insertion in insertions if insertion.group not in refusals]
        outlined = [_without_groups(each, refusals) for each in outlined]


def _without_groups(outlined: OutlinedPayloads, groups: Container[Group]) -> OutlinedPayloads:
    """Leave out the payloads of some groups."""
    return replace(outlined, payloads=[each for each in outlined.payloads if each.insertion().group not in groups])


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
    """One pass over the insertions: single points by address, and then function by function.

    In each turn, outlined payloads come first. Those whose runs are not free become insertions like any other.
    """

    def __init__(
        self,
        code_map: CodeMap,
        insertions: Sequence[Insertion],
        outlined: Sequence[OutlinedPayloads],
        running: RunningCode | None,
    ) -> None:
        self._code_map, self._is_running = code_map, running is not None
        self._insertions = list(insertions)  # Those that are made for outlined payloads are added.
        self._outlined = [[each for each in outlined if each.turn is turn] for turn in Turn]
        self._waiting: list[list[Insertion]] = [[] for _ in Turn]
        self._finder = SiteFinder(code_map, running)
        self._claims = self._finder.claims
        self._anchors: dict[Insertion, PatchPoint] = {}
        self._refusals: dict[Group, Refusal] = {}

    def plan(self) -> Plan:
        finder, fitting = self._finder, dict[Insertion, Code]()
        for insertion in sorted(self._insertions, key=_BY_PLACE):
            self._announce(insertion)
            if insertion.point.timing is Timing.INSTEAD and (code := insertion.payload.in_place()):
                fitting[insertion] = code
            else:
                self._waiting[insertion.group.turn].append(insertion)
        for at_nops in self._outlined[Turn.SINGLE_POINTS]:
            finder.fixed.difference_update([payload.address for payload in at_nops.payloads])
        self._claims.on_unfolding = self._adopt
        for turn in Turn:
            self._take_turn(turn)
        for insertion in list(fitting):
            if self._claims.displaced_at(insertion.point.address):  # so its payload goes along into the trampoline
                self._anchors[insertion] = insertion.point
                del fitting[insertion]
        self._claims.close()
        in_order = sorted(self._insertions, key=operator.attrgetter("rank"))
        anchors = {insertion: anchor for insertion in in_order if (anchor := self._anchors.get(insertion))}
        surroundings = finder.relied_on, finder.has_met_changes, self._is_running, finder.has_shadow_stack
        return Plan(self._code_map, self._claims, anchors, fitting, self._refusals, *surroundings)

    def _take_turn(self, turn: Turn) -> None:
        """Place all the payloads whose turn it is."""
        for outlined in tracked(self._outlined[turn], _PROGRESS):
            self._place_outlined(outlined)
        if not (insertions := sorted(self._waiting[turn], key=_BY_PLACE)):
            return
        for later in self._outlined[turn + 1 :]:
            for outlined in later:
                self._reserve_for(outlined.outline)
        if turn is Turn.SINGLE_POINTS:
            self._place_singles(insertions)
            return
        functions: dict[Group, list[Insertion]] = defaultdict(list)
        for insertion in insertions:
            functions[insertion.group].append(insertion)
        self._place_functions(list(functions.values()))

    def _place_outlined(self, outlined: OutlinedPayloads) -> None:
        """Claim plain sites for some payloads, or else have them wait as insertions."""
        if (sites := self._finder.plain_sites(outlined)) is not None:
            for site in sites:
                self._claims.add_plain(site)
            return
        for payload in outlined.payloads:
            self._insertions.append(insertion := payload.insertion())
            self._announce(insertion)
            self._waiting[insertion.group.turn].append(insertion)

    def _adopt(self, site: PlainSite) -> None:
        """Make insertions for the payloads of a site that is no longer plain."""
        for payload in site.payloads:
            self._insertions.append(insertion := payload.insertion())
            self._note_need(payload.address, insertion)
            self._anchors[insertion] = insertion.point

    def _reserve_for(self, outline: Outline) -> None:
        """Keep relays out of the bytes that a function will want in a later turn, as `_announce` does."""
        size = ENCODERS[outline.function.isa].jump_size
        self._finder.reserved.update([outline.entry, *[address + 1 - size for address in outline.exits]])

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
            if self._place_function(insertions, is_thorough=False):
                hard.append(insertions)
        for insertions in hard:
            if refusal := self._place_function(insertions, is_thorough=True):
                self._refuse(*refusal)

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
