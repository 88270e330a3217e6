"""Patch sites, and the record of which bytes of a program the sites of one plan have taken."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.model import IsaName
from markpatch.patching.instructions import CannotPatchError


class PatchSite(NamedTuple):
    """Neighbouring instructions that a jump displaces, and that run in a trampoline instead.

    A site that is too small for a long jump gets a short one, which leads to a long one nearby: its relay.
    """

    instructions: tuple[Instruction, ...]
    relay: int | None = None
    donor: "PatchSite | None" = None  # instructions that are displaced only so that the relay can go there

    @property
    def isa(self) -> IsaName:
        """The instruction set of the displaced instructions and of their trampoline."""
        return self.instructions[0].isa

    @property
    def start(self) -> int:
        """The address of the first displaced instruction."""
        return self.instructions[0].address

    @property
    def end(self) -> int:
        """The address after the last displaced instruction."""
        return self.instructions[-1].end


class _Undo(NamedTuple):
    """What claiming one site or donor has changed."""

    overwritten: set[int]
    new_slots: range
    used_slots: set[int]


@dataclass
class Claims:
    """What the patch sites that have been chosen so far do to the code."""

    sites: list[PatchSite] = field(default_factory=list)
    displaced: dict[int, Instruction] = field(default_factory=dict)  # the sites' instructions, by address
    overwritten: set[int] = field(default_factory=set)  # the bytes of the sites, their donors and their relays
    relay_slots: set[int] = field(default_factory=set)  # unused parts of sites, each large enough for a relay
    redirected: list[Instruction] = field(default_factory=list)  # jumps that must lead to their target's copy
    _undo: list[_Undo] = field(default_factory=list)
    _open_attempts: int = 0

    def add(self, site: PatchSite) -> None:
        """Take the bytes of a site, of its donor and of its relay."""
        if site.donor:
            self._take_bytes(site.donor)
        self._take_bytes(site)
        self.sites.append(site)
        self.displaced.update((instruction.address, instruction) for instruction in site.instructions)

    def _take_bytes(self, site: PatchSite) -> None:
        """Mark the bytes of one site and its relay as taken, and offer what its jump leaves unused to later relays."""
        encoder = ENCODERS[site.isa]
        overwritten, slots = set(range(site.start, site.end)), range(0)
        if site.relay is not None:
            overwritten.update(range(site.relay, site.relay + encoder.jump_size))
        if encoder.short_jump_size and site.instructions[-1].transfer is not Transfer.CALL:
            unused = site.start + (encoder.jump_size if site.relay is None else encoder.short_jump_size)
            slots = range(unused, site.end - encoder.jump_size + 1, encoder.jump_size)
        change = _Undo(overwritten - self.overwritten, slots, self.relay_slots & {site.relay})
        if self._open_attempts:
            self._undo.append(change)
        self.overwritten |= change.overwritten
        self.relay_slots -= change.used_slots
        self.relay_slots.update(slots)

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Give back all that the block has claimed if it raises CannotPatchError."""
        site_count, redirected_count, undo_count = len(self.sites), len(self.redirected), len(self._undo)
        self._open_attempts += 1
        try:
            yield
        except CannotPatchError:
            for site in self.sites[site_count:]:
                for instruction in site.instructions:
                    del self.displaced[instruction.address]
            del self.sites[site_count:], self.redirected[redirected_count:]
            while len(self._undo) > undo_count:
                change = self._undo.pop()
                self.overwritten -= change.overwritten
                self.relay_slots.difference_update(change.new_slots)
                self.relay_slots |= change.used_slots
            raise
        finally:
            self._open_attempts -= 1
            if not self._open_attempts:
                self._undo.clear()
