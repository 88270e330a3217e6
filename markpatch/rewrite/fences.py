"""Plans barriers: those that the audit found missing, or full ones at given instructions."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from markpatch.arch.arm import OTHER_MODE
from markpatch.arch.assembly import CannotEncodeError
from markpatch.arch.mover import Barrier
from markpatch.arch.moving import MOVERS
from markpatch.arch.neutral import Trait
from markpatch.checks.findings import Repair
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.flow.knowledge import Knowledge
from markpatch.flow.program import Program
from markpatch.model import Edit, IsaName, Marker
from markpatch.rewrite.detours import Detours, NoRoomError, Window, fixed_sites
from markpatch.rewrite.extension import Extension
from markpatch.rewrite.trampolines import Code, Insertion, Trampolines, code_edit

_IN_SOURCE = {
    "stores": "make the second store a release store, such as __atomic_store_n(slot, value, __ATOMIC_RELEASE)",
    "loads": "load each slot with __atomic_load_n(slot, __ATOMIC_ACQUIRE)",
    "full": "put __atomic_thread_fence(__ATOMIC_SEQ_CST) there",
}


def _barrier(kind: Barrier | None) -> Code | None:
    def code(isa: IsaName, _at: int) -> bytes:
        assert kind is not None
        return MOVERS[isa].barrier(kind)

    return code if kind else None


class FencePlan:
    def __init__(self, elf: ElfFile, markers: Sequence[Marker]) -> None:
        self._elf = elf
        self._program = Program(elf)
        self._detours = Detours(Knowledge(self._program, markers), fixed_sites(markers))
        self._in_place: dict[int, Edit] = {}
        self._before: dict[int, Barrier] = {}
        self._splits: dict[int, Code] = {}
        self._after: dict[int, Barrier] = {}
        self.extension: Extension | None = None
        self.additions: list[Edit] = []

    def repair(self, repairs: Iterable[Repair]) -> None:
        for repair in sorted(set(repairs)):
            if repair.first == repair.second:
                self._splits[repair.first] = functools.partial(self._split, repair)
                continue
            # A release orders what came before it, and an acquire what comes after.
            if self._strengthen(repair.isa, repair.second if repair.accesses == "stores" else repair.first):
                continue
            places, address = (self._after, repair.first) if repair.after_first else (self._before, repair.second)
            places[address] = repair.accesses if places.get(address, repair.accesses) == repair.accesses else "full"

    def _split(self, repair: Repair, isa: IsaName, _at: int) -> bytes:
        mover, merged = MOVERS[isa], self._program.instruction(isa, repair.first)
        assert merged is not None  # the audit decoded it
        return (
            mover.half(merged, repair.leading_half)
            + mover.barrier("stores")
            + mover.half(merged, 1 - repair.leading_half)
        )

    def _strengthen(self, isa: IsaName, address: int) -> bool:
        instruction = self._program.instruction(isa, address)
        code = MOVERS[isa].strengthened(instruction) if instruction else None
        if code:
            self._in_place[address] = code_edit(self._elf, "barrier", isa, address, code)
        return code is not None

    def full_barrier(self, address: int) -> None:
        try:
            routine, code, index = self._detours.instruction_at(address)
        except NoRoomError as why:
            raise RefusedError(self._refusal(address, "full", str(why))) from None
        # An indirect branch must land on its pad, which touches no memory; so the barrier goes after that.
        while code[index].traits & Trait.LANDING_PAD and index + 1 < len(code):
            index += 1
        target = code[index].target
        if isinstance(target, int) and self._program.is_added(target):
            is_blx = code[index].traits & Trait.INTERWORKS
            first = self._program.instruction(OTHER_MODE[routine.isa] if is_blx else routine.isa, target)
            if first and first.traits & Trait.FULL_BARRIER == Trait.FULL_BARRIER:
                return
        self._before[code[index].address] = "full"

    def _refusal(self, address: int, kind: Barrier, why: str) -> str:
        return f"{self._elf.path}: cannot put a barrier at {address:#x}: {why}; in the source, {_IN_SOURCE[kind]}"

    def edits(self) -> list[Edit]:
        kinds: dict[int, Barrier] = {**dict.fromkeys(self._splits, "stores"), **self._after, **self._before}
        insertions = {
            at: Insertion(_barrier(self._before.get(at)), _barrier(self._after.get(at)), self._splits.get(at))
            for at in kinds
        }
        windows: list[Window] = []
        refusals = []
        self._detours.start(insertions, self._detours.fixed)
        for address in sorted(insertions):
            try:
                if not any(window.start <= address < window.end for window in windows[-1:]):
                    windows.append(self._detours.plan(address))
            except NoRoomError as why:
                refusals.append(self._refusal(address, kinds[address], str(why)))
        if refusals:
            raise RefusedError(*refusals)
        if not windows:
            return list(self._in_place.values())
        edits: list[Edit] = []
        self.extension = Extension(self._elf)
        trampolines = Trampolines(self._detours, self.extension, insertions)
        try:
            for window in windows:
                trampolines.add(self._strengthened(window), "barrier")
            for window in windows:
                edits += trampolines.edits(window)
        except CannotEncodeError as why:
            raise RefusedError(self._refusal(window.start, kinds.get(window.start, "full"), str(why))) from None
        self.additions = list(trampolines.shown())
        return [*self._in_place.values(), *edits]

    def _strengthened(self, window: Window) -> Window:
        """An instruction that both moves and is strengthened is strengthened in its new place."""
        moved = tuple(
            dataclasses.replace(instruction, code=self._in_place.pop(instruction.address).new)
            if instruction.address in self._in_place
            else instruction
            for instruction in window.instructions
        )
        return window._replace(instructions=moved)
