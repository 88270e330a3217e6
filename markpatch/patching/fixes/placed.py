"""Writes fixes that have been laid out: their relocated bytes, their pointers, their unwind rules and their names."""

import functools
from collections.abc import Callable, Mapping

from markpatch.arch.cfi import FrameRules, advance, same_value, uleb
from markpatch.arch.interface import AddedRow
from markpatch.arch.linking import Formula
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.frame_rules import DEF_CFA_OFFSET
from markpatch.elf.symbols import STT_FUNC
from markpatch.elf.unwind import DamagedFramesError, read_entries
from markpatch.errors import RefusedError
from markpatch.patching.fixes.definitions import (
    FinalPlace,
    FixedNumber,
    Fixup,
    GotOrigin,
    Imported,
    IndirectFunction,
    InPiece,
    InTarget,
    LinkPiece,
    LoadedWord,
    OpenName,
    ThreadVariable,
)
from markpatch.patching.fixes.reading import Fixes
from markpatch.patching.fixes.references import LinkerStub, References
from markpatch.patching.fixes.sections import FRAMES, MOST_BYTES, FixObject
from markpatch.patching.fixes.space import LinkSpace
from markpatch.patching.steps import AddedCode, Disassembly

LAST_CONSTRUCTOR, FIRST_DESTRUCTOR = "the file's last constructor", "the file's first destructor"
_PAGE = 4096
_DEF_CFA, _OFFSET = 0x0C, 0x80
_RELATIVE_ENCODINGS = 0x70  # the bits of a DW_EH_PE encoding that say what an address counts from


class NeededImport(NamedTuple):
    """The two ways to a function that `FixLinker.need_import` was asked for."""

    slot: FinalPlace
    stub: FinalPlace


class LinkPlan(NamedTuple):
    """All that goes into one link."""

    objects: list[FixObject]
    pieces: list[LinkPiece]
    references: References
    imports: Mapping[str, NeededImport]
    constructors: InPiece | None  # the function that calls them all
    destructors: InPiece | None


class PlacedFixes:
    """Fixes whose every piece has its address. `finish` writes them."""

    def __init__(self, fixes: Fixes, elf: ElfFile, space: LinkSpace, plan: LinkPlan, extra_data: int) -> None:
        self.space = space
        self.extra_data = extra_data  # the address of the writable bytes that were asked for, a multiple of 16
        self._fixes, self._elf, self._architecture, self._plan = fixes, elf, elf.architecture, plan
        self._bias = space.load_bias(elf)
        self._got = space.data_address & -_PAGE  # Some code counts to its GOT entries from the start of a page.
        self._open: dict[str, int] = {}
        self.shown: list[AddedCode] = []  # each function, for the user to see; `finish` gives these
        # After `finish`: the code that stops the constructors and destructors from being called, by its address.
        self.off_switches: dict[int, bytes] = {}

    def pointer_to(self, name: str) -> int:
        """Return a pointer, with its mode bit, to the function that `Fixes.function` gives for a name.

        If the file needs landing pads and the function has none, it leads to a stub that has.
        """
        function = self._fixes.function(name)
        assert function
        owner = next(owner for owner in self._plan.objects if owner.elf is function.elf)
        place = owner.place_of(owner.symbols[function.symbol.position])
        if place is None or not place.piece.is_code:
            raise owner.elf.corrupt(f"its function '{name}' is not in its code")
        entry = self._plan.references.entries.get(place, place)
        assert isinstance(entry, InPiece)
        return self._pointer(entry)

    def import_slot(self, name: str) -> int:
        """Return the address of a word that holds a function which was given to `need_import`."""
        return self._pointer(self._plan.imports[name].slot)

    def import_stub(self, name: str) -> int:
        """Return a pointer, with its mode bit, for a direct branch to a function that was given to `need_import`."""
        return self._pointer(self._plan.imports[name].stub)

    def mappings(self) -> list[tuple[int, str]]:
        """Return the address and the letter of each mapping symbol in the fixes' code, such as "d" for data."""
        found = []
        for owner in self._plan.objects:
            for symbol in owner.defined if self._architecture.mappings else ():
                is_mapping = symbol.name[:1] == "$" and symbol.name[1:].partition(".")[0] in (
                    "d",
                    *self._architecture.mappings,
                )
                if is_mapping and (place := owner.place_of(symbol)) and place.piece.is_code:
                    found.append((self._pointer(place), symbol.name[1]))
        return found

    def finish(self, originals: Mapping[str, int]) -> None:
        """Write everything. `originals` has a pointer for `__real_F`, for each wrapped F. Raises RefusedError."""
        plan, space = self._plan, self.space
        self._open = dict(originals)
        if plan.constructors:
            self._open[LAST_CONSTRUCTOR] = space.replace_last_constructor(self._pointer(plan.constructors))
        if plan.destructors:
            self._open[FIRST_DESTRUCTOR] = space.replace_first_destructor(self._pointer(plan.destructors))
        contents = {piece: bytearray(piece.contents) for piece in plan.pieces}
        refusals = [why for fixup in plan.references.fixups if (why := self._apply(fixup, contents[fixup.piece]))]
        if refusals:
            raise RefusedError(*dict.fromkeys(refusals))
        for runner in filter(None, (plan.constructors, plan.destructors)):
            self._add_off_switches(runner.piece)
        for piece, data in contents.items():
            if data:
                (space.write_data if piece.is_writable else space.rewrite_code)(piece.address, bytes(data))
        for word in plan.references.words:
            self._write_word(word)
        for owner in plan.objects:
            self._add_unwind_rules(owner, contents)
            self._add_symbols(owner, contents)
        for stub in plan.references.stubs:
            space.add_frame(self._frame_of(stub))
            space.add_symbol(stub.piece.name, stub.piece.address | stub.mode_bit, stub.piece.size)
            self._show(stub.piece.name, stub.piece.address | stub.mode_bit, bytes(contents[stub.piece]))

    def _pointer(self, place: FinalPlace) -> int:
        """Return the link-time address of a place, with any mode bit."""
        if isinstance(place, InPiece):
            return place.piece.address + place.offset
        if isinstance(place, OpenName):
            return self._open[place.name]
        if isinstance(place, GotOrigin):
            return self._got
        return place.pointer if isinstance(place, InTarget) else place.value

    def _apply(self, fixup: Fixup, data: bytearray) -> str | None:
        """Fill in a field of a piece's bytes. Returns a message if it cannot hold its number."""
        kind, place = fixup.kind, fixup.piece.address + fixup.offset
        field = slice(fixup.offset, fixup.offset + kind.field.size)
        if kind.formula is Formula.BRANCH:
            for target in filter(None, (fixup.target, fixup.veneer)):
                if code := self._branch(fixup, target, bytes(data[field])):
                    data[field] = code
                    return None
            return f"{fixup.subject}: it is out of a branch's reach"
        pointer, is_fixed = self._pointer(fixup.target) + fixup.addend, isinstance(fixup.target, FixedNumber)
        if kind.needs_fixed_address != is_fixed and (not is_fixed or kind.formula is not Formula.ABSOLUTE):
            if self._bias is None:
                return f"{fixup.subject}: the code is not position-independent; compile it with -fPIC"
            pointer += -self._bias if is_fixed else self._bias
        number = kind.number(pointer, place, self._got)
        wraps = sum(part.width for part in kind.field.parts) == 8 * self._elf.pointer_size
        if not wraps and not kind.fits(number):
            return f"{fixup.subject}: it is out of the code's reach, or not aligned for it; compile it with -fPIC"
        data[field] = kind.field.write(bytes(data[field]), number)
        return None

    def _branch(self, fixup: Fixup, target: FinalPlace, code: bytes) -> bytes | None:
        """Return a branch that leads to a place, or None if it cannot reach that, or change to its mode."""
        linking, mask = self._architecture.static_linking, self._architecture.mode_mask
        pointer, place = self._pointer(target), fixup.piece.address + fixup.offset
        is_label = isinstance(target, InPiece | InTarget) and not target.is_function
        mode_bit = None if is_label else pointer & mask
        if mode_bit not in (None, linking.branch_mode_bit(fixup.type)) and not linking.can_change_mode(fixup.type):
            return None
        distance = pointer + fixup.addend - place
        # A branch that changes modes counts between aligned words, either way.
        if not all(map(fixup.kind.fits, (distance & -4, distance + 2 & -4) if mask else (distance,))):
            return None
        return self._architecture.linking.fill(fixup.type, code, pointer + fixup.addend, place, mode_bit)

    def _add_off_switches(self, runner: LinkPiece) -> None:
        """Record how to point a runner's calls of the fix's own functions at the runner's own return."""
        leave = InPiece(runner, runner.size - len(self._architecture.static_linking.leave.code))
        for fixup in self._plan.references.fixups:
            if fixup.piece is runner and not isinstance(fixup.target, OpenName):
                code = self._branch(fixup, leave, runner.contents[fixup.offset : fixup.offset + fixup.kind.field.size])
                assert code
                self.off_switches[runner.address + fixup.offset] = code

    def _write_word(self, word: LoadedWord) -> None:
        space, address, value = self.space, word.piece.address + word.offset, word.value
        if isinstance(value, Imported):
            if word.thread_word:
                space.write_thread_word(address, word.thread_word, value.symbol)
            elif word.is_for_calls:
                space.write_call_slot(address, value.symbol)
            else:
                space.write_import(address, value.symbol, value.offset + word.addend)
        elif isinstance(value, ThreadVariable):
            assert word.thread_word
            space.write_thread_word(address, word.thread_word, value.offset)
        elif isinstance(value, IndirectFunction):
            space.write_indirect(address, value.resolver)
        elif isinstance(value, FixedNumber):
            size = self._elf.pointer_size
            space.write_data(address, ((value.value + word.addend) % (1 << 8 * size)).to_bytes(size, "little"))
        else:
            space.write_address(address, self._pointer(value) + word.addend)

    def _add_unwind_rules(self, owner: FixObject, contents: Mapping[LinkPiece, bytearray]) -> None:
        """Hand an object file's linked unwind tables to the space."""
        code = [range(piece.address, piece.address + piece.size) for piece in owner.pieces.values() if piece.is_code]
        index, rows = self._architecture.unwind_index, []
        for number, piece in owner.pieces.items():
            if piece.name == FRAMES:
                self._add_frames(owner, bytes(contents[piece]), piece.address, code)
            elif index and owner.elf.sections[number].type == index.segment_type and piece in contents:
                own_rows, entries = index.compiled_rows(bytes(contents[piece]), piece.address)
                if piece.is_writable or not all(any(row.start in span for span in code) for row in own_rows):
                    raise owner.elf.corrupt("its unwind index is not for its code")
                self.space.rewrite_code(piece.address, entries)
                rows += own_rows
        if index:  # A row holds up to the next, so each section's last must be ended.
            bounds = [AddedRow(address, None) for span in code if span for address in (span.start, span.stop)]
            self.space.add_index_rows([*bounds, *rows])

    def _add_frames(self, owner: FixObject, data: bytes, address: int, code: list[range]) -> None:
        """Hand over an .eh_frame. It is read at a made-up address, as a process's own may be negative."""
        try:
            entries = list(read_entries(data, MOST_BYTES, self._elf.pointer_size))
        except DamagedFramesError:
            raise owner.elf.corrupt(f"its {FRAMES} cannot be read") from None
        shift, placed = address - MOST_BYTES, []
        for entry in entries:
            if any(encoding & _RELATIVE_ENCODINGS for encoding in entry.other_encodings):
                raise RefusedError(f"{owner.path}: its {FRAMES} has an unusual encoding of addresses")
            frame, common = entry.frame, None if entry.common is None else entry.common + shift
            if frame:
                frame = frame._replace(start=frame.start + shift, end=frame.end + shift, entry=frame.entry + shift)
                if not any(frame.start in span and frame.end <= span.stop for span in code):
                    raise owner.elf.corrupt(f"its {FRAMES} is not for its code")
            placed.append(entry._replace(address=entry.address + shift, common=common, frame=frame))
        self.space.add_compiled_frames(placed)

    def _add_symbols(self, owner: FixObject, contents: Mapping[LinkPiece, bytearray]) -> None:
        for symbol in owner.defined:
            place = owner.place_of(symbol) if symbol.type == STT_FUNC and symbol.name else None
            if place and place.piece.is_code and place.offset < place.piece.size:
                self.space.add_symbol(symbol.name, self._pointer(place), min(symbol.size, place.piece.size))
                start = self._elf.code_address(place.offset)
                shift = owner.elf.sections[symbol.section].address - place.piece.address
                code = bytes(contents[place.piece][start : start + symbol.size])
                self._show(symbol.name, self._pointer(place), code, functools.partial(_is_data, owner, shift))

    def _show(self, name: str, pointer: int, code: bytes, is_data: Callable[[int], bool] | None = None) -> None:
        isa, address = self._architecture.isa_of_pointer(pointer).name, self._elf.code_address(pointer)
        self.shown.append(AddedCode(name, address, code, Disassembly(isa, code, address, is_data), address))

    def _frame_of(self, stub: LinkerStub) -> FrameRules:
        """Return the unwind rules of one of the linker's own functions."""
        columns, size = self._architecture.columns, self._elf.pointer_size
        on_entry = size if self._architecture.instruction_sets[0].pushes_return_address else 0
        rules, position = bytes([_DEF_CFA, columns.stack, on_entry]), 0
        if on_entry:
            rules += bytes([_OFFSET | columns.return_address, 1])
        for start, glue in stub.parts:
            for offset, depth in (glue.depths or {}).items():
                rules += advance(start + offset - position) + bytes([DEF_CFA_OFFSET]) + uleb(on_entry + depth)
                position = start + offset
                if glue.link_register_at:
                    saved = bytes([_OFFSET | columns.return_address, glue.link_register_at // size])
                    rules += saved if depth else same_value(columns.return_address)
        return FrameRules(stub.piece.address, stub.piece.address + stub.piece.size, rules, columns.return_address)


def _is_data(owner: FixObject, shift: int, address: int) -> bool:
    """Return whether a fix has a constant at an address of its code. `shift` leads to its object file's addresses."""
    return owner.elf.symbols.mapping_at(address + shift) == "d"
