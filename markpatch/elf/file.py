"""Reads an executable or a shared library from its file."""

import bisect
import ctypes
import functools
import itertools
import mmap
import os
import stat
from collections.abc import Iterator
from typing import Self

from markpatch.classes import NamedTuple
from markpatch.elf import added, headers
from markpatch.elf.headers import Section
from markpatch.elf.image import Image, Note, parse_notes
from markpatch.elf.relocations import (
    DT_DEBUG,
    DT_FLAGS_1,
    DT_NEEDED,
    DT_SONAME,
    DT_STRSZ,
    DT_STRTAB,
    DT_SYMTAB,
    DynamicRelocations,
    Relocation,
    read_dynamic,
)
from markpatch.elf.symbols import ENTRY, Locator, Symbol, SymbolTable
from markpatch.errors import BadFileError
from markpatch.model import Import, Pointer

Contents = bytes | mmap.mmap
DEBUG_FILE = "it is a separate debug file, with no code in it; give the program or library that it belongs to"
STRIPPED_MARK = "markpatch-stripped"  # the first symbol of a .symtab that markpatch gave to a stripped file
TRAMPOLINE_PREFIX = "markpatch_moved_"  # of the symbol of each trampoline
_DF_1_PIE = 0x8000000
_BUFFER_WORDS = 16  # A Py_buffer has fewer fields than this, and the first is its address.


class FileIdentity(NamedTuple):
    """Tells a stored file from every other, and from itself after a change."""

    device: int
    inode: int
    size: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        """Return the identity in a file's status."""
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)


def map_file(path: str) -> tuple[Contents, os.stat_result]:
    """Map a regular file into memory, and return its bytes and its status. Raises BadFileError."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not block us
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                kind = "a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
                raise BadFileError(f"{path}: is {kind}")
            return (mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) if status.st_size else b""), status
        finally:
            os.close(descriptor)
    except OSError as error:
        raise BadFileError(f"{path}: cannot be read: {error.strerror}") from error


def address_of_bytes(data: Contents | bytearray) -> int:
    """Return where some read-only bytes are. ctypes itself gives the address only of a writable buffer."""
    view = (ctypes.c_void_p * _BUFFER_WORDS)()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(data), view, 0)
    address: int = view[0] or 0
    ctypes.pythonapi.PyBuffer_Release(view)
    return address


class ElfFile(Image):
    """An executable or a shared library on disk. Its headers are checked at once, and the rest is read on demand."""

    has_sought_debug_file = False

    def __init__(self, path: str, data: Contents, identity: FileIdentity | None = None) -> None:
        self.path = path
        self.identity = identity
        self.data = data
        self.symbol_file = self.dwarf_file = self  # the files that supply symbols and DWARF; see `use_debug_file`
        self.rejected_debug_files: list[str] = []  # one message for each debug file that was found but is of no use
        self.header = headers.read_header(path, data[:64])
        self.architecture = self.header.architecture
        self.segments = headers.read_segments(path, self.header, self.bytes_at)
        self.sections = headers.read_sections(path, self.header, self.bytes_at)
        if self.is_debug_file:  # its program headers may still give the sizes that the program has
            self.segments = [segment._replace(file_size=0) for segment in self.segments]
        for segment in self.segments:
            if segment.type == headers.PT_LOAD and segment.file_size:
                self._check_range(segment.offset, segment.file_size, f"the segment at {segment.address:#x}")
                if segment.file_size > segment.size or segment.end > 1 << 8 * self.pointer_size:
                    raise self.corrupt(f"the segment at {segment.address:#x} has an impossible size")
        for section in self.sections:
            if section.type not in (0, headers.SHT_NOBITS) and section.size:
                self._check_range(section.offset, section.size, f"section {section.name or '(unnamed)'}")
        if self.header.type != headers.ET_REL and not any(s.type == headers.PT_LOAD for s in self.segments):
            raise self.corrupt("it has no loadable segment")

    @functools.cached_property
    def is_debug_file(self) -> bool:
        """Whether the file has only a program's symbols and debug data, as from `objcopy --only-keep-debug`."""
        code = [section for section in self.sections if section.flags & headers.SHF_EXECINSTR and section.size]
        return bool(code) and all(section.type == headers.SHT_NOBITS for section in code)

    def _check_range(self, offset: int, size: int, what: str) -> None:
        if offset + size > len(self.data):
            raise BadFileError(
                f"{self.path}: truncated or corrupt: it has {len(self.data)} bytes, "
                f"and {what} would end at {offset + size}"
            )

    def bytes_at(self, offset: int, size: int, what: str = "a table") -> bytes:
        """Return `size` bytes at a file offset, or raise BadFileError. `what` names them in the error."""
        self._check_range(offset, size, what)
        return self.data[offset : offset + size]

    def contents(self, section: Section) -> bytes:
        """Return a section's bytes, which are empty if the file stores none."""
        return b"" if section.type == headers.SHT_NOBITS else self.bytes_at(section.offset, section.size)

    def section_named(self, name: str) -> Section | None:
        """Return the first section with this name, if there is one."""
        return next((section for section in self.sections if section.name == name), None)

    def contents_named(self, name: str) -> bytes:
        """Return the bytes of the first section with this name, which are empty if there is no such section."""
        section = self.section_named(name)
        return self.contents(section) if section else b""

    def offset_of(self, address: int, size: int = 1) -> int:
        """Return the file offset of `size` bytes at an address. Raises BadFileError unless the file holds them all."""
        segment = self.segment_at(address)
        if segment is None or address + size > segment.address + segment.file_size:
            raise self.corrupt(f"it refers to {size} bytes at {address:#x}, which it does not hold")
        return segment.offset + address - segment.address

    def read(self, address: int, size: int) -> bytes:
        offset = self.offset_of(address, size)
        return self.data[offset : offset + size]

    @property
    def stored(self) -> "ElfFile":
        return self

    def read_stored(self, address: int, size: int) -> bytes:
        """Return up to `size` bytes at an address as the file stores them, before any relocation is applied."""
        return self.read_up_to(address, size)

    def import_at(self, address: int) -> str | None:
        """Return the name of the undefined symbol that an object file's address stands for. A linked file has none."""
        return None

    def keeps_distance(self, first: int, second: int) -> bool:
        """Return whether two addresses stay the same distance apart at run time. Object files' sections do not."""
        return True

    def word_at(self, address: int) -> int:
        """Return the pointer-sized value that the file stores at an address, before relocation."""
        if not self.holds(address) and self.segment_at(address):
            return 0  # .bss
        return int.from_bytes(self.read(address, self.pointer_size), "little")

    @property
    def is_position_independent(self) -> bool:
        """Whether the file can be loaded at any address, as a library or a PIE can."""
        return self.header.type == headers.ET_DYN

    @property
    def is_program(self) -> bool:
        """Whether the file is an executable, not a shared library."""
        return not self.is_position_independent or bool(self.dynamic.get(DT_FLAGS_1, 0) & _DF_1_PIE)

    @property
    def is_main_program(self) -> bool:
        """Whether the file is an executable, even if it is a PIE from a linker too old to mark it as one."""
        return self.is_program or DT_DEBUG in self.dynamic

    @property
    def interpreter(self) -> str | None:
        """The path of the dynamic linker that the kernel starts for this file, if any."""
        for segment in self.segments:
            if segment.type == headers.PT_INTERP:
                return os.fsdecode(self.bytes_at(segment.offset, segment.file_size).partition(b"\0")[0])
        return None

    @functools.cached_property
    def dynamic(self) -> dict[int, int]:
        """The last value of each tag of the dynamic section."""
        return dict(read_dynamic(self))

    @functools.cached_property
    def needed(self) -> list[str]:
        """The names of the libraries that the file asks the dynamic linker for (DT_NEEDED)."""
        return self.dynamic_strings(DT_NEEDED)

    @functools.cached_property
    def soname(self) -> str | None:
        """The name by which other files ask for this one (DT_SONAME)."""
        return next(iter(self.dynamic_strings(DT_SONAME)), None)

    def dynamic_strings(self, wanted: int) -> list[str]:
        """Return the text of each entry of the dynamic section that has this tag."""
        strings = self.dynamic.get(DT_STRTAB)
        if strings is None:
            return []
        return [os.fsdecode(self.string(strings + value)) for tag, value in read_dynamic(self) if tag == wanted]

    def imports(self, *names: str) -> bool:
        """Return whether the file takes any of these symbols from another file."""
        return any(not symbol.is_defined for name in names for symbol in self.dynamic_symbols.named(name))

    @functools.cached_property
    def relocations(self) -> DynamicRelocations:
        """The relocations that are applied when the file is loaded."""
        return DynamicRelocations(self, self.dynamic)

    def is_relocated(self, address: int) -> bool:
        """Return whether loading changes the word at an address."""
        return self.relocations.at(address) is not None or address in self.relocations.packed()

    def pointer(self, address: int) -> Pointer:
        relocation = self.relocations.at(address)
        return self.word_at(address) if relocation is None else self.resolve(relocation)

    def resolve(self, relocation: Relocation) -> Pointer:
        """Return the pointer that a dynamic relocation stores."""
        kinds = self.architecture.relocations
        addend = self.word_at(relocation.address) if relocation.addend is None else relocation.addend
        if relocation.type == kinds.relative:
            return addend % (1 << 8 * self.pointer_size)
        if relocation.type not in kinds:
            return Import(f"(relocation type {relocation.type})")
        value = self.symbol_pointer(relocation.symbol)
        if isinstance(value, Import) or relocation.type != kinds.absolute:
            return value
        return (value + addend) % (1 << 8 * self.pointer_size)

    def symbol_pointer(self, index: int) -> Pointer:
        symbol = self.dynamic_symbol(index)
        return symbol.value if symbol.is_defined else Import(symbol.name)

    def stored_pointer(self, address: int) -> Pointer:
        return self.pointer(address)

    def is_in_plt(self, address: int) -> bool:
        """Return whether an address is in one of the sections of the PLT."""
        return any(address in span for span in self._plt)

    @functools.cached_property
    def _plt(self) -> list[range]:
        tables = (section for section in self.sections if section.name.startswith(".plt"))
        return [range(section.address, section.address + section.size) for section in tables]

    def import_in_slot(self, address: int) -> str | None:
        """Return the name of the symbol that the dynamic linker puts at an address, if that is a slot of the GOT."""
        tables = (section for section in self.sections if section.name in (".got", ".got.plt"))
        is_slot = any(0 <= address - section.address < section.size for section in tables)
        relocation = self.relocations.at(address) if is_slot else None
        return self.dynamic_symbol(relocation.symbol).name if relocation and relocation.symbol else None

    def dynamic_symbol(self, index: int) -> Symbol:
        """Return the dynamic symbol with this index, or raise BadFileError."""
        try:
            return self.dynamic_symbols[index]
        except IndexError:
            raise self.corrupt(f"it refers to dynamic symbol {index}, which does not exist") from None

    def use_debug_file(self, other: "ElfFile") -> None:
        """Take symbols and DWARF from a separate debug file, where this file lacks them."""
        vars(self).pop("symbols", None)
        self.symbol_file = self if self.has_own_symbol_table else other
        self.dwarf_file = self if self.has_debug_information else other

    @property
    def has_debug_information(self) -> bool:
        """Whether the file itself has DWARF."""
        return any(section.name in (".debug_info", ".zdebug_info") for section in self.sections)

    @functools.cached_property
    def has_own_symbol_table(self) -> bool:
        """Whether the file has the .symtab that the linker made. One that markpatch added does not count."""
        if not any(section.type == headers.SHT_SYMTAB for section in self.sections):
            return False
        return len(self.own_symbols) < 2 or self.own_symbols[1].name != STRIPPED_MARK

    @property
    def has_symbol_table(self) -> bool:
        """Whether `symbols` is the linker's full table, from this file or from a separate debug file."""
        return self.symbol_file.has_own_symbol_table

    @functools.cached_property
    def symbols(self) -> SymbolTable:
        return self.symbol_file.own_symbols if self.has_symbol_table else self.own_symbols

    @functools.cached_property
    def own_symbols(self) -> SymbolTable:
        """This file's .symtab, or else its dynamic symbols. A debug file is never used."""
        return self._symbol_section(headers.SHT_SYMTAB) or self.dynamic_symbols

    @functools.cached_property
    def dynamic_symbols(self) -> SymbolTable:
        """The dynamic symbol table, found by its section or else through the dynamic section."""
        if table := self._symbol_section(headers.SHT_DYNSYM):
            return table
        tags = self.dynamic
        if not all(tag in tags for tag in (DT_SYMTAB, DT_STRTAB, DT_STRSZ)):
            return SymbolTable(self.architecture)
        # With no section header to give its size, the table ends where the next one starts.
        start = tags[DT_SYMTAB]
        starts = [value for tag, value in tags.items() if tag in _TABLE_TAGS] + [at for at, _ in self.added_ranges]
        following = (value for value in starts if value > start)
        size = min(following, default=start + ENTRY[self.pointer_size].size) - start
        names = self.read(tags[DT_STRTAB], tags[DT_STRSZ])
        return SymbolTable(self.architecture, self.read_up_to(start, size), names, path=self.path)

    def _symbol_section(self, kind: int, locate: Locator | None = None) -> SymbolTable | None:
        """Return the symbol table in the first section of a type, if there is such a section."""
        section = next((section for section in self.sections if section.type == kind), None)
        if section is None:
            return None
        if section.link >= len(self.sections) or section.entry_size != ENTRY[self.pointer_size].size:
            raise self.corrupt(f"the header of symbol table {section.name} is invalid")
        names = self.contents(self.sections[section.link])
        return SymbolTable(self.architecture, self.contents(section), names, section.offset, locate, self.path)

    def section_notes(self, name: str) -> Iterator[Note]:
        """Yield the notes in the sections with this name. Their positions are file offsets."""
        for section in self.sections:
            if section.name == name:
                yield from parse_notes(self.contents(section), section.offset)

    def is_code(self, address: int, size: int = 1) -> bool:
        if self._main_code[0] <= address and address + size <= self._main_code[1]:
            return True
        # Some linkers put the headers and constants in the executable segment too.
        if not super().is_code(address, size):
            return False
        if not self.sections:
            return True
        starts, farthest_ends = self._code_bounds
        position = bisect.bisect(starts, address)
        return position > 0 and address < farthest_ends[position - 1]

    @functools.cached_property
    def _main_code(self) -> tuple[int, int]:
        """The (start, end) of the largest range of code, in which nearly every address that is asked about lies."""
        start, end = max(self.code_ranges, key=lambda span: span[1] - span[0], default=(0, 0))
        holders = [load for load in self.loads if load.address < end and start < load.end]
        return (start, end) if len(holders) == 1 and self.holds(start, end - start, headers.PF_X) else (0, -1)

    @functools.cached_property
    def _code_bounds(self) -> tuple[list[int], list[int]]:
        """The starts of the code ranges in order, and for each the farthest end of a range that starts by then."""
        ends = itertools.accumulate((end for _, end in self.code_ranges), max)
        return [start for start, _ in self.code_ranges], list(ends)

    @functools.cached_property
    def code_ranges(self) -> list[tuple[int, int]]:
        """The (start, end) of each executable section, or of each executable segment if there are no sections."""
        if not self.sections:
            return [(s.address, s.address + s.file_size) for s in self.loads if s.flags & headers.PF_X]
        return sorted(
            (section.address, section.address + section.size)
            for section in self.sections
            if section.flags & headers.SHF_EXECINSTR and section.type != headers.SHT_NOBITS
        )

    @functools.cached_property
    def added_ranges(self) -> list[tuple[int, int]]:
        """The (start, end) of each range of code that markpatch has added."""
        header = self.added_header
        if header is None or not header.range_count:
            return []
        base = header.segment.address
        rows = list(added.RANGE.iter_unpack(self.read(base + header.ranges, header.range_count * added.RANGE.size)))
        if not all(start <= end <= header.segment.file_size for start, end in rows):
            raise self.corrupt("its list of added code is out of bounds")
        return [(base + start, base + end) for start, end in rows]


# Dynamic tags whose values are the addresses of tables: hashes, strings, relocations, versions.
_TABLE_TAGS = (4, 5, 7, 17, 23, 36, 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFC, 0x6FFFFFFE)
