"""Checks an object file of a fix, and takes the sections that a program would load as pieces."""

import functools
from collections.abc import Iterator

from markpatch.arch.interface import LandingPads
from markpatch.arch.linking import Formula, RelocationKind
from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import SHF_ALLOC, SHF_EXECINSTR, SHF_WRITE, Section
from markpatch.elf.objects import ObjectFile
from markpatch.elf.symbols import STT_FILE, STT_FUNC, STT_SECTION, Symbol
from markpatch.errors import RefusedError
from markpatch.names import printable
from markpatch.patching.fixes.definitions import InPiece, LinkPiece
from markpatch.patching.fixes.space import PERSONALITY_ROUTINES
from markpatch.regexes import regex

FRAMES = ".eh_frame"
CONSTRUCTORS, DESTRUCTORS = ".init_array", ".fini_array"
MOST_BYTES = 64 << 20  # of code and data, with the .bss, all of which is held in memory several times over
_LARGEST_ALIGNMENT = 1 << 16
_FOR_OTHER_LINKERS = (
    ".note.gnu.property",
    ".sframe",
)  # The first is checked, and .eh_frame says all that the second does.
_RETURNS_TWICE = regex(r"setjmp$|^(vfork|getcontext|swapcontext)$")
_START_UP_CODE = (".init", ".fini", ".ctors", ".dtors", ".preinit_array")


class FixRelocation(NamedTuple):
    """A relocation of a fix, with its addend."""

    offset: int
    type: int
    kind: RelocationKind
    symbol: Symbol
    addend: int


class FixObject:
    """One object file of a fix. Its symbols' values are offsets in their sections."""

    def __init__(self, elf: ObjectFile) -> None:
        """Raises BadFileError if the file is damaged, and RefusedError if it has a section that cannot be linked."""
        self.elf, self.path = elf, elf.path
        self.symbols = elf.own_symbols.starting_with(b"")
        linking = elf.architecture.static_linking
        thread_kinds = {type: relocation.kind for type, relocation in linking.thread_relocations.items()}
        self._kinds = {**elf.architecture.linking.kinds, **linking.more_kinds, **thread_kinds}
        stored = elf.sections[: elf.section_count]
        for section in stored:
            if why := why_refused(section):
                raise RefusedError(f"{self.path}: its section {printable(section.name)} cannot be linked: {why}")
        # What refers to a thread-local section is refused, by the variable's name.
        loaded = {
            index: section
            for index, section in enumerate(stored)
            if section.flags & (SHF_ALLOC | headers.SHF_TLS) == SHF_ALLOC and section.name not in _FOR_OTHER_LINKERS
        }
        if sum(section.size + section.align for section in loaded.values()) > MOST_BYTES:
            raise RefusedError(f"{self.path}: its code and data take more than the limit of {MOST_BYTES} bytes")
        self.relocations = {index: list(self._read_relocations(index)) for index in loaded}
        self.pieces = {index: self._piece(index, section) for index, section in loaded.items()}

    def place_of(self, symbol: Symbol) -> InPiece | None:
        """Return where a symbol is, or None if it is in none of the pieces."""
        piece = self.pieces.get(symbol.section)
        if piece is None:
            return None
        if symbol.value > piece.size + self.elf.architecture.mode_mask:
            raise self.elf.corrupt(f"its symbol '{printable(symbol.name)}' is outside its section")
        return InPiece(piece, symbol.value, symbol.type == STT_FUNC)

    def name_of(self, symbol: Symbol) -> str:
        """Return a symbol's name for messages. A section's symbol has none of its own."""
        is_section = symbol.type == STT_SECTION and symbol.section < len(self.elf.sections)
        return printable(self.elf.sections[symbol.section].name if is_section else symbol.name)

    def may_be_repeated(self, symbol: Symbol) -> bool:
        """Return whether other files may define a global symbol too: it is weak, common or in a COMDAT group."""
        return symbol.is_weak or symbol.section == headers.SHN_COMMON or self.is_in_group(symbol)

    def is_in_group(self, symbol: Symbol) -> bool:
        """Return whether a symbol is in a COMDAT group, as C++'s inline functions and variables are."""
        sections = self.elf.sections
        return symbol.section < len(sections) and bool(sections[symbol.section].flags & headers.SHF_GROUP)

    @functools.cached_property
    def defined(self) -> list[Symbol]:
        """The symbols that the file defines."""
        return [symbol for symbol in self.symbols if symbol.is_defined and symbol.type not in (STT_FILE, STT_SECTION)]

    @property
    def has_calls(self) -> bool:
        """Whether the code branches to any function."""
        return any(each.kind.formula is Formula.BRANCH for table in self.relocations.values() for each in table)

    @property
    def has_unwind_rules(self) -> bool:
        """Whether the file tells a program's own unwinder how to unwind any of its code."""
        index = self.elf.architecture.unwind_index
        if index is None:
            return any(piece.name == FRAMES and piece.size for piece in self.pieces.values())
        tables = (
            piece for number, piece in self.pieces.items() if self.elf.sections[number].type == index.segment_type
        )
        return any(row.entry is not None for table in tables for row in index.compiled_rows(table.contents, 0)[0])

    @property
    def branches_inside(self) -> bool:
        """Whether an indirect branch may lead anywhere in the code but to the symbol of a function.

        So it does to a label of a jump table, to an exception handler, and to where `setjmp` returns.
        """
        if any(symbol.name in PERSONALITY_ROUTINES or _RETURNS_TWICE.search(symbol.name) for symbol in self.symbols):
            return True
        for index, piece in self.pieces.items():
            relocations = self.relocations[index]
            offsets = {relocation.offset for relocation in relocations}
            if piece.is_code and self.elf.architecture.static_linking.may_need_pads(piece.contents, offsets):
                return True
            if not piece.name.startswith((FRAMES, CONSTRUCTORS, DESTRUCTORS)) and any(
                map(self._names_label, relocations)
            ):
                return True
        return False

    def _names_label(self, relocation: FixRelocation) -> bool:
        """Return whether a relocation takes an address in the code other than by a function's symbol."""
        piece = self.pieces.get(relocation.symbol.section)
        is_label = piece is not None and piece.is_code and relocation.symbol.type != STT_FUNC
        return is_label and relocation.kind.formula is not Formula.BRANCH

    def _piece(self, index: int, section: Section) -> LinkPiece:
        """Return a section as a piece. Constants that hold addresses are writable, since loading may change them."""
        align = max(section.align, 1)
        if align & align - 1 or align > _LARGEST_ALIGNMENT:
            raise RefusedError(f"{self.path}: its section {printable(section.name)} cannot be aligned to {align} bytes")
        is_code, is_writable = bool(section.flags & SHF_EXECINSTR), bool(section.flags & SHF_WRITE)
        if not is_code and section.name != FRAMES:
            is_writable |= any(self.holds_pointer(relocation) for relocation in self.relocations[index])
        is_writable &= section.name != FRAMES
        return LinkPiece(section.name, self.elf.contents(section), section.size, align, is_writable, is_code)

    def holds_pointer(self, relocation: FixRelocation) -> bool:
        """Return whether a relocation stores a whole address."""
        kind, size = relocation.kind, self.elf.pointer_size
        is_whole = kind.field.size == size and sum(part.width for part in kind.field.parts) == 8 * size
        return is_whole and kind.formula is Formula.ABSOLUTE and not kind.through_got

    def _read_relocations(self, index: int) -> Iterator[FixRelocation]:
        elf, section = self.elf, self.elf.sections[index]
        contents, hints = elf.contents(section), elf.architecture.static_linking.hints
        for table in map(elf.relocation_table, elf.relocation_sections.get(index, ())):
            for offset, type, symbol, addend, _ in table:
                if not type or type in hints:
                    continue
                if symbol >= len(self.symbols):
                    raise elf.corrupt(f"a relocation of {printable(section.name)} has no symbol")
                if (kind := self._kinds.get(type)) is None:
                    raise RefusedError(
                        f"{self.path}: cannot link '{self.name_of(self.symbols[symbol])}': relocations of type {type} "
                        "are not supported; compile it with -fPIC, and the default code model"
                    )
                if offset + kind.field.size > len(contents):
                    raise elf.corrupt(f"a relocation of {printable(section.name)} is out of range")
                if addend is None:
                    addend = kind.field.read(contents[offset : offset + kind.field.size])
                yield FixRelocation(offset, type, kind, self.symbols[symbol], addend)


def why_refused(section: Section) -> str | None:
    """Return why a section would not have the effect that it has in an ordinary link, if that is so."""
    name, flags = section.name, section.flags
    if name == ".note.GNU-stack" and flags & SHF_EXECINSTR:
        return "it asks for an executable stack, as a pointer to a nested function does; use a plain function"
    if name in (".note.stapsdt", ".note.markpatch"):
        return "tools would not find the markers, flags and USDT probes of a fix; take them out"
    if not flags & SHF_ALLOC or name in _FOR_OTHER_LINKERS:
        return None
    if flags & SHF_EXECINSTR and flags & SHF_WRITE:
        return "it is both writable and executable"
    if section.type == headers.SHT_NOTE:
        return "it is a note, which no program header would list"
    if any(name == known or name.startswith(f"{known}.") for known in _START_UP_CODE):
        return "it would not be run; use __attribute__((constructor))"
    return "it is compressed" if flags & headers.SHF_COMPRESSED else None


def lacks_landing_pads(fix: ObjectFile, target: ElfFile, pads: LandingPads) -> str:
    """Return the message for a fix that was compiled without the landing pads which its target needs."""
    return (
        f"{fix.path}: has no landing pads, which {target.path} needs for {pads.name}; "
        f"compile it with {target.architecture.static_linking.landing_pad_flag}"
    )
