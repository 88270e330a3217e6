"""Reading x86 code."""

import re
from collections.abc import Iterable, Iterator

import capstone

from markpatch.arch.decoder import Block, Decoder, FarBranch
from markpatch.arch.mentions import FIELD_REACH, Near, fields_leading_near
from markpatch.arch.neutral import Instruction
from markpatch.arch.x86 import I386, X86_64
from markpatch.arch.x86.lift import lift

RIP_RELATIVE = re.compile(r"\[rip(?: ([+-]) (\w+))?\]")
_FAR = re.compile(
    rb"(?:[\xe8\xe9]|\x0f[\x80-\x8f]|\x8d[\x05\x0d\x15\x1d\x25\x2d\x35\x3d]|\xc7\xf8)(?=(....))", re.DOTALL
)
_ADD_TO_PC = re.compile(rb"\xe8....[\x58-\x5f]?(?:\x81[\xc0-\xc7]|\x05)(....)", re.DOTALL)  # call, any pop, add
_LEA_FROM_RIP = re.compile(rb"[\x48\x4c]\x8d[\x05\x0d\x15\x1d\x25\x2d\x35\x3d](?=(....))", re.DOTALL)


def relative_operand(instruction: Instruction) -> int | None:
    """The address that a RIP-relative operand names."""
    match = RIP_RELATIVE.search(instruction.operands)
    return None if match is None else instruction.end + int((match[1] or "") + (match[2] or "0"), 0)


def _ending_in_distance(pattern: re.Pattern[bytes], block: Block) -> Iterator[FarBranch]:
    for match in pattern.finditer(block.code):
        end = block.start + match.end() + 4
        yield FarBranch(end, end + int.from_bytes(match[1], "little", signed=True))


class _X86Decoder(Decoder):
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
        """Labels whose address a `lea` takes are included."""
        return _ending_in_distance(_FAR, block)


class _WideDecoder(_X86Decoder):
    def table_bases(self, block: Block) -> Iterator[int]:
        return (lea.target for lea in _ending_in_distance(_LEA_FROM_RIP, block))


class _NarrowDecoder(_X86Decoder):
    def got_guesses(self, block: Block) -> Iterator[int]:
        for match in _ADD_TO_PC.finditer(block.code):
            yield block.start + match.start() + 5 + int.from_bytes(match[1], "little") & 0xFFFFFFFF


WIDE = _WideDecoder(X86_64.instruction_sets[0], capstone.CS_ARCH_X86, capstone.CS_MODE_64)
NARROW = _NarrowDecoder(I386.instruction_sets[0], capstone.CS_ARCH_X86, capstone.CS_MODE_32)
DECODERS = [WIDE, NARROW]
