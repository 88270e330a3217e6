"""Describes where a function finds its arguments and leaves its result."""

from collections.abc import Iterable, Iterator, Mapping

from markpatch import enums
from markpatch.classes import NamedTuple
from markpatch.model import Memory, Place, Register


class ArgumentKind(NamedTuple):
    """The properties of an argument's type that decide where it is passed."""

    size: int
    is_float: bool = False
    parts: "tuple[ArgumentKind, ...] | None" = None  # of a record, one for each register; empty if it never gets any
    is_by_reference: bool = False  # It is the address of the caller's copy of a record.
    has_wide_member: bool = False  # It is a record with a number of two words in it.


class RecordPassing(enums.Enum):
    """How a convention passes a structure. The last two give up to four equal floats their own registers."""

    ON_STACK = enums.auto()
    BY_WORDS = enums.auto()  # up to two words in registers, each by what it holds
    SMALL_OR_BY_REFERENCE = enums.auto()  # up to two words in integer registers
    SPLIT = enums.auto()  # as many words as fit in integer registers, and the rest on the stack


class CallingConvention(NamedTuple):
    """The convention for functions with a prototype. Registers have the names that a USDT note would give them."""

    pointer_size: int
    stack: str  # the stack pointer
    result: str
    high_result: str  # the register for the second word of a result
    integers: tuple[str, ...] = ()  # the registers for integer and pointer arguments, in order
    floats: tuple[str, ...] = ()
    first_on_stack: int = 0  # the offset of the first stack argument from the stack pointer at the function's entry
    aligns_pairs: bool = False  # a value of two words starts at an even register, or an even word of the stack
    records: RecordPassing = RecordPassing.ON_STACK
    half_floats: tuple[str, ...] = ()  # the halves of `floats`, if a `float` takes just one, and fills any gap
    result_address: str = ""  # the register for the address of a large result, if that is no argument

    def places(self, kinds: Iterable[ArgumentKind], pushed: int) -> Iterator[list[Place]]:
        """Yield the location of each argument at a function's entry, after the function has pushed `pushed` bytes.

        A record in registers has one for each part. One on the stack is the last, and holds all the rest.
        """
        return map(_Allocator(self, pushed).take, kinds)

    def record_kind(self, size: int, scalars: Mapping[int, ArgumentKind]) -> ArgumentKind:
        """Return how a C structure is passed, given the numbers and pointers in it by their offsets."""
        word, first = self.pointer_size, scalars[min(scalars)]
        words = range(-(-size // word))
        if self.records is RecordPassing.ON_STACK or (self.records is RecordPassing.BY_WORDS and len(words) > 2):
            return ArgumentKind(size, parts=())
        if self.records is RecordPassing.BY_WORDS:
            integer_words = {offset // word for offset, scalar in scalars.items() if not scalar.is_float}
            return ArgumentKind(size, parts=tuple(ArgumentKind(word, at not in integer_words) for at in words))
        is_wide = any(scalar.size > word for scalar in scalars.values())
        if set(scalars.values()) == {first} and first.is_float and size == len(scalars) * first.size <= 4 * first.size:
            return ArgumentKind(size, True, (first,) * len(scalars), has_wide_member=is_wide)
        if self.records is RecordPassing.SMALL_OR_BY_REFERENCE and len(words) > 2:
            return ArgumentKind(word, is_by_reference=True)
        return ArgumentKind(size, parts=(ArgumentKind(word),) * len(words), has_wide_member=is_wide)

    @property
    def returns_hidden_pointer(self) -> bool:
        """Whether a function whose result is in memory returns the address of that."""
        return self.records in (RecordPassing.ON_STACK, RecordPassing.BY_WORDS)

    def has_hidden_pointer(self, result: ArgumentKind) -> bool:
        """Return whether the address for a record that a function returns comes before its arguments."""
        if self.records is RecordPassing.SPLIT:
            return bool(result.parts) and not result.is_float and result.size > self.pointer_size
        return result.parts == ()  # Under SMALL_OR_BY_REFERENCE, that address has a register of its own.


class _Allocator:
    """Gives out the registers and the stack of one call, to its arguments in order."""

    def __init__(self, convention: CallingConvention, pushed: int) -> None:
        self._convention, self._word = convention, convention.pointer_size
        self._integers = list(convention.integers)  # These are still free.
        self._floats = list(range(len(convention.half_floats or convention.floats)))
        self._stack_start, self._stacked = pushed + convention.first_on_stack, 0

    def take(self, kind: ArgumentKind) -> list[Place]:
        """Return the places of the next argument."""
        parts = (kind,) if kind.parts is None else kind.parts
        is_wide = kind.size > self._word if kind.parts is None else kind.has_wide_member
        is_aligned = is_wide and self._convention.aligns_pairs
        if self._convention.records is RecordPassing.BY_WORDS:
            found = self._all_or_none(parts)
        elif kind.is_float:
            found = self._in_floats(parts)
        else:
            return self._in_integers(kind, is_aligned)
        return found or [self._on_stack(kind.size, is_aligned)]

    def _all_or_none(self, parts: tuple[ArgumentKind, ...]) -> list[Place]:
        float_count = sum(part.is_float for part in parts)
        if float_count > len(self._floats) or len(parts) - float_count > len(self._integers):
            return []
        floats = self._convention.floats
        return [Register(floats[self._floats.pop(0)] if part.is_float else self._integers.pop(0)) for part in parts]

    def _in_floats(self, parts: tuple[ArgumentKind, ...]) -> list[Place]:
        """Take the lowest free run of registers. Once a float has gone to the stack, all later ones follow it."""
        convention = self._convention
        is_half = bool(convention.half_floats) and parts[0].size == 4
        step = 2 if convention.half_floats and not is_half else 1
        for first in self._floats:
            run = range(first, first + step * len(parts))
            if first % step == 0 and set(run) <= set(self._floats):
                self._floats = [free for free in self._floats if free not in run]
                names = convention.half_floats if is_half else convention.floats
                return [Register(names[number // step]) for number in run[::step]]
        self._floats = []
        return []

    def _in_integers(self, kind: ArgumentKind, is_aligned: bool) -> list[Place]:
        """Take a register for each word. A number of two words is known by the first."""
        count = -(-kind.size // self._word)
        if is_aligned and len(self._integers) % 2:
            del self._integers[0]
        taken: list[Place] = [Register(name) for name in self._integers[:count]]
        del self._integers[:count]
        if len(taken) == count:
            return taken if kind.parts else taken[:1]
        if taken and self._convention.records is RecordPassing.SPLIT and not self._stacked:
            return [*taken, self._on_stack(kind.size - self._word * len(taken), is_aligned=False)]
        return [self._on_stack(kind.size, is_aligned)]

    def _on_stack(self, size: int, is_aligned: bool) -> Place:
        self._stacked += self._stacked % 2 if is_aligned else 0
        place = Memory(self._convention.stack, displacement=self._stack_start + self._stacked * self._word)
        self._stacked += -(-size // self._word)
        return place
