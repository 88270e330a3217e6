"""The interface through which markpatch decodes and scans the code of an instruction set."""

import abc
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from markpatch.arch.capstone_library import Engine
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
    """Bytes that may be a long direct branch, given by the address of their end."""

    end: int
    target: int


class Block(NamedTuple):
    """A range of code as raw bytes."""

    start: int
    code: bytes


class RawScan(abc.ABC):
    """Finds everything that could lead to an instruction, in code that cannot be told from data."""

    @abc.abstractmethod
    def branch_targets(self, around: range) -> set[int]:
        """Return the addresses in a short range that a branch, a table or a computed address may lead to."""

    @abc.abstractmethod
    def may_be_constant(self, address: int) -> bool:
        """Return whether an instruction may load a constant that starts at an address."""

    @abc.abstractmethod
    def takes_label(self, address: int) -> bool:
        """Return whether the function at an address may form the address of one of its labels, and so any address."""

    @abc.abstractmethod
    def starts_before(self, around: range, branch_targets: set[int]) -> list[int]:
        """Return the start addresses of the last instructions in a range, if they run on into one at its end.

        Data may end at any of the `branch_targets`. The first result is sure to be outside any conditional block.
        """


class Decoder(abc.ABC):
    """Turns the bytes of one instruction set into text, and into `Instruction` objects."""

    nearby = 0  # how far the branches that `far_branches` leaves out can reach; 0 if neighbours never move
    scans_find_tables = False  # whether pointers, GOT offsets and `table_bases` show every jump table's targets

    def __init__(self, isa: InstructionSet, family: int, mode: int) -> None:
        """Create a decoder. `family` and `mode` are capstone's constants."""
        self.isa = isa
        self._settings = family, mode

    @functools.cached_property
    def _engine(self) -> Engine:
        return self.new_engine()

    def new_engine(self, has_details: bool = False) -> Engine:
        """Return a new capstone engine, which has no state from earlier code."""
        return Engine(*self._settings, has_details)

    def disassemble(self, code: bytes, address: int) -> list[Disassembled]:
        """Disassemble some code, up to the first instruction that capstone does not know."""
        return [Disassembled(*row) for row in self._engine.disasm_lite(code, address)] if code else []

    def disassemble_one(self, code: bytes, address: int) -> Disassembled | None:
        """Disassemble the first instruction of some code. It must not open a conditional block."""
        row = next(self._engine.disasm_lite(code, address, 1), None) if code else None
        return Disassembled(*row) if row else None

    @abc.abstractmethod
    def lift(self, code: bytes, address: int) -> list[Instruction]:
        """Decode the instruction at the start of `code`, with the rest of its IT block if it opens one.

        The list is empty if the instruction is unknown.
        """

    @abc.abstractmethod
    def mentions(self, block: Block, addresses: set[int], origins: Iterable[int]) -> Iterator[int]:
        """Yield the places in a block that may form an address near any of `addresses`, erring toward too many.

        `origins` are the addresses that a field may count from: 0 in a fixed-address file, and the GOT.
        """

    def formed_address(self, instruction: Instruction) -> int | None:
        """Return the address that an instruction computes from the program counter without loading from it, if any."""
        return None

    def far_branches(self, block: Block) -> Iterator[FarBranch]:
        """Yield everything in a block that could be a long direct branch."""
        return iter(())

    def far_branches_into(self, block: Block, targets: range) -> Iterator[FarBranch] | None:
        """Return the far branches into a range, or None if there is no quicker way than `far_branches`."""
        return None

    def table_bases(self, block: Block) -> Iterator[int]:
        """Yield each address that a block may use as a table of 32-bit offsets from the table itself."""
        return iter(())

    def got_guesses(self, block: Block) -> Iterator[int]:
        """Yield the value from each piece of code in a block that may be loading the GOT's address."""
        return iter(())

    def raw_scan(self, blocks: list[Block], is_position_independent: bool) -> RawScan | None:
        """Return a scanner for a file's code, if this set needs one to displace instructions without symbols."""
        return None
