"""Moving instructions together with their relocations, which only an object file's have."""

import dataclasses
import functools
from typing import NamedTuple

from markpatch.arch.code import ENCODERS
from markpatch.arch.linking import Formula
from markpatch.arch.neutral import Instruction
from markpatch.elf.code_references import ENTRY_HOOKS, claims
from markpatch.elf.file import ElfFile
from markpatch.elf.objects import ObjectFile, ObjectRelocation
from markpatch.elf.rseq import SIGNATURE_SIZE, restartable_sequences


class Code(NamedTuple):
    """Instructions for an address. What the fields of their relocations hold does not count."""

    data: bytes
    links: tuple[ObjectRelocation, ...] = ()


def links_of(elf: ElfFile, instruction: Instruction) -> list[ObjectRelocation]:
    """The relocations in an instruction."""
    return elf.relocations_in(instruction.address, instruction.end) if isinstance(elf, ObjectFile) else []


def moved_code(elf: ElfFile, instruction: Instruction, at: int) -> Code:
    """As `Encoder.move`."""
    encoder, links = ENCODERS[instruction.isa], links_of(elf, instruction)
    if links and isinstance(instruction.target, int):
        code = encoder.relocate(dataclasses.replace(instruction, target=at), at)
        return ending_in_jump(elf, instruction, links[0], code, at)
    # Where a relocation supplies the distance, the linker allows for the new place.
    kinds = (elf.architecture.linking.kinds.get(link.type) for link in links)
    is_left_to_linker = any(kind is None or kind.formula in (Formula.RELATIVE, Formula.PAGES) for kind in kinds)
    code = encoder.copy(instruction) if is_left_to_linker else encoder.relocate(instruction, at)
    return Code(code, _shifted(elf, links, at + len(code) - instruction.end))


def call_as_jump(elf: ElfFile, call: Instruction, at: int) -> Code:
    """As `Encoder.call_as_jump`."""
    encoder, links = ENCODERS[call.isa], links_of(elf, call)
    if links and isinstance(call.target, int):
        return ending_in_jump(elf, call, links[0], encoder.jump(at, at), at)
    return Code(encoder.call_as_jump(call, at), _shifted(elf, links, at - call.address))


def ending_in_jump(elf: ElfFile, branch: Instruction, link: ObjectRelocation, code: bytes, at: int) -> Code:
    """Some code whose last instruction is a long jump, with a relocation that leads where a branch's does."""
    linking, size = elf.architecture.linking, ENCODERS[branch.isa].jump_size
    old, new = (linking.branch_field(branch.isa, it) for it in (branch.code, code[-size:]))
    addend = link.addend - linking.kinds[old.type].bias + linking.kinds[new.type].bias
    type = new.type if linking.kinds[link.type].formula is Formula.BRANCH else link.type  # which may want no stub
    return Code(code, (ObjectRelocation(at + len(code) - size + new.offset, type, link.symbol, addend),))


def _shifted(elf: ElfFile, links: list[ObjectRelocation], distance: int) -> tuple[ObjectRelocation, ...]:
    shifted = []
    for link in links:
        kind = elf.architecture.linking.kinds.get(link.type)
        addend = link.addend + (distance if kind and kind.counts_from_label else 0)
        shifted.append(ObjectRelocation(link.address + distance, link.type, link.symbol, addend))
    return tuple(shifted)


class Pins:
    """The code of a file that a linker or the kernel is going to look for, and so must stay as it is."""

    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf
        found = claims(elf) if isinstance(elf, ObjectFile) else ()
        self._tables = {address: claim.table for claim in found for address in range(claim.start, claim.end)}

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

    def reason(self, start: int, end: int) -> str | None:
        """Why the instruction with these bounds must stay; None if it need not."""
        elf, linking = self._elf, self._elf.architecture.linking
        if not self._restartable.isdisjoint(range(start, end)):
            return "it belongs to a restartable sequence, which the kernel knows by its address"
        if not isinstance(elf, ObjectFile):
            is_written = any(map(elf.relocations.at, range(start - elf.pointer_size + 1, end)))
            return "the dynamic linker writes to it" if is_written else None
        if table := next((self._tables[address] for address in range(start, end) if address in self._tables), None):
            return f"the table {table} refers to it"
        for link in elf.relocations_in(start - linking.sequence_tail, end):
            if link.type not in linking.kinds and link.type not in linking.thread_local:
                return f"the linker may rewrite it, for a relocation of type {link.type}"
        return None

    def is_entry_hook(self, address: int) -> bool:
        """Whether the instruction at an address is there only for a tracer, as a function starts."""
        return self._tables.get(address) in ENTRY_HOOKS
