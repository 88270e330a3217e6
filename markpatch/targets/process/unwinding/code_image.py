"""Describes code that is added to a process as a small ELF file in memory, for unwinders and debuggers to read.

The file has the unwind tables and the symbols, but not the code. It is followed by the `struct added_code` of
c_src/dispatcher/lookups.h, which is one entry of the process's list of such files.
"""

import itertools

from markpatch.arch.cfi import FrameRules
from markpatch.arch.code import STUBS
from markpatch.arch.interface import Architecture
from markpatch.classes import NamedTuple, dataclass, field, replace
from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import Header, Section, Segment
from markpatch.elf.symbols import ENTRY
from markpatch.layouts.lookups import ADDED_CODE_STRUCTS, RELAY_STRUCTS
from markpatch.targets.file.symbols import AddedSymbols
from markpatch.targets.unwind.frames import TERMINATOR, AddedFrames, FrameSection, SearchTable

_MODULE_NAME = b"[markpatch]\0"
_SECTION_NAMES = b"\0.text\0.eh_frame\0.symtab\0.strtab\0"
_TEXT, _STRINGS = 1, 4  # the indexes of two sections
_SEGMENT_COUNT = 2


class Relay(NamedTuple):
    """A long jump that lies among a module's own code."""

    frame: FrameRules
    code: bytes


@dataclass
class CodeDescription:
    """What unwinders and debuggers are still to be told of added code. Addresses count from its module's bias."""

    frames: AddedFrames = field(default_factory=AddedFrames)
    relays: list[Relay] = field(default_factory=list)
    symbols: AddedSymbols = field(default_factory=AddedSymbols)


class _Extent(NamedTuple):
    """Some bytes of the file, once they have their place."""

    address: int
    size: int


class CodeImage:
    """The ELF file for one description. It takes megabytes for a large patch set, so it is written in place."""

    def __init__(
        self,
        architecture: Architecture,
        elf: ElfFile | None,
        described: CodeDescription,
        code: bytearray,
        code_address: int,
        bias: int,
    ) -> None:
        """Append the file to some code. `elf` is the file that the trampolines stand for, if there are any."""
        self._contents, self._contents_address = code, code_address
        self._align()
        address = self._next_address()
        self._architecture, self._pointer_size = architecture, architecture.pointer_size
        self._address, self._bias = address, bias
        self._code = range(described.frames.start, address)
        self._lag = architecture.unwind_index.lookup_lag if architecture.unwind_index else 0
        self._relays = sorted(described.relays)
        segments_size = _SEGMENT_COUNT * headers.SEGMENT[self._pointer_size].size
        self._add(bytes(headers.HEADER[self._pointer_size].size + segments_size))  # these are filled in last
        single = [*described.frames.single, *(relay.frame for relay in self._relays)]
        frames = replace(described.frames, single=single)
        eh_frame, table = self._add_dwarf_tables(frames)
        if architecture.unwind_index:
            table = self._add_index(elf, frames)
        sections = self._add_sections(eh_frame, described.symbols)
        self._write_headers(table, sections)
        self.entry = self._add_entry(table) + bias  # the run-time address of the struct added_code

    def _next_address(self) -> int:
        return self._contents_address + len(self._contents)

    def _align(self) -> None:
        self._contents += bytes(-self._next_address() % 8)

    def _add(self, data: bytes | bytearray) -> _Extent:
        part = _Extent(self._next_address(), len(data))
        self._contents += data
        self._align()
        return part

    def _add_dwarf_tables(self, frames: AddedFrames) -> tuple[_Extent, _Extent]:
        """Add an .eh_frame and its search table, and return both."""
        start = self._next_address()
        rows = FrameSection(self._contents_address, self._contents).add_rules(frames, self._pointer_size)
        self._contents += TERMINATOR
        eh_frame = _Extent(start, self._next_address() - start)
        self._align()
        return eh_frame, self._add(SearchTable(eh_frame.address, rows).pack(self._next_address()))

    def _add_index(self, elf: ElfFile | None, frames: AddedFrames) -> _Extent:
        """Add the architecture's own kind of unwind table, such as exidx, and return it."""
        from markpatch.targets.unwind.index import IndexWriter

        writer = IndexWriter(self._architecture, elf, self._next_address())
        for frame in frames.each():
            writer.add(frame)
        writer.add_compiled(frames.compiled_rows)
        self._add(writer.entries)
        return self._add(writer.alone(self._next_address()))

    def _add_sections(self, eh_frame: _Extent, symbols: AddedSymbols) -> list[Section]:
        """Add the symbol and string tables, and return the headers of all the sections."""
        pointer_size = self._pointer_size
        entries, names = symbols.pack(pointer_size, len(_SECTION_NAMES), itertools.repeat(_TEXT), self._bias)

        def section(name: bytes, type: int, flags: int, part: _Extent) -> Section:
            address, offset = part.address + self._bias if flags else 0, max(part.address - self._address, 0)
            return Section(_SECTION_NAMES.index(name), type, flags, address, offset, part.size, 0, 0, 1, 0)

        code, symbol_table = (
            _Extent(self._code.start, len(self._code)),
            self._add(bytes(ENTRY[pointer_size].size) + entries),
        )
        return [
            Section(0, 0, 0, 0, 0, 0, 0, 0, 0, 0),
            section(b".text", headers.SHT_NOBITS, headers.SHF_ALLOC | headers.SHF_EXECINSTR, code),
            section(b".eh_frame", headers.SHT_PROGBITS, headers.SHF_ALLOC, eh_frame),
            section(b".symtab", headers.SHT_SYMTAB, 0, symbol_table)._replace(
                link=_STRINGS, info=1, entry_size=ENTRY[pointer_size].size
            ),
            section(b".strtab", headers.SHT_STRTAB, 0, self._add(_SECTION_NAMES + names)),
        ]

    def _write_headers(self, table: _Extent, sections: list[Section]) -> None:
        """Write the file's headers. The loaded segment spans the relays too, as unwinders look only inside that."""
        pointer_size, index = self._pointer_size, self._architecture.unwind_index
        section_headers = self._add(b"".join(headers.SECTION[pointer_size].pack(*section[:-1]) for section in sections))
        start = min([self._code.start, *(relay.frame.start for relay in self._relays)]) - self._lag + self._bias
        end = max([self._next_address(), *(relay.frame.end for relay in self._relays)]) + self._bias
        at, offset = table.address + self._bias, table.address - self._address
        table_type = index.segment_type if index else headers.PT_GNU_EH_FRAME
        segments = [
            Segment(headers.PT_LOAD, headers.PF_R | headers.PF_X, 0, start, start, 0, end - start, 1),
            Segment(table_type, headers.PF_R, offset, at, at, table.size, table.size, 4),
        ]
        header = Header(
            ident=b"\x7fELF" + bytes([pointer_size // 4, 1, 1]),
            type=headers.ET_EXEC,
            machine=self._architecture.machine,
            version=1,
            entry=0,
            phoff=headers.HEADER[pointer_size].size,
            shoff=section_headers.address - self._address,
            flags=0,
            ehsize=headers.HEADER[pointer_size].size,
            phentsize=headers.SEGMENT[pointer_size].size,
            phnum=len(segments),
            shentsize=headers.SECTION[pointer_size].size,
            shnum=len(sections),
            shstrndx=_STRINGS,
        )
        start_of_file = headers.HEADER[pointer_size].pack(*header) + b"".join(
            headers.pack_segment(segment, pointer_size) for segment in segments
        )
        at = self._address - self._contents_address
        self._contents[at : at + len(start_of_file)] = start_of_file

    def _add_entry(self, table: _Extent) -> int:
        """Add the struct added_code, and return its address."""
        bias, index, file_size = self._bias, self._architecture.unwind_index, self._next_address() - self._address
        name = self._add(_MODULE_NAME)
        relays = self._add(b"".join(map(self._pack_relay, self._relays)))
        # gdb reads the size as 64 bits, at the first place after three pointers where the ABI could put them.
        is_padded = STUBS[self._architecture.instruction_sets[0].name].convention.aligns_pairs
        size = (0, file_size, 0) if is_padded else (file_size, 0, 0)
        entry = ADDED_CODE_STRUCTS[self._pointer_size]()
        entry.for_debuggers[:] = [0, self._address + bias, *size]
        entry.start, entry.end = self._code.start - self._lag + bias, self._code.stop + bias
        entry.headers = self._address + bias + headers.HEADER[self._pointer_size].size
        entry.header_count = _SEGMENT_COUNT
        entry.table, entry.row_count = table.address + bias, table.size // index.row_size if index else 0
        entry.relays, entry.relay_count = relays.address + bias, len(self._relays)
        entry.link.name = name.address + bias
        return self._add(bytes(entry)).address

    def _pack_relay(self, relay: Relay) -> bytes:
        address = relay.frame.start + self._bias
        first_bytes = int.from_bytes(relay.code[:4], "little")
        layout = RELAY_STRUCTS[self._pointer_size]
        return bytes(layout(looked_up=address - self._lag, address=address, first_bytes=first_bytes))
