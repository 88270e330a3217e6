"""Decodes and scans x86 code."""

import itertools
import operator
import re
from collections.abc import Iterable, Iterator

from markpatch.arch.address_search import FIELD_REACH, Near, fields_leading_near
from markpatch.arch.decoder import Block, Decoder, FarBranch
from markpatch.arch.neutral import Instruction
from markpatch.arch.x86 import I386, X86_64
from markpatch.arch.x86.lift import lift

_CS_ARCH_X86, _CS_MODE_32, _CS_MODE_64 = 3, 1 << 2, 1 << 3  # from capstone.h

RIP_RELATIVE = re.compile(r"\[rip(?: ([+-]) (\w+))?\]")
_FAR_FORMS = rb"(?:[\xe8\xe9]|\x0f[\x80-\x8f]|\x8d[\x05\x0d\x15\x1d\x25\x2d\x35\x3d]|\xc7\xf8)"
_FAR, _FAR_OPCODE = re.compile(_FAR_FORMS + rb"(?=(....))", re.DOTALL), re.compile(_FAR_FORMS + rb"\Z")
_WITHIN_64K = {
    0: re.compile(_FAR_FORMS + rb"(?=(..\x00\x00))", re.DOTALL),
    -1: re.compile(_FAR_FORMS + rb"(?=(..\xff\xff))", re.DOTALL),
}
_ADD_TO_PC = re.compile(rb"\xe8....[\x58-\x5f]?(?:\x81[\xc0-\xc7]|\x05)(....)", re.DOTALL)  # call, any pop, add
_LEA_FROM_RIP = re.compile(rb"\x8d(?<=[\x48\x4c].)[\x05\x0d\x15\x1d\x25\x2d\x35\x3d](?=(....))", re.DOTALL)


def relative_operand(instruction: Instruction) -> int | None:
    """Return the address that a RIP-relative operand names."""
    match = RIP_RELATIVE.search(instruction.operands)
    return None if match is None else instruction.end + int((match[1] or "") + (match[2] or "0"), 0)


def _ending_in_distance(pattern: re.Pattern[bytes], block: Block) -> Iterator[FarBranch]:
    """Yield a far branch for each match of an opcode pattern, whose group is the 32-bit distance that follows."""
    for match in pattern.finditer(block.code):
        end = block.start + match.end() + 4
        yield FarBranch(end, end + int.from_bytes(match[1], "little", signed=True))


def _ends_with_upper_half(block: Block, upper: int, ends: range) -> Iterator[FarBranch]:
    """Yield the long branches that end in a range, and whose distance has these upper 16 bits."""
    code, needle = block.code, (upper & 0xFFFF).to_bytes(2, "little")
    at, stop = max(ends.start - block.start - 2, 3), min(ends.stop - block.start, len(code))
    if upper in _WITHIN_64K:  # such bytes are everywhere
        first = max(at - 4, 0)
        yield from _ending_in_distance(_WITHIN_64K[upper], Block(block.start + first, code[first : max(stop, 0)]))
        return
    while at < stop and (at := code.find(needle, at, stop)) >= 0:
        if _FAR_OPCODE.search(code, max(at - 4, 0), at - 2):
            end = block.start + at + 2
            yield FarBranch(end, end + int.from_bytes(code[at - 2 : at + 2], "little", signed=True))
        at += 1


class _X86Decoder(Decoder):
    """The parts of the decoder that x86-64 and i386 share."""

    nearby = 130
    scans_find_tables = True

    def lift(self, code: bytes, address: int) -> list[Instruction]:
        return lift(self, code, address)

    def mentions(self, block: Block, addresses: set[int], origins: Iterable[int]) -> Iterator[int]:
        near = Near(addresses, FIELD_REACH, 4)
        for origin in [*origins, None]:
            yield from fields_leading_near(block, range(4), near, origin)

    def formed_address(self, instruction: Instruction) -> int | None:
        return relative_operand(instruction) if instruction.mnemonic == "lea" else None

    def far_branches(self, block: Block) -> Iterator[FarBranch]:
        """Yield everything that could be a long branch, or a `lea` that takes a label's address."""
        return _ending_in_distance(_FAR, block)

    def far_branches_into(self, block: Block, targets: range) -> Iterator[FarBranch]:
        """Yield the far branches into a range, by searching for the upper 16 bits of their distances.

        For each 64 KiB of code, those bits are known beforehand.
        """
        lowest, highest = targets.start - block.start - len(block.code), targets.stop - block.start
        for upper in range(lowest >> 16, (highest >> 16) + 1):
            ends = range(targets.start - (upper + 1 << 16), targets.stop - (upper << 16))
            yield from (branch for branch in _ends_with_upper_half(block, upper, ends) if branch.target in targets)


class _Amd64Decoder(_X86Decoder):
    """The decoder for x86-64 code."""

    def table_bases(self, block: Block) -> Iterator[int]:
        """Yield the target of every RIP-relative `lea`. A large file has tens of thousands, so no Python loop runs."""
        pieces = _LEA_FROM_RIP.split(block.code)  # by turns: what lies between two, and a distance
        sizes = map(operator.add, map(len, pieces[::2]), itertools.repeat(len(b"\x8d\x05")))
        ends = itertools.islice(itertools.accumulate(sizes, initial=block.start + 4), 1, None)
        return map(operator.add, ends, memoryview(b"".join(pieces[1::2])).cast("i"))


class _I386Decoder(_X86Decoder):
    """The decoder for i386 code."""

    def got_guesses(self, block: Block) -> Iterator[int]:
        for match in _ADD_TO_PC.finditer(block.code):
            yield block.start + match.start() + 5 + int.from_bytes(match[1], "little") & 0xFFFFFFFF


BITS_64 = _Amd64Decoder(X86_64.instruction_sets[0], _CS_ARCH_X86, _CS_MODE_64)
BITS_32 = _I386Decoder(I386.instruction_sets[0], _CS_ARCH_X86, _CS_MODE_32)
DECODERS = [BITS_64, BITS_32]
