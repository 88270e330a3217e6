"""Adds trampolines to an object file, at the end of the section that holds the patched code.

So a linker or the kernel keeps, drops, groups and frees them together with that code, and jumps to and from them need
no relocation.
"""

from markpatch.arch.cfi import FrameRules
from markpatch.arch.code import ENCODERS
from markpatch.arch.encoder import CannotEncodeError
from markpatch.elf.objects import ObjectRelocation
from markpatch.elf.symbols import STT_FUNC, STT_NOTYPE
from markpatch.errors import RefusedError
from markpatch.patching.relocations import Code
from markpatch.patching.target import CodeSpace
from markpatch.targets.objects.changes import NewSymbol, ObjectChanges
from markpatch.targets.objects.unwind_rows import UnwindRows

_CONCATENATED = (".init", ".fini")  # Each file holds one piece of a single function in these.


def keep_padding(changes: ObjectChanges, index: int) -> None:
    """Make the nops that follow a section of code part of it, so that they can be overwritten or followed."""
    elf, section = changes.elf, changes.elf.sections[index]
    if section.name in _CONCATENATED:
        raise RefusedError(f"{elf.path}: its section {section.name} runs on into another file's, so it cannot grow")
    if len(changes.section(index)) == section.size:
        changes.section(index).extend(elf.linked_contents(index)[section.size :])


class ObjectCodeSpace(CodeSpace):
    """The space for added code at the end of one section.

    Its addresses continue from the section's, even where another section has the same made-up addresses.
    """

    def __init__(self, changes: ObjectChanges, index: int) -> None:
        keep_padding(changes, index)
        self._changes, self._index = changes, index
        self._base = changes.elf.sections[index].address
        self._data = changes.section(index)
        self._unwind_rows = UnwindRows(changes, index)
        self._pending_relocations: list[ObjectRelocation] = []  # the relocations of the code that is being put together

    def take(self, code: Code) -> bytes:
        """Return the bytes of some code, and keep its relocations for the next `add_code`."""
        self._pending_relocations += code.relocations
        return code.data

    def next_address(self, align: int = 16) -> int:
        end = self._base + len(self._data)
        return end + -end % align

    def add_code(self, data: bytes, align: int = 16) -> int:
        address = self.next_address(align)
        self._data += bytes(address - self.next_address(1)) + data
        self._changes.relocate(self._index, self._pending_relocations)
        self._pending_relocations = []
        return address

    def code_at(self, address: int, size: int) -> bytes:
        return bytes(self._data[address - self._base :][:size])

    def rewrite_code(self, address: int, data: bytes) -> None:
        self._data[address - self._base : address - self._base + len(data)] = data

    def add_frame(self, frame: FrameRules) -> None:
        self._unwind_rows.add(frame)

    def add_relay(self, frame: FrameRules, code: bytes) -> None:
        self._unwind_rows.add_relay(frame)

    def add_symbol(self, name: str, pointer: int, size: int) -> None:
        elf = self._changes.elf
        isa, start = elf.architecture.isa_of_pointer(pointer), elf.code_address(pointer)
        relocated = {relocation.address for relocation in self._changes.relocations[self._index]}
        if set(ENCODERS[isa.name].page_dependent(self.code_at(start, size), start)) - relocated:
            raise CannotEncodeError(f"the section {elf.sections[self._index].name} is too large; patch the linked file")
        if letter := isa.mapping_letter:
            self._changes.symbols.append(NewSymbol(f"${letter}", self._index, start - self._base, 0, STT_NOTYPE))
        self._changes.symbols.append(NewSymbol(name, self._index, pointer - self._base, size, STT_FUNC))
