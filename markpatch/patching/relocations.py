"""Moves instructions together with their relocations, and knows which instructions must not move at all."""

import functools
import math

from markpatch.analysis.rseq import SIGNATURE_SIZE, restartable_sequences
from markpatch.arch.code import ENCODERS
from markpatch.arch.linking import Formula
from markpatch.arch.neutral import Instruction
from markpatch.classes import dataclass, replace
from markpatch.elf.code_references import ENTRY_HOOKS, claims
from markpatch.elf.file import ElfFile
from markpatch.elf.objects import ObjectFile, ObjectRelocation


@dataclass(slots=True)
class Code:
    """Instructions that were encoded for one address. In an object file, they come with their relocations."""

    data: bytes
    relocations: tuple[ObjectRelocation, ...] = ()


def relocations_of(elf: ElfFile, instruction: Instruction) -> list[ObjectRelocation]:
    """Return the relocations in an instruction. Only an object file has any."""
    return elf.relocations_in(instruction.address, instruction.end) if isinstance(elf, ObjectFile) else []


def moved_code(elf: ElfFile, instruction: Instruction, at: int) -> Code:
    """Return code for the address `at` that does what an instruction did in its place. It must not be a call."""
    encoder, relocations = ENCODERS[instruction.isa], relocations_of(elf, instruction)
    if not relocations:
        return Code(encoder.relocate(instruction, at))
    if isinstance(instruction.target, int):
        code = encoder.relocate(replace(instruction, target=at), at)
        return ending_in_jump(elf, instruction, relocations[0], code, at)
    # Where a relocation supplies the distance, the linker allows for the new place.
    kinds = (elf.architecture.linking.kinds.get(relocation.type) for relocation in relocations)
    is_left_to_linker = any(kind is None or kind.formula in (Formula.RELATIVE, Formula.PAGES) for kind in kinds)
    code = encoder.copy(instruction) if is_left_to_linker else encoder.relocate(instruction, at)
    return Code(code, _shifted(elf, relocations, at + len(code) - instruction.end))


def call_as_jump(elf: ElfFile, call: Instruction, at: int) -> Code:
    """Return a jump for the address `at` that leads where a call did."""
    encoder, relocations = ENCODERS[call.isa], relocations_of(elf, call)
    if relocations and isinstance(call.target, int):
        return ending_in_jump(elf, call, relocations[0], encoder.jump(at, at), at)
    return Code(encoder.call_as_jump(call, at), _shifted(elf, relocations, at - call.address))


def ending_in_jump(elf: ElfFile, branch: Instruction, relocation: ObjectRelocation, code: bytes, at: int) -> Code:
    """Give the long jump that ends some code a relocation, which leads where that of a branch did."""
    linking, size = elf.architecture.linking, ENCODERS[branch.isa].jump_size
    old, new = (linking.branch_field(branch.isa, data) for data in (branch.code, code[-size:]))
    addend = relocation.addend - linking.kinds[old.type].bias + linking.kinds[new.type].bias
    # Any other type, such as one that forbids a PLT entry, keeps its meaning only if it stays.
    type = new.type if linking.kinds[relocation.type].formula is Formula.BRANCH else relocation.type
    return Code(code, (ObjectRelocation(at + len(code) - size + new.offset, type, relocation.symbol, addend),))


def _shifted(elf: ElfFile, relocations: list[ObjectRelocation], distance: int) -> tuple[ObjectRelocation, ...]:
    """Return the relocations of an instruction that has moved by some distance."""
    shifted = []
    for relocation in relocations:
        kind = elf.architecture.linking.kinds.get(relocation.type)
        addend = relocation.addend + (distance if kind and kind.counts_from_label else 0)
        shifted.append(ObjectRelocation(relocation.address + distance, relocation.type, relocation.symbol, addend))
    return tuple(shifted)


class Pins:
    """Knows the code of a file that a linker or the kernel will look for, and that must therefore stay as it is."""

    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf
        found = claims(elf) if isinstance(elf, ObjectFile) else ()
        self._tables = {address: claim.table for claim in found for address in range(claim.start, claim.end)}
        self._kept: list[tuple[range, str]] = []

    def keep(self, span: range, why: str) -> None:
        """Pin some more bytes, which another change is going to overwrite."""
        self._kept.append((span, why))

    @functools.cached_property
    def _restartable(self) -> set[int]:
        """The bytes of restartable sequences, and of the signatures before their abort handlers.

        The instruction before a sequence counts too. It usually announces the sequence to the kernel, which forgets
        that if it preempts the thread anywhere but inside.
        """
        pinned: set[int] = set()
        for start, end, abort in restartable_sequences(self._elf):
            pinned.update(range(start - 1, end), range(abort - SIGNATURE_SIZE, abort))
        return pinned

    @functools.cached_property
    def _lowest_relocated(self) -> float:
        """The lowest address that the dynamic linker writes to. In most files that is after all the code."""
        return min((min(table.column(0), default=math.inf) for table in self._elf.relocations.tables), default=math.inf)

    @functools.cached_property
    def _first_possible(self) -> float:
        """An address before which nothing is pinned."""
        return 0 if isinstance(self._elf, ObjectFile) else min(self._lowest_relocated, *self._restartable, math.inf)

    def reason(self, start: int, end: int) -> str | None:
        """Return why the instruction with these bounds must stay as it is, or None if it need not."""
        elf = self._elf
        for span, why in self._kept:
            if span.start < end and start < span.stop:
                return why
        if end <= self._first_possible:
            return None
        if self._restartable and not self._restartable.isdisjoint(range(start, end)):
            return "it belongs to a restartable sequence, which the kernel knows by its address"
        if not isinstance(elf, ObjectFile):
            is_written = end > self._lowest_relocated and any(
                map(elf.relocations.at, range(start - elf.pointer_size + 1, end))
            )
            return "the dynamic linker writes to it" if is_written else None
        linking = elf.architecture.linking
        if table := next((self._tables[address] for address in range(start, end) if address in self._tables), None):
            return f"the table {table} refers to it"
        for relocation in elf.relocations_in(start - linking.sequence_tail, end):
            if relocation.type not in linking.kinds and relocation.type not in linking.thread_local:
                return f"the linker may rewrite it, for a relocation of type {relocation.type}"
        return None

    def is_entry_hook(self, address: int) -> bool:
        """Return whether an instruction is one that the compiler put at a function's start for a kernel tracer."""
        return self._tables.get(address) in ENTRY_HOOKS
