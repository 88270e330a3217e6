"""What markpatch needs of an instruction set to read its code."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import capstone

from markpatch.arch.interface import InstructionSet
from markpatch.arch.neutral import Instruction

LOOKAHEAD = 18  # the most bytes that `Decoder.lift` looks at


class Disassembled(NamedTuple):
    """An instruction as text."""

    address: int
    size: int
    mnemonic: str
    operands: str

    def __str__(self) -> str:
        return f"{self.mnemonic} {self.operands}".rstrip()


class FarBranch(NamedTuple):
    """Bytes that may be a branch."""

    end: int
    target: int


class Block(NamedTuple):
    """Bytes of code that have not been decoded."""

    start: int
    code: bytes


class RawScan(abc.ABC):
    """Finds all that could lead to an instruction, in code that cannot be told from data."""

    @abc.abstractmethod
    def branch_targets(self, around: range) -> set[int]:
        """The addresses in a short range that a branch, a table or a computed address may lead to."""

    @abc.abstractmethod
    def may_be_constant(self, address: int) -> bool:
        """Whether an instruction may load a constant that starts at an address."""

    @abc.abstractmethod
    def takes_label(self, address: int) -> bool:
        """Whether the function at an address may form the address of one of its labels, and so any address."""

    @abc.abstractmethod
    def starts_before(self, around: range, branch_targets: set[int]) -> list[int]:
        """Where the last instructions of a range start, in order, if they run on into one at its end.

        Data may end at any of the `entrances`. The first result is sure to be outside any conditional block.
        """


class Decoder(abc.ABC):
    """Turns the bytes of one instruction set into text, and into the neutral form."""

    nearby = 0  # how far the branches that `far_branches` leaves out can reach; 0 if neighbours never move
    scans_find_tables = False  # whether pointers, GOT offsets and `table_bases` show every jump table's targets

    def __init__(self, isa: InstructionSet, family: int, mode: int) -> None:
        """`family` and `mode` are capstone's."""
        self.isa = isa
        self._settings = family, mode
        self._engine = self.new_engine()

    def new_engine(self) -> Any:
        """A capstone engine that has seen no code."""
        return capstone.Cs(*self._settings)

    def disassemble(self, code: bytes, address: int) -> list[Disassembled]:
        """The instructions up to the first that capstone does not know."""
        return [Disassembled(*row) for row in self._engine.disasm_lite(code, address)] if code else []

    def disassemble_one(self, code: bytes, address: int) -> Disassembled | None:
        """The first instruction, which must not open a conditional block."""
        row = next(self._engine.disasm_lite(code, address, 1), None) if code else None
        return Disassembled(*row) if row else None

    @abc.abstractmethod
    def lift(self, code: bytes, address: int) -> list[Instruction]:
        """The instruction at the start of `code`, and any that it governs; none if it is unknown."""

    @abc.abstractmethod
    def mentions(self, block: Block, addresses: set[int], origins: Iterable[int]) -> Iterator[int]:
        """The places that may form an address near these. It errs toward too many.

        `origins` are what fields may count from: 0 in a fixed-address file, and the GOT.
        """

    def formed_address(self, instruction: Instruction) -> int | None:
        """The address that an instruction computes from the program counter, without loading from it."""
        return None

    def far_branches(self, block: Block) -> Iterator[FarBranch]:
        """All that could be long branches."""
        return iter(())

    def far_branches_into(self, block: Block, targets: range) -> Iterator[FarBranch] | None:
        """Those of them that lead into a range, if this set has a quicker way to find them than to look at all."""
        return None

    def table_bases(self, block: Block) -> Iterator[int]:
        """All that could be the addresses of tables of 32-bit offsets, which count from the table."""
        return iter(())

    def got_guesses(self, block: Block) -> Iterator[int]:
        """The address that each piece of code which may put the GOT's in a register would put there."""
        return iter(())

    def raw_scan(self, blocks: list[Block], is_position_independent: bool) -> RawScan | None:
        """For a file's code, if this set needs one to move neighbours where there are no symbols."""
        return None
