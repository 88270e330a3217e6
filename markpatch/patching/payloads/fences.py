"""Plans barriers: those that the audit found missing, or full ones at given instructions."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS
from markpatch.arch.encoder import Barrier, CannotEncodeError
from markpatch.arch.neutral import Trait
from markpatch.checks.findings import Repair
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.model import IsaName, Marker
from markpatch.patching.detours import Detours, Need, PatchSite, fixed_sites
from markpatch.patching.instructions import SiteTooSmallError, past_the_start
from markpatch.patching.relocations import links_of
from markpatch.patching.steps import SetBytes, Step, set_code
from markpatch.patching.target import Target
from markpatch.patching.trampolines import CodeMaker, Insertion, write_trampolines

_IN_SOURCE = {
    "stores": "make the second store a release store, such as __atomic_store_n(slot, value, __ATOMIC_RELEASE)",
    "loads": "load each slot with __atomic_load_n(slot, __ATOMIC_ACQUIRE)",
    "full": "put __atomic_thread_fence(__ATOMIC_SEQ_CST) there",
}


def _barrier(kind: Barrier | None) -> CodeMaker | None:
    def code(isa: IsaName, _at: int) -> bytes:
        assert kind is not None
        return ENCODERS[isa].barrier(kind)

    return code if kind else None


class FencePlan:
    """Gathers the barriers for one file."""

    def __init__(self, elf: ElfFile, markers: Sequence[Marker]) -> None:
        self._elf = elf
        self._program = Program(elf)
        self._detours = Detours(ProgramAnalysis(self._program, markers), fixed_sites(markers))
        self._in_place: dict[int, SetBytes] = {}
        self._before: dict[int, Barrier] = {}
        self._splits: dict[int, CodeMaker] = {}
        self._after: dict[int, Barrier] = {}

    def repair(self, repairs: Iterable[Repair]) -> None:
        """Ask for the barriers that mend these findings."""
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
        encoder, merged = ENCODERS[isa], self._program.instruction(isa, repair.first)
        assert merged is not None  # the audit decoded it
        return (
            encoder.split_store(merged, repair.leading_half)
            + encoder.barrier("stores")
            + encoder.split_store(merged, 1 - repair.leading_half)
        )

    def _strengthen(self, isa: IsaName, address: int) -> bool:
        instruction = self._program.instruction(isa, address)
        if instruction is None or links_of(self._elf, instruction):
            return False  # a relocation may yet give it an offset, which the stronger form has no room for
        if self._detours.pins.reason(instruction.address, instruction.end):
            return False
        code = ENCODERS[isa].with_ordering(instruction)
        if code:
            self._in_place[address] = set_code(self._elf, "barrier", isa, address, code)
        return code is not None

    def full_barrier(self, address: int) -> None:
        """Ask for one before the instruction at an address, unless markpatch has put one there already."""
        try:
            routine, code, index = self._detours.locate(address)
        except SiteTooSmallError as why:
            raise RefusedError(self._refusal(address, "full", str(why))) from None
        index = past_the_start(self._detours.pins, code, index)
        target = code[index].target
        if isinstance(target, int) and self._program.is_added(target):
            changes_mode = code[index].traits & Trait.CHANGES_MODE
            first = self._program.instruction(ISAS[routine.isa].other_mode if changes_mode else routine.isa, target)
            if first and first.traits & Trait.FULL_BARRIER == Trait.FULL_BARRIER:
                return
        self._before[code[index].address] = "full"

    def _refusal(self, address: int, kind: Barrier, why: str) -> str:
        return f"{self._elf.path}: cannot put a barrier at {address:#x}: {why}; in the source, {_IN_SOURCE[kind]}"

    def steps(self, target: Target) -> list[Step]:
        """The steps for all that has been asked for. Room is reserved only if some instruction must move."""
        kinds: dict[int, Barrier] = {**dict.fromkeys(self._splits, "stores"), **self._after, **self._before}
        insertions = {
            at: Insertion(_barrier(self._before.get(at)), _barrier(self._after.get(at)), self._splits.get(at))
            for at in kinds
        }
        windows: list[PatchSite] = []
        refusals = []
        self._detours.start(dict.fromkeys(insertions, Need()), self._detours.fixed)
        for address in sorted(insertions):
            try:
                if not any(window.start <= address < window.end for window in windows[-1:]):
                    windows.append(self._detours.plan(address))
            except SiteTooSmallError as why:
                refusals.append(self._refusal(address, kinds[address], str(why)))
        if refusals:
            raise RefusedError(*refusals)
        if not windows:
            return list(self._in_place.values())
        room_for = functools.partial(target.code_room, self._elf)
        moved = [(self._strengthened(window), "barrier") for window in windows]
        try:
            return [*self._in_place.values(), *write_trampolines(self._detours, room_for, insertions, moved).steps]
        except CannotEncodeError as why:
            raise RefusedError(f"{self._elf.path}: the barriers cannot be joined to the file's code: {why}") from None

    def _strengthened(self, window: PatchSite) -> PatchSite:
        """An instruction that both moves and is strengthened is strengthened in its new place."""
        moved = tuple(
            dataclasses.replace(instruction, code=self._in_place.pop(instruction.address).new)
            if instruction.address in self._in_place
            else instruction
            for instruction in window.instructions
        )
        return window._replace(instructions=moved)
