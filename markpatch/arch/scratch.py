"""The interface that tells how instructions use scratch registers: those that a call may overwrite.

The neutral form will not do for that. It leaves out operands whose values it does not follow, and it takes registers
that overlap for one.
"""

import abc
from collections.abc import Iterable

from markpatch.arch.interface import InstructionSet
from markpatch.arch.neutral import Instruction
from markpatch.classes import NamedTuple

Registers = frozenset[str]
NO_REGISTERS = Registers()
RegisterSizes = dict[str, int | None]  # in bytes; None for a register whose size varies


class RegisterUse(NamedTuple):
    """What one instruction does with the scratch registers."""

    read: Registers  # These may be too many.
    written: Registers  # in whole or in part, always or on a condition
    replaced: Registers  # Nothing is left of their values. These may be too few.
    disturbed: Registers = NO_REGISTERS  # They lose a part that a compiler does not count as written.
    restarted: Registers = NO_REGISTERS  # Their lowest byte gets a value that owes nothing to the old one.


class ScratchRegisters(abc.ABC):
    """The scratch registers of one instruction set. A linker veneer's are left out, as no caller can rely on them."""

    all: Registers
    basic: Registers  # those that every processor has
    vectors: Registers
    arguments: Registers  # in the standard convention
    inputs: Registers  # in any convention, and with hidden arguments
    results: Registers
    first_results: Registers  # those that hold a result which takes only one

    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self._uses: dict[tuple[bytes, str | None], RegisterUse] = {}  # Compilers repeat themselves.

    @abc.abstractmethod
    def named_in(self, text: str) -> Registers:
        """Return the scratch registers that some operands mention."""

    def use(self, instruction: Instruction) -> RegisterUse:
        """Return what an instruction itself does, leaving out whatever it calls."""
        key = instruction.code, instruction.condition_name if instruction.block else None
        if key not in self._uses:
            self._uses[key] = self.find_use(instruction)
        return self._uses[key]

    @abc.abstractmethod
    def find_use(self, instruction: Instruction) -> RegisterUse:
        """Work out the result of `use`."""

    @abc.abstractmethod
    def size_of(self, register: str) -> int:
        """Return how many bytes of a register ordinary code uses."""

    def unusual_sizes(self, code: Iterable[Instruction]) -> RegisterSizes:
        """Return the registers of which a function uses another number of bytes, or which not every processor has."""
        return {}

    def may_keep_registers(self, call: Instruction, before: bytes) -> bool:
        """Return whether a compiler may know what an indirect call leaves alone, as for that of a TLS descriptor.

        `before` is the code of its function up to the call.
        """
        return False


def numbered(prefix: str, numbers: Iterable[int]) -> Registers:
    """Return the names of some registers of one kind."""
    return Registers(f"{prefix}{number}" for number in numbers)
