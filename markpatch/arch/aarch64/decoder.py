"""Decodes and scans AArch64 code."""

from collections.abc import Iterable, Iterator

from markpatch.arch.aarch64 import AARCH64
from markpatch.arch.aarch64.lift import lift
from markpatch.arch.address_search import ANCHOR_REACH, FIELD_REACH, Near, fields_leading_near, words
from markpatch.arch.decoder import Block, Decoder
from markpatch.arch.neutral import Instruction


class _AArch64Decoder(Decoder):
    """The decoder for A64 code."""

    def lift(self, code: bytes, address: int) -> list[Instruction]:
        return lift(self, code, address)

    def mentions(self, block: Block, addresses: set[int], origins: Iterable[int]) -> Iterator[int]:
        near = Near(addresses, ANCHOR_REACH, FIELD_REACH)
        for origin in origins:
            yield from fields_leading_near(block, [-block.start % 4], near, origin)
        yield from _pages(block, Near(addresses, ANCHOR_REACH + 4096, FIELD_REACH))


def _pages(block: Block, near: Near) -> Iterator[int]:
    """Yield the address of each adr and adrp whose result is in `near`."""
    for index, word in enumerate(words(block.code, 0)):
        if word & 0x1F000000 == 0x10000000:
            at = block.start + 4 * index
            field = (word >> 3 & 0x1FFFFC | word >> 29 & 3) - (word >> 3 & 0x100000) * 2
            is_adrp = word < 0
            if ((at & ~0xFFF) + (field << 12) if is_adrp else at + field) in near:
                yield at


_CS_ARCH_ARM64, _CS_MODE_ARM = 1, 0  # from capstone.h
DECODER = _AArch64Decoder(AARCH64.instruction_sets[0], _CS_ARCH_ARM64, _CS_MODE_ARM)
DECODERS = [DECODER]
