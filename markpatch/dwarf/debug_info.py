"""Opens a file's debug information, and finds its units and functions by address.

Only the units that are asked about are decoded.
"""

import bisect
import functools
import struct
import weakref
from collections.abc import Iterator
from ctypes import POINTER, byref, c_size_t, c_uint8, c_uint16, c_void_p

from markpatch.classes import NamedTuple
from markpatch.dwarf.constants import At, Tag
from markpatch.dwarf.entries import Entry, Expression, plain_expression
from markpatch.dwarf.libdw import DebugInfoError, DwarfDie, DwarfOp, checked, damage, libdw
from markpatch.dwarf.sections import readable_image
from markpatch.elf.debug_files import shared_debug_file
from markpatch.elf.file import Contents, ElfFile, address_of_bytes
from markpatch.elf.unwind import Cursor
from markpatch.errors import BadFileError

_READ = 0  # DWARF_C_READ
_COMPILE_UNIT, _PARTIAL_UNIT, _SKELETON_UNIT, _SPLIT_UNIT = 1, 3, 4, 5  # the DW_UT_ kinds
_LAST_VIEW = 1 << 32
_SCOPE_TAGS = Tag.LEXICAL_BLOCK, Tag.INLINED_SUBROUTINE
_DEEPEST_SCOPE = 1000


class _Span(NamedTuple):
    """One range of the code of a unit or a function."""

    start: int
    end: int
    entry: Entry


class _Handles:
    """The handles of libelf and libdw for some bytes. They are closed when the last entry from them is gone."""

    def __init__(self, data: Contents, shared: "_Handles | None" = None) -> None:
        """`shared` is the file to which dwz has moved what several files have in common. Raises DebugInfoError."""
        library = libdw()
        elf = library.elf_memory(address_of_bytes(data), len(data))
        self.handle = library.dwarf_begin_elf(elf, _READ, None)
        error = None if self.handle else damage()
        weakref.finalize(self, _close, self.handle, elf, data, shared).atexit = False
        if error:
            raise error
        if shared:
            library.dwarf_setalt(self.handle, shared.handle)


def _close(handle: int | None, elf: int | None, *_kept_until_now: object) -> None:
    libdw().dwarf_end(handle)
    libdw().elf_end(elf)


class _UnwindTables:
    """A program's .eh_frame, as libdw reads it."""

    def __init__(self, data: Contents) -> None:
        elf = libdw().elf_memory(address_of_bytes(data), len(data))
        self.handle = libdw().dwarf_getcfi_elf(elf)
        weakref.finalize(self, _close_tables, self.handle, elf, data).atexit = False


def _close_tables(handle: int | None, elf: int | None, _data: object) -> None:
    libdw().dwarf_cfi_end(handle)
    libdw().elf_end(elf)


class DebugInfo:
    """The debug information of one file. Every method raises DebugInfoError if what it reads is damaged."""

    def __init__(self, elf: ElfFile) -> None:
        """Use `debug_info_of`, which opens each file once."""
        self._program_bytes, stored = elf.data, elf.dwarf_file
        libdw()  # Without that, decompressing would be in vain.
        try:
            shared = shared_debug_file(stored)
        except BadFileError as error:
            raise DebugInfoError(str(error)) from None
        images = [readable_image(file) for file in (stored, shared) if file]
        self._images, self._spans = [image.data for image in images], images[0].sections
        self._file = _Handles(self._images[0], _Handles(self._images[1]) if shared else None)
        self._functions: dict[Entry, list[_Span]] = {}  # by unit, in order
        self._section = functools.cache(self._read_section)

    @property
    def size(self) -> int:
        """How many bytes the file has once it is decompressed, which bounds the time to search all of it."""
        return len(self._images[0])

    def mentions(self, name: str) -> bool:
        """Return False if no entry has a name, with or without template arguments. This decodes nothing."""
        texts = name.encode(errors="replace") + b"\0", name.encode(errors="replace") + b"<"
        return any(image.find(text) >= 0 for image in self._images for text in (*texts, b".dwo\0"))

    def find_in(self, section: str, needle: bytes) -> Iterator[int]:
        """Yield each offset in a section at which there are some bytes."""
        span = self._spans.get(section, range(0))
        at = span.start - 1
        while (at := self._images[0].find(needle, at + 1, span.stop)) >= 0:
            yield at - span.start

    @functools.cached_property
    def units(self) -> list[Entry]:
        """The compilation units, which have the line tables. Ask `contents_of` for a unit's other entries."""
        return [unit for kind, unit in self._all_units if kind in (_COMPILE_UNIT, _SKELETON_UNIT)]

    @functools.cached_property
    def has_plain_units(self) -> bool:
        """Whether each unit has all of its own entries: none is split, and dwz has moved nothing."""
        return len(self._images) == 1 and all(
            kind not in (_PARTIAL_UNIT, _SKELETON_UNIT) for kind, _ in self._all_units
        )

    @functools.cached_property
    def _all_units(self) -> list[tuple[int, Entry]]:
        found, unit, kind = [], c_void_p(), c_uint8()
        handle, next_unit = self._file.handle, libdw().dwarf_get_units
        while not checked(next_unit(handle, unit, byref(unit), None, byref(kind), byref(die := DwarfDie()), None)):
            found.append((kind.value, Entry(die, self._file)))
        return found

    def contents_of(self, unit: Entry) -> Entry:
        """Return the entry that has a unit's children. With split DWARF that is in the unit's .dwo file."""
        kind, split = c_uint8(), DwarfDie()
        checked(libdw().dwarf_cu_info(unit.die.unit, None, byref(kind), None, byref(split), None, None, None))
        if kind.value != _SKELETON_UNIT:
            return unit
        if not split.place:
            raise DebugInfoError("it is split, and a .dwo file is not where it was compiled")
        return Entry(split, self._file)

    def unit_at(self, address: int) -> Entry | None:
        """Return the compilation unit that an address belongs to."""
        if libdw().dwarf_addrdie(self._file.handle, address, byref(die := DwarfDie())):
            return Entry(die, self._file)
        return next(_entries_at(self._unit_spans, address), None)  # clang writes no .debug_aranges.

    @functools.cached_property
    def _unit_spans(self) -> list[_Span]:
        return _spans_of(self.units)

    def function_at(self, address: int, symbol: str | None = None) -> Entry | None:
        """Return the function that holds an address, and was not inlined there.

        A linker may give functions with equal code one address. Then the one with the name of `symbol` is chosen.
        """
        unit = self.unit_at(address)
        found = list(_entries_at(self._function_spans(unit), address)) if unit else []
        if len(found) > 1:
            found.sort(key=lambda function: (function.linkage_name or function.name) != symbol)
        return found[0] if found else None

    def _function_spans(self, unit: Entry) -> list[_Span]:
        if unit not in self._functions:
            self._functions[unit] = _spans_of(self.contents_of(unit).functions())
        return self._functions[unit]

    def scopes_at(self, address: int) -> list[Entry]:
        """Return the function at an address, and then each block and inlined function in it that holds the address."""
        function = self.function_at(address)
        scopes = [function] if function else []
        for scope in scopes:  # The list grows as it is walked.
            if len(scopes) < _DEEPEST_SCOPE and (inner := _inner_scope(scope, address)):
                scopes.append(inner)
        return scopes

    def blocks_at(self, function: Entry, address: int) -> list[Entry]:
        """Return a function or an inlined copy, and then each of its own blocks that holds an address."""
        blocks = [function]
        while len(blocks) < _DEEPEST_SCOPE and (inner := _inner_scope(blocks[-1], address)):
            if inner.tag != Tag.LEXICAL_BLOCK:
                break
            blocks.append(inner)
        return blocks

    def location_in_view(self, variable: Entry, address: int, view: int) -> Expression | None:
        """Return where a variable is at one of the rows that share an address, which gcc calls views.

        If its views cannot be read, and it moves or changes at that address, that is not known.
        """
        if (offset := variable.offset(At.GNU_LOCVIEWS)) is None:
            return variable.location_at(address)
        touching = list(variable.locations_touching(address))
        views = self._views(variable, offset, touching[-1].position + 1) if touching else []
        for each in touching:
            first_view, end_view = views[each.position] if views else (_LAST_VIEW, 0)
            if (each.start, first_view) <= (address, view) < (each.end, end_view):
                return each.expression
        return None

    def _views(self, variable: Entry, offset: int, count: int) -> list[tuple[int, int]]:
        """Return the views at which the first ranges of a variable's list start and end. A .dwo file gives none."""
        version, kind = c_uint16(), c_uint8()
        checked(libdw().dwarf_cu_info(variable.die.unit, byref(version), byref(kind), *[None] * 5))
        if kind.value == _SPLIT_UNIT:
            return []
        cursor = Cursor(self._section(".debug_loclists" if version.value >= 5 else ".debug_loc"), 0, 0)
        cursor.at = offset
        try:
            return [(cursor.leb(), cursor.leb()) for _ in range(count)]
        except (IndexError, ValueError, struct.error):
            raise DebugInfoError("it is damaged: a location list is cut short") from None

    def _read_section(self, name: str) -> bytes:
        span = self._spans.get(name, range(0))
        return self._images[0][span.start : span.stop]

    def frame_address_at(self, address: int) -> Expression | None:
        """Return how to compute the CFA at an instruction: the stack pointer from before the function was called."""
        library, frame, operations, count = libdw(), c_void_p(), POINTER(DwarfOp)(), c_size_t()
        for tables in (self._unwind_tables.handle, library.dwarf_getcfi(self._file.handle)):
            if tables and not library.dwarf_cfi_addrframe(tables, address, byref(frame)):
                has_rule = not library.dwarf_frame_cfa(frame, byref(operations), byref(count)) and count.value
                expression = plain_expression(operations, count.value) if has_rule else None
                library.free(frame)
                return expression
        return None

    @functools.cached_property
    def _unwind_tables(self) -> _UnwindTables:
        return _UnwindTables(self._program_bytes)


_opened: "weakref.WeakKeyDictionary[ElfFile, DebugInfo | str]" = weakref.WeakKeyDictionary()


def debug_info_of(elf: ElfFile) -> DebugInfo:
    """Return the debug information of a file whose `dwarf_file` has some. Raises DebugInfoError."""
    elf = elf.stored
    if elf not in _opened:
        try:
            _opened[elf] = DebugInfo(elf)
        except DebugInfoError as why:
            _opened[elf] = str(why)
    if isinstance(opened := _opened[elf], str):
        raise DebugInfoError(opened)
    return opened


def unread_notice(elf: ElfFile, why: DebugInfoError, loss: str) -> str:
    """Return the message for a file whose debug information cannot be read. `loss` is what is not known then."""
    return f"{elf.path}: its debug information cannot be read, so {loss} are unknown: {why}"


def _spans_of(entries: list[Entry]) -> list[_Span]:
    spans = (_Span(span.start, span.stop, entry) for entry in entries for span in entry.ranges())
    return sorted(spans, key=lambda span: span.start)


def _entries_at(spans: list[_Span], address: int) -> Iterator[Entry]:
    """Yield the entries of those sorted spans that start last at or before an address, if they hold it."""
    stop = bisect.bisect(spans, address, key=lambda span: span.start)
    first = bisect.bisect_left(spans, spans[stop - 1].start, key=lambda span: span.start) if stop else 0
    return (span.entry for span in spans[first:stop] if address < span.end)


def _inner_scope(scope: Entry, address: int) -> Entry | None:
    """Return the block or the inlined function directly in a scope that holds an address."""
    blocks = [child for child in scope.children() if child.tag in _SCOPE_TAGS]
    for block in blocks:  # The list grows as it is walked.
        if block.covers(address):
            return block
        if block.tag == Tag.LEXICAL_BLOCK and not block.ranges() and not block.has(At.ABSTRACT_ORIGIN, is_own=True):
            blocks += (child for child in block.children() if child.tag in _SCOPE_TAGS)  # It only groups others.
    return None
