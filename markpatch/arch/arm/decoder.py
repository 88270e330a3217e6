"""Decodes and scans Arm and Thumb-2 code."""

from collections.abc import Iterable, Iterator

from markpatch.arch.address_search import ANCHOR_REACH, FIELD_REACH, Near, fields_leading_near, words
from markpatch.arch.arm import ARM
from markpatch.arch.arm.lift import lift
from markpatch.arch.arm.scan import SHORT_REACH, ThumbScan, wide_branches
from markpatch.arch.decoder import Block, Decoder, Disassembled, FarBranch, RawScan
from markpatch.arch.neutral import Instruction


class _ArmDecoder(Decoder):
    """The decoder for Arm-mode code, on which the one for Thumb-2 builds."""

    def lift(self, code: bytes, address: int) -> list[Instruction]:
        return lift(self, code, address)

    def mentions(self, block: Block, addresses: set[int], origins: Iterable[int]) -> Iterator[int]:
        phases = [-block.start % 4]
        for origin in origins:
            yield from fields_leading_near(block, phases, Near(addresses, ANCHOR_REACH, FIELD_REACH), origin)
            if origin == 0:
                halves = {address + step >> 16 for address in addresses for step in (-ANCHOR_REACH, FIELD_REACH)}
                yield from _high_halves(block, halves)
        yield from fields_leading_near(block, phases, Near(addresses, 2 * ANCHOR_REACH, ANCHOR_REACH), None)

    def formed_address(self, instruction: Instruction) -> int | None:
        if instruction.mnemonic != "adr":
            return None
        return next((value & ~1 for _, value in instruction.sets if isinstance(value, int)), None)


class _ThumbDecoder(_ArmDecoder):
    """The decoder for Thumb-2 code."""

    nearby = SHORT_REACH

    def disassemble(self, code: bytes, address: int) -> list[Disassembled]:
        """Disassemble with a new engine each time, since an engine remembers an open IT block."""
        return [Disassembled(*row) for row in self.new_engine().disasm_lite(code, address)] if code else []

    def far_branches(self, block: Block) -> Iterator[FarBranch]:
        return wide_branches(block)

    def raw_scan(self, blocks: list[Block], is_position_independent: bool) -> RawScan:
        return ThumbScan(blocks, is_position_independent)


def _high_halves(block: Block, halves: set[int]) -> Iterator[int]:
    """Yield the address of each movt, in either mode, that loads one of these values."""
    for phase in (0, 2):
        for index, word in enumerate(words(block.code, phase)):
            arm = word >> 4 & 0xF000 | word & 0xFFF if word & 0x0FF00000 == 0x03400000 else None
            thumb = None
            if word & 0x8000FBF0 == 0xF2C0:
                thumb = (word & 15) << 12 | (word & 0x400) << 1 | word >> 20 & 0x700 | word >> 16 & 0xFF
            if arm in halves or thumb in halves:
                yield block.start + phase + 4 * index


# Without V8, capstone does not know `dmb ishld`, `lda` or `stl`.
_CS_ARCH_ARM, _CS_MODE_ARM, _CS_MODE_THUMB, _CS_MODE_V8 = 0, 0, 1 << 4, 1 << 6  # from capstone.h
A32 = _ArmDecoder(ARM.instruction_sets[0], _CS_ARCH_ARM, _CS_MODE_ARM | _CS_MODE_V8)
THUMB = _ThumbDecoder(ARM.instruction_sets[1], _CS_ARCH_ARM, _CS_MODE_THUMB | _CS_MODE_V8)
DECODERS = [A32, THUMB]
