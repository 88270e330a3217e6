"""The scratch region of a patch, as the space for a linked fix. Every pointer in it gets its final value at once."""

from collections.abc import Sequence

from markpatch.arch.cfi import leaf_frame
from markpatch.arch.interface import AddedRow
from markpatch.arch.static_linking import ThreadWord
from markpatch.elf.unwind import UnwindEntry
from markpatch.patching.fixes.space import ImportedSymbol, LinkSpace
from markpatch.targets.process.live_patches.binding import ModuleBinder
from markpatch.targets.process.modules import Module
from markpatch.targets.process.scratch_regions import ProcessRegion

_EXIT_HANDLER_FUNCTIONS = "__cxa_atexit", "__aeabi_atexit", "atexit", "on_exit", "__cxa_at_quick_exit"


class PartRegion(ProcessRegion, LinkSpace):
    """The region of one part of a patch."""

    def __init__(self, module: Module, binder: ModuleBinder, span: range, data_size: int) -> None:
        """`span` has the run-time addresses of the whole region, which starts with `data_size` bytes of data."""
        super().__init__(module.architecture, span.start + data_size, data_size, len(span) - data_size)
        self._module, self._binder, self.bias = module, binder, module.bias
        self.may_run_at_exit = False  # whether its code may register a function that the program runs as it exits

    def write_address(self, address: int, pointer: int) -> None:
        self._write_word(address, self.bias + pointer)

    def write_import(self, address: int, symbol: ImportedSymbol, addend: int) -> None:
        self.may_run_at_exit |= symbol.name in _EXIT_HANDLER_FUNCTIONS
        self._write_word(address, self._binder.address_of(symbol) + addend)

    def write_call_slot(self, address: int, symbol: ImportedSymbol) -> None:
        self.may_run_at_exit |= symbol.name in _EXIT_HANDLER_FUNCTIONS
        self._write_word(address, self._binder.function_of(symbol))

    def write_indirect(self, address: int, resolver: int) -> None:
        self._write_word(address, self._binder.choice_of(self._module, resolver))

    def write_thread_word(self, address: int, word: ThreadWord, variable: ImportedSymbol | int) -> None:
        value = self._binder.thread_word(word, variable)
        if word is ThreadWord.DESCRIPTOR:
            self.write_address(address, self._add_descriptor_function())
            address += self._module.pointer_size
        self._write_word(address, value)

    def _add_descriptor_function(self) -> int:
        """Add the function of a descriptor whose second word is a fixed distance from the thread pointer."""
        architecture = self._module.architecture
        glue = architecture.static_linking.thread_descriptor
        assert glue is not None
        start = self.add_code(glue.code)
        self.add_frame(leaf_frame(architecture.instruction_sets[0], range(start, start + len(glue.code))))
        return start

    def add_compiled_frames(self, entries: Sequence[UnwindEntry]) -> None:
        self._undescribed.frames.compiled += entries

    def add_index_rows(self, rows: Sequence[AddedRow]) -> None:
        self._undescribed.frames.compiled_rows += rows

    def replace_last_constructor(self, pointer: int) -> int:
        raise AssertionError("a fix that has constructors gets no space in a process")

    def replace_first_destructor(self, pointer: int) -> int:
        raise AssertionError("a fix that has destructors gets no space in a process")

    def _write_word(self, address: int, value: int) -> None:
        size = self._module.pointer_size
        self.write_data(address, (value % (1 << 8 * size)).to_bytes(size, "little"))
