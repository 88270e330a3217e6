"""Turns relocations into fixups whose targets have addresses, and makes the GOT entries and stubs that this takes."""

from markpatch.arch.code import STUBS
from markpatch.arch.linking import Formula
from markpatch.arch.static_linking import Glue, ThreadModel, ThreadWord
from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.relocations import DT_FLAGS
from markpatch.elf.symbols import STT_FUNC, STT_GNU_IFUNC, STT_TLS
from markpatch.patching.fixes.definitions import (
    CannotLinkError,
    Definition,
    FinalPlace,
    FixedNumber,
    Fixup,
    Imported,
    IndirectFunction,
    InPiece,
    InTarget,
    LinkPiece,
    LoadedWord,
    OpenName,
    ThreadVariable,
)
from markpatch.patching.fixes.sections import FRAMES, FixObject, FixRelocation

_STUB_ALIGNMENT = 16
_DF_STATIC_TLS = 0x10
_SPARE_STATIC_TLS = 256  # Of the bytes that glibc keeps for libraries which are loaded later, this many may be taken.


class GluePart(NamedTuple):
    """Some glue code within a stub."""

    offset: int
    glue: Glue


class LinkerStub(NamedTuple):
    """A function that the linker has made of glue code."""

    piece: LinkPiece
    parts: list[GluePart]
    mode_bit: int


class References:
    """All that refers to anything in one link, and the pieces that the linker has added for it."""

    def __init__(self, elf: ElfFile) -> None:
        self.fixups: list[Fixup] = []
        self.words: list[LoadedWord] = []
        self.got: list[LinkPiece] = []
        self.stubs: list[LinkerStub] = []
        self.entries: dict[InPiece, Definition] = {}  # what a pointer to a function of the fixes is, if not its start
        self._elf, self._architecture, self._linking = elf, elf.architecture, elf.architecture.static_linking
        self._made: dict[tuple[object, ...], InPiece] = {}  # the GOT entries and the stubs, by what they are for

    def add(self, owner: FixObject, piece: LinkPiece, relocation: FixRelocation, definition: Definition) -> None:
        """Add a relocation of a piece, whose symbol has a definition. Raises CannotLinkError."""
        offset, type, kind, symbol, addend = relocation
        name = owner.name_of(symbol)
        subject = f"{owner.path}: cannot link '{name}'"
        thread = self._linking.thread_relocations.get(type)
        if bool(thread) != _is_thread_local(definition):
            raise CannotLinkError(
                "it is declared thread-local, and its definition is not"
                if thread
                else "it is thread-local; declare it so, with __thread"
            )
        if self._linking.is_absolute_got_operand(type, piece.contents[max(offset - 2, 0) : offset]):
            raise CannotLinkError("the code names its GOT entry by a fixed address; compile it with -fPIC")
        target: FinalPlace
        if thread:
            target = self._for_thread_model(thread.model, definition)
        elif kind.through_got:
            target = self.got_entry(definition, name)
        elif kind.formula is Formula.BRANCH:
            self.add_branch(Fixup(piece, offset, type, kind, FixedNumber(0), addend, subject), definition, name)
            return
        elif piece.is_writable and owner.holds_pointer(relocation):
            self.words.append(LoadedWord(piece, offset, self.for_pointer(definition, name), addend))
            return
        elif piece.name == FRAMES and isinstance(definition, InPiece):
            target = definition
        else:
            target = self._nearby(definition, name)
        self.fixups.append(Fixup(piece, offset, type, kind, target, addend, subject))

    def add_branch(self, fixup: Fixup, definition: Definition, name: str) -> None:
        """Add a jump or a call, whose target is set to a definition or to a stub that leads there."""
        mode_bit = self._linking.branch_mode_bit(fixup.type)
        if not isinstance(definition, InPiece | InTarget | OpenName):
            self.fixups.append(fixup._replace(target=self.call_stub(definition, name, mode_bit)))
            return
        if isinstance(definition, InPiece):
            changes_mode = definition.is_function and definition.offset & self._architecture.mode_mask != mode_bit
            may_miss = changes_mode and not self._linking.can_change_mode(fixup.type)
        else:
            may_miss = True
        far_jump = self._linking.far_jump if may_miss and not self._lacks_landing_pad(definition) else None
        veneer = self._stub(f"veneer_{name}", far_jump, definition, mode_bit) if far_jump else None
        self.fixups.append(fixup._replace(target=definition, veneer=veneer))

    def got_entry(self, definition: Definition, name: str) -> InPiece:
        """Return a word that holds the address of something, as a pointer to it has."""
        return self._entry("address", self.for_pointer(definition, name))

    def for_pointer(self, definition: Definition, name: str) -> Definition:
        """Return a definition, or a stub for it if it is a function that a pointer could not lead to."""
        if isinstance(definition, IndirectFunction):
            return self.call_stub(definition, name)
        if isinstance(definition, InPiece | InTarget | OpenName) and self._lacks_landing_pad(definition):
            return self._stub(f"pad_{name}", self._linking.jump, definition)
        return definition

    def call_slot(self, definition: Definition) -> InPiece | InTarget:
        """Return a word through which a function can be called."""
        if isinstance(definition, IndirectFunction) and definition.slot is not None:
            return InTarget(definition.slot)
        return self._entry("call", definition, is_for_calls=True)

    def call_stub(self, definition: Definition, name: str, mode_bit: int = 0) -> InPiece:
        """Return a function in some mode that jumps to one whose address is known only at run time."""
        fixed = None if self._elf.is_position_independent else self._linking.fixed_slot_jump
        return self._stub(f"to_{name}", fixed or self._linking.slot_jump, self.call_slot(definition), mode_bit)

    def thread_address_function(self) -> InPiece:
        """Return what stands in for __tls_get_addr in a program, which may have none."""
        return self._stub("thread_address", self._linking.thread_address, FixedNumber(0))

    def call_in_turn(self, name: str, functions: list[Definition]) -> InPiece:
        """Return a function that calls some others, each with the three arguments of a constructor."""
        call = self._linking.call_keeping_arguments
        stub = self._new_stub(name, [*[call] * len(functions), self._linking.leave], 0)
        for part, function in zip(stub.parts, functions, strict=False):
            (fixup,) = self._fixups_of(stub.piece, part, FixedNumber(0))
            self.add_branch(fixup, function, name)
        return InPiece(stub.piece, 0, is_function=True)

    def _nearby(self, definition: Definition, name: str) -> FinalPlace:
        """Return the place that code may take for a definition if it does not go through the GOT."""
        definition = self.for_pointer(definition, name)
        if isinstance(definition, Imported) and definition.symbol.type in (STT_FUNC, STT_GNU_IFUNC):
            return self.call_stub(definition, name)
        if isinstance(definition, Imported | IndirectFunction | ThreadVariable):
            raise CannotLinkError(
                "the dynamic linker decides where it is, and the code expects it nearby; compile it with -fPIC"
            )
        return definition

    def _lacks_landing_pad(self, definition: Definition) -> bool:
        """Return whether a definition is a function that the processor would not let an indirect branch enter."""
        pads = self._architecture.landing_pads
        if not pads or not self._elf.needs_landing_pads:
            return False
        if isinstance(definition, InTarget) and definition.is_function:
            return not self._elf.read_up_to(definition.pointer, len(pads.for_calls[0])).startswith(pads.for_calls)
        if isinstance(definition, InPiece) and definition.is_function:
            return not definition.piece.contents.startswith(pads.for_calls, definition.offset)
        return isinstance(definition, OpenName)

    def _for_thread_model(self, model: ThreadModel, variable: Definition) -> FinalPlace:
        """Return the number, or the GOT entry, with which code of some model finds a thread-local variable."""
        is_program = self._elf.is_main_program
        if model in (ThreadModel.LOCAL_DYNAMIC, ThreadModel.IN_BLOCK, ThreadModel.LOCAL_EXEC):
            if not isinstance(variable, ThreadVariable) or (model is ThreadModel.LOCAL_EXEC and not is_program):
                raise CannotLinkError("its offset is not known before it is loaded; compile it with -fPIC")
            if model is not ThreadModel.LOCAL_DYNAMIC:
                return FixedNumber(self._thread_offset(variable) if is_program else variable.offset)
            return self._entry("block", *[FixedNumber(0)] * 2) if is_program else self._thread_pair(ThreadVariable(0))
        if model is ThreadModel.INITIAL_EXEC:
            self._check_fixed_thread_offset(variable)
            return self._with_thread_offset(variable)
        if not is_program:
            is_descriptor = model is ThreadModel.DESCRIPTOR
            return self._descriptor(variable) if is_descriptor else self._thread_pair(variable)
        if model is ThreadModel.DESCRIPTOR:
            assert self._linking.thread_descriptor
            function = self._stub("thread_descriptor", self._linking.thread_descriptor, FixedNumber(0))
            return self._with_thread_offset(variable, function)
        return self._with_thread_offset(variable, FixedNumber(0))

    def _thread_offset(self, variable: ThreadVariable) -> int:
        """Return how far from the thread pointer one of a program's own thread-locals is."""
        block = self._elf.segment_of_type(headers.PT_TLS)
        if block is None:
            raise self._elf.corrupt("it has a thread-local symbol, and no thread-local segment")
        stubs = STUBS[self._architecture.instruction_sets[0].name]
        return stubs.thread_offset(variable.offset, block.size, max(block.align, 1))

    def _check_fixed_thread_offset(self, variable: Definition) -> None:
        """Refuse to make a library need static TLS if dlopen could then fail for it."""
        elf = self._elf
        if elf.is_main_program:
            return
        is_own = not isinstance(variable, Imported) or elf.dynamic_symbol(variable.symbol.position or 0).is_defined
        block = elf.segment_of_type(headers.PT_TLS)
        has_space = block and block.size <= _SPARE_STATIC_TLS and b"GLIBC_" in elf.dynamic_symbols.strings
        if not is_own or not (has_space or elf.dynamic.get(DT_FLAGS, 0) & _DF_STATIC_TLS):
            raise CannotLinkError(
                "the code takes it to be at a fixed distance from the thread pointer, which could keep dlopen from "
                "loading the library; compile it with -fPIC"
            )

    def _with_thread_offset(self, variable: Definition, *before: Definition) -> InPiece:
        """Return a GOT entry that ends with a variable's distance from the thread pointer."""
        if isinstance(variable, ThreadVariable) and self._elf.is_main_program:
            return self._entry("thread", *before, FixedNumber(self._thread_offset(variable)))
        return self._entry("thread", *before, variable, thread_words=(*[None] * len(before), ThreadWord.THREAD_OFFSET))

    def _thread_pair(self, variable: Definition) -> InPiece:
        return self._entry("pair", variable, variable, thread_words=(ThreadWord.MODULE, ThreadWord.BLOCK_OFFSET))

    def _descriptor(self, variable: Definition) -> InPiece:
        entry = self._entry("descriptor", variable, thread_words=(ThreadWord.DESCRIPTOR,))
        entry.piece.size = 2 * self._elf.pointer_size
        return entry

    def _entry(
        self,
        purpose: str,
        *values: Definition,
        is_for_calls: bool = False,
        thread_words: tuple[ThreadWord | None, ...] = (None, None),
    ) -> InPiece:
        """Return the GOT entry with a word for each of some values, and make it unless it exists."""
        key, size = (purpose, *values), self._elf.pointer_size
        if key not in self._made:
            piece = LinkPiece(".got", b"", size * len(values), size, is_writable=True)
            self.got.append(piece)
            for index, (value, thread_word) in enumerate(zip(values, thread_words, strict=False)):
                self.words.append(LoadedWord(piece, index * size, value, 0, is_for_calls, thread_word))
            self._made[key] = InPiece(piece)
        return self._made[key]

    def _stub(self, name: str, glue: Glue, operand: FinalPlace, mode_bit: int = 0) -> InPiece:
        """Return the stub that is some glue with an operand, and make it unless it exists."""
        key = glue.code, operand, mode_bit
        if key not in self._made:
            stub = self._new_stub(name, [glue], mode_bit)
            self.fixups += self._fixups_of(stub.piece, stub.parts[0], operand)
            self._made[key] = InPiece(stub.piece, mode_bit, is_function=True)
        return self._made[key]

    def _new_stub(self, name: str, glues: list[Glue], mode_bit: int) -> LinkerStub:
        """Add a function that is entered in some mode, and runs some glue."""
        pads = self._architecture.landing_pads
        code = self._linking.mode_switch if mode_bit else b""
        code += pads.for_calls[0] if pads and self._elf.needs_landing_pads else b""
        parts = []
        for glue in glues:
            parts.append(GluePart(len(code), glue))
            code += glue.code
        piece = LinkPiece(f"markpatch_link_{name}", code, len(code), _STUB_ALIGNMENT, is_code=True)
        self.stubs.append(LinkerStub(piece, parts, mode_bit))
        return self.stubs[-1]

    def _fixups_of(self, piece: LinkPiece, part: GluePart, operand: FinalPlace) -> list[Fixup]:
        kinds, subject = self._architecture.linking.kinds, f"{self._elf.path}: cannot link {piece.name}"
        return [
            Fixup(piece, part.offset + field.offset, field.type, kinds[field.type], operand, field.addend, subject)
            for field in part.glue.fields
        ]


def _is_thread_local(definition: Definition) -> bool:
    is_imported = isinstance(definition, Imported) and definition.symbol.type == STT_TLS
    return is_imported or isinstance(definition, ThreadVariable)
