"""A set of addresses that is filled and searched by ranges."""

_BLOCK_BITS = 8
_BLOCK_SIZE = 1 << _BLOCK_BITS
_WHOLE_BLOCK = (1 << _BLOCK_SIZE) - 1


class AddressSet:
    """Keeps a bit for each address, in numbers that each stand for a block. A `set` takes 80 bytes for an address."""

    def __init__(self) -> None:
        self._blocks: dict[int, int] = {}

    def __contains__(self, address: int) -> bool:
        return bool(self._blocks.get(address >> _BLOCK_BITS, 0) >> address % _BLOCK_SIZE & 1)

    def isdisjoint(self, span: range) -> bool:
        """Return whether the set has none of the addresses in a range."""
        block, bits = span.start >> _BLOCK_BITS, (1 << len(span)) - 1 << span.start % _BLOCK_SIZE
        while bits:
            if self._blocks.get(block, 0) & bits:
                return False
            block, bits = block + 1, bits >> _BLOCK_SIZE
        return True

    def update(self, span: range) -> None:
        """Add the addresses in a range."""
        block, bits = span.start >> _BLOCK_BITS, (1 << len(span)) - 1 << span.start % _BLOCK_SIZE
        while bits:
            self._blocks[block] = self._blocks.get(block, 0) | bits & _WHOLE_BLOCK
            block, bits = block + 1, bits >> _BLOCK_SIZE

    def difference_update(self, span: range) -> None:
        """Remove the addresses in a range."""
        for address in span:
            if address in self:
                self._blocks[address >> _BLOCK_BITS] ^= 1 << address % _BLOCK_SIZE
