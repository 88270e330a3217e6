"""Where a function finds its arguments, and leaves its result."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from markpatch.model import Memory, Place, Register


class ArgumentKind(NamedTuple):
    """What decides where an argument goes."""

    size: int
    is_float: bool = False


class CallingConvention(NamedTuple):
    """That of functions with a prototype, for arguments that are integers, pointers or doubles.

    Registers have the names that a USDT note would give them.
    """

    pointer_size: int
    stack: str
    result: str
    integers: tuple[str, ...] = ()
    floats: tuple[str, ...] = ()
    first_on_stack: int = 0  # from the stack pointer at the function's entry
    aligns_pairs: bool = False  # a value of two words starts at an even register, or an even word of the stack

    def places(self, kinds: Iterable[ArgumentKind], pushed: int) -> Iterator[Place]:
        """At the entry of a function that takes these, once it has pushed so many bytes."""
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
