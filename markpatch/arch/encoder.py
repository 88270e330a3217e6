"""What markpatch needs of an instruction set to write jumps and barriers, and to move code."""

import abc
import inspect
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal

from markpatch.arch.decoder import Decoder
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.model import IsaName

Barrier = Literal["loads", "stores", "full"]


class CannotEncodeError(Exception):
    """An instruction cannot be written, or moved, with its meaning kept. The message says why."""


class Encoder(abc.ABC):
    """Writes the code of one instruction set. Whatever it computes, it decodes again."""

    jump_size: int
    short_jump_size: int | None = None  # of a shorter jump, that reaches only nearby padding
    filler: bytes  # for bytes that nothing runs
    barriers: ClassVar[dict[Barrier, str]]
    keystone_settings: tuple[str, str]  # the names of its constants for this set

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.isa = decoder.isa
        self.table_path = Path(inspect.getfile(type(self))).with_name("assembled.json")
        self.table: dict[str, str] = json.loads(self.table_path.read_text())[self.isa.name]

    def fixed(self, text: str) -> bytes:
        """An instruction that keystone has assembled ahead of time."""
        return bytes.fromhex(self.table[text])

    def with_operand_bits(self, template: str, bits: int, text: str) -> bytes:
        """The instruction `text`, which is a fixed one with some bits of its operands flipped."""
        return self.reading_as(flipped(self.fixed(template), bits), text)

    def reads_as(self, code: bytes, text: str) -> bool:
        """Whether capstone decodes the bytes as just this instruction."""
        return [(line.size, _plain(str(line))) for line in self.decoder.disassemble(code, 0)] == [
            (len(code), _plain(text))
        ]

    def reading_as(self, code: bytes, text: str) -> bytes:
        """The same bytes, once they have been confirmed to be this instruction."""
        if not self.reads_as(code, text):
            raise CannotEncodeError(f"`{text}` does not decode as it was meant")
        return code

    def confirmed(self, code: bytes, at: int, transfer: Transfer, target: int) -> bytes:
        """The same bytes, once they have been confirmed to be this branch."""
        shift = shift_above_zero(at, target)
        found = [(it.code, it.transfer, it.target) for it in self.decoder.lift(code, at + shift)[:1]]
        if found != [(code, transfer, target + shift)]:
            raise CannotEncodeError(f"a branch from {at:#x} to {target:#x} does not decode as it was meant")
        return code

    def barrier(self, kind: Barrier) -> bytes:
        """The cheapest instruction that orders those accesses."""
        return self.fixed(self.barriers[kind])

    def with_ordering(self, instruction: Instruction) -> bytes | None:
        """The acquiring form of a load, or the releasing form of a store, if it has one of the same size."""
        return None

    def split_store(self, instruction: Instruction, index: int) -> bytes:
        """One of the two stores that an instruction makes of a pair of registers."""
        raise CannotEncodeError(f"`{instruction.text}` cannot be split into two stores")

    @abc.abstractmethod
    def jump(self, source: int, target: int) -> bytes:
        """A direct jump of `jump_size` bytes that changes no register or flag."""

    def short_jump(self, source: int, target: int) -> bytes:
        """The same in `short_jump_size` bytes."""
        raise CannotEncodeError("there is no short jump")

    def retarget(self, branch: Instruction, target: int) -> bytes:
        """A direct jump with another target, in the same place and of the same size."""
        raise CannotEncodeError("it has no form of that size that reaches far")

    def copy(self, instruction: Instruction) -> bytes:
        """The instruction as it is, after whatever it needs to keep its condition elsewhere."""
        return instruction.code

    def page_dependent(self, code: bytes, at: int) -> list[int]:
        """The addresses of those of some instructions that depend on their place within a page."""
        return []

    @abc.abstractmethod
    def relocate(self, instruction: Instruction, at: int) -> bytes:
        """Code for address `at` that does what the instruction, which is not a call, did where it was."""

    # A call must leave the return address that it always did. So the place of instructions that end in
    # one is taken by a call to their copy, and the copy ends in a jump.

    @abc.abstractmethod
    def check_movable_call(self, window: Sequence[Instruction], checks_pads: bool) -> None:
        """Raises CannotEncodeError unless such instructions can move together."""

    @abc.abstractmethod
    def call(self, source: int, target: int, mode: IsaName) -> bytes:
        """A direct call of `jump_size` bytes, to code in the set `mode`."""

    @abc.abstractmethod
    def call_as_jump(self, call: Instruction, at: int) -> bytes:
        """A jump to where the call led."""

    def hide_return_address(self) -> bytes:
        """What keeps the call to the copy from disturbing what runs before the moved call."""
        return b""

    @abc.abstractmethod
    def restore_return_address(self, call: Instruction, at: int) -> bytes:
        """What makes the return address again, just before the jump, if it was hidden or may have been lost."""

    # Where jumps lead both to a nop and to the call after it, both ways come to the copy through the one
    # call that takes their place. Each first leaves a sign in a flag, which no callee takes as input.

    flag_for_nop: bytes | None = None  # fits in the place of the shortest nop
    flag_for_call: bytes

    def jump_on_call_flag(self, source: int, target: int) -> bytes:
        """A jump that is taken if the way led straight to the call."""
        raise CannotEncodeError("there is no flag to spare")


def shift_above_zero(*addresses: int) -> int:
    """Whole pages to add to them before decoding. In a process, a room can lie below its module's address 0."""
    return -(min(0, *addresses) & -0x1000)


def in_range(field: int | None, source: int, target: int) -> int:
    """A branch's field, from `signed_field`."""
    if field is None:
        raise CannotEncodeError(f"{target:#x} is out of branch range from {source:#x}")
    return field


def flipped(code: bytes, bits: int) -> bytes:
    """An instruction with these bits flipped. The first byte has the lowest."""
    return (int.from_bytes(code, "little") ^ bits).to_bytes(len(code), "little")


def _plain(text: str) -> list[str | int]:
    """Without the differences of spelling: instruction width, number base, a zero offset."""
    text = re.sub(r", #-?(0x)?0\]", "]", text.replace(".w ", " "))
    words = re.findall(r"[][!-]|[\w.]+", text)
    return [int(word, 0) if re.fullmatch(r"0x[0-9a-f]+|[1-9]?\d+", word) else word for word in words]
