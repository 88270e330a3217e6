"""The space for a linked fix in a stored file: an added segment, whose pointers the dynamic linker fills in."""

from collections.abc import Sequence

from markpatch.arch.interface import AddedRow
from markpatch.arch.static_linking import ThreadWord
from markpatch.elf import relocations as dt
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PT_GNU_EH_FRAME
from markpatch.elf.unwind import UnwindEntry
from markpatch.errors import RefusedError
from markpatch.patching.fixes.space import PERSONALITY_ROUTINES, ImportedSymbol, LinkNeeds, LinkSpace
from markpatch.patching.steps import SetPointer
from markpatch.targets.file.added_segment import AddedSegment
from markpatch.targets.file.dynamic import DynamicEditor
from markpatch.targets.file.edits import file_edits


class LinkedSegment(AddedSegment, LinkSpace):
    """An added segment that holds a fix."""

    def __init__(self, elf: ElfFile, needs: LinkNeeds) -> None:
        super().__init__(elf, needs.data_size, (), is_for_fix=True)
        self._kinds, self._linking = elf.architecture.relocations, elf.architecture.static_linking

    def write_address(self, address: int, pointer: int) -> None:
        if self._elf.is_position_independent:
            self._relocate(address, self._kinds.relative, None, pointer)
        else:
            self._write_word(address, pointer)

    def write_import(self, address: int, symbol: ImportedSymbol, addend: int) -> None:
        self._relocate(address, self._kinds.absolute, symbol, addend)

    def write_call_slot(self, address: int, symbol: ImportedSymbol) -> None:
        """Use the PLT's type of relocation, which outside the PLT's own table is applied at start."""
        self._relocate(address, self._kinds.plt, symbol, 0)

    def write_indirect(self, address: int, resolver: int) -> None:
        self._relocate(address, self._elf.architecture.indirect_relocation, None, resolver)

    def write_thread_word(self, address: int, word: ThreadWord, variable: ImportedSymbol | int) -> None:
        kind = self._linking.thread_words[word]
        if isinstance(variable, ImportedSymbol):
            self._relocate(address, kind, variable, 0)
        elif word is ThreadWord.BLOCK_OFFSET:
            self._write_word(address, variable)
        elif word is ThreadWord.DESCRIPTOR:  # It keeps a stored addend in its second word.
            self._relocate(address, kind, None, variable)
            self._write_word(address + self._elf.pointer_size, variable)
        else:
            self._relocate(address, kind, None, 0 if word is ThreadWord.MODULE else variable)

    def add_compiled_frames(self, entries: Sequence[UnwindEntry]) -> None:
        self._frames.compiled += entries

    def add_index_rows(self, rows: Sequence[AddedRow]) -> None:
        self._frames.compiled_rows += rows

    def replace_last_constructor(self, pointer: int) -> int:
        return self._replace_last("constructor", ".init_array", dt.DT_INIT_ARRAY, dt.DT_INIT_ARRAYSZ, pointer)

    def replace_first_destructor(self, pointer: int) -> int:
        return self._replace_last("destructor", ".fini_array", dt.DT_FINI_ARRAY, dt.DT_FINI_ARRAYSZ, pointer)

    def _check_has_unwind_table(self) -> None:
        """Refuse a fix that has exception handlers, if no program header could lead an unwinder to them."""
        index = self._elf.architecture.unwind_index
        if self._elf.segment_of_type(index.segment_type if index else PT_GNU_EH_FRAME) is None:
            raise RefusedError(
                f"{self._elf.path}: has no unwind table, so the fix's exception handlers would never be found; "
                "compile the fix with -fno-exceptions"
            )

    def _replace_last(self, role: str, section_name: str, start_tag: int, size_tag: int, pointer: int) -> int:
        """Change the last pointer of an array of functions, and return its old value.

        A longer copy of the array would not do: static programs, and those from before glibc 2.34, know its bounds.
        """
        elf = self._elf
        section = elf.section_named(section_name)
        start, size = (section.address, section.size) if section else (0, 0)
        start, size = elf.dynamic.get(start_tag, start), elf.dynamic.get(size_tag, size)
        slot = start + size - elf.pointer_size
        earlier = elf.pointer(slot) if size >= elf.pointer_size else None
        if not isinstance(earlier, int) or not elf.is_code(elf.code_address(earlier)):
            raise RefusedError(
                f"{elf.path}: has no {section_name} through which the fix's {role}s could be run; "
                "make its variables plain, or static within a function"
            )
        self._constructor_edits += file_edits(elf, [SetPointer(f"last {role}", slot, pointer)])
        return earlier

    def _write_word(self, address: int, value: int) -> None:
        size = self._elf.pointer_size
        self.write_data(address, (value % (1 << 8 * size)).to_bytes(size, "little"))

    def _relocate(self, address: int, kind: int, symbol: ImportedSymbol | None, addend: int) -> None:
        """Add a dynamic relocation. The word holds the addend too, for the tables that have none."""
        if self._dynamic is None:
            raise RefusedError(f"{self._elf.path}: has no dynamic section, so nothing would relocate the fix's data")
        if symbol and symbol.name in PERSONALITY_ROUTINES:
            self._check_has_unwind_table()
        self._write_word(address, addend)
        self._dynamic.relocate(address, kind, _index_of(symbol, self._dynamic) if symbol else 0, addend)


def _index_of(symbol: ImportedSymbol, editor: DynamicEditor) -> int:
    """Return a symbol's index among the dynamic symbols, and add it and its library if the file lacks them."""
    if symbol.position is not None:
        return symbol.position
    assert symbol.library
    if symbol.is_new_library:
        editor.add_needed(symbol.library)
    return editor.add_import(symbol.name, symbol.type, symbol.library, symbol.version)
