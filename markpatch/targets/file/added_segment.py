"""The scratch region of a linked file: an added segment, with the changes to the dynamic section that it needs."""

from collections.abc import Sequence

from markpatch.elf.file import ElfFile
from markpatch.elf.relocations import DT_FINI, DT_INIT, DT_NEEDED
from markpatch.model import Edit
from markpatch.patching.steps import SetPointer
from markpatch.patching.target import Announcement, ScratchRegion
from markpatch.targets.file.dynamic import DynamicEditor
from markpatch.targets.file.edits import file_edits
from markpatch.targets.file.extension import DATA_SLACK, Extension


class AddedSegment(Extension, ScratchRegion):
    """Everything that one run adds to a file: code, data, libraries to load, and code to run at load time."""

    def __init__(self, elf: ElfFile, data_size: int, libraries: Sequence[str], is_for_fix: bool = False) -> None:
        """`is_for_fix` says that the data is a fix's, which may need relocations, and not that of probes."""
        has_probes = data_size > 0 and not is_for_fix
        # A library with new markers may be opened after the runtime has looked around, so it has to announce itself.
        self._announces = has_probes and DT_NEEDED in elf.dynamic and elf.interpreter is None
        self._libraries = libraries
        # The built-in probe has to see which file is standard error before the program can close that.
        self._runs_at_load = has_probes and DT_NEEDED in elf.dynamic
        edits_dynamic = self._runs_at_load or bool(libraries) or (is_for_fix and data_size > 0 and bool(elf.dynamic))
        slack = elf.architecture.static_linking.data_slack if is_for_fix else DATA_SLACK
        super().__init__(elf, data_size + (DynamicEditor.data_size(elf) if edits_dynamic else 0), slack)
        self._dynamic = DynamicEditor(elf, self, self.data_address + data_size, is_for_fix) if edits_dynamic else None
        self._constructor_edits: list[Edit] = []

    def import_function(self, name: str) -> int | None:
        return self._dynamic.import_function(name) if self._dynamic and self._runs_at_load else None

    def announcement(self) -> Announcement | None:
        """Return what the added load-time code needs to know, or None if no such code can run."""
        if dynamic := self._dynamic_with_init():
            iterate_slot = dynamic.import_function("dl_iterate_phdr") if self._announces else None
            return Announcement(iterate_slot, dynamic.current(DT_INIT), dynamic.current(DT_FINI))
        slot = self._first_constructor_slot()
        first = None if slot is None else self._elf.pointer(slot)
        return Announcement(None, first, None) if isinstance(first, int) and self._elf.is_code(first) else None

    def run_at_load(self, init: int, fini: int) -> None:
        """Make two added functions the file's DT_INIT and DT_FINI, or else make one its first constructor."""
        if dynamic := self._dynamic_with_init():
            dynamic.chain(DT_INIT, init)
            dynamic.chain(DT_FINI, fini)
        elif (slot := self._first_constructor_slot()) is not None:
            self._constructor_edits = file_edits(self._elf, [SetPointer("first constructor", slot, init)])

    def _dynamic_with_init(self) -> DynamicEditor | None:
        """Return the editor of the dynamic section, unless the file is static or its DT_INIT has no effect."""
        dynamic = self._dynamic
        return dynamic if dynamic and self._runs_at_load and (self._announces or dynamic.runs_init) else None

    def _first_constructor_slot(self) -> int | None:
        constructors = self._elf.section_named(".init_array")
        return constructors.address if constructors and constructors.size and self._elf.is_program else None

    def dynamic_edits(self) -> list[Edit]:
        """Finish the dynamic section, and return the edits that are to be passed to `edits`."""
        if self._dynamic is None:
            return self._constructor_edits
        for library in self._libraries:
            self._dynamic.add_needed(library)
        return [*self._constructor_edits, *self._dynamic.edits()]
