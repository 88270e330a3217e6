"""What markpatch needs to know of an instruction set to move code and add barriers."""

import abc
import re
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal, NamedTuple

from markpatch.arch.assembly import CannotEncodeError, assemble
from markpatch.arch.lifting import lift
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.model import IsaName

Barrier = Literal["loads", "stores", "full"]

_PAIR = re.compile(r"(?:stp|strd) (\w+), (\w+), \[(\w+)(?:, #(-?\w+))?\]")


class FarBranch(NamedTuple):
    end: int  # of the bytes that may be a branch
    target: int


class Mover(abc.ABC):
    jump_size: int
    hop_size: int | None = None  # of a shorter jump, that reaches only nearby padding
    nearby: int = 0  # how far the branches that `far_branches` leaves out can reach
    filler: bytes
    barriers: ClassVar[dict[Barrier, str]]

    def __init__(self, isa: IsaName) -> None:
        self.isa = isa

    def barrier(self, kind: Barrier) -> bytes:
        return assemble(self.isa, self.barriers[kind])

    def strengthened(self, instruction: Instruction) -> bytes | None:
        """The acquiring form of a load, or the releasing form of a store, if it has one of the same size."""
        return None

    def half(self, instruction: Instruction, index: int) -> bytes:
        """One of the two stores that an instruction makes of a pair of registers."""
        match = _PAIR.fullmatch(instruction.text)
        if match is None:
            raise CannotEncodeError(f"`{instruction.text}` cannot be split into two stores")
        offset = int(match[4] or "0", 0) + index * instruction.stores[0].size
        name = "stur" if offset < 0 and self.isa == "aarch64" else "str"
        return assemble(self.isa, f"{name} {match[1 + index]}, [{match[3]}, #{offset:#x}]")

    @abc.abstractmethod
    def jump(self, source: int, target: int) -> bytes:
        """A direct jump of `jump_size` bytes that changes no register or flag."""

    def hop(self, source: int, target: int) -> bytes:
        raise CannotEncodeError("there is no short jump")

    @abc.abstractmethod
    def move(self, instruction: Instruction, at: int) -> bytes:
        """Code for address `at` that does what the instruction, which is not a call, did where it was."""

    # A call must leave the return address that it always did. So the place of instructions that end in
    # one is taken by a call to their copy, and the copy ends in a jump.

    @abc.abstractmethod
    def entry_mode(self, window: Sequence[Instruction], checks_pads: bool) -> IsaName:
        """The instruction set of the copy of such instructions."""

    @abc.abstractmethod
    def call(self, source: int, target: int, mode: IsaName) -> bytes: ...

    @abc.abstractmethod
    def call_as_jump(self, call: Instruction, at: int) -> bytes: ...

    def around_call(self, window: Sequence[Instruction]) -> tuple[bytes, bytes]:
        """What hides the return address from the copy's other instructions, and what brings it back."""
        return b"", b""

    # Where jumps lead both to a nop and to the call after it, both ways come to the copy through the one
    # call that takes their place. Each first leaves a sign in a flag, which no callee takes as input.

    sign_of_nop: bytes | None = None  # fits in the place of the shortest nop
    sign_of_call: bytes

    def jump_on_sign_of_call(self, source: int, target: int) -> bytes:
        raise CannotEncodeError("there is no flag to spare")

    def far_branches(self, code: bytes, start: int) -> Iterator[FarBranch]:
        """All that could be long branches in undecoded bytes, if neighbours may have to move."""
        return iter(())

    def aim(self, branch: Instruction, target: int) -> bytes:
        """A direct jump with another target, in the same place and of the same size."""
        raise CannotEncodeError("it has no form of that size that reaches far")

    def confirmed(self, code: bytes, at: int, transfer: Transfer, target: int) -> bytes:
        """Decode a branch that was just encoded."""
        decoded = lift(self.isa, code, at)
        if not decoded or (decoded[0].code, decoded[0].transfer, decoded[0].target) != (code, transfer, target):
            raise CannotEncodeError(f"a branch from {at:#x} to {target:#x} does not decode as it was meant")
        return code


def in_range(field: int | None, source: int, target: int) -> int:
    if field is None:
        raise CannotEncodeError(f"{target:#x} is out of branch range from {source:#x}")
    return field
