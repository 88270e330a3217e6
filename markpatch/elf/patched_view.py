"""A view of a file with its named patches, in which their added code is as much the file's own as any other.

A trace is planned for such a view. It is the same whether the patches are in the stored file or only in a process.
"""

import bisect
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from markpatch.arch import ISAS
from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.debug_files import attach_debug_file
from markpatch.elf.file import TRAMPOLINE_PREFIX, ElfFile
from markpatch.elf.headers import Segment
from markpatch.elf.patch_layout import AddedFunction, MovedSite, PatchLayout, WrapperRoute, read_layout
from markpatch.elf.patch_records import REAL_PREFIX, patch_records
from markpatch.elf.symbols import GLOBAL, STT_FUNC, STT_NOTYPE, FunctionSymbol, SymbolTable, pack_symbol

_OWN_PREFIXES = "markpatch_", REAL_PREFIX  # of the added functions that are not a fix's
_ABSOLUTE_SECTION = 0xFFF1


class ViewedWrite(NamedTuple):
    """Some bytes that a patch has changed."""

    address: int
    old: bytes
    new: bytes


class ViewedPatch(NamedTuple):
    """A named patch in a file or a process."""

    name: str
    writes: Sequence[ViewedWrite]
    layout: PatchLayout
    added: range  # the addresses of all that it has added to be read or run
    # Only for a patch in a process, whose added code the file does not have:
    contents: bytes = b""  # of `added`
    segments: Sequence[Segment] = ()  # the program headers that its variables and its unwind table would have
    pointed_at: Sequence[int] = ()  # the addresses in its code that its data holds


class EditedFile(ElfFile):
    """A file with other bytes in its loaded segments, or with more segments. Its sections are the stored file's."""

    def __init__(self, stored: ElfFile, changes: Mapping[int, bytes], more: Sequence[ViewedPatch] = ()) -> None:
        """`changes` are the new bytes by address, and `more` are patches whose added code is to be loaded too."""
        attach_debug_file(stored)
        self._stored = stored
        self.path, self.identity, self.header = stored.path, None, stored.header
        self.architecture, self.sections = stored.architecture, stored.sections
        self.symbol_file, self.dwarf_file = stored.symbol_file, stored.dwarf_file
        self.rejected_debug_files = stored.rejected_debug_files
        data, self.segments = bytearray(), []
        for segment in stored.segments:  # Only what is loaded is copied, which leaves out the debug information.
            is_loaded = segment.type == headers.PT_LOAD
            self.segments.append(segment._replace(offset=len(data)) if is_loaded else segment)
            data += stored.bytes_at(segment.offset, segment.file_size) if is_loaded else b""
        for patch in (patch for patch in more if patch.contents):
            start, size, flags = patch.added.start, len(patch.contents), headers.PF_R | headers.PF_X
            self.segments += [Segment(headers.PT_LOAD, flags, len(data), start, start, size, size, 1), *patch.segments]
            data += patch.contents
        for address, new in changes.items():
            if self.holds(address, len(new)):
                offset = self.offset_of(address, len(new))
                data[offset : offset + len(new)] = new
        self.data = bytes(data)

    @property
    def stored(self) -> ElfFile:
        return self._stored

    def bytes_at(self, offset: int, size: int, what: str = "a table") -> bytes:
        return self._stored.bytes_at(offset, size, what)

    @functools.cached_property
    def symbols(self) -> SymbolTable:
        return self._stored.symbols

    @functools.cached_property
    def added_ranges(self) -> list[tuple[int, int]]:
        return self._stored.added_ranges


class PatchedView(EditedFile):
    """A file as its named patches have left it."""

    def __init__(self, stored: ElfFile, live: Sequence[ViewedPatch] = ()) -> None:
        """`live` are the patches that a process has put in since it loaded the file. Raises BadFileError."""
        super().__init__(stored, {write.address: write.new for patch in live for write in patch.writes}, live)
        self._in_file = list(_patches_in(stored))
        self.patches = [*self._in_file, *live]
        layouts = [patch.layout for patch in self.patches]
        self.moved_sites = sorted((site for it in layouts for site in it.moved_sites), key=lambda site: site.code.start)
        self.functions = [function for layout in layouts for function in layout.functions]
        self.routes = [route for layout in layouts for route in layout.routes]

    @functools.cached_property
    def original(self) -> ElfFile:
        """The file with its code as it was before any of the patches."""
        old = {write.address: write.old for patch in self._in_file for write in patch.writes}
        return EditedFile(self._stored, old) if old else self._stored

    @functools.cached_property
    def written(self) -> list[range]:
        """The bytes of the file's own code that the patches have changed."""
        writes = (write for patch in self.patches for write in patch.writes)
        spans = (range(write.address, write.address + len(write.new)) for write in writes)
        return [span for span in spans if self.is_code(span.start) and not self.is_in_patch(span.start)]

    def is_written(self, start: int, end: int) -> bool:
        """Return whether the patches have changed any of the file's own code between two addresses."""
        return any(span.start < end and start < span.stop for span in self.written)

    def is_in_patch(self, address: int) -> bool:
        """Return whether an address is in what a patch has added."""
        return any(address in patch.added for patch in self.patches)

    def trampoline_at(self, address: int) -> MovedSite | None:
        """Return the patch site whose trampoline holds an address."""
        position = bisect.bisect(self.moved_sites, address, key=lambda site: site.code.start) - 1
        return self.moved_sites[position] if position >= 0 and address in self.moved_sites[position].code else None

    def added_function_at(self, address: int) -> AddedFunction | None:
        """Return the added function that holds an address. A trampoline does not count."""
        return next((each for each in self.functions if address in self.span_of(each)), None)

    def span_of(self, function: AddedFunction) -> range:
        """Return the addresses of an added function's code."""
        start = self.code_address(function.pointer)
        return range(start, start + function.size)

    def route_from(self, entry: int) -> WrapperRoute | None:
        """Return the way to the wrapper of the function that starts at an address, if that has one."""
        return next((route for route in self.routes if route.entry == entry), None)

    @functools.cached_property
    def code_ranges(self) -> list[tuple[int, int]]:
        own = self._stored.code_ranges
        added = []
        for layout in (patch.layout for patch in self.patches):
            if pieces := [*(moved.code for moved in layout.moved_sites), *map(self.span_of, layout.functions)]:
                added.append((min(piece.start for piece in pieces), max(piece.stop for piece in pieces)))
        return sorted([*own, *(it for it in added if not any(start <= it[0] and it[1] <= end for start, end in own))])

    @functools.cached_property
    def added_ranges(self) -> list[tuple[int, int]]:
        """The added code of which no layout tells, such as that of `fence`."""
        ranges = self._stored.added_ranges
        for added in (patch.added for patch in self._in_file):
            parts = (((start, min(end, added.start)), (max(start, added.stop), end)) for start, end in ranges)
            ranges = [(start, end) for pair in parts for start, end in pair if start < end]
        return ranges

    @functools.cached_property
    def symbols(self) -> SymbolTable:
        """The file's own symbols, and those of the layouts. Only a fix's functions have names that `-f` can match."""
        own, entries, names = self._stored.symbols, bytearray(), bytearray(1)

        def add(name: str, info: int, value: int, size: int = 0) -> None:
            entries.extend(pack_symbol(self.pointer_size, len(names), info, _ABSOLUTE_SECTION, value, size))
            names.extend(name.encode(errors="surrogateescape") + b"\0")

        for name, pointer, size in self._pieces():
            add(name, GLOBAL | STT_FUNC, pointer, size)
            if own.mappings:  # Without the file's own, these would make all its code seem known.
                add(
                    f"${self.architecture.isa_of_pointer(pointer).mapping_letter}",
                    STT_NOTYPE,
                    self.code_address(pointer),
                )
        for patch in self.patches:
            for address, letter in patch.layout.mappings if own.mappings else ():
                add(f"${letter}", STT_NOTYPE, address)
            for address in patch.pointed_at:  # Anything that has a symbol is a branch target.
                add("", STT_NOTYPE, address)
        if self._in_file:
            own = own.outside([patch.added for patch in self._in_file])
        return own.followed_by(SymbolTable(self.architecture, bytes(entries), bytes(names)))

    def _pieces(self) -> Iterator[AddedFunction]:
        """Yield each piece of added code as a function. One that `__real_F` leads into is two."""
        trampolines = (
            AddedFunction(
                TRAMPOLINE_PREFIX, it.code.start | ISAS[self._stored.isa_at(it.site.start)].mode_bit, len(it.code)
            )
            for it in self.moved_sites
        )
        for name, pointer, size in (*trampolines, *self.functions):
            name = TRAMPOLINE_PREFIX + name if name.startswith(_OWN_PREFIXES) else name
            starts = sorted({pointer, *(it.original for it in self.routes if pointer < it.original < pointer + size)})
            for start, end in zip(starts, [*starts[1:], pointer + size], strict=True):
                yield AddedFunction(name, start, end - start)


def _patches_in(elf: ElfFile) -> Iterable[ViewedPatch]:
    """Yield the patches of a stored file that have a layout. Raises BadFileError."""
    for record in patch_records(elf):
        try:
            layout = read_layout(record.layout, elf.pointer_size) if record.layout else PatchLayout()
        except (LookupError, TypeError, ValueError, OverflowError):
            raise elf.corrupt("the record of one of its patches is damaged") from None
        if record.layout or not record.added:
            writes = [ViewedWrite(write.address, write.old, write.new) for write in record.writes]
            yield ViewedPatch(record.name, writes, layout, record.added)


def added_functions(elf: ElfFile) -> Iterator[FunctionSymbol]:
    """Yield the functions that named patches have added to a stored file. Raises BadFileError."""
    for patch in _patches_in(elf):
        for name, pointer, size in patch.layout.functions:
            start = elf.code_address(pointer)
            yield FunctionSymbol(name, start, start + size, pointer - start)


def view_of(elf: ElfFile) -> PatchedView | None:
    """Return the view of a file, or None if no named patch has added code to it. Raises BadFileError."""
    if isinstance(elf, PatchedView):
        return elf
    return PatchedView(elf) if any(record.layout for record in patch_records(elf)) else None
