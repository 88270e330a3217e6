"""The scratch region of a linked file: an added segment, with the changes to the dynamic section that it needs."""

from collections.abc import Sequence

from markpatch.elf.file import ElfFile
from markpatch.elf.relocations import DT_FINI, DT_INIT, DT_NEEDED
from markpatch.model import Edit
from markpatch.patching.target import Announcement, ScratchRegion
from markpatch.targets.file.dynamic import DynamicEditor
from markpatch.targets.file.extension import Extension


class AddedSegment(Extension, ScratchRegion):
    """Everything that one run adds to a file: code, data, libraries to load, and code to run at load time."""

    def __init__(self, elf: ElfFile, data_size: int, libraries: Sequence[str]) -> None:
        # A library with new markers may be opened after the runtime has looked around, so it has to announce itself.
        self._announces = data_size > 0 and DT_NEEDED in elf.dynamic and elf.interpreter is None
        self._libraries = libraries
        # The built-in probe has to see which file is standard error before the program can close that.
        self._runs_at_load = data_size > 0 and DT_NEEDED in elf.dynamic
        edits_dynamic = self._runs_at_load or bool(libraries)
        super().__init__(elf, data_size + (DynamicEditor.data_size(elf) if edits_dynamic else 0))
        self._dynamic = DynamicEditor(elf, self, self.data_address + data_size) if edits_dynamic else None

    def announcement(self) -> Announcement | None:
        """Return what the added load-time code needs to know, or None if no such code can or need run."""
        dynamic = self._dynamic
        if dynamic is None or not self._runs_at_load or not (self._announces or dynamic.runs_init):
            return None
        iterate_slot = dynamic.import_function("dl_iterate_phdr") if self._announces else None
        return Announcement(iterate_slot, dynamic.current(DT_INIT), dynamic.current(DT_FINI))

    def run_at_load(self, init: int, fini: int) -> None:
        """Make two added functions the file's DT_INIT and DT_FINI."""
        assert self._dynamic is not None  # there is an announcement
        self._dynamic.chain(DT_INIT, init)
        self._dynamic.chain(DT_FINI, fini)

    def dynamic_edits(self) -> list[Edit]:
        """Finish the dynamic section, and return the edits that are to be passed to `edits`."""
        if self._dynamic is None:
            return []
        for library in self._libraries:
            self._dynamic.add_needed(library)
        return self._dynamic.edits()
