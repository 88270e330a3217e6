"""Leads a file's own uses of an imported function to its wrapper.

Calls through the PLT are diverted in the entry's code, since the dynamic linker may write its slot at any time. Every
other use reads a pointer that was relocated at start: a slot of the GOT, or a word of the file's data.
"""

import struct

from markpatch.analysis.plt import entry_for
from markpatch.arch.code import WRAPPER_CODE
from markpatch.arch.neutral import Instruction, Trait
from markpatch.elf.image import Image
from markpatch.elf.patch_records import WRAP_PREFIX
from markpatch.elf.relocations import Relocation, join_info, word_code
from markpatch.elf.symbols import STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE
from markpatch.patching.instructions import CodeMap
from markpatch.patching.steps import SetBytes, set_code
from markpatch.patching.target import CodeSpace
from markpatch.patching.wrappers.targets import WrappedImport, refusal


class ImportUses:
    """The places through which one file reaches an import."""

    def __init__(self, code_map: CodeMap, wrapped: WrappedImport) -> None:
        """Raises RefusedError unless all of them can be changed."""
        self._name, self._elf, symbol = wrapped
        elf, kinds = self._elf, self._elf.architecture.relocations
        if symbol.type not in (STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE):
            raise refusal(elf, self._name, "it is not a function")
        relocations = self._relocations_against(symbol.position)
        if unusual := next((each for each in relocations if each.type not in kinds), None):
            raise refusal(elf, self._name, f"its use at {unusual.address:#x} has a relocation of type {unusual.type}")
        has_entry = any(each.type == kinds.plt for each in relocations)
        self._entry = self._first_of_entry(code_map) if has_entry else None
        # A program whose symbol has a value takes the PLT entry for the function's address, wherever it has that.
        pointers = () if symbol.value and has_entry else (each for each in relocations if each.type != kinds.plt)
        self._pointers = [each for each in pointers if each.type == kinds.got or not self._addend(each)]
        if not self._entry and not self._pointers:
            raise refusal(elf, self._name, "the file imports it, but never uses it")
        if self._entry and (why := code_map.pins.reason(self._entry.address, self._entry.end)):
            raise refusal(elf, self._name, f"its PLT entry cannot be changed: {why}")

    def _relocations_against(self, index: int) -> list[Relocation]:
        size, found = self._elf.pointer_size, dict[int, Relocation]()
        lowest, highest = join_info(size, 1, index), join_info(size, 0, index + 1)
        for table in self._elf.relocations.tables:
            for address, info in zip(table.column(0), table.column(1), strict=True):
                if lowest <= info < highest and self._elf.segment_at(address) and (entry := table.at(address)):
                    found[address] = entry
        # Those of earlier patches lie outside the file's own sections, and are left alone.
        return [each for each in found.values() if self._is_own(each.address)]

    def _is_own(self, address: int) -> bool:
        own = [section for section in self._elf.sections if section.address and "markpatch" not in section.name]
        return not own or any(0 <= address - section.address < section.size for section in own)

    def _addend(self, relocation: Relocation) -> int:
        return self._elf.word_at(relocation.address) if relocation.addend is None else relocation.addend

    def _first_of_entry(self, code_map: CodeMap) -> Instruction:
        """Return the first instruction of the import's PLT entry, after any landing pad. Raises RefusedError."""
        isa, address = self._elf.architecture.instruction_sets[0].name, entry_for(code_map.analysis, self._name)
        first = None if address is None else code_map.program.instruction(isa, address)
        if first and first.traits & Trait.LANDING_PAD:
            first = code_map.program.instruction(isa, first.end)
        if first is None or len(first.code) < WRAPPER_CODE[isa].encoder.jump_size:
            raise refusal(self._elf, self._name, "its PLT entry cannot be found, or has an unusual form")
        return first

    def steps(self, image: Image, space: CodeSpace, wrapper: int) -> list[SetBytes]:
        """Return the changes to a file, or to the module that a process has of it, given a pointer to the wrapper."""
        steps = [self._entry_step(self._entry, image, space, wrapper)] if self._entry else []
        for relocation in self._pointers:
            if image is self._elf:
                steps += self._relocation_steps(relocation, wrapper)
            else:  # The target leaves out any pointer that its program has changed since.
                pointer = wrapper + (space.load_bias(self._elf) or 0)
                steps.append(self._pointer_step(image, "pointer", relocation.address, pointer))
        return steps

    def _entry_step(self, first: Instruction, image: Image, space: CodeSpace, wrapper: int) -> SetBytes:
        code = WRAPPER_CODE[first.isa]
        if image.read(first.address, len(first.code)) != first.code:
            raise refusal(self._elf, self._name, "something else has changed its PLT entry")
        if len(code.jump_to(first.address, wrapper)) > code.encoder.jump_size:  # The wrapper is in another mode.
            wrapper = space.add_code(code.jump_to(space.next_address(), wrapper))
        jump = code.encoder.jump(first.address, wrapper).ljust(len(first.code), code.encoder.filler[:1])
        return set_code(image, f"{self._name} (PLT entry)", first.isa, first.address, jump)

    def _relocation_steps(self, relocation: Relocation, wrapper: int) -> list[SetBytes]:
        """Return the changes that make a relocation of the import a relative one."""
        size, has_addend = self._elf.pointer_size, relocation.addend is not None
        fields = [relocation.address, self._elf.architecture.relocations.relative, *[wrapper] * has_addend]
        new = struct.pack(f"<{len(fields)}{word_code(size)}", *fields)
        texts = self._name, WRAP_PREFIX + self._name
        entry = SetBytes(
            f"{self._name} (relocation)", relocation.entry, self._elf.read(relocation.entry, len(new)), new, *texts
        )
        if has_addend and not self._elf.holds(relocation.address, size):
            return [entry]
        # The word is written even where the addend is not in it, so that another patch finds it taken.
        return [entry, self._pointer_step(self._elf, "pointer", relocation.address, wrapper)]

    def _pointer_step(self, image: Image, what: str, address: int, pointer: int) -> SetBytes:
        size, texts = self._elf.pointer_size, (self._name, WRAP_PREFIX + self._name)
        old, new = image.read(address, size), pointer.to_bytes(size, "little")
        return SetBytes(f"{self._name} ({what})", address, old, new, *texts)
