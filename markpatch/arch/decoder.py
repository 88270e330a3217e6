"""The interface through which markpatch disassembles and lifts the code of an instruction set."""

import abc
import functools

from markpatch.arch.capstone_library import Engine
from markpatch.arch.interface import InstructionSet
from markpatch.arch.neutral import Instruction
from markpatch.classes import NamedTuple

LOOKAHEAD = 18  # the most bytes that `Decoder.lift` looks at


class Disassembled(NamedTuple):
    """An instruction as text."""

    address: int
    size: int
    mnemonic: str
    operands: str

    def __str__(self) -> str:
        return f"{self.mnemonic} {self.operands}".rstrip()


class Block(NamedTuple):
    """A range of code as raw bytes."""

    start: int
    code: bytes


class Decoder(abc.ABC):
    """Turns the bytes of one instruction set into text, and into `Instruction` objects."""

    nearby = 0  # how far a short branch can reach; 0 if neighbours never move
    has_exclusive_accesses = False  # whether it has pairs of a load and a store that nothing may come between
    scans_find_tables = False  # whether the code index finds every jump table's targets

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
