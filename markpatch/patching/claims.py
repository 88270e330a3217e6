"""Patch sites, and the record of which bytes of a program the sites of one plan have taken."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

from markpatch.analysis.listing import instruction_in, row_count, without_values
from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.classes import dataclass
from markpatch.model import IsaName
from markpatch.patching.address_set import AddressSet
from markpatch.patching.insertions import PlacedPayload
from markpatch.patching.instructions import CannotPatchError


class PatchSite:
    """Neighbouring instructions that a jump displaces, and that run in a trampoline instead.

    A site that is too small for a long jump gets a short one, which leads to a long one nearby: its relay.
    """

    isa: IsaName  # of the displaced instructions and of their trampoline
    start: int
    end: int
    relay: int | None = None
    donor: "PatchSite | None" = None  # a site that is to be claimed first, only so that the relay can go into it
    emulates_call = False  # it ends in a call, and the trampoline sets the return address and jumps to the callee
    calls_trampoline = False  # it ends in a call, and becomes a call of its trampoline to keep the return address
    falls_into: int | None = None  # it is too small for any jump, and runs on into the site at this address

    def __init__(
        self,
        instructions: tuple[Instruction, ...],
        relay: int | None = None,
        donor: "PatchSite | None" = None,
        emulates_call: bool = False,
        falls_into: int | None = None,
    ) -> None:
        first, last = instructions[0], instructions[-1]
        self.isa, self.start, self.end, self.instructions = first.isa, first.address, last.end, instructions
        self.relay, self.donor, self.emulates_call, self.falls_into = relay, donor, emulates_call, falls_into
        self.calls_trampoline = last.transfer is Transfer.CALL and not emulates_call

    def with_relay(self, relay: int | None) -> "PatchSite":
        """Return a site for the same instructions with another relay, and no donor."""
        return PatchSite(self.instructions, relay, None, self.emulates_call, self.falls_into)


@dataclass(slots=True)
class PlainSite:
    """A run of an outline that is a patch site, with the payloads that run in it. No other site depends on it.

    Nearly all the sites of a large plan are plain. Their instructions do not become objects.
    """

    isa: IsaName
    start: int
    code: bytes
    rows: bytes  # their listing, as the code index gives it
    moves_freely: bool
    function_name: str | None
    payloads: Sequence[PlacedPayload]  # in the order in which they run

    @property
    def shape(self) -> bytes:
        """What is the same for all sites whose instructions have the same sizes and roles, wherever they lead."""
        return self.rows if self.moves_freely else without_values(self.rows)

    def instruction(self, position: int) -> Instruction:
        """Return one of the displaced instructions."""
        return instruction_in(self.isa, self.start, self.code, self.rows, position)

    def instructions(self) -> tuple[Instruction, ...]:
        """Return all the displaced instructions."""
        return tuple(map(self.instruction, range(row_count(self.rows))))


def starts_without_relays(displaced: Sequence[Instruction]) -> set[int]:
    """Return the addresses among some displaced instructions at which no relay may start.

    A relay's first byte gets the relay's own unwind rules. But the copy of an instruction is unwound by the rules at
    the instruction's first byte, unless the architecture has an unwind index.
    """
    if ISAS[displaced[0].isa].architecture.unwind_index:
        return set()
    return {instruction.address for instruction in displaced}


class _Attempt:
    """Takes back all that its `with` block has changed in some claims, if the block raises CannotPatchError."""

    def __init__(self) -> None:
        self.undo: list[tuple[Callable[[Any], object], object]] = []  # each a call that takes one change back
        self.open: list[int] = []  # for each open block, the length of `undo` at its start

    def __enter__(self) -> None:
        self.open.append(len(self.undo))

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        length = self.open.pop()
        if error and issubclass(error, CannotPatchError):
            while len(self.undo) > length:
                function, argument = self.undo.pop()
                function(argument)
        if not self.open:
            self.undo.clear()


class Claims:
    """What the patch sites that have been chosen so far do to the code.

    A plain site turns into a `PatchSite` as soon as anything asks for it by its address, or puts a relay in it. So the
    tactics need not know of plain sites.
    """

    def __init__(self) -> None:
        self.by_start: dict[int, PatchSite] = {}
        self.plain: dict[int, PlainSite] = {}  # the other sites, by their starts
        self.on_unfolding: Callable[[PlainSite], None] | None = None  # is told of each that has become a PatchSite
        self._plain_slots: dict[tuple[IsaName, bytes], list[int]] = {}  # by shape, the offsets of the places for relays
        self.overwritten = AddressSet()  # the bytes of the sites and of their relays
        self.relays: set[int] = set()
        self.relay_slots: set[int] = set()  # unused parts of sites, each large enough for a relay
        self.redirected: dict[int, Instruction] = {}  # jumps that must lead to their target's copy, by address
        self.jumps_to: dict[int, list[Instruction]] = {}  # the same jumps, by target
        self.skipping: set[int] = set()  # the addresses of those that skip the payloads BEFORE their target
        self._attempt = _Attempt()

    @property
    def sites(self) -> Collection[PatchSite]:
        """All the sites but the plain ones, donors included."""
        return self.by_start.values()

    def site_starting_at(self, start: int) -> PatchSite | None:
        """Return the site that starts at an address."""
        if (plain := self.plain.get(start)) is None:
            return self.by_start.get(start)
        site = PatchSite(plain.instructions())
        if self.on_unfolding:
            self.by_start[start] = site
            self.on_unfolding(self.plain.pop(start))
        return site

    def close(self) -> None:
        """End the planning. The sites that are plain now stay so, whoever asks for them."""
        self.on_unfolding = None

    def is_inside_site(self, address: int) -> bool:
        """Return whether a byte belongs to a relay, or to a site that does not start with it."""
        return address in self.overwritten and address not in self.by_start and address not in self.plain

    def site_over(self, address: int) -> PatchSite | None:
        """Return the site that a byte belongs to."""
        start = address
        while self.is_inside_site(start):
            start -= 1
        site = self.site_starting_at(start)
        return site if site and address < site.end else None

    def displaced_at(self, address: int) -> Instruction | None:
        """Return the instruction that starts at an address, if it belongs to a site."""
        site = self.site_over(address)
        return next((each for each in site.instructions if each.address == address), None) if site else None

    def has_jumps_to_call(self, site: PatchSite) -> bool:
        """Return whether a site becomes a call, and jumps lead to its own call, past the nop before that."""
        if not site.calls_trampoline:
            return False
        last = site.instructions[-1]
        return last.address != site.start and bool(self.jumps_to.get(last.address))

    def add(self, site: PatchSite) -> None:
        """Take the bytes of a site, of its donor and of its relay."""
        if site.donor:
            self.add(site.donor)
            site = site.with_relay(site.relay)
        self._take(site)
        self._on_failure(self._give_back, site)

    def add_plain(self, site: PlainSite) -> None:
        """Take the bytes of a plain site, for good. This must not be in an `all_or_nothing` block."""
        encoder, start, size = ENCODERS[site.isa], site.start, len(site.code)
        self.plain[start] = site
        self.overwritten.update(range(start, start + size))
        if encoder.short_jump_size and size >= 2 * encoder.jump_size:
            if (offsets := self._plain_slots.get(form := (site.isa, site.shape))) is None:
                slots = self.slots_in(site.instructions(), encoder.jump_size)
                offsets = self._plain_slots[form] = [slot - start for slot in slots]
            self.relay_slots.update([start + offset for offset in offsets])

    def remove(self, site: PatchSite) -> None:
        """Give up a site in favour of a larger one, which must keep the relays that lie in it."""
        self._give_back(site)
        self._on_failure(self._take, site)

    def redirect(self, jump: Instruction, skips_payloads: bool = False) -> None:
        """Have a direct jump lead to the copy of its target."""
        assert isinstance(jump.target, int)
        if jump.address not in self.redirected:
            self.site_over(jump.address)  # The sites that hold it and its target are no longer plain.
            self.site_over(jump.target)
            self.redirected[jump.address] = jump
            self._on_failure(self.redirected.pop, jump.address)
            self.jumps_to.setdefault(jump.target, []).append(jump)
            self._on_failure(self.jumps_to[jump.target].pop, -1)
        if skips_payloads and jump.address not in self.skipping:
            self.skipping.add(jump.address)
            self._on_failure(self.skipping.remove, jump.address)

    def _take(self, site: PatchSite) -> None:
        """Mark the bytes of a site and its relay as taken, and offer what its jump leaves unused to later relays."""
        encoder, start, end = ENCODERS[site.isa], site.start, site.end
        self.by_start[start] = site
        self.overwritten.update(range(start, end))
        if site.relay is not None:
            relay_end = site.relay + encoder.jump_size
            self.site_over(site.relay)  # The site that holds it is no longer plain.
            self.relays.add(site.relay)
            self.relay_slots.difference_update(range(site.relay - encoder.jump_size + 1, relay_end))
            self.overwritten.update(range(site.relay, relay_end))
        if encoder.short_jump_size:
            own_size = encoder.jump_size if site.relay is None else encoder.short_jump_size
            if end - start >= own_size + encoder.jump_size and not site.calls_trampoline:
                self.relay_slots.update(self.slots_in(site.instructions, own_size))

    def slots_in(self, displaced: Sequence[Instruction], own_size: int) -> list[int]:
        """Return the places for more relays that some instructions leave, once a jump of `own_size` displaces them."""
        size, shunned = ENCODERS[displaced[0].isa].jump_size, starts_without_relays(displaced)
        slots, at = [], displaced[0].address + own_size
        while at + size <= displaced[-1].end:
            if in_the_way := self.relays.intersection(range(at, at + size)):
                at = min(in_the_way) + size
            elif at in shunned:
                at += 1
            else:
                slots.append(at)
                at += size
        return slots

    def _give_back(self, site: PatchSite) -> None:
        """Undo `_take`."""
        span = range(site.start, site.end)
        del self.by_start[site.start]
        self.overwritten.difference_update(span)
        self.relay_slots.difference_update(span)
        if site.relay is not None:
            self.relays.remove(site.relay)
            if self.site_over(site.relay):
                self.relay_slots.add(site.relay)
            else:
                self.overwritten.difference_update(range(site.relay, site.relay + ENCODERS[site.isa].jump_size))

    def _on_failure(self, function: Callable[[Any], object], argument: object) -> None:
        """Have a function called if an `all_or_nothing` block that is open now fails."""
        if self._attempt.open:
            self._attempt.undo.append((function, argument))

    def all_or_nothing(self) -> AbstractContextManager[None]:
        """Take back all that the block has changed if it raises CannotPatchError."""
        return self._attempt
