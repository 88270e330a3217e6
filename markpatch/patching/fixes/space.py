"""What the linker of fixes asks of a target. A stored file leaves much to the dynamic linker; a process cannot."""

import abc
from collections.abc import Sequence
from typing import Protocol

from markpatch.arch.interface import AddedRow
from markpatch.arch.static_linking import ThreadWord
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.unwind import UnwindEntry
from markpatch.patching.target import ScratchRegion

PERSONALITY_ROUTINES = ("__gxx_personality_v0", "__gcc_personality_v0")  # Code with exception handlers names one.


class ImportedSymbol(NamedTuple):
    """A symbol whose address the dynamic linker decides: another file's, or one that another file may interpose."""

    name: str
    type: int  # STT_FUNC, STT_OBJECT and so on
    position: int | None = None  # its index among the target's dynamic symbols, which then gives its version
    library: str | None = None  # if it has no such index: the name of the library that provides it
    version: str | None = None
    is_new_library: bool = False  # whether the target does not load that library yet


class ImportFinder(abc.ABC):
    """Looks up the names that a file neither defines nor imports."""

    @abc.abstractmethod
    def find(self, name: str, version: str | None) -> ImportedSymbol | None:
        """Return a name's symbol in the first loaded library that has it: in some version, or else the default."""

    def find_in_standard_libraries(self, name: str, version: str | None) -> ImportedSymbol | None:
        """Do as `find` with libraries, such as libm, that are not loaded and that the target can be made to load."""
        return None

    @abc.abstractmethod
    def why_missing(self) -> str:
        """Return the reason why a name was not found, to follow "the target does not define it, and"."""


class LinkNeeds(NamedTuple):
    """How much space a linked fix and the rest of its patch take."""

    code_size: int  # at most, with any padding, but without unwind tables
    data_size: int  # of the writable bytes, which must start as zeros, at a multiple of 16
    run_by_loader: tuple[str, ...] = ()  # the names of its constructors and destructors, for messages


class LinkSpace(ScratchRegion):
    """A scratch region that can hold a linked fix. Its methods raise RefusedError for what the target cannot do.

    Each `address` is that of a word of its writable data.
    """

    @abc.abstractmethod
    def write_address(self, address: int, pointer: int) -> None:
        """Have a word hold the run-time value of a link-time pointer into the file or into this space."""

    @abc.abstractmethod
    def write_import(self, address: int, symbol: ImportedSymbol, addend: int) -> None:
        """Have a word hold the address of a symbol as the program sees it, plus a number."""

    @abc.abstractmethod
    def write_call_slot(self, address: int, symbol: ImportedSymbol) -> None:
        """Have a word lead straight to an imported function, and never to a program's PLT entry for it."""

    @abc.abstractmethod
    def write_indirect(self, address: int, resolver: int) -> None:
        """Have a word hold the result of the resolver of one of the file's indirect functions (IFUNC)."""

    @abc.abstractmethod
    def write_thread_word(self, address: int, word: ThreadWord, variable: ImportedSymbol | int) -> None:
        """Have a GOT entry describe a thread-local variable. A number is an offset among the file's own."""

    @abc.abstractmethod
    def add_compiled_frames(self, entries: Sequence[UnwindEntry]) -> None:
        """Let unwinders use the entries of an .eh_frame that has been linked among the added code."""

    @abc.abstractmethod
    def add_index_rows(self, rows: Sequence[AddedRow]) -> None:
        """Let unwinders use rows of the architecture's own unwind index, whose entries are among the added code."""

    @abc.abstractmethod
    def replace_last_constructor(self, pointer: int) -> int:
        """Have a function called in place of the file's last constructor. Returns that, which it must call first."""

    @abc.abstractmethod
    def replace_first_destructor(self, pointer: int) -> int:
        """Have a function called in place of the destructor that runs first. Returns that, which it must call last."""


class LinkTarget(Protocol):
    """The part of a `PatchTarget` that the linker uses."""

    def import_finder(self, elf: ElfFile) -> ImportFinder:
        """Return what looks up new imports for one of the target's files."""

    def link_space(self, elf: ElfFile, needs: LinkNeeds) -> LinkSpace:
        """Reserve the space for one of the files. All the patch's later code goes there too."""
