"""Encodes a user's assembly for any address: the place that it was written for, or a trampoline."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterator

from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.assembler import Assembler
from markpatch.arch.code import ENCODERS, disassemble, lift, syntax_of
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.linking import Formula
from markpatch.arch.neutral import Instruction, Trait, Transfer, number
from markpatch.arch.syntax import Fragment, Reference
from markpatch.classes import NamedTuple, replace
from markpatch.elf.objects import ObjectFile, ObjectRelocation
from markpatch.model import IsaName
from markpatch.patching.payloads.scope import Destination, destination_of
from markpatch.patching.payloads.statements import split_statements
from markpatch.patching.places import parse_named
from markpatch.patching.relocations import Code, ending_in_jump


class _Label(NamedTuple):
    """A place inside the assembly itself: the index of a statement, and an offset from that."""

    statement: int
    offset: int


class _Assembled(NamedTuple):
    """An assembled fragment, with the index of its statement and what it refers to."""

    statement: int
    fragment: Fragment
    home: int  # its address if the assembly stayed at the place that it was written for, and no branch grew
    target: Destination | _Label | None


class Assembly:
    """The assembled statements of one patch. Errors are CannotEncodeError, and name the statement at fault."""

    def __init__(self, analysis: ProgramAnalysis, assembler: Assembler, isa: IsaName, place: int, source: str) -> None:
        self._analysis, self._elf, self._isa, self._place = analysis, analysis.elf, isa, place
        self._linking = self._elf.architecture.linking
        syntax, home = syntax_of(isa), place
        self._texts, self._labels = split_statements(source, syntax.comment)
        self._pieces: list[_Assembled] = []
        for index, text in enumerate(self._texts):
            with self._blaming(index):
                for fragment in syntax.translate(text, functools.partial(assembler.assemble, isa)):
                    self._pieces.append(_Assembled(index, fragment, home, self._target_of(fragment.reference, home)))
                    home += len(fragment.code)

    @contextlib.contextmanager
    def _blaming(self, statement: int) -> Iterator[None]:
        """Put a statement's text before the message of any CannotEncodeError."""
        try:
            yield
        except CannotEncodeError as why:
            raise CannotEncodeError(f"`{self._texts[statement]}`: {why}") from None

    def _target_of(self, reference: Reference | None, home: int) -> Destination | _Label | None:
        """Resolve what a fragment refers to: a label of the patch, or an address or a symbol of the file."""
        if reference is None:
            return None
        if isinstance(reference.target, int):
            return Destination(home + reference.target)
        try:
            named = parse_named(reference.target)
        except ValueError as why:
            raise CannotEncodeError(str(why)) from None
        if named.name in self._labels:
            return _Label(self._labels[named.name], named.offset)
        return destination_of(self._analysis, self._place, named, self._is_branch(reference))

    def _is_branch(self, reference: Reference) -> bool:
        return self._linking.kinds[reference.type].formula is Formula.BRANCH

    @property
    def branch_targets(self) -> set[int]:
        """The addresses in the file's own code to which the assembly branches."""
        targets = (
            self._elf.code_address(target.address)
            for _, fragment, _, target in self._pieces
            if isinstance(target, Destination) and fragment.reference and self._is_branch(fragment.reference)
        )
        return {target for target in targets if self._elf.is_code(target)}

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
        if isinstance(target, _Label):
            following = bisect.bisect_left(self._pieces, target.statement, key=lambda other: other.statement)
            target = Destination(starts[following] + target.offset)
        with self._blaming(piece.statement):
            if fragment.reference is None or target is None:
                return Code(self._as_at_home(piece, at))
            if self._is_branch(fragment.reference):
                return self._branch(fragment.code, fragment.reference, target, at)
            return self._operand(fragment.code, fragment.reference, target, at)

    def _as_at_home(self, piece: _Assembled, at: int) -> bytes:
        """Encode a fragment that names no address. If it reads the program counter, it gets `piece.home`'s."""
        code = piece.fragment.code
        if at == piece.home or piece.fragment.is_placed or self._texts[piece.statement].startswith("."):
            return code
        instruction = lift(self._isa, code, piece.home)[-1]
        return code if instruction.transfer is Transfer.CALL else ENCODERS[self._isa].relocate(instruction, at)

    def _operand(self, code: bytes, reference: Reference, target: Destination, at: int) -> Code:
        """Encode an instruction that has an address as an operand, and is no branch."""
        kind = self._linking.kinds[reference.type]
        if isinstance(self._elf, ObjectFile) and not (target.is_fixed and kind.is_distance):
            return Code(code, (self._relocation(self._elf, reference, target, at),))
        if kind.needs_fixed_address and self._elf.is_position_independent:
            raise CannotEncodeError("the file can be loaded anywhere, so an address must be taken relative to the code")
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
        return ObjectRelocation(
            at + reference.offset, reference.type, symbol.position, target.address - symbol.value + reference.bias
        )


def padded(isa: IsaName, code: bytes, size: int) -> bytes:
    """Return some code with nops after it, up to a size."""
    nop = ISAS[isa].nop
    return code + nop * ((size - len(code)) // len(nop))
