"""Memory barriers as payloads: those that the audit found missing, or full ones at given instructions."""

import functools
from collections.abc import Iterable, Iterator, Sequence

from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS
from markpatch.arch.encoder import Barrier, CannotEncodeError
from markpatch.arch.neutral import Instruction, Trait
from markpatch.checks.findings import Repair
from markpatch.classes import dataclass
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.model import IsaName, Marker
from markpatch.patching.insertions import CodeContext, Group, Insertion, PatchPoint, Payload, Timing
from markpatch.patching.instructions import CannotPatchError, CodeMap
from markpatch.patching.planner import plan_all
from markpatch.patching.relocations import Code, relocations_of
from markpatch.patching.steps import Step
from markpatch.patching.target import Target
from markpatch.patching.trampolines import apply_plan

_FIX_IN_SOURCE = {
    "stores": "make the second store a release store, such as __atomic_store_n(slot, value, __ATOMIC_RELEASE)",
    "loads": "load each slot with __atomic_load_n(slot, __ATOMIC_ACQUIRE)",
    "full": "put __atomic_thread_fence(__ATOMIC_SEQ_CST) there",
}


@dataclass(frozen=True, eq=False)
class BarrierInstruction(Payload):
    """A barrier between two of the program's instructions."""

    kind: Barrier

    def code(self, context: CodeContext) -> Code:
        return Code(ENCODERS[context.isa].barrier(self.kind))


@dataclass(frozen=True, eq=False)
class SplitStore(Payload):
    """Replaces a store of two registers by two stores with a barrier between them."""

    store: Instruction
    leading_half: int  # which of the two registers, 0 or 1, must be stored first

    def code(self, context: CodeContext) -> Code:
        encoder = ENCODERS[context.isa]
        first = encoder.split_store(self.store, self.leading_half)
        second = encoder.split_store(self.store, 1 - self.leading_half)
        return Code(first + encoder.barrier("stores") + second)


@dataclass(frozen=True, eq=False)
class OrderedAccess(Payload):
    """Replaces a load by its acquiring form, or a store by its releasing form, which has the same size."""

    instruction: bytes

    def code(self, context: CodeContext) -> Code:
        return Code(self.instruction)

    def in_place(self) -> Code:
        return Code(self.instruction)


class Fences:
    """Gathers the barriers for one file."""

    def __init__(self, elf: ElfFile, markers: Sequence[Marker]) -> None:
        self._elf, self._code_map = elf, CodeMap(elf, markers)
        self._before: dict[int, Barrier] = {}  # each of these is by the address of an instruction
        self._after: dict[int, Barrier] = {}
        self._replacements: dict[PatchPoint, Payload] = {}

    def repair(self, repairs: Iterable[Repair]) -> None:
        """Ask for the barriers that mend some findings of the audit."""
        for repair in sorted(set(repairs)):
            if repair.first == repair.second:
                store = self._code_map.program.instruction(repair.isa, repair.first)
                assert store is not None  # the audit decoded it
                self._replacements[PatchPoint(repair.first, Timing.INSTEAD)] = SplitStore(store, repair.leading_half)
                continue
            # A release orders what came before it, and an acquire what comes after.
            address = repair.second if repair.accesses == "stores" else repair.first
            if ordered := self._ordered_form(repair.isa, address):
                self._replacements[PatchPoint(address, Timing.INSTEAD, repair.isa)] = OrderedAccess(ordered)
                continue
            barriers, address = (self._after, repair.first) if repair.after_first else (self._before, repair.second)
            is_only_kind = barriers.get(address, repair.accesses) == repair.accesses
            barriers[address] = repair.accesses if is_only_kind else "full"

    def _ordered_form(self, isa: IsaName, address: int) -> bytes | None:
        """Return the acquiring or releasing form of the access at an address, if that can take its place."""
        instruction = self._code_map.program.instruction(isa, address)
        if instruction is None or relocations_of(self._elf, instruction):
            return None  # a relocation may yet give it an offset, which the ordered form cannot hold
        if self._code_map.pins.reason(instruction.address, instruction.end):
            return None
        return ENCODERS[isa].with_ordering(instruction)

    def full_barrier(self, address: int) -> None:
        """Ask for a full barrier before the instruction at an address, unless markpatch has put one there already."""
        try:
            instruction = self._code_map.first_insertable(self._code_map.locate(address))
        except CannotPatchError as why:
            raise RefusedError(self._refusal(address, "full", str(why))) from None
        if not self._leads_to_full_barrier(instruction):
            self._before[instruction.address] = "full"

    def _leads_to_full_barrier(self, instruction: Instruction) -> bool:
        """Return whether an instruction is the jump to an earlier trampoline that starts with a full barrier."""
        program, isa = self._code_map.program, instruction.isa
        if not isinstance(instruction.target, int) or not program.is_added(instruction.target):
            return False
        changes_mode = instruction.traits & Trait.CHANGES_MODE
        first = program.instruction(ISAS[isa].other_mode if changes_mode else isa, instruction.target)
        return first is not None and first.traits & Trait.FULL_BARRIER == Trait.FULL_BARRIER

    def steps(self, target: Target) -> list[Step]:
        """Plan all that has been asked for, and return the steps for the target to commit. Raises RefusedError."""
        plan = plan_all(self._code_map, list(self._insertions()))
        if plan.refusals:
            kinds = self._after | self._before
            reasons = {insertion.point.address: reason for insertion, reason in plan.refusals.values()}
            raise RefusedError(*(self._refusal(at, kinds.get(at, "stores"), why) for at, why in reasons.items()))
        try:
            return apply_plan(plan, functools.partial(target.code_space, self._elf)).steps
        except CannotEncodeError as why:
            raise RefusedError(f"{self._elf.path}: the barriers cannot be joined to the file's code: {why}") from None

    def _insertions(self) -> Iterator[Insertion]:
        payloads = dict(self._replacements)
        for timing, barriers in (Timing.BEFORE, self._before), (Timing.AFTER, self._after):
            payloads |= {PatchPoint(address, timing): BarrierInstruction(kind) for address, kind in barriers.items()}
        for point, payload in payloads.items():
            yield Insertion(point, payload, Group(point.address), "barrier")

    def _refusal(self, address: int, kind: Barrier, why: str) -> str:
        return f"{self._elf.path}: cannot put a barrier at {address:#x}: {why}; in the source, {_FIX_IN_SOURCE[kind]}"
