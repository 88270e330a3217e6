"""Encodes a user's assembly for any address: the place that it was written for, or a trampoline."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.assembler import Assembler
from markpatch.arch.code import ENCODERS, SEQUENCES, disassemble, lift, syntax_of
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.linking import Formula
from markpatch.arch.neutral import Instruction, Trait, Transfer, number
from markpatch.arch.sequences import GOT, POINTER, Line
from markpatch.arch.syntax import Fragment, Reference
from markpatch.classes import NamedTuple, replace
from markpatch.elf.objects import ObjectFile, ObjectRelocation
from markpatch.model import IsaName
from markpatch.patching.payloads.scope import AssemblyScope, Destination, Indirection
from markpatch.patching.payloads.statements import split_statements
from markpatch.patching.places import parse_named
from markpatch.patching.relocations import Code, ending_in_jump

_HERE = (".", "$")  # stand for the address of their own statement


class _Label(NamedTuple):
    """A place inside the assembly itself, and an offset from that."""

    key: int | tuple[int, str]  # the index of a statement, or that and the name of a label in a sequence for it
    offset: int = 0


class _AssemblyPiece(NamedTuple):
    """An assembled fragment, with the index of its statement and what it refers to."""

    statement: int
    fragment: Fragment
    home: int | None  # its address if the user's code stood at its place as written; None in a sequence of ours
    target: Destination | Indirection | _Label | None


class WrittenInstruction(NamedTuple):
    """An instruction as the user wrote it, at the address that it would have if the code stood at its place."""

    statement: int
    instruction: Instruction  # if it is a direct branch, its own target means nothing
    inner_target: int | None = None  # the address of the patch's own label, if it branches to one
    outer_target: int | None = None  # the address in the file, if it branches to one that is known


class Assembly:
    """The assembled statements of one patch. Errors are CannotEncodeError, and name the statement at fault."""

    def __init__(self, analysis: ProgramAnalysis, assembler: Assembler, isa: IsaName, place: int, source: str) -> None:
        self._analysis, self._elf, self._isa, self._place = analysis, analysis.elf, isa, place
        self._linking, self._scope = self._elf.architecture.linking, AssemblyScope(analysis, isa, place)
        self._syntax, self._sequences = syntax_of(isa), SEQUENCES[isa]
        self._assemble = functools.cache(functools.partial(assembler.assemble, isa))
        self._texts, self._labels = split_statements(source, self._syntax.comment, self._syntax.prefixes)
        self._written: list[list[_AssemblyPiece]] = []  # by statement
        self._homes = [place]  # of each statement, and of the end
        for index, text in enumerate(self._texts):
            with self._blaming(index):
                self._written.append(self._translated(index, text, self._homes[-1]))
            self._homes.append(self._homes[-1] + sum(len(piece.fragment.code) for piece in self._written[-1]))
        self._syntax.check_order(self._texts, self._assemble)
        self._pieces: list[_AssemblyPiece] = []  # what is really encoded
        self._positions: dict[int | tuple[int, str], int] = {}  # the piece that each label comes before
        self.surround([], [], {})

    @contextlib.contextmanager
    def _blaming(self, statement: int) -> Iterator[None]:
        """Put a statement's text before the message of any CannotEncodeError."""
        try:
            yield
        except CannotEncodeError as why:
            raise CannotEncodeError(f"`{self._texts[statement]}`: {why}") from None

    def _translated(self, index: int, text: str, home: int) -> list[_AssemblyPiece]:
        """Assemble a user's statement, and resolve what it refers to."""
        pieces = []
        for fragment in self._syntax.translate(text, self._assemble):
            pieces.append(_AssemblyPiece(index, fragment, home, self._target_of(fragment.reference, index, home)))
            home += len(fragment.code)
        return pieces

    def _target_of(
        self, reference: Reference | None, index: int, home: int
    ) -> Destination | Indirection | _Label | None:
        """Resolve what a fragment refers to: a label of the patch, or an address or a symbol of the file."""
        if reference is None:
            return None
        if isinstance(reference.target, int):
            return Destination(home + reference.target)
        try:
            named = parse_named(reference.target)
        except ValueError as why:
            raise CannotEncodeError(str(why)) from None
        if named.name in _HERE and named.offset:
            raise CannotEncodeError("instructions may grow as they are placed, so use a label")
        if reference.names_slot:
            return self._scope.slot_named(named)
        if named.name in self._labels or named.name in _HERE:
            return _Label(self._labels.get(named.name, index), named.offset)
        return self._scope.resolve(named, self._linking.kinds[reference.type])

    def _is_branch(self, reference: Reference | None) -> bool:
        return reference is not None and self._linking.kinds[reference.type].formula is Formula.BRANCH

    @functools.cached_property
    def instructions(self) -> list[WrittenInstruction]:
        """The user's instructions in order, without anything that markpatch adds."""
        found = []
        for index, fragment, home, target in itertools.chain.from_iterable(self._written):
            assert home is not None
            offset = 0
            while offset < len(fragment.code) and (lifted := lift(self._isa, fragment.code[offset:], home + offset)):
                for instruction in lifted:
                    aim = target if self._is_branch(fragment.reference) else instruction.target
                    found.append(self._as_written(index, instruction, aim))
                offset = lifted[-1].end - home
        return found

    def _as_written(self, index: int, instruction: Instruction, aim: object) -> WrittenInstruction:
        """Describe an instruction. `aim` is what its operand was resolved to, or else what its own bytes lead to."""
        if instruction.transfer not in (Transfer.JUMP, Transfer.CALL):
            return WrittenInstruction(index, instruction)
        if isinstance(aim, _Label) and isinstance(aim.key, int):
            return WrittenInstruction(index, instruction, inner_target=self._homes[aim.key] + aim.offset)
        if isinstance(aim, Destination):
            return WrittenInstruction(index, instruction, outer_target=self._elf.code_address(aim.address))
        return WrittenInstruction(index, instruction, inner_target=aim if isinstance(aim, int) else None)

    @property
    def branch_targets(self) -> set[int]:
        """The addresses in the file's own code to which the assembly branches."""
        targets = (each.outer_target for each in self.instructions if each.outer_target is not None)
        return set(filter(self._elf.is_code, targets))

    @property
    def new_names(self) -> list[str]:
        """The symbols that the assembly names and that an object file does not have, not even as imports."""
        targets = (piece.target for pieces in self._written for piece in pieces)
        destinations = (target.slot if isinstance(target, Indirection) else target for target in targets)
        symbols = (each.symbol for each in destinations if isinstance(each, Destination) and each.symbol)
        return [symbol.name for symbol in symbols if symbol.position >= len(self._elf.symbols)]

    def surround(self, before: Sequence[Line], after: Sequence[Line], at_exits: Mapping[int, Sequence[Line]]) -> None:
        """Have some lines run before the user's code, after it, and just before some of its branches are taken.

        `at_exits` has those branches by the index of their statement.
        """
        self._pieces, self._positions = [], {}
        self._add_lines(0, before)
        for index, text in enumerate(self._texts):
            self._positions[index] = len(self._pieces)
            with self._blaming(index):
                self._add_statement(text, self._written[index], at_exits.get(index, ()))
        self._positions[len(self._texts)] = len(self._pieces)
        self._add_lines(0, after)

    def _add_statement(self, text: str, pieces: list[_AssemblyPiece], on_exit: Sequence[Line]) -> None:
        """Add a user's statement, or a sequence that does what it means where it alone could not."""
        if not pieces:
            return
        index, fragment, _, target = pieces[0]
        reference, is_linked = fragment.reference, not isinstance(self._elf, ObjectFile)
        if on_exit or (isinstance(target, Indirection) and self._is_branch(reference)):
            self._add_branch(text, pieces, on_exit)
        elif isinstance(target, Indirection):
            self._add_lines(index, self._sequences.operand_through(text, target.offset, is_linked), target.slot)
        elif not reference or not self._needs_moving_address(reference):
            self._pieces += pieces
        elif lines := self._sequences.relative_operand(text):
            self._add_lines(index, lines, target)
        elif is_linked:
            raise CannotEncodeError("the file can be loaded anywhere, so an address must be taken relative to the code")
        else:
            self._pieces += pieces  # It is for the linker to say whether the result will have a fixed address.

    def _needs_moving_address(self, reference: Reference) -> bool:
        """Return whether a field takes an absolute address, in a file that has none."""
        return self._linking.kinds[reference.type].needs_fixed_address and self._scope.is_position_independent

    def _add_branch(self, text: str, pieces: list[_AssemblyPiece], on_exit: Sequence[Line]) -> None:
        """Add a branch that goes through the GOT, or before which some lines must run."""
        index, fragment, home, target = pieces[0]
        assert home is not None
        if text.startswith("."):
            raise CannotEncodeError("markpatch must put code before this branch, so write it as an instruction")
        branch = lift(self._isa, fragment.code, home)[-1]
        is_call = branch.transfer is Transfer.CALL
        entry = target.entry if isinstance(target, Indirection) else None
        if entry and entry.mode_bit != ISAS[self._isa].mode_bit and not is_call:
            entry = None  # Only a call can change modes.
        if branch.condition is not None and (on_exit or not entry):
            test, plain = self._sequences.split_condition(text, branch)
            self._add_lines(index, [f"{test} .Ltaken", f"{self._sequences.jump} .Lnot_taken", ".Ltaken:"])
            self._add_statement(plain, self._translated(index, plain, home), on_exit)
            self._add_lines(index, [".Lnot_taken:"])
            return
        self._add_lines(index, on_exit)
        if entry:
            self._pieces.append(pieces[0]._replace(target=entry))
        elif isinstance(target, Indirection) and self._is_branch(fragment.reference):
            lines = self._sequences.branch_through(is_call, not isinstance(self._elf, ObjectFile), target.lazy)
            self._add_lines(index, lines, target.slot)
        else:
            self._add_statement(text, pieces, ())

    def _add_lines(self, index: int, lines: Sequence[Line], pointer: Destination | _Label | None = None) -> None:
        """Add a sequence of ours for a statement. In it, the name POINTER stands for `pointer`."""
        for line in lines:
            if isinstance(line, str) and line.endswith(":"):
                self._positions[index, line[:-1]] = len(self._pieces)
                continue
            for fragment in self._syntax.translate(line, self._assemble) if isinstance(line, str) else [line]:
                name = fragment.reference.target if fragment.reference else None
                target: Destination | _Label | None = _Label((index, name)) if isinstance(name, str) else None
                if name == GOT and isinstance(self._elf, ObjectFile):
                    symbol = self._elf.imported(GOT)
                    target = Destination(symbol.value, symbol, is_fixed=False)
                self._pieces.append(_AssemblyPiece(index, fragment, None, pointer if name == POINTER else target))

    def at(self, address: int) -> Code:
        """Return the code for an address.

        A branch that does not reach gets a longer form, which moves the labels. Sizes only grow, so the loop ends.
        """
        sizes = [len(piece.fragment.code) for piece in self._pieces]
        while True:
            starts = list(itertools.accumulate(sizes, initial=address))
            codes = [self._encode(index, starts) for index in range(len(sizes))]
            if all(len(code.data) <= size for code, size in zip(codes, sizes, strict=True)):
                break
            sizes = [max(len(code.data), size) for code, size in zip(codes, sizes, strict=True)]
        data = b"".join(padded(self._isa, code.data, size) for code, size in zip(codes, sizes, strict=True))
        return Code(data, tuple(relocation for code in codes for relocation in code.relocations))

    def _encode(self, index: int, starts: list[int]) -> Code:
        """Encode one fragment, given the address at which each fragment starts."""
        piece, at = self._pieces[index], starts[index]
        fragment, target = piece.fragment, piece.target
        assert not isinstance(target, Indirection)  # `surround` has put a sequence in its place
        if isinstance(target, _Label):
            target = Destination(starts[self._positions[target.key]] + target.offset)
        with self._blaming(piece.statement):
            if fragment.reference is None or target is None:
                return Code(self._as_at_home(piece, at))
            if self._is_branch(fragment.reference):
                return self._branch(fragment.code, fragment.reference, target, at)
            return self._operand(fragment.code, fragment.reference, target, at)

    def _as_at_home(self, piece: _AssemblyPiece, at: int) -> bytes:
        """Encode a fragment that names no address. If it reads the program counter, it gets `piece.home`'s."""
        code = piece.fragment.code
        if (
            piece.home is None
            or at == piece.home
            or piece.fragment.is_placed
            or self._texts[piece.statement].startswith(".")
        ):
            return code
        instruction = lift(self._isa, code, piece.home)[-1]
        return code if instruction.transfer is Transfer.CALL else ENCODERS[self._isa].relocate(instruction, at)

    def _operand(self, code: bytes, reference: Reference, target: Destination, at: int) -> Code:
        """Encode an instruction that has an address as an operand, and is no branch."""
        kind = self._linking.kinds[reference.type]
        if isinstance(self._elf, ObjectFile) and not (target.is_fixed and kind.is_distance):
            return Code(code, (self._relocation(self._elf, reference, target, at),))
        if not kind.fits(kind.number(target.address + reference.bias, at + reference.offset, self._analysis.got or 0)):
            raise CannotEncodeError(f"{target.address:#x} is out of its range, or not aligned as it needs")
        return Code(self._filled(code, reference, target, at))

    def _branch(self, code: bytes, reference: Reference, target: Destination, at: int) -> Code:
        """Encode a jump or a call. A jump whose target is out of its range gets a longer form."""
        encoder, address = ENCODERS[self._isa], self._elf.code_address(target.address)
        branch = lift(self._isa, code, at)[-1]
        filled = self._filled(code, reference, target, at)
        keeps_mode = self._arrives_in_mode(lift(self._isa, filled, at)[-1], target)
        if isinstance(self._elf, ObjectFile) and not (target.is_fixed and keeps_mode):
            relocation = self._relocation(self._elf, reference, target, at)
            if branch.transfer is Transfer.CALL:
                return Code(code, (relocation,))
            return ending_in_jump(self._elf, branch, relocation, encoder.relocate(replace(branch, target=at), at), at)
        if not keeps_mode:
            raise CannotEncodeError("its target is in the other mode, which only an unconditional call can enter")
        if number(disassemble(self._isa, filled, at)[-1].operands.rpartition(" ")[2]) == address:
            return Code(filled)
        if branch.transfer is Transfer.CALL:
            raise CannotEncodeError(f"{address:#x} is out of branch range from {at:#x}")
        return Code(encoder.relocate(replace(branch, target=address), at))

    def _arrives_in_mode(self, branch: Instruction, target: Destination) -> bool:
        """Return whether a branch reaches its target in the target's own instruction set."""
        mode = ISAS[self._isa].other_mode if branch.traits & Trait.CHANGES_MODE else self._isa
        return target.mode_bit in (None, ISAS[mode].mode_bit)

    def _filled(self, code: bytes, reference: Reference, target: Destination, at: int) -> bytes:
        """Return an instruction with its address field filled in, as a linker would do it."""
        start = reference.offset
        end, got = start + self._linking.kinds[reference.type].field.size, self._analysis.got or 0
        address = target.address + reference.bias
        return (
            code[:start]
            + self._linking.fill(reference.type, code[start:end], address, at + start, target.mode_bit, got)
            + code[end:]
        )

    def _relocation(self, elf: ObjectFile, reference: Reference, target: Destination, at: int) -> ObjectRelocation:
        """Return the relocation that leaves an instruction's address field to the linker."""
        symbol = target.symbol or elf.anchor(self._place)
        if symbol is None:
            raise CannotEncodeError("its section has no symbol for a relocation to count from; name a symbol")
        type = self._sequences.slot_types.get(reference.type) if target.is_slot else reference.type
        if type is None:
            raise CannotEncodeError("it cannot refer to a word of the GOT")
        addend = target.address - symbol.value + reference.bias
        return ObjectRelocation(at + reference.offset, type, symbol.position, addend)


def padded(isa: IsaName, code: bytes, size: int) -> bytes:
    """Return some code with nops after it, up to a size."""
    nop = ISAS[isa].nop
    return code + nop * ((size - len(code)) // len(nop))
