"""The files behind the modules of processes, each opened once."""

import os

from markpatch.classes import NamedTuple
from markpatch.elf.debug_files import attach_debug_file
from markpatch.elf.file import Contents, ElfFile, FileIdentity
from markpatch.markers import records, usdt

_MARKED = (records.SECTION, usdt.SECTION)


class FileVersion(NamedTuple):
    """Identifies a mapped file, and tells it from a later one at the same path."""

    file: tuple[str, int]
    path: str
    changed_ns: int  # 0 if it cannot be seen any more


class OpenFiles:
    """The files of modules, which several processes can share with all that has been learnt of them."""

    def __init__(self) -> None:
        self.by_version: dict[FileVersion, ElfFile] = {}
        self._expected: dict[FileIdentity | None, ElfFile] = {}

    def expect(self, file: ElfFile) -> None:
        """Offer a file from `open_linked` to the first module that turns out to be loaded from it."""
        self._expected[file.identity] = _with_debug_file(file)

    def open(self, path: str, data: Contents, status: os.stat_result) -> ElfFile:
        """Return a file from `map_file`, which goes by `path` from now on. Raises BadFileError."""
        if file := self._expected.pop(FileIdentity.of(status), None):
            file.path = path
            return file
        return _with_debug_file(ElfFile(path, data))


def _with_debug_file(file: ElfFile) -> ElfFile:
    """Attach the debug file of a file that has markers. The names and lines of the others are not worth the time."""
    if any(map(file.section_named, _MARKED)):
        attach_debug_file(file)
    return file
