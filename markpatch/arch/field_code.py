"""The interface for the instructions with which a recording stub loads a site's fields and stores them in a record.

They follow a template from c_src/tracing_agent/arch, whose registers and frame they must know. Each works on one
register, the *accumulator*, and may change one other and the flags.
"""

import abc

from markpatch.arch.encoder import Encoder
from markpatch.arch.neutral import Instruction
from markpatch.arch.sequences import State, StateUse


class FieldCode(abc.ABC):
    """Writes those instructions for one instruction set."""

    flags: State  # the names of the flags that a stub changes
    frame_pointer: str

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.isa = encoder.isa

    @abc.abstractmethod
    def flag_use(self, instruction: Instruction) -> StateUse:
        """Return what one of the program's instructions does with the flags."""

    @abc.abstractmethod
    def load_register(self, place: int) -> bytes:
        """Return code that loads the value that a register had at the site. `place` is from `ProbeStubs.saved`."""

    @abc.abstractmethod
    def load_number(self, number: int) -> bytes:
        """Return code that loads a number of up to 64 bits."""

    @abc.abstractmethod
    def add_number(self, number: int) -> bytes:
        """Return code that adds a number of up to 64 bits."""

    @abc.abstractmethod
    def skip_jump_if_in_own_page(self, size: int) -> bytes:
        """Return code that skips the jump after it if `size` bytes at the accumulator are sure to be readable.

        They are if they lie in the page to which the site's stub has just pushed a register.
        """

    @abc.abstractmethod
    def load_memory(self, size: int) -> bytes:
        """Return code that replaces an address with the 1, 2, 4 or 8 bytes that are there."""

    @abc.abstractmethod
    def widen(self, size: int, is_signed: bool) -> bytes:
        """Return code that widens the low 1, 2 or 4 bytes to 8."""

    @abc.abstractmethod
    def store(self, offset: int) -> bytes:
        """Return code that stores all 8 bytes at an offset of the record."""
