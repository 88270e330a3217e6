"""Finds what could lead to a Thumb instruction, from raw bytes that may just as well be data.

Every halfword is tried as the start of an instruction, so the results err toward too many.
"""

import bisect
import functools
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from markpatch.arch.decoder import Block, FarBranch, RawScan

SHORT_REACH = 2052  # of a 16-bit branch
_PAIR_REACH = 2048  # how far apart a compiler may put the two instructions that form an address
_MOST_HALVES = 3  # that are tried with one movt
_MOST_ROWS = 1 << 12  # of a jump table

_WIDE_BRANCH = rb".[\xf0-\xf7].[\x80-\xff]"
_TABLE_BRANCH = rb"\xdf\xe8[\x00-\x1f]\xf0"  # tbb and tbh, from pc
_ADR = rb".[\xa0-\xa7]|[\x0f\xaf][\xf2\xf6].[\x00-\x7f]"
_LITERAL_LOAD = rb".[\x48-\x4f]|[\x5f\xdf]\xf8.."
_WIDE_LITERAL_LOAD = rb"[\x1f\x5f\x9f\xdf][\xe9\xed].."  # ldrd and vldr
_ADD_PC = rb"[\x78-\x7f\xf8-\xfe]\x44"
_MOVE_HALF = rb"[\x40-\x4f\xc0-\xcf][\xf2\xf6].[\x00-\x7f]"  # movw and movt
_PUSH_LR = rb".\xb5|\x2d\xe9.[\x40-\x5f]"


class _Loaded(NamedTuple):
    """A constant that an instruction puts in a register."""

    at: int
    register: int
    value: int


class _Candidate(NamedTuple):
    """Two halfwords that may be an instruction. A 16-bit instruction is only the first."""

    at: int
    first: int
    second: int


def _candidates(pattern: bytes, block: Block) -> Iterator[_Candidate]:
    """Yield the matches of a pattern at even addresses."""
    for match in re.finditer(b"(?=" + pattern + b")", block.code, re.DOTALL):
        if (block.start + match.start()) % 2 == 0:
            first, second = struct.unpack("<HH", block.code[match.start() : match.start() + 4].ljust(4, b"\0"))
            yield _Candidate(block.start + match.start(), first, second)


def wide_branches(block: Block) -> Iterator[FarBranch]:
    """Yield everything in a block that could be a b.w, a bl or a blx."""
    for at, first, second in _candidates(_WIDE_BRANCH, block):
        sign, j1, j2 = first >> 10 & 1, second >> 13 & 1, second >> 11 & 1
        if second & 0x1000:
            high, bits = (j1 ^ sign ^ 1) << 11 | (j2 ^ sign ^ 1) << 10 | first & 0x3FF, 24
        else:
            high, bits = j2 << 7 | j1 << 6 | first & 0x3F, 20
        yield FarBranch(at + 4, at + 4 + (high << 12 | (second & 0x7FF) << 1) - (sign << bits))


def _short_branch_target(at: int, half: int) -> int | None:
    """Return the target of a halfword at an address, if it is a 16-bit branch."""
    if half & 0xF800 == 0xE000:
        return at + 4 + 2 * ((half & 0x3FF) - (half & 0x400))
    if 0xD000 <= half < 0xDE00:
        return at + 4 + 2 * ((half & 0x7F) - (half & 0x80))
    if half & 0xF500 == 0xB100:  # cbz, cbnz
        return at + 4 + (half >> 2 & 0x3E | half >> 3 & 0x40)
    return None


def _is_wide(half: int) -> bool:
    return half >= 0xE800


def _is_it(half: int) -> bool:
    return half >> 8 == 0xBF and bool(half & 15)


def _split_immediate(first: int, second: int) -> int:
    """Return the 12-bit immediate that a wide instruction spreads over its two halfwords."""
    return (first & 0x400) << 1 | second >> 4 & 0x700 | second & 0xFF


class ThumbScan(RawScan):
    """Finds short branches, jump tables and computed addresses in Thumb code.

    Long branches and pointers in data are left to the scan that every instruction set gets.
    """

    def __init__(self, blocks: list[Block], is_position_independent: bool) -> None:
        self._blocks = blocks
        self._is_position_independent = is_position_independent

    def branch_targets(self, around: range) -> set[int]:
        found = {address for address in around if address in self._computed_targets}
        for at in range(around.start - SHORT_REACH, around.stop + SHORT_REACH, 2):
            target = _short_branch_target(at, self._read(at, 2))
            if target is not None and target in around:
                found.add(target)
        return found

    def may_be_constant(self, address: int) -> bool:
        return address in self._constant_addresses

    def takes_label(self, address: int) -> bool:
        """Return whether the function at an address may form the address of one of its own labels.

        A pointer to a Thumb function is odd, so an even address in the function that forms it is a label's.
        """
        position = bisect.bisect(self._function_starts, address)
        start, end = self._function_starts[position - 1 : position + 1]
        first, last = (bisect.bisect(self._even_addresses, (at,)) for at in (start, end))
        return any(start < constant.value < end for constant in self._even_addresses[first:last])

    def starts_before(self, around: range, branch_targets: set[int]) -> list[int]:
        """Return the start addresses of the last instructions in a range.

        Decoding can begin after any halfword that could not start a wide instruction, whatever came before.
        """
        at = around.start
        while at < around.stop and _is_wide(self._read(at - 2, 2)):
            at += 2
        starts = []
        while at < around.stop:
            starts.append(at)
            if not _is_wide(self._read(at, 2)):
                at += 2
            elif at + 2 in branch_targets or at + 2 == around.stop:  # data that only looks like an instruction
                return self.starts_before(range(at + 2, around.stop), branch_targets)
            else:
                at += 4
        for index in range(4, len(starts)):  # an IT governs at most four instructions
            if not any(_is_it(self._read(start, 2)) for start in starts[index - 4 : index]):
                return starts[index:]
        return []

    def _read(self, address: int, size: int) -> int:
        """Read an unsigned number from the code, or return 0 if the address is outside it."""
        for start, code in self._blocks:
            if start <= address <= start + len(code) - size:
                return int.from_bytes(code[address - start : address - start + size], "little")
        return 0

    def _all(self, pattern: bytes) -> Iterator[_Candidate]:
        return (found for block in self._blocks for found in _candidates(pattern, block))

    @functools.cached_property
    def _function_starts(self) -> list[int]:
        """The sorted addresses of code that is called and saves lr, and the bounds of the blocks.

        A function that is missed is merely joined to the one before it.
        """
        called = {branch.target for block in self._blocks for branch in wide_branches(block) if self._is_call(branch)}
        bounds = [bound for start, code in self._blocks for bound in (start, start + len(code))]
        return sorted([*bounds, *(at for at, _, _ in self._all(_PUSH_LR) if at in called)])

    def _is_call(self, branch: FarBranch) -> bool:
        return self._read(branch.end - 2, 2) & 0xD000 == 0xD000

    @functools.cached_property
    def _computed_targets(self) -> set[int]:
        """Every address that a table branch or a computed address may lead to."""
        targets = {constant.value & ~1 for constant in self._formed_addresses(is_generous=True)}
        for at, _, second in self._all(_TABLE_BRANCH):
            targets.update(self._short_rows(at + 4, 2 if second & 0x10 else 1))
        for address in self._adr_targets():
            targets.add(address & ~1)
            targets.update(self._word_rows(address))
        return targets

    def _short_rows(self, table: int, size: int) -> Iterator[int]:
        """Yield the targets of a tbb or a tbh. Its table ends where the first of them begins."""
        at, end = table, table + size * _MOST_ROWS
        while at < end:
            target = table + 2 * self._read(at, size)
            if target > at:  # not the padding after the last row
                end = min(end, target)
                yield target
            at += size

    def _word_rows(self, table: int) -> Iterator[int]:
        """Yield the targets of a table of odd offsets from itself, as gcc writes for a long switch."""
        for at in range(table, table + 4 * _MOST_ROWS, 4):
            target = table + self._read(at, 4) & 0xFFFFFFFF
            if not target & 1 or not any(start <= target < start + len(code) for start, code in self._blocks):
                return
            yield target & ~1

    def _adr_targets(self) -> Iterator[int]:
        for at, first, second in self._all(_ADR):
            if _is_wide(first):
                yield (at + 4 & ~3) + _split_immediate(first, second) * (-1 if first & 0x80 else 1)
            else:
                yield (at + 4 & ~3) + 4 * (first & 0xFF)

    @functools.cached_property
    def _even_addresses(self) -> list[_Loaded]:
        return sorted(constant for constant in self._formed_addresses(is_generous=False) if not constant.value & 1)

    @functools.cached_property
    def _constants(self) -> dict[int, list[_Loaded]]:
        """The constants that may be loaded into each register, in order of address."""
        by_register: dict[int, list[_Loaded]] = defaultdict(list)
        literals = (load._replace(value=self._read(load.value, 4)) for load in self._literal_loads)
        for constant in sorted([*literals, *self._moved_halves()]):
            by_register[constant.register].append(constant)
        return by_register

    def _formed_addresses(self, is_generous: bool) -> Iterator[_Loaded]:
        """Yield the addresses that code may form: a constant plus the pc, or in a fixed-address file a constant alone.

        An add of the pc is paired with the last constant of its register, or if `is_generous` with every one near it.
        """
        if not self._is_position_independent:
            yield from (constant for own in self._constants.values() for constant in own)
        for at, first, _ in self._all(_ADD_PC):
            own = self._constants[first & 7 | first >> 4 & 8]
            low, here, high = (bisect.bisect(own, (at + step,)) for step in (-_PAIR_REACH, 0, _PAIR_REACH))
            candidates = own[low:high] if is_generous else own[max(here - 1, low) : here]
            for constant in candidates:
                if constant.value:
                    yield constant._replace(at=at, value=constant.value + at + 4 & 0xFFFFFFFF)

    @functools.cached_property
    def _literal_loads(self) -> list[_Loaded]:
        """Everything that could be an ldr from the pc, each with the address that it loads from as its value."""
        loads = []
        for at, first, second in self._all(_LITERAL_LOAD):
            if _is_wide(first):
                register, offset = second >> 12, (second & 0xFFF) * (1 if first & 0x80 else -1)
            else:
                register, offset = first >> 8 & 7, 4 * (first & 0xFF)
            loads.append(_Loaded(at, register, (at + 4 & ~3) + offset))
        return loads

    @functools.cached_property
    def _constant_addresses(self) -> set[int]:
        found = {load.value for load in self._literal_loads} | set(self._adr_targets())
        for at, first, second in self._all(_WIDE_LITERAL_LOAD):
            found.add((at + 4 & ~3) + 4 * (second & 0xFF) * (1 if first & 0x80 else -1))
        return found

    def _moved_halves(self) -> Iterator[_Loaded]:
        """Yield the constant that each movt makes with each of the last few movw of its register."""
        lows: dict[int, list[_Loaded]] = defaultdict(list)
        for at, first, second in self._all(_MOVE_HALF):
            register, half = second >> 8 & 15, (first & 15) << 12 | _split_immediate(first, second)
            if not first & 0x80:
                lows[register].append(_Loaded(at, register, half))
                continue
            earlier = (low for low in lows[register][-_MOST_HALVES:] if at - low.at <= _PAIR_REACH)
            yield from (_Loaded(at, register, half << 16 | low.value) for low in earlier)
