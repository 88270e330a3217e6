"""Lists the patch sites that are safe for an instruction: which neighbours can be displaced together with it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from markpatch.analysis.listing import CodeListing, Role
from markpatch.analysis.program import Function
from markpatch.arch.code import DECODERS, ENCODERS
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.classes import NamedTuple
from markpatch.elf.objects import ObjectFile
from markpatch.model import IsaName
from markpatch.patching.claims import Claims, OutlinedSite, PatchSite
from markpatch.patching.instructions import CannotPatchError, CodeMap, LocatedInstruction
from markpatch.patching.padding import dead_padding
from markpatch.patching.relocations import moved_code
from markpatch.patching.runs import MOST_NEIGHBOURS, in_exclusive_sequence, is_plain_run, runs_around
from markpatch.patching.write_order import PAGE


class RunningCode(NamedTuple):
    """What a plan must allow for in a process, beyond what the module's file shows."""

    resume_points: frozenset[int]  # where earlier trampolines lead back to; a thread may still be in one of those
    is_intact: Callable[[int, int], bool]  # whether no other tracer has changed the bytes from a start to an end
    has_shadow_stack: bool = False  # whether it has one, or will have, even if the module is not marked for that


FRESHLY_LOADED = RunningCode(resume_points=frozenset(), is_intact=lambda _start, _end: True)


class Need(NamedTuple):
    """What the payloads at one instruction ask of the patch site that displaces it."""

    isa: IsaName | None = None  # given only if an instruction is sure to start at the address
    reads_link: bool = False  # a payload reads the register that a call writes
    reads_locals: bool = False  # a payload may read what the function keeps below the stack pointer
    is_replaced: bool = False  # the instruction is not going to run, so it need not be one that can move
    has_own_copy: bool = False  # a payload takes its place or runs on its way, so it is no jump that can be redirected
    leaves: bool = False  # a payload jumps away, and would never return from a call of the trampoline


class _OrdinaryCode(NamedTuple):
    """A part of a function whose branch targets are known, and which has no exclusive-access sequence."""

    listing: CodeListing
    targets: frozenset[int]
    jump_size: int


_NO_NEED = Need()
_NO_TARGETS = frozenset[int]()


class SiteFinder:
    """Knows the rules that every patch site obeys. One finder serves one plan, whose sites never disturb each other."""

    def __init__(self, code_map: CodeMap, running: RunningCode | None) -> None:
        self.code_map, self.running = code_map, running
        self._program, self._elf, self._pins = code_map.program, code_map.elf, code_map.pins
        self._is_linked = not isinstance(self._elf, ObjectFile)  # Otherwise any instruction may have a relocation.
        self.claims = Claims()
        self.relied_on: list[range] = []  # the spans of running code that were checked for other tracers' changes
        self.has_met_changes = False  # whether any of those had some
        self._ordinary: _OrdinaryCode | None = None  # the latest, in which the next site most likely is too
        # The planner fills these in before it asks for the first site:
        self.needs: dict[int, Need] = {}  # by the address of each instruction that may get a payload
        self.fixed = set(code_map.marker_sites)  # instructions that must stay where they are
        self.new_branch_targets: set[int] = set()  # where the payloads branch to
        self.reserved: set[int] = set()  # where later sites will want their jumps, which so get no relay

    @property
    def has_shadow_stack(self) -> bool:
        """Whether the code may run with a shadow stack, which checks each return against its call."""
        return self._elf.allows_shadow_stack or bool(self.running and self.running.has_shadow_stack)

    def need_at(self, address: int) -> Need:
        """Return what the payloads at an instruction need, which is nothing if it has none."""
        return self.needs.get(address, _NO_NEED)

    def locate(self, address: int) -> LocatedInstruction:
        """Find the instruction at an address. Raises CannotPatchError."""
        return self.code_map.locate(address, self.needs.get(address, _NO_NEED).isa)

    def locate_movable(self, address: int) -> LocatedInstruction:
        """Find the instruction at an address. Raises CannotPatchError if it must stay where it is."""
        located = self.locate(address)
        instruction = located.code[located.position]
        if address in self.fixed:
            raise CannotPatchError("it is a marker's site, which must stay where it is")
        if pinned := self._pins.reason(address, instruction.end):
            raise CannotPatchError(f"`{instruction.text}` at {address:#x} cannot be moved: {pinned}")
        if DECODERS[instruction.isa].has_exclusive_accesses and in_exclusive_sequence(located.code, located.position):
            raise CannotPatchError("it is in an exclusive-access sequence, which added code could make fail for ever")
        return located

    def outlined_sites(self, addresses: Sequence[int]) -> list[OutlinedSite] | None:
        """Return the sites that are still to be claimed for the entry and the exits of a function, given in order.

        They are the ones that `candidates` would give first. The result is None if the function has no outline with
        just those points, or if any of its runs is not free. No instruction becomes an object here.
        """
        function = self._program.function_containing(addresses[0]) if self._is_linked else None
        outline = function and self.code_map.outlines.of(function)
        if not outline or {outline.entry, *outline.exits} != set(addresses):
            return None
        sites, claims = [], self.claims
        for run in outline.runs:
            span = range(run.start, run.start + len(run.code))
            if claims.overwritten.isdisjoint(span):
                if not self._is_unconstrained(span):
                    return None
                sites.append(OutlinedSite(outline.isa, run))
            elif (earlier := claims.by_start.get(run.start)) is None or earlier.run != run:
                return None
        return sites

    def evident_site(self, address: int) -> PatchSite | None:
        """Return the first site of `candidates` if it is so ordinary that few rules bear on it, or else None.

        Nearly every site is. This is quicker than `candidates`, as it makes no object of a run that it passes over.
        """
        function, code, index = self.locate(address)
        if self._ordinary is None or self._ordinary.listing is not code:
            self._ordinary = self._as_ordinary(function, code)
        if self._ordinary is None:
            return None
        listing, targets, size = self._ordinary
        for first in range(index, max(index - MOST_NEIGHBOURS, -1), -1):
            run, span = listing.run_from(first, index, size)
            inside = range(span.start + 1, span.stop)
            if len(span) >= size and targets.isdisjoint(inside) and self.claims.overwritten.isdisjoint(span):
                displaced = tuple(map(listing.at, run))
                is_evident = is_plain_run(displaced) and self._is_unconstrained(span)
                return PatchSite(displaced) if is_evident else None
        return None

    def _as_ordinary(self, function: Function, code: Sequence[Instruction]) -> _OrdinaryCode | None:
        """Return what `evident_site` needs to know of a part of a function, or None if it can have no such site."""
        decoder = DECODERS[function.isa]
        if type(code) is not CodeListing or not self._is_linked:
            return None
        if decoder.has_exclusive_accesses and code.has(Role.FRAGILE):
            return None
        try:
            targets = self.code_map.branch_targets_of(function) if decoder.nearby else _NO_TARGETS
        except CannotPatchError:
            return None
        return _OrdinaryCode(code, targets, ENCODERS[function.isa].jump_size)

    def _is_unconstrained(self, span: range) -> bool:
        """Return whether no marker, payload, pin, earlier trace or end of a page has a bearing on a site's bytes."""
        start, end = span.start, span.stop
        if self.fixed and not self.fixed.isdisjoint(span):
            return False
        if self.new_branch_targets and not self.new_branch_targets.isdisjoint(span[1:]):
            return False
        if self._pins.reason(start, end):
            return False
        if (running := self.running) is None:
            return True
        if start // PAGE != (end - 1) // PAGE:
            return False
        if running.resume_points and not running.resume_points.isdisjoint(span[1:]):
            return False
        self.relied_on.append(span)
        if running.is_intact(start, end):
            return True
        self.has_met_changes = True
        return False

    def candidates(self, address: int) -> Iterator[PatchSite | str]:
        """Yield, best first, each site that holds an instruction, or else the reason why that site will not do.

        Raises CannotPatchError if the instruction itself must stay where it is.
        """
        function, code, index = self.locate_movable(address)
        encoder = ENCODERS[function.isa]
        targets, doubt = _NO_TARGETS, None
        if DECODERS[function.isa].nearby:  # without that, a jump fits in any instruction, so no neighbour moves
            try:
                targets = self.code_map.branch_targets_of(function)
            except CannotPatchError as why:
                doubt = str(why)
        for jump_size in filter(None, (encoder.jump_size, encoder.short_jump_size)):
            for run in runs_around(code, index, jump_size):
                if doubt and (len(run) > 1 or jump_size != encoder.jump_size):
                    yield doubt
                    continue
                try:
                    yield self.site(function, code, run, targets, jump_size)
                except CannotPatchError as why:
                    yield str(why)

    def site(
        self, function: Function, code: Sequence[Instruction], run: range, targets: frozenset[int], jump_size: int
    ) -> PatchSite:
        """Return the site whose jump displaces `code[run.start : run.stop]`, or raise CannotPatchError.

        `targets` are the function's branch targets. If the jump is a short one, this also finds its relay.
        """
        site, long_size = self.checked_site(code, run, targets, jump_size), ENCODERS[function.isa].jump_size
        if jump_size >= long_size:
            return site
        if self.running and any(instruction.address in self.claims.redirected for instruction in site.instructions):
            raise CannotPatchError("it holds a redirected jump, which may have to be written before its relay can be")
        if (relay := self.unused_relay_place(site, targets)) is not None:
            return PatchSite(site.instructions, relay)
        donor = self._donor(function, site)
        return PatchSite(site.instructions, self.claims.slots_in(donor.instructions, long_size)[0], donor)

    def checked_site(
        self,
        code: Sequence[Instruction],
        run: range,
        targets: frozenset[int],
        jump_size: int,
        *,
        redirecting: bool = False,
        emulates_call: bool = False,
        relay: int | None = None,
    ) -> PatchSite:
        """Return a site as `site` does, but do not look for a relay.

        With `redirecting`, jumps may lead into the site: the caller is going to point them at the trampoline.
        """
        displaced = tuple(code[run.start : run.stop])
        site = PatchSite(displaced, relay, None, emulates_call)
        start, end = displaced[0].address, displaced[-1].end
        if self.running:
            self._check_threads_can_leave(self.running, site)
            if start // PAGE != (end - 1) // PAGE:
                self._check_one_write(site, jump_size)
            self.check_intact(start, end)
        self._check_single_way_in(site, targets, redirecting)
        # Nearly every site is free as a whole, and has mostly instructions that nothing ties to their place.
        is_free = self._is_free(start, end)
        may_be_exclusive = DECODERS[displaced[0].isa].has_exclusive_accesses
        for position, instruction in enumerate(displaced, run.start):
            try:
                if not is_free or instruction.block:
                    self._check_free(instruction, displaced)
                if may_be_exclusive and (
                    in_exclusive_sequence(code, position) or instruction.traits & Trait.OPENS_EXCLUSIVE
                ):
                    raise CannotEncodeError("it is part of an exclusive-access sequence")
                if not (instruction.is_plain and self._is_linked) and not self.need_at(instruction.address).is_replaced:
                    self._check_movable(instruction, site, jump_size)
            except CannotEncodeError as why:
                where = f"`{instruction.text}` at {instruction.address:#x}"
                raise CannotPatchError(f"{where} cannot be moved: {why}") from None
        return site

    def _is_free(self, start: int, end: int) -> bool:
        """Return whether no marker, no other site and no pin has any of some bytes."""
        span = range(start, end)
        is_taken = not self.claims.overwritten.isdisjoint(span) or (self.fixed and not self.fixed.isdisjoint(span))
        return not is_taken and self._pins.reason(start, end) is None

    def check_intact(self, start: int, end: int) -> None:
        """In running code, raise CannotPatchError unless these bytes are the file's."""
        if self.running is None:
            return
        self.relied_on.append(range(start, end))
        if not self.running.is_intact(start, end):
            self.has_met_changes = True
            raise CannotPatchError(f"the code at {start:#x} is not as in the file; is another tracer using it?")

    def check_one_page(self, start: int, end: int) -> None:
        """In running code, raise CannotPatchError unless one write is sure to change all of these bytes or none."""
        if self.running and start // PAGE != (end - 1) // PAGE:
            raise CannotPatchError(f"the code at {start:#x} lies across two pages")

    def _check_one_write(self, site: PatchSite, jump_size: int) -> None:
        """Refuse a site across two pages if its jump or call could be left half written.

        The bytes after a jump can follow later.
        """
        start, end, encoder = site.start, site.end, ENCODERS[site.isa]
        if site.relay is not None and encoder.short_jump(start, site.relay)[1:] == self._elf.read(start + 1, 1):
            return
        if site.calls_trampoline:
            is_alone = end - start == encoder.jump_size
            new = encoder.call(start, start, site.isa) if is_alone else encoder.filler
        else:
            is_short = jump_size < encoder.jump_size
            new = encoder.short_jump(start, start) if is_short else encoder.jump(start, start)
            end = start + len(new)
        keeps_opcode = (start + 1) % PAGE == 0 and new[0] == site.instructions[0].code[0]
        self.check_one_page(start + 1 if keeps_opcode else start, end)

    def _check_threads_can_leave(self, running: RunningCode, site: PatchSite) -> None:
        """Refuse a site that a thread may be inside, or come back into, where it cannot be moved to the trampoline."""
        displaced = site.instructions
        is_stuck = len(displaced) > 1 and site.calls_trampoline
        for instruction in displaced:
            if is_stuck or instruction.block:
                raise CannotPatchError(f"a thread could not be moved out of the code at {site.start:#x}")
        if running.resume_points and (inside := running.resume_points.intersection(range(site.start + 1, site.end))):
            raise CannotPatchError(f"the code of an earlier trace leads to {min(inside):#x}")

    def _check_single_way_in(self, site: PatchSite, targets: frozenset[int], redirecting: bool) -> None:
        """Refuse instructions that control can enter other than at the first, unless that will be redirected."""
        displaced = site.instructions
        first, last = displaced[0], displaced[-1]
        for before, instruction in itertools.pairwise(displaced):
            if before.end != instruction.address:
                raise CannotPatchError(f"data lies at {before.end:#x}")
            if not before.falls_through and not instruction.traits & Trait.PADDING and not redirecting:
                raise CannotPatchError(f"the code at {instruction.address:#x} is entered from elsewhere")
        inside = range(first.address + 1, last.end)
        if targets.isdisjoint(inside) and (not self.new_branch_targets or self.new_branch_targets.isdisjoint(inside)):
            return
        entered = targets.intersection(inside)
        is_nop_and_call = len(displaced) == 2 and first.traits & Trait.PADDING and ENCODERS[first.isa].flag_for_nop
        if redirecting and (not site.calls_trampoline or is_nop_and_call):
            entered -= {instruction.address for instruction in displaced}
        entered |= self.new_branch_targets.intersection(inside)
        if entered:
            raise CannotPatchError(f"something may branch to {min(entered):#x}, which would move")

    def _check_free(self, instruction: Instruction, displaced: tuple[Instruction, ...]) -> None:
        """Raise CannotEncodeError unless an instruction's bytes may be overwritten."""
        if instruction.address in self.fixed:
            raise CannotEncodeError("it is a marker's site")
        if not self.claims.overwritten.isdisjoint(range(instruction.address, instruction.end)):
            raise CannotEncodeError("it is already patched")
        block = instruction.block
        if block and not displaced[0].address <= block[0] < block[1] <= displaced[-1].end:
            raise CannotEncodeError("it is part of an IT block")
        if why := self._pins.reason(instruction.address, instruction.end):
            raise CannotEncodeError(why)

    def _check_movable(self, instruction: Instruction, site: PatchSite, jump_size: int) -> None:
        """Raise CannotEncodeError unless an instruction keeps its meaning in a trampoline."""
        encoder, displaced = ENCODERS[instruction.isa], site.instructions
        if instruction.traits & Trait.LANDING_PAD:
            raise CannotEncodeError("it is a landing pad")
        is_filler = instruction.traits & Trait.PADDING and instruction is not displaced[0]
        if instruction.traits & Trait.SYSTEM_CALL or (instruction.transfer is Transfer.STOP and not is_filler):
            raise CannotEncodeError("the kernel reports or relies on its address")
        if site.emulates_call and instruction is displaced[-1]:
            encoder.check_movable_call([instruction], self._elf.needs_landing_pads)
        elif instruction.transfer is Transfer.CALL:
            if instruction is not displaced[-1] or jump_size != encoder.jump_size:
                raise CannotEncodeError("moving it would change its return address")
            if any(self.need_at(other.address).leaves for other in displaced):
                raise CannotEncodeError("the call to its copy would never return")
            if any(self.need_at(other.address).reads_link for other in displaced):
                raise CannotEncodeError("the call to its copy would change an operand of the probe")
            encoder.check_movable_call(displaced, self._elf.needs_landing_pads)
        elif not instruction.traits & Trait.PADDING:
            moved_code(self._elf, instruction, instruction.address)

    def unused_relay_place(self, site: PatchSite, targets: frozenset[int]) -> int | None:
        """Find a place for a relay within a short jump's reach: in the rest of another site, or in padding."""
        slot = self.relay_slot_near(site)
        return self._relay_in_padding(site, targets) if slot is None else slot

    def relay_slot_near(self, site: PatchSite) -> int | None:
        """Find a place for a site's relay in the rest of another site."""
        start, reach = site.start, DECODERS[site.isa].nearby
        for at in sorted(self.claims.relay_slots.intersection(range(start - reach, start + reach))):
            if self._elf.keeps_distance(start, at) and _is_near(site.isa, start, at):
                return at
        return None

    def _relay_in_padding(self, site: PatchSite, targets: frozenset[int]) -> int | None:
        """Find a place for a site's relay in padding that never runs."""
        isa, jump_size = site.isa, ENCODERS[site.isa].jump_size
        for padding in self.usable_padding(site, targets):
            for at in range(padding.start, padding.stop - jump_size + 1):
                span = range(at, at + jump_size)
                is_free = self.claims.overwritten.isdisjoint(span) and not self._is_reserved(isa, span)
                is_apart = span.stop <= site.start or at >= site.end
                # A relay starts the padding or follows another, so that the rest still decodes as whole instructions.
                is_packed = at == padding.start or at - 1 in self.claims.overwritten
                if is_free and is_apart and is_packed and _is_near(isa, site.start, at):
                    with contextlib.suppress(CannotPatchError):
                        self.check_intact(span.start, span.stop)
                        return at
        return None

    def usable_padding(self, site: PatchSite, targets: frozenset[int]) -> Iterator[range]:
        """Yield the runs of padding near a site that never run. `targets` are those of the site's function."""
        isa, reach = site.isa, DECODERS[site.isa].nearby
        for begin, end in dead_padding(self._program, isa, site.start - reach, site.start + reach):
            if self._elf.keeps_distance(site.start, begin) and not self._follows_replaced(isa, begin):
                # What follows a branch target is live, even if it looks like padding.
                yield range(begin, next((at for at in range(begin, end) if at in targets or self._is_in_use(at)), end))

    def _is_reserved(self, isa: IsaName, span: range) -> bool:
        """Return whether the jump of a later site is likely to need any of some bytes."""
        return not self.reserved.isdisjoint(range(span.start - ENCODERS[isa].jump_size + 1, span.stop))

    def _follows_replaced(self, isa: IsaName, address: int) -> bool:
        """Return whether a replaced instruction ends here. What replaces a jump or a return may run on into padding."""
        needs = self.needs
        starts = (at for at in range(address - LOOKAHEAD, address) if at in needs and needs[at].is_replaced)
        replaced = (self._program.instruction(isa, at) for at in starts)
        return any(instruction and instruction.end == address for instruction in replaced)

    def _is_in_use(self, address: int) -> bool:
        """Return whether a marker, a payload, the linker or the kernel refers to a byte that looks like padding."""
        is_named = address in self.fixed or address in self.needs or address in self.new_branch_targets
        return is_named or self._pins.reason(address, address + 1) is not None

    def _donor(self, function: Function, site: PatchSite) -> PatchSite:
        """Find nearby instructions that are as long as their own jump and a relay, in this function or a neighbour."""
        isa, start, end = function.isa, site.start, site.end
        jump_size, reach = ENCODERS[isa].jump_size, DECODERS[isa].nearby
        neighbours = self._program.functions_between(start - reach, start + reach, isa)
        for owner in dict.fromkeys([function, *neighbours]):
            for code, run in self._long_runs_near(owner, start):
                span = range(code[run[0]].address, code[run[-1]].end)
                is_apart = span.stop <= start or span.start >= end
                if not is_apart or self._is_reserved(isa, span) or not self._elf.keeps_distance(start, span.start):
                    continue
                if _is_near(isa, start, self.claims.slots_in(code[run.start : run.stop], jump_size)[0]):
                    with contextlib.suppress(CannotPatchError):
                        return self.site(owner, code, run, self.code_map.branch_targets_of(owner), 2 * jump_size)
        raise CannotPatchError("there is no padding nearby to jump through")

    def _long_runs_near(self, function: Function, address: int) -> Iterator[tuple[CodeListing, range]]:
        """Yield a function's runs that can hold a jump and a relay, each as a listing and positions in it."""
        jump_size, reach = ENCODERS[function.isa].jump_size, DECODERS[function.isa].nearby
        for span in function.ranges:
            code = self._program.listing(function.isa, *span)
            for index in code.positions_in(range(address - reach - jump_size, address + reach + jump_size + 1)):
                if run := self._run_with_slot(code, index):
                    yield code, run

    def _run_with_slot(self, code: Sequence[Instruction], first: int) -> range | None:
        """Return the shortest run from an instruction on that has a place for a relay behind its own jump.

        It has no call, and nothing that a payload needs or that another site has displaced.
        """
        jump_size = ENCODERS[code[first].isa].jump_size
        for stop in range(first + 1, min(first + 2 * MOST_NEIGHBOURS, len(code)) + 1):
            last = code[stop - 1]
            if last.address in self.needs or last.transfer is Transfer.CALL or self.claims.displaced_at(last.address):
                return None
            is_block_whole = last.block is None or last.block[1] == last.end
            is_long = last.end - code[first].address >= 2 * jump_size
            if is_long and is_block_whole and self.claims.slots_in(code[first:stop], jump_size):
                return range(first, stop)
        return None


def _is_near(isa: IsaName, source: int, target: int) -> bool:
    """Return whether a short jump reaches from one address to another."""
    try:
        ENCODERS[isa].short_jump(source, target)
    except CannotEncodeError:
        return False
    return True
