"""A user's assembly, as code for any address: at the place that it was written for, or in a trampoline."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.assembler import Assembler
from markpatch.arch.code import ENCODERS, disassemble, lift, syntax_of
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.linking import Formula
from markpatch.arch.neutral import Instruction, Trait, Transfer, number
from markpatch.arch.syntax import Fragment, Reference
from markpatch.elf.objects import ObjectFile, ObjectRelocation
from markpatch.model import IsaName
from markpatch.patching.payloads.scope import Destination, destination_of
from markpatch.patching.payloads.statements import split_statements
from markpatch.patching.places import parse_named
from markpatch.patching.relocations import Code, ending_in_jump


class _Label(NamedTuple):
    statement: int
    offset: int


class _Assembled(NamedTuple):
    """A fragment in its context."""

    statement: int
    fragment: Fragment
    home: int  # where it would be if nothing moved or grew
    target: Destination | _Label | None


class Assembly:
    """All its methods raise CannotEncodeError, with the statement that is at fault."""

    def __init__(self, analysis: ProgramAnalysis, assembler: Assembler, isa: IsaName, place: int, source: str) -> None:
        self._known, self._elf, self._isa, self._place = analysis, analysis.elf, isa, place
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
        try:
            yield
        except CannotEncodeError as why:
            raise CannotEncodeError(f"`{self._texts[statement]}`: {why}") from None

    def _target_of(self, reference: Reference | None, home: int) -> Destination | _Label | None:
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
        return destination_of(self._known, self._place, named, self._is_branch(reference))

    def _is_branch(self, reference: Reference) -> bool:
        return self._linking.kinds[reference.type].formula is Formula.BRANCH

    @property
    def branch_targets(self) -> set[int]:
        """The places in the file's own code to which it branches."""
        branches = (it for it in self._pieces if it.fragment.reference and self._is_branch(it.fragment.reference))
        targets = (self._elf.code_address(it.target.address) for it in branches if isinstance(it.target, Destination))
        return {target for target in targets if self._elf.is_code(target)}

    def at(self, address: int) -> Code:
        """A branch that does not reach gets a longer form, which moves the labels. Sizes only grow, so that ends."""
        sizes = [len(piece.fragment.code) for piece in self._pieces]
        while True:
            starts = list(itertools.accumulate(sizes, initial=address))
            codes = [self._encode(index, starts) for index in range(len(sizes))]
            if all(len(code.data) <= size for code, size in zip(codes, sizes, strict=True)):
                break
            sizes = [max(len(code.data), size) for code, size in zip(codes, sizes, strict=True)]
        data = b"".join(padded(self._isa, code.data, size) for code, size in zip(codes, sizes, strict=True))
        return Code(data, tuple(link for code in codes for link in code.links))

    def _encode(self, index: int, starts: list[int]) -> Code:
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
        """An instruction that reads the program counter gets what it would have got at the place."""
        code = piece.fragment.code
        if at == piece.home or piece.fragment.is_placed or self._texts[piece.statement].startswith("."):
            return code
        instruction = lift(self._isa, code, piece.home)[-1]
        return code if instruction.transfer is Transfer.CALL else ENCODERS[self._isa].relocate(instruction, at)

    def _operand(self, code: bytes, reference: Reference, target: Destination, at: int) -> Code:
        kind = self._linking.kinds[reference.type]
        if isinstance(self._elf, ObjectFile) and not (target.is_fixed and kind.is_distance):
            return Code(code, (self._link(self._elf, reference, target, at),))
        if kind.needs_fixed_address and self._elf.is_position_independent:
            raise CannotEncodeError("the file can be loaded anywhere, so an address must be taken relative to the code")
        if not kind.fits(kind.number(target.address + reference.bias, at + reference.offset, self._known.got or 0)):
            raise CannotEncodeError(f"{target.address:#x} is out of its range, or not aligned as it needs")
        return Code(self._filled(code, reference, target, at))

    def _branch(self, code: bytes, reference: Reference, target: Destination, at: int) -> Code:
        encoder, address = ENCODERS[self._isa], self._elf.code_address(target.address)
        branch = lift(self._isa, code, at)[-1]
        filled = self._filled(code, reference, target, at)
        keeps_mode = self._arrives_in_mode(lift(self._isa, filled, at)[-1], target)
        if isinstance(self._elf, ObjectFile) and not (target.is_fixed and keeps_mode):
            link = self._link(self._elf, reference, target, at)
            if branch.transfer is Transfer.CALL:
                return Code(code, (link,))
            return ending_in_jump(
                self._elf, branch, link, encoder.relocate(dataclasses.replace(branch, target=at), at), at
            )
        if not keeps_mode:
            raise CannotEncodeError("its target is in the other mode, which only an unconditional call can enter")
        if number(disassemble(self._isa, filled, at)[-1].operands.rpartition(" ")[2]) == address:
            return Code(filled)
        if branch.transfer is Transfer.CALL:
            raise CannotEncodeError(f"{address:#x} is out of branch range from {at:#x}")
        return Code(encoder.relocate(dataclasses.replace(branch, target=address), at))

    def _arrives_in_mode(self, branch: Instruction, target: Destination) -> bool:
        mode = ISAS[self._isa].other_mode if branch.traits & Trait.CHANGES_MODE else self._isa
        return target.mode_bit in (None, ISAS[mode].mode_bit)

    def _filled(self, code: bytes, reference: Reference, target: Destination, at: int) -> bytes:
        start = reference.offset
        end, got = start + self._linking.kinds[reference.type].field.size, self._known.got or 0
        address = target.address + reference.bias
        return (
            code[:start]
            + self._linking.fill(reference.type, code[start:end], address, at + start, target.mode_bit, got)
            + code[end:]
        )

    def _link(self, elf: ObjectFile, reference: Reference, target: Destination, at: int) -> ObjectRelocation:
        symbol = target.symbol or elf.anchor(self._place)
        if symbol is None:
            raise CannotEncodeError("its section has no symbol for a relocation to count from; name a symbol")
        return ObjectRelocation(
            at + reference.offset, reference.type, symbol.position, target.address - symbol.value + reference.bias
        )


def padded(isa: IsaName, code: bytes, size: int) -> bytes:
    """With nops after it, up to a size."""
    nop = ISAS[isa].nop
    return code + nop * ((size - len(code)) // len(nop))
