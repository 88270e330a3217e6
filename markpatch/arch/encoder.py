"""The interface through which markpatch writes jumps and barriers, and relocates instructions."""

import abc
import json
import os
import re
import sys
from collections.abc import Sequence
from typing import ClassVar, Literal

from markpatch.arch.decoder import Decoder
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.classes import NamedTuple
from markpatch.model import IsaName

Barrier = Literal["loads", "stores", "full"]


class CannotEncodeError(Exception):
    """An instruction cannot be written, or moved, with its meaning kept. The message says why."""


class MarkTest(NamedTuple):
    """Code that looks for a stack mark."""

    code: bytes
    depths: dict[int, int]  # by the offset of each instruction: how many bytes the code has pushed by then


class Encoder(abc.ABC):
    """Writes the code of one instruction set, by filling in templates that keystone has assembled.

    A template that takes only an address is filled in without a check, since a test decodes it with every bit of its
    field. Whatever is made from the bits of a program's own instruction is decoded again.
    """

    jump_size: int
    short_jump_size: int | None = None  # the size of a shorter jump, which reaches only nearby padding
    filler: bytes  # fills bytes that are never executed
    barriers: ClassVar[dict[Barrier, str]]
    keystone_settings: tuple[str, str]  # the names of keystone's architecture and mode constants

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.isa = decoder.isa
        folder = os.path.dirname(sys.modules[type(self).__module__].__file__ or "")
        self.table_path = f"{folder}/assembled.json"
        with open(self.table_path, "rb") as file:
            self.table: dict[str, str] = json.load(file)[self.isa.name]
        self._templates = {text: bytes.fromhex(code) for text, code in self.table.items()}

    def distance(self, source: int, target: int) -> int:
        """Return how far it is from one address to another, the shorter way round: addresses wrap around."""
        half = 1 << 8 * self.isa.pointer_size - 1
        return (target - source + half) % (2 * half) - half

    def fixed(self, text: str) -> bytes:
        """Return the bytes of an instruction that keystone has assembled ahead of time, into assembled.json."""
        return self._templates[text]

    def filled(self, template: str, bits: int) -> bytes:
        """Return a fixed instruction with some of its operand bits flipped, and do not check it."""
        return flipped(self._templates[template], bits)

    def with_operand_bits(self, template: str, bits: int, text: str) -> bytes:
        """Return the instruction `text`, made by flipping some operand bits of the fixed instruction `template`."""
        return self.reading_as(self.filled(template, bits), text)

    def reads_as(self, code: bytes, text: str) -> bool:
        """Return whether capstone decodes some bytes as exactly the instruction `text`."""
        decoded = [(line.size, _plain(str(line))) for line in self.decoder.disassemble(code, 0)]
        return decoded == [(len(code), _plain(text))]

    def reading_as(self, code: bytes, text: str) -> bytes:
        """Return `code` if it decodes as the instruction `text`, and else raise CannotEncodeError."""
        if not self.reads_as(code, text):
            raise CannotEncodeError(f"`{text}` does not decode as it was meant")
        return code

    def confirmed(self, code: bytes, at: int, transfer: Transfer, target: int) -> bytes:
        """Return `code` if it decodes at `at` as a jump or call to `target`, and else raise CannotEncodeError."""
        shift = shift_above_zero(at, target)
        found = [(branch.code, branch.transfer, branch.target) for branch in self.decoder.lift(code, at + shift)[:1]]
        if found != [(code, transfer, target + shift)]:
            raise CannotEncodeError(f"a branch from {at:#x} to {target:#x} does not decode as it was meant")
        return code

    def barrier(self, kind: Barrier) -> bytes:
        """Return the cheapest instruction that orders one kind of access."""
        return self.fixed(self.barriers[kind])

    def with_ordering(self, instruction: Instruction) -> bytes | None:
        """Return the acquire form of a load, or the release form of a store, if there is one of the same size."""
        return None

    def split_store(self, instruction: Instruction, index: int) -> bytes:
        """Return store number `index` of the two that an instruction makes of a pair of registers."""
        raise CannotEncodeError(f"`{instruction.text}` cannot be split into two stores")

    @abc.abstractmethod
    def jump(self, source: int, target: int) -> bytes:
        """Return a direct jump of `jump_size` bytes that changes no register or flag."""

    @abc.abstractmethod
    def is_long_jump(self, code: bytes) -> bool:
        """Return whether some code is just one long direct jump, without decoding it."""

    def short_jump(self, source: int, target: int) -> bytes:
        """Return a direct jump of `short_jump_size` bytes that changes no register or flag."""
        raise CannotEncodeError("there is no short jump")

    def retarget(self, branch: Instruction, target: int) -> bytes:
        """Return a direct jump of the same address, size and condition as `branch`, but with another target."""
        raise CannotEncodeError("it has no form of that size that reaches far")

    def copy(self, instruction: Instruction) -> bytes:
        """Return an instruction's bytes, preceded by whatever it needs to keep its condition at another address."""
        return instruction.code

    def page_dependent(self, code: bytes, at: int) -> list[int]:
        """Return the addresses of the instructions in some code that depend on their offset within a page."""
        return []

    @abc.abstractmethod
    def relocate(self, instruction: Instruction, at: int) -> bytes:
        """Return code for address `at` that does what an instruction did where it was. It must not be a call."""

    # A displaced call must still leave its original return address. So displaced instructions that end in a call are
    # replaced by a call to their copy, and the copy ends in a jump.

    @abc.abstractmethod
    def check_movable_call(self, displaced: Sequence[Instruction], checks_pads: bool) -> None:
        """Raise CannotEncodeError unless some instructions that end in a call can be displaced together."""

    @abc.abstractmethod
    def call(self, source: int, target: int, mode: IsaName) -> bytes:
        """Return a direct call of `jump_size` bytes, to code in the instruction set `mode`."""

    @abc.abstractmethod
    def call_as_jump(self, call: Instruction, at: int) -> bytes:
        """Return a jump, for address `at`, to the target of a call."""

    def moved_indirect_call(self, call: Instruction, at: int) -> bytes:
        """Return a copy of an indirect call for address `at`. Its return address is then after the copy."""
        return call.code

    def hide_return_address(self) -> bytes:
        """Return code that undoes the call to the copy, so that the instructions before the call run as they did."""
        return b""

    @abc.abstractmethod
    def restore_return_address(self, call: Instruction, at: int) -> bytes:
        """Return code that sets up a displaced call's original return address, to run just before the jump."""

    # Where jumps lead both to a nop and to the call after it, both paths reach the copy through the one call that
    # replaces them. Each path first sets a processor flag its own way. No callee takes that flag as input.

    flag_for_nop: bytes | None = None  # fits in the place of the shortest nop
    flag_for_call: bytes

    def jump_on_call_flag(self, source: int, target: int) -> bytes:
        """Return a jump that is taken if the flag shows that control came straight to the call."""
        raise CannotEncodeError("there is no flag to spare")

    # Where a return is shorter than any jump, it can be replaced by a mark on the stack, and run on into the next site.

    stack_mark: bytes | None = None  # pushes the stack pointer, so that the word on top points just above itself

    def mark_test(self, at: int, unmarked: int, marked: int) -> MarkTest:
        """Return code for `at` that pops a mark and jumps to `marked`, or finds none and jumps to `unmarked`.

        It changes no other register, no flag, and nothing in a red zone.
        """
        raise CannotEncodeError("there is no stack mark")


def shift_above_zero(*addresses: int) -> int:
    """Return the whole pages to add to some addresses so that none is negative, which capstone needs.

    In a process, a scratch region can lie below its module's address 0.
    """
    return -(min(0, *addresses) & -0x1000)


def out_of_range(source: int, target: int) -> CannotEncodeError:
    """Return the error for a target that an instruction cannot reach."""
    return CannotEncodeError(f"{target:#x} is out of branch range from {source:#x}")


def in_range(field: int | None, source: int, target: int) -> int:
    """Return a branch's field from `signed_field`, or raise CannotEncodeError if the target was out of range."""
    if field is None:
        raise out_of_range(source, target)
    return field


def flipped(code: bytes, bits: int) -> bytes:
    """Return an instruction with some bits flipped. The bits are numbered as in a little-endian integer."""
    return (int.from_bytes(code, "little") ^ bits).to_bytes(len(code), "little")


def _plain(text: str) -> list[str | int]:
    """Split an instruction into tokens, ignoring differences of spelling: width, number base, a zero offset."""
    text = re.sub(r", #-?(0x)?0\]", "]", text.replace(".w ", " "))
    words = re.findall(r"[][!-]|[\w.]+", text)
    return [int(word, 0) if re.fullmatch(r"0x[0-9a-f]+|[1-9]?\d+", word) else word for word in words]
