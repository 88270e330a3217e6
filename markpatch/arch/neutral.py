"""The neutral form: an intermediate representation of the instructions of every instruction set.

Each decoder lifts capstone's output to `Instruction`, so the analysis works alike on every architecture.
"""

import enum
from typing import TYPE_CHECKING, Literal

from markpatch import enums
from markpatch.classes import dataclass
from markpatch.model import IsaName


@dataclass(slots=True)
class Op:
    """An operation on expressions.

    `extend` takes (value, bits, signed), `either` is one of its two arguments, and `mix` is any function of its
    arguments that is not modelled.
    """

    name: Literal["add", "sub", "shl", "or", "and", "xor", "extend", "either", "mix"]
    arguments: tuple["Expr", ...]


@dataclass(slots=True)
class Load:
    """The value at an address."""

    address: "Expr"
    size: int
    signed: bool = False


Expr = int | str | Op | Load  # an int is a constant, and a str a register


@dataclass(slots=True)
class Store:
    """A write to memory."""

    address: Expr
    size: int
    value: Expr


# Registers that every set has under these names. BOUND is the constant of the latest
# comparison, which is how large the next jump table is likely to be.
SP, FLAGS, BOUND = "sp", "flags", "bound"


class Transfer(enums.Enum):
    """Where control goes after an instruction."""

    NEXT = enums.auto()
    JUMP = enums.auto()
    CALL = enums.auto()
    RETURN = enums.auto()
    STOP = enums.auto()


class Trait(enum.IntFlag):
    """The properties of an instruction, other than its data flow, that matter to the checks or to relocating it."""

    NONE = 0
    ORDERS_LOADS = enum.auto()  # a barrier between earlier and later loads, as other cores see them
    ORDERS_STORES = enum.auto()
    SYNCHRONISES = enum.auto()  # no later instruction starts before it has ended
    ACQUIRE = enum.auto()
    WEAK_ACQUIRE = enum.auto()  # ldapr: not ordered after an earlier release
    RELEASE = enum.auto()
    NON_TEMPORAL = enum.auto()
    OPENS_EXCLUSIVE = enum.auto()
    CLOSES_EXCLUSIVE = enum.auto()
    SYSTEM_CALL = enum.auto()
    PADDING = enum.auto()
    LANDING_PAD = enum.auto()
    CHANGES_MODE = enum.auto()  # it may change modes: a direct one does, and bit 0 of any other target chooses
    UNTRACKED = enum.auto()  # an indirect jump that needs no landing pad
    TAKES_CALL_PAD = enum.auto()  # an indirect jump that may land where a call would
    FULL_BARRIER = ORDERS_LOADS | ORDERS_STORES

    if not TYPE_CHECKING:  # A test for a trait needs only a number, and that is twenty times quicker than a member.
        __and__ = int.__and__


@dataclass(slots=True)
class Instruction:
    """One instruction, as its effects on registers, memory and control."""

    isa: IsaName
    address: int
    code: bytes
    mnemonic: str  # without an Arm condition
    operands: str
    transfer: Transfer = Transfer.NEXT
    target: Expr | None = None  # an int if the transfer is direct
    condition: Expr | None = None  # what decides whether it has any effect
    sets: tuple[tuple[str, Expr], ...] = ()  # (register, value) pairs, which are all evaluated before any is assigned
    stores: tuple[Store, ...] = ()
    traits: Trait = Trait.NONE
    block: tuple[int, int] | None = None  # the (start, end) of the Thumb IT block that it opens or is in
    shown: str | None = None  # its text, where that differs from the mnemonic and the operands
    condition_name: str | None = None  # as Arm writes it; also of a choice between two values, which has no `condition`

    # Only an instruction from the code index knows better than these.
    moves_freely = False  # whether its bytes are known to mean the same at any address
    is_plain = False  # whether it is known that it can be relocated, and is no call, landing pad or trap
    displacement_offset = 0  # where in its bytes the distance to its target or operand is, if that is known

    @property
    def operand_address(self) -> int | None:
        """The address that a pc-relative operand names, if that is known."""
        return None

    def placed_at(self, address: int) -> "Instruction":
        """Return a copy at another address, of an instruction that does not depend on its address.

        This is several times quicker than `replace`.
        """
        text, effects = (self.code, self.mnemonic, self.operands), (self.sets, self.stores, self.traits)
        control, rest = (self.transfer, self.target, self.condition), (self.block, self.shown, self.condition_name)
        return Instruction(self.isa, address, *text, *control, *effects, *rest)

    @property
    def end(self) -> int:
        """The address after the instruction."""
        return self.address + len(self.code)

    @property
    def falls_through(self) -> bool:
        """Whether the next instruction may run after this one."""
        return self.transfer in (Transfer.NEXT, Transfer.CALL) or self.condition is not None

    @property
    def text(self) -> str:
        """The instruction as `show` prints it."""
        return self.shown or f"{self.mnemonic} {self.operands}".rstrip()


def add(left: Expr, right: Expr) -> Expr:
    """Return the expression for a sum, with constants folded."""
    if isinstance(left, int) and isinstance(right, int):
        return left + right
    return left if right == 0 else right if left == 0 else Op("add", (left, right))


def shift(value: Expr, bits: int) -> Expr:
    """Return the expression for a shift to the left."""
    return Op("shl", (value, bits)) if bits else value


def extend(value: Expr, bits: int, signed: bool = False) -> Expr:
    """Return the expression for the low bits of a value, extended with zeros or with its sign."""
    return Op("extend", (value, bits, int(signed)))


def without_extension(value: Expr) -> Expr:
    """Return the value that an `extend` widens, or any other value as it is."""
    while isinstance(value, Op) and value.name == "extend":
        value = value.arguments[0]
    return value


def mix(*arguments: Expr) -> Expr:
    """Return an expression that depends on its arguments in a way that is not modelled."""
    return Op("mix", arguments)


def bytes_pushed(instruction: Instruction) -> int:
    """Return by how much an instruction lowers the stack pointer, or 0 if that is not a constant."""
    value = dict(instruction.sets).get(SP)
    if not isinstance(value, Op) or value.name not in ("add", "sub") or value.arguments[0] != SP:
        return 0
    amount = value.arguments[1]
    if not isinstance(amount, int):
        return 0
    return amount if value.name == "sub" else -amount


def split_operands(text: str) -> list[str]:
    """Split an instruction's operands at the commas that are outside brackets and braces."""
    parts: list[str] = []
    depth = 0
    for piece in filter(None, text.split(", ")):
        if depth:
            parts[-1] += ", " + piece
        else:
            parts.append(piece)
        depth += piece.count("[") + piece.count("{") - piece.count("]") - piece.count("}")
    return parts


def number(text: str) -> int | None:
    """Parse an operand as a constant, or return None if it is not one."""
    try:
        return int(text.removeprefix("#"), 0)
    except ValueError:
        return None


def barrier_traits(option: str) -> Trait:
    """Return what an Arm dmb or dsb with this option orders for other cores. A non-shareable one orders nothing."""
    if option.removesuffix("st").removesuffix("ld") not in ("", "sy", "ish", "osh"):
        return Trait.NONE
    return {"st": Trait.ORDERS_STORES, "ld": Trait.ORDERS_LOADS}.get(option[-2:], Trait.FULL_BARRIER)
