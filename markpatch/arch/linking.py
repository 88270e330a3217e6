"""Describes what a linker does for each type of relocation in an object file."""

import abc
from collections.abc import Collection, Mapping

from markpatch import enums
from markpatch.classes import NamedTuple, dataclass
from markpatch.model import IsaName

_PAGE = 0x1000


class Bits(NamedTuple):
    """A run of bits of a number, and its position in an instruction that is read as a little-endian integer."""

    low: int  # in the number
    width: int
    position: int


@dataclass(frozen=True)
class BitField:
    """The bits in which an instruction or a word of data holds a number."""

    size: int  # the bytes that it is spread over
    parts: tuple[Bits, ...]

    @classmethod
    def whole(cls, size: int) -> "BitField":
        """Return the field that takes up `size` whole bytes."""
        return cls(size, (Bits(0, 8 * size, 0),))

    def read(self, code: bytes) -> int:
        """Return the signed number that the field holds in some code."""
        word = int.from_bytes(code[: self.size], "little")
        number = sum((word >> part.position & (1 << part.width) - 1) << part.low for part in self.parts)
        sign = 1 << max(part.low + part.width for part in self.parts) - 1
        return (number ^ sign) - sign

    def write(self, code: bytes, number: int) -> bytes:
        """Return the field's bytes with a number stored in them. Bits that do not fit are dropped."""
        word = int.from_bytes(code[: self.size], "little")
        for part in self.parts:
            mask = (1 << part.width) - 1
            word = word & ~(mask << part.position) | (number >> part.low & mask) << part.position
        return word.to_bytes(self.size, "little")


class Formula(enums.Enum):
    """How a relocation's number follows from its target."""

    ABSOLUTE = enums.auto()
    RELATIVE = enums.auto()  # the distance from the field
    BRANCH = enums.auto()  # like RELATIVE, but it may lead to a linker's stub
    PAGES = enums.auto()  # the distance between the two pages
    FROM_GOT = enums.auto()  # the distance from the GOT


@dataclass(frozen=True)
class RelocationKind:
    """The meaning of one type of relocation."""

    field: BitField
    formula: Formula
    through_got: bool = False  # the target is the GOT's entry for the symbol
    shift: int = 0  # how many low bits of the number are left to another instruction
    cut_at: int | None = None  # how many low bits count, if the others are left to another instruction
    bias: int = 0  # the addend of a branch that leads to the symbol itself
    counts_from_label: bool = False  # the number is added to the address of another instruction, which stays put

    @property
    def is_distance(self) -> bool:
        """Whether the number stays the same if the field and its target move together."""
        return self.formula in (Formula.RELATIVE, Formula.BRANCH) and not self.through_got

    @property
    def needs_fixed_address(self) -> bool:
        """Whether the number changes with the page at which a program is loaded."""
        return self.formula is Formula.ABSOLUTE and (self.cut_at is None or 1 << self.cut_at > _PAGE)

    def number(self, target: int, place: int, got: int = 0) -> int:
        """Return the number that a field at the address `place` is to hold. `target` includes the addend."""
        if self.formula is Formula.PAGES:
            return (target & -_PAGE) - (place & -_PAGE)
        origins = {Formula.ABSOLUTE: 0, Formula.FROM_GOT: got}
        number = target - origins.get(self.formula, place) >> self.shift
        return number if self.cut_at is None else number % (1 << self.cut_at)

    def fits(self, number: int) -> bool:
        """Return whether the field can hold a number without loss."""
        lost = self.field.read(self.field.write(bytes(self.field.size), number)) - number
        return not (lost if self.cut_at is None else lost % (1 << self.cut_at))


class BranchField(NamedTuple):
    """The relocation that would give a direct branch its target."""

    type: int
    offset: int  # in the instruction


class Linking(abc.ABC):
    """The relocations of one architecture's object files."""

    has_addends: bool  # whether addends are in the relocations (RELA), as opposed to in the fields (REL)
    kinds: Mapping[int, RelocationKind]
    thread_local: Collection[int] = ()  # the thread-local types, not in `kinds`, that concern only one instruction
    sequence_tail = 0  # a linker may rewrite instructions that start this many bytes after any other type's place
    counts_from_end = False  # whether an operand's distance counts from the end of its instruction
    unwind_sections: tuple[str, ...] = ()  # how the names of the architecture's own unwind tables start

    @abc.abstractmethod
    def branch_field(self, isa: IsaName, code: bytes) -> BranchField:
        """Return the relocation type and the offset of the target field, given the bytes of a direct jump or call."""

    def fill(self, type: int, code: bytes, target: int, place: int, mode_bit: int | None, got: int = 0) -> bytes:
        """Apply a relocation to the bytes of its field. `mode_bit` is given if the target is a function."""
        kind = self.kinds[type]
        return kind.field.write(code, kind.number(target, place, got))
