"""The rules that make a patch site safe: which neighbours can be displaced together with an instruction."""

import itertools
import operator
from collections.abc import Callable, Sequence

from markpatch.analysis.listing import CodeListing, Role
from markpatch.analysis.program import Function
from markpatch.arch.code import DECODERS, ENCODERS
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.classes import NamedTuple
from markpatch.elf.objects import ObjectFile
from markpatch.model import IsaName
from markpatch.patching.claims import Claims, PatchSite, PlainSite
from markpatch.patching.insertions import OutlinedPayloads
from markpatch.patching.instructions import CannotPatchError, CodeMap, LocatedInstruction
from markpatch.patching.relocations import moved_code
from markpatch.patching.runs import MOST_NEIGHBOURS, in_exclusive_sequence, is_plain_run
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
_RUNNING_ORDER = operator.attrgetter("address", "rank")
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
        self._shared_rows: dict[bytes, bytes] = {}  # Thousands of plain sites have the same listing.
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

    def plain_sites(self, outlined: OutlinedPayloads) -> list[PlainSite] | None:
        """Return the runs of an outline that hold some payloads, as sites, or None if any of those is not free.

        They are the sites that `evident_site` would give.
        """
        function, payloads = outlined.outline.function, outlined.payloads
        payloads.sort(key=_RUNNING_ORDER)
        sites, first, count = [], 0, len(payloads)
        for start, code, rows, moves_freely in outlined.outline.runs():
            stop, end = first, start + len(code)
            while stop < count and payloads[stop].address < end:
                stop += 1
            if stop > first:
                span = range(start, end)
                if not self.claims.overwritten.isdisjoint(span) or not self._is_unconstrained(span):
                    return None
                rows = self._shared_rows.setdefault(rows, rows) if moves_freely else rows
                sites.append(
                    PlainSite(function.isa, start, code, rows, moves_freely, function.name, payloads[first:stop])
                )
            first = stop
        assert first == count, "the runs hold every payload"
        return sites

    def evident_site(self, address: int) -> PatchSite | None:
        """Return the best site for an instruction if it is so ordinary that few rules bear on it, or else None.

        Nearly every site is. It is the first that `tactics.plain_sites.candidates` gives, but this is quicker, as it
        makes no object of a run that it passes over.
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
        """Return the site whose jump displaces `code[run.start : run.stop]`, or raise CannotPatchError.

        `targets` are the function's branch targets. A short jump still needs a relay (tactics/relays.py).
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
