"""Describes where a function finds its arguments and leaves its result."""

from collections.abc import Iterable, Iterator

from markpatch.classes import NamedTuple
from markpatch.model import Memory, Place, Register


class ArgumentKind(NamedTuple):
    """The properties of an argument's type that decide where it is passed."""

    size: int
    is_float: bool = False


class CallingConvention(NamedTuple):
    """The convention for functions with a prototype, whose arguments are integers, pointers or doubles.

    Registers have the names that a USDT note would give them.
    """

    pointer_size: int
    stack: str  # the stack pointer
    result: str
    integers: tuple[str, ...] = ()  # the registers for integer and pointer arguments, in order
    floats: tuple[str, ...] = ()
    first_on_stack: int = 0  # the offset of the first stack argument from the stack pointer at the function's entry
    aligns_pairs: bool = False  # a value of two words starts at an even register, or an even word of the stack
    high_result: str | None = None  # the register for the high half of a result of two words

    def places(self, kinds: Iterable[ArgumentKind], pushed: int) -> Iterator[Place]:
        """Yield the location of each argument at a function's entry, after the function has pushed `pushed` bytes."""
        integers = floats = stacked = 0
        for size, is_float in kinds:
            words = -(-size // self.pointer_size)
            alignment = words if self.aligns_pairs else 1
            if is_float and floats < len(self.floats):
                yield Register(self.floats[floats])
                floats += 1
                continue
            if not is_float:
                integers += -integers % alignment + words
            if not is_float and integers <= len(self.integers):
                yield Register(self.integers[integers - words])
            else:
                stacked += -stacked % alignment
                yield Memory(self.stack, displacement=pushed + self.first_on_stack + stacked * self.pointer_size)
                stacked += words
