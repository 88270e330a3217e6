"""Edits the dynamic section of a file that is being extended (docs/segments.md).

A table that must grow is copied to the added bytes, and the old one stays where it is.
"""

import functools
import os
import struct

from markpatch.elf import headers
from markpatch.elf import relocations as dt
from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import ENTRY, GLOBAL, STT_FUNC, STT_GNU_IFUNC, STT_OBJECT, WEAK, pack_symbol
from markpatch.elf.versions import UNVERSIONED
from markpatch.errors import RefusedError
from markpatch.model import Edit
from markpatch.targets.file.extension import Extension
from markpatch.targets.file.layout import round_up
from markpatch.targets.file.version_needs import VersionNeeds

MOST_IMPORTS = 8  # by `import_function`, whose pointers the editor holds
SPARE_ENTRIES = 24  # in a copy of the dynamic section; those left over serve later extensions
_DF_BIND_NOW, _DF_1_NOW = 8, 1
# glibc adds the load address to these entries, in place.
_REBASED = (
    *(dt.DT_HASH, dt.DT_GNU_HASH, dt.DT_STRTAB, dt.DT_SYMTAB, dt.DT_VERSYM),
    *(dt.DT_PLTGOT, dt.DT_RELA, dt.DT_REL, dt.DT_RELR, dt.DT_JMPREL),
)


class DynamicEditor:
    """Collects one run's changes to the dynamic section and to the tables that it lists."""

    @staticmethod
    def data_size(elf: ElfFile) -> int:
        """Return how many writable bytes to reserve for the editor in the Extension. They need no alignment."""
        return elf.pointer_size * (1 + MOST_IMPORTS + 2 * (len(dt.read_dynamic(elf)) + 1 + SPARE_ENTRIES))

    def __init__(self, elf: ElfFile, extension: Extension, data_address: int, may_be_static: bool = False) -> None:
        """`may_be_static` lets a static PIE be edited, which applies its own relocations and can import nothing."""
        tags = elf.dynamic
        self._is_static = not tags or (elf.is_program and elf.segment_of_type(headers.PT_INTERP) is None)
        if self._is_static and not may_be_static:
            kind = "a static PIE" if elf.is_position_independent else "statically linked"
            raise RefusedError(f"{elf.path}: is {kind}, so no dynamic linker runs to load or look up anything for it")
        if not all(tag in tags for tag in (dt.DT_SYMTAB, dt.DT_STRTAB, dt.DT_STRSZ)):
            raise elf.corrupt("its dynamic section lists no symbols or no strings")
        extension.write_data(data_address, bytes(self.data_size(elf)))
        self._elf = elf
        self._extension = extension
        self._import_slots = round_up(data_address, elf.pointer_size)
        self._segment = next(segment for segment in elf.segments if segment.type == headers.PT_DYNAMIC)
        self._layout = struct.Struct("<" + dt.word_code(elf.pointer_size) * 2)
        self._original = extension.dynamic_entries()
        self._entries = list(self._original)
        self._strings = elf.read(tags[dt.DT_STRTAB], tags[dt.DT_STRSZ])
        self._has_addends = dt.DT_RELA in tags or (dt.DT_REL not in tags and elf.pointer_size == 8)
        self._imports: dict[str, int] = {}
        self._symbols: list[tuple[bytes, int]] = []  # added entries, with their version indexes
        self._added_imports: dict[tuple[str, str | None], int] = {}  # the index of each, by its name and version
        self._relocations = bytearray()  # added entries
        self._edits: list[Edit] | None = None

    def current(self, tag: int) -> int | None:
        """Return the value of a tag with the changes so far, or None if there is no such entry."""
        return dict(self._entries).get(tag)

    def add_needed(self, library: str) -> None:
        """Have a library loaded after those that the file needs already."""
        self._check_open()
        name = self._encoded(library, "library")
        needed = [index for index, (tag, _) in enumerate(self._entries) if tag == dt.DT_NEEDED]
        if not any(self._strings.startswith(name, self._entries[index][1]) for index in needed):
            self._entries.insert(max(needed, default=-1) + 1, (dt.DT_NEEDED, self._string(name)))

    def chain(self, tag: int, address: int) -> int | None:
        """Make `address` the DT_INIT or DT_FINI function. Returns the earlier one, which it must call."""
        self._check_open()
        if tag not in (dt.DT_INIT, dt.DT_FINI):
            raise RefusedError(f"{self._elf.path}: dynamic tag {tag} is neither DT_INIT nor DT_FINI")
        if tag == dt.DT_INIT and not self.runs_init:
            raise RefusedError(
                f"{self._elf.path}: was linked with a glibc before 2.34, whose programs ignore DT_INIT, "
                "so added code cannot be run at start"
            )
        earlier = self.current(tag)
        self._set(tag, address)
        return earlier

    @property
    def runs_init(self) -> bool:
        """Whether DT_INIT has any effect. Start-up code from an old glibc calls _init directly."""
        starts = self._elf.imports("__libc_start_main")
        return not (starts and self._uses_glibc) or b"GLIBC_2.34\0" in self._strings

    def import_function(self, name: str) -> int:
        """Return the address of a pointer that the dynamic linker sets to a function, or to 0 if there is none."""
        self._check_open()
        self._encoded(name, "function")
        if slot := self._imports.get(name) or self._existing_got_entry(name):
            return slot
        if len(self._imports) == MOST_IMPORTS:
            raise RefusedError(f"{self._elf.path}: cannot import {name}; the limit is {MOST_IMPORTS} functions at once")
        slot = self._imports[name] = self._import_slots + len(self._imports) * self._elf.pointer_size
        self._bind(slot, name, STT_FUNC)
        return slot

    def add_import(self, name: str, type: int, library: str, version: str | None) -> int:
        """Return the index of a new dynamic symbol, which a library must define for the file to be loaded."""
        self._check_open()
        if (name, version) not in self._added_imports:
            number = self._versions.number_of(library, version) if version else UNVERSIONED
            info = GLOBAL | (STT_FUNC if type == STT_GNU_IFUNC else type)
            self._added_imports[name, version] = self._add_symbol(name, info, number)
        return self._added_imports[name, version]

    def relocate(self, address: int, kind: int, symbol: int, addend: int) -> None:
        """Add a dynamic relocation. If the table has no addends, the word must hold `addend` itself."""
        size = self._elf.pointer_size
        self._relocations += self._layout.pack(address, dt.join_info(size, kind, symbol))
        if self._has_addends:
            self._relocations += (addend % (1 << 8 * size)).to_bytes(size, "little")

    def edits(self) -> list[Edit]:
        """Put the tables that have grown in the extension, and return the edits to pass to `Extension.edits`."""
        if self._edits is None:
            self._edits = self._finish()
        return self._edits

    @property
    def _uses_glibc(self) -> bool:
        return b"GLIBC_2." in self._strings

    @functools.cached_property
    def _versions(self) -> VersionNeeds:
        return VersionNeeds(self._elf, self._string)

    def _check_open(self) -> None:
        if self._edits is not None:
            raise RefusedError(f"{self._elf.path}: its dynamic section is finished and can take no more changes")

    def _encoded(self, name: str, kind: str) -> bytes:
        if not name or "\0" in name:
            raise RefusedError(f"{self._elf.path}: {name!r} cannot be the name of a {kind}")
        return os.fsencode(name) + b"\0"

    def _string(self, name: bytes) -> int:
        """Return the offset of a name in the dynamic string table, and add it if it is missing."""
        if name not in self._strings:
            self._strings += name
        return self._strings.index(name)

    def _set(self, tag: int, value: int) -> None:
        if self.current(tag) is None:
            self._entries.append((tag, value))
        self._entries = [(other, value if other == tag else old) for other, old in self._entries]

    def _existing_got_entry(self, name: str) -> int | None:
        """Return the address of the file's own GOT entry for a function, if it has one that is not bound lazily."""
        elf, kinds = self._elf, self._elf.architecture.relocations
        indexes = {symbol.position for symbol in elf.dynamic_symbols.named(name)}
        if not indexes:
            return None
        flags, more_flags = elf.dynamic.get(dt.DT_FLAGS, 0), elf.dynamic.get(dt.DT_FLAGS_1, 0)
        eager = (kinds.got, kinds.plt) if flags & _DF_BIND_NOW or more_flags & _DF_1_NOW else (kinds.got,)
        for relocation in elf.relocations:
            if relocation.symbol in indexes and relocation.type in eager and not relocation.addend:
                return relocation.address
        return None

    def _bind(self, address: int, name: str, kind: int) -> None:
        """Have the pointer at an address set from a new weak symbol, of any version that the file already asks for."""
        elf, version = self._elf, UNVERSIONED
        same = [symbol for symbol in elf.dynamic_symbols.named(name) if not symbol.is_defined]
        if same and dt.DT_VERSYM in elf.dynamic:
            version = int.from_bytes(elf.read(elf.dynamic[dt.DT_VERSYM] + 2 * same[0].position, 2), "little")
        self.relocate(address, elf.architecture.relocations.got, self._add_symbol(name, WEAK | kind, version), 0)

    def _add_symbol(self, name: str, info: int, version: int) -> int:
        """Add an undefined symbol with a version index, and return its own index."""
        entry = pack_symbol(self._elf.pointer_size, self._string(os.fsencode(name) + b"\0"), info, 0, 0, 0)
        self._symbols.append((entry, version))
        return len(self._elf.dynamic_symbols) + len(self._symbols) - 1

    def _finish(self) -> list[Edit]:
        """Rewrite the dynamic section in place if the new entries fit, and else put a copy in the added data."""
        elf, segment, size = self._elf, self._segment, self._layout.size
        if self._entries == self._original and not self._relocations:
            return []
        table_tags = self._relocation_tags
        missing = sum(self.current(tag) is None for tag in table_tags) if self._relocations else 0
        has_new_versions = any(version for _, version in self._added_imports) and self._versions.has_grown
        if has_new_versions:
            version_tags = dt.DT_VERSYM, dt.DT_VERNEED, dt.DT_VERNEEDNUM
            missing += sum(self.current(tag) is None for tag in version_tags)
        fits = (len(self._entries) + missing + 1) * size <= segment.file_size
        if not fits and self._is_static:
            raise RefusedError(f"{elf.path}: is a static PIE whose dynamic section has no space for more relocations")
        if not fits:
            self._relocate_old_section()
        self._copy_symbols(has_new_versions)
        self._copy_relocations()
        new = b"".join(self._layout.pack(*entry) for entry in self._entries) + bytes(size)
        if fits:
            offset, old = elf.offset_of(segment.address, len(new)), elf.read(segment.address, len(new))
            return [Edit("dynamic section", segment.address, offset, old, new, "as it was", "extended")]
        capacity = (len(self._original) + 1 + SPARE_ENTRIES) * size
        if len(new) > capacity:
            raise RefusedError(f"{elf.path}: at most {SPARE_ENTRIES} dynamic entries can be added at once")
        self._extension.replace_dynamic(
            self._import_slots + MOST_IMPORTS * elf.pointer_size, new.ljust(capacity, b"\0")
        )
        return []

    def _relocate_old_section(self) -> None:
        """Add relocations that update the old dynamic section as the dynamic linker used to.

        Code may still read that section through _DYNAMIC.
        """
        elf = self._elf
        if not elf.holds(self._segment.address, self._segment.file_size, headers.PF_W):
            return
        for index, (tag, value) in enumerate(self._original):
            address = self._segment.address + index * self._layout.size + elf.pointer_size
            if tag == dt.DT_DEBUG:
                self._bind(address, "_r_debug", STT_OBJECT)
            elif tag in _REBASED and value and elf.is_position_independent and self._uses_glibc:
                self.relocate(address, elf.architecture.relocations.relative, 0, value)

    def _copy(self, tag: int, kind: int, kept: int, more: bytes) -> None:
        """Copy the table that a tag points to, with its first `kept` bytes and then `more`."""
        self._set(tag, self._extension.grow_table(kind, self._elf.dynamic.get(tag), kept, more))

    def _copy_symbols(self, has_new_versions: bool) -> None:
        """Copy the symbol, string and version tables with their new entries.

        The strings follow the symbols, since nothing else marks the symbols' end in a file without sections.
        """
        elf, count, known = self._elf, len(self._elf.dynamic_symbols), self._elf.dynamic[dt.DT_STRSZ]
        if not self._symbols and len(self._strings) == known:
            return
        entries = b"".join(entry for entry, _ in self._symbols)
        self._copy(dt.DT_SYMTAB, headers.SHT_DYNSYM, count * ENTRY[elf.pointer_size].size, entries)
        self._copy(dt.DT_STRTAB, headers.SHT_STRTAB, known, self._strings[known:])
        self._set(dt.DT_STRSZ, len(self._strings))
        numbers = [number for _, number in self._symbols]
        if dt.DT_VERSYM in elf.dynamic:
            self._copy(dt.DT_VERSYM, headers.SHT_GNU_VERSYM, 2 * count, struct.pack(f"<{len(numbers)}H", *numbers))
        elif has_new_versions:
            numbers = [0, *[UNVERSIONED] * (count - 1), *numbers]
            self._copy(dt.DT_VERSYM, headers.SHT_GNU_VERSYM, 0, struct.pack(f"<{len(numbers)}H", *numbers))
        if has_new_versions:
            table, libraries = self._versions.pack(), self._versions.library_count
            earlier = elf.dynamic.get(dt.DT_VERNEED)
            self._set(dt.DT_VERNEED, self._extension.grow_table(headers.SHT_GNU_VERNEED, earlier, 0, table, libraries))
            self._set(dt.DT_VERNEEDNUM, libraries)

    @property
    def _relocation_tags(self) -> tuple[int, int, int]:
        if self._has_addends:
            return dt.DT_RELA, dt.DT_RELASZ, dt.DT_RELAENT
        return dt.DT_REL, dt.DT_RELSZ, dt.DT_RELENT

    def _copy_relocations(self) -> None:
        """Copy the relocation table with its new entries."""
        if not self._relocations:
            return
        tags, (start, size, entry_size) = self._elf.dynamic, self._relocation_tags
        kept, plt_size = tags.get(size, 0) if start in tags else 0, tags.get(dt.DT_PLTRELSZ, 0)
        if kept >= plt_size > 0 and tags[start] + kept == tags.get(dt.DT_JMPREL, 0) + plt_size:
            kept -= plt_size  # some linkers count the PLT's relocations in both tables
        self._copy(start, headers.SHT_RELA if self._has_addends else headers.SHT_REL, kept, bytes(self._relocations))
        self._set(size, kept + len(self._relocations))
        self._set(entry_size, self._elf.pointer_size * (3 if self._has_addends else 2))
