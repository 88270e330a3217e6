"""The instructions of a range of code, as the code index gives them.

A listing holds a row of 16 bytes for each instruction. A row becomes an object only when it is asked for, and that is
lifted only if its text or its data flow is read. So work on a function costs little beyond the instructions it uses.
"""

import array
import bisect
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

from markpatch.arch.code import lift
from markpatch.arch.neutral import FLAGS, Expr, Instruction, Trait, Transfer
from markpatch.classes import NamedTuple
from markpatch.layouts import index as layout
from markpatch.model import IsaName

_HEAD, _ROW = struct.Struct("<QIHH"), struct.Struct("<QIBBBB")  # struct listing_head and struct row
_HEAD_SIZE, _ROW_SIZE = _HEAD.size, _ROW.size
_ROLES_AT = _HEAD_SIZE + layout.RowStruct.roles.offset
_SIZES_AT = _HEAD_SIZE + layout.RowStruct.size.offset
_OFFSETS_AT = _HEAD_SIZE + layout.RowStruct.offset.offset
_OFFSET_SIZE, _VALUE_SIZE = layout.RowStruct.offset.size, layout.RowStruct.value.size


class Role:
    """What an instruction is to its listing, as bits for `CodeListing.select`. c_src/index/index.h describes each.

    A role may be given too freely to an UNUSUAL instruction, so its `transfer` has the last word.
    """

    RETURN = layout.ROLE_RETURN
    INDIRECT_JUMP = layout.ROLE_INDIRECT_JUMP
    JUMP_INSIDE = layout.ROLE_JUMP_INSIDE
    FRAGILE = layout.ROLE_FRAGILE
    JUMP_OUT = layout.ROLE_JUMP_OUT
    CALL = layout.ROLE_CALL
    CALL_INSIDE = layout.ROLE_CALL_INSIDE
    UNUSUAL = layout.ROLE_UNUSUAL


DIRECT_JUMPS = Role.JUMP_INSIDE | Role.JUMP_OUT
JUMPS = DIRECT_JUMPS | Role.INDIRECT_JUMP


def _lifted_field(name: str) -> Any:
    """Return a property that reads a field of the lifted instruction."""
    return property(lambda instruction: getattr(instruction.lifted, name))


class IndexedInstruction(Instruction):
    """An instruction whose place, control flow and traits come from its row. The rest is lifted when it is read."""

    __slots__ = (
        "_lifted",
        "displacement_offset",
        "end",
        "falls_through",
        "is_plain",
        "moves_freely",
        "operand_address",
    )
    _lifted: Instruction | None
    end: int
    falls_through: bool
    operand_address: int | None

    mnemonic, operands = _lifted_field("mnemonic"), _lifted_field("operands")
    sets, stores = _lifted_field("sets"), _lifted_field("stores")
    shown, condition_name = _lifted_field("shown"), _lifted_field("condition_name")

    def __new__(cls, **fields: Any) -> Any:
        """Make `replace` give a plain instruction, since the row need not hold for a changed copy."""
        return Instruction(**fields)

    @property
    def lifted(self) -> Instruction:
        """The source of the lifted fields. For an instruction that moves freely, it is at another address."""
        if self._lifted is None:
            isa, code = self.isa, self.code
            self._lifted = _lifted_anywhere(isa, code) if self.moves_freely else lift(isa, code, self.address)[0]
        return self._lifted

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Instruction):
            return NotImplemented
        return (self.address, self.isa, self.code, self.target) == (other.address, other.isa, other.code, other.target)


@functools.lru_cache(maxsize=1 << 14)  # Compilers repeat themselves.
def _lifted_anywhere(isa: IsaName, code: bytes) -> Instruction:
    return lift(isa, code, 0)[0]


class _RowMeaning(NamedTuple):
    """What the roles and the flags of a usual row say."""

    transfer: Transfer
    condition: Expr | None
    traits: Trait
    falls_through: bool
    moves_freely: bool
    is_plain: bool
    has_target: bool
    has_operand: bool


@functools.cache
def _meaning_of(roles: int, flags: int, has_field: bool) -> _RowMeaning:
    if roles & Role.CALL:
        transfer = Transfer.CALL
    elif roles & DIRECT_JUMPS:
        transfer = Transfer.JUMP
    elif roles & Role.RETURN:
        transfer = Transfer.RETURN
    else:
        transfer = Transfer.STOP if flags & layout.ROW_STOPS else Transfer.NEXT
    condition = FLAGS if flags & layout.ROW_CONDITIONAL else None
    traits = Trait.PADDING if flags & layout.ROW_PADDING else Trait.NONE
    traits = Trait.LANDING_PAD if flags & layout.ROW_LANDING_PAD else traits
    falls_through = transfer in (Transfer.NEXT, Transfer.CALL) or condition is not None
    has_target = transfer in (Transfer.CALL, Transfer.JUMP)
    has_operand = bool(flags & layout.ROW_HAS_OPERAND)
    moves_freely = not has_target and not has_operand
    can_move = moves_freely or (has_field and transfer is not Transfer.CALL)
    is_plain = can_move and not flags & (layout.ROW_LANDING_PAD | layout.ROW_STOPS)
    return _RowMeaning(transfer, condition, traits, falls_through, moves_freely, is_plain, has_target, has_operand)


def _usual_instruction(isa: IsaName, start: int, code: bytes, row: tuple[int, ...]) -> Instruction:
    """Return the instruction of a row that is not UNUSUAL. `code` are the bytes from `start` on."""
    value, offset, size, roles, flags, field = row
    made = object.__new__(IndexedInstruction)
    (
        made.transfer,
        made.condition,
        made.traits,
        made.falls_through,
        made.moves_freely,
        made.is_plain,
        has_target,
        has_operand,
    ) = _meaning_of(roles, flags, field != 0)
    made.isa, made.code, made.displacement_offset = isa, code[offset : offset + size], field
    made.address = address = start + offset
    made.end = address + size
    made.target = value if has_target else None
    made.operand_address = value if has_operand else None
    made.block = made._lifted = None
    return made


@functools.cache
def _selector(roles: int) -> bytes:
    """Return a table for `bytes.translate` that gives 1 for a row with any of some roles, and else 0."""
    return bytes(bool(value & roles) for value in range(256))


class CodeListing(Sequence[Instruction]):
    """The instructions of a range, in order. Index it, slice it or `select` from it, rather than walk through it."""

    __slots__ = (
        *("isa", "start", "code", "undecodable", "has_stray_jump"),
        *("_rows", "_lift_at", "_count", "_roles", "_offsets", "_made"),
    )

    def __init__(
        self,
        isa: IsaName,
        start: int,
        code: bytes,
        rows: bytes,
        lift_at: Callable[[IsaName, int], Instruction | None],
    ) -> None:
        """`code` are the bytes from `start` on, and `rows` the index's answer. `lift_at` lifts the unusual rows."""
        self.isa, self.start = isa, start
        self.code, self._rows, self._lift_at = code, rows, lift_at
        undecodable, count, is_cut, has_stray_jump = _HEAD.unpack_from(rows)
        self._count: int = count
        self.undecodable: int | None = undecodable if is_cut else None  # where it ends early
        self.has_stray_jump = bool(has_stray_jump)  # whether a jump leads into the range, but to none of its rows
        self._roles = rows[_ROLES_AT::_ROW_SIZE]
        self._offsets = array.array("I", rows)[_OFFSETS_AT // _OFFSET_SIZE :: _ROW_SIZE // _OFFSET_SIZE]
        self._made: dict[int, Instruction] = {}

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Instruction]:
        return map(self.at, range(self._count))

    @overload
    def __getitem__(self, position: int) -> Instruction: ...

    @overload
    def __getitem__(self, position: slice) -> list[Instruction]: ...

    def __getitem__(self, position: int | slice) -> Instruction | list[Instruction]:
        if isinstance(position, int):
            if not 0 <= position < self._count:
                position = range(self._count)[position]
            return self._made[position] if position in self._made else self.at(position)
        return list(map(self.at, range(self._count)[position]))

    def at(self, position: int) -> Instruction:
        """Return the instruction of a row, which may be one of the `padding`."""
        if position in self._made:
            return self._made[position]
        _, offset, _, roles, flags, _ = row = _ROW.unpack_from(self._rows, _HEAD_SIZE + position * _ROW_SIZE)
        if roles & Role.UNUSUAL:
            if flags & layout.ROW_CONTINUES:  # Lifting the first instruction of a group lifts them all.
                self._lift_group_of(position)
            lifted = self._lift_at(self.isa, self.start + offset)
            assert lifted, "the index and the lifter disagree"
            self._made[position] = lifted
            return lifted
        made = self._made[position] = _usual_instruction(self.isa, self.start, self.code, row)
        return made

    @property
    def last(self) -> Instruction | None:
        """The last instruction, if there is any."""
        return self.at(self._count - 1) if self._count else None

    def direct_target(self, position: int) -> int | None:
        """Return where the instruction at a position leads if it is a direct jump, without making an object of it."""
        if not self._roles[position] & DIRECT_JUMPS:
            return None
        target: int = _ROW.unpack_from(self._rows, _HEAD_SIZE + position * _ROW_SIZE)[0]
        return target

    def call_targets(self) -> Iterator[int]:
        """Yield where each direct call leads, without making objects. Other calls give 0 or a pointer's place."""
        values = array.array("Q", self._rows)[_HEAD_SIZE // _VALUE_SIZE :: _ROW_SIZE // _VALUE_SIZE]
        return itertools.compress(values, self._roles.translate(_selector(Role.CALL)))

    def _lift_group_of(self, position: int) -> None:
        while self._rows[_HEAD_SIZE + position * _ROW_SIZE + layout.RowStruct.flags.offset] & layout.ROW_CONTINUES:
            position -= 1
        self._lift_at(self.isa, self.start + self._offsets[position])

    @property
    def padding(self) -> list[int]:
        """The addresses of the instructions after the listing that may be padding, or else begin another function."""
        return [self.start + offset for offset in self._offsets[self._count :]]

    def extended(self, padding_count: int) -> "CodeListing":
        """Return a listing that also has some of the padding. The two share their instructions."""
        if not padding_count:
            return self
        longer = object.__new__(CodeListing)
        longer.isa, longer.start, longer.code, longer._lift_at = self.isa, self.start, self.code, self._lift_at
        longer.undecodable, longer.has_stray_jump = self.undecodable, self.has_stray_jump
        longer._rows, longer._roles, longer._offsets, longer._made = self._rows, self._roles, self._offsets, self._made
        longer._count = self._count + padding_count
        return longer

    def position_of(self, address: int) -> int | None:
        """Return the position of the instruction that starts at an address, if there is one."""
        position = bisect.bisect_left(self._offsets, address - self.start, 0, self._count)
        return position if position < self._count and self._offsets[position] == address - self.start else None

    def instruction_at(self, address: int) -> Instruction | None:
        """Return the instruction that starts at an address, if there is one."""
        position = self.position_of(address)
        return None if position is None else self.at(position)

    def instruction_over(self, address: int) -> Instruction | None:
        """Return the instruction that the byte at an address is part of, if there is one."""
        position = bisect.bisect(self._offsets, address - self.start, 0, self._count) - 1
        return self.at(position) if position >= 0 and address < self.at(position).end else None

    def positions_in(self, span: range) -> range:
        """Return the positions of the instructions that start within a range of addresses."""
        first = bisect.bisect_left(self._offsets, span.start - self.start, 0, self._count)
        return range(first, bisect.bisect_left(self._offsets, span.stop - self.start, first, self._count))

    def run_from(self, first: int, through: int, size: int) -> tuple[range, range]:
        """Return the positions and the addresses of the instructions that start within `size` bytes from `first` on.

        The run goes on at least to the position `through`.
        """
        offsets = self._offsets
        stop = bisect.bisect_left(offsets, offsets[first] + size, through + 1, self._count)
        end = offsets[stop - 1] + self._rows[_SIZES_AT + (stop - 1) * _ROW_SIZE]
        return range(first, stop), range(self.start + offsets[first], self.start + end)

    def has(self, roles: int, first: int = 0, stop: int | None = None) -> bool:
        """Return whether `positions` would find any instruction."""
        return 1 in self._roles[first : self._count if stop is None else stop].translate(_selector(roles))

    def positions(self, roles: int, first: int = 0, stop: int | None = None) -> list[int]:
        """Return the positions, from `first` up to `stop`, of the instructions that have any of some roles."""
        find = self._roles[first : self._count if stop is None else stop].translate(_selector(roles)).find
        found, at = [], find(1)
        while at >= 0:
            found.append(first + at)
            at = find(1, at + 1)
        return found

    def select(self, roles: int, span: range | None = None) -> list[Instruction]:
        """Return the instructions that have any of some roles. With `span`, they must start at one of its addresses."""
        if span is None:
            return list(map(self.at, self.positions(roles)))
        among = self.positions_in(span)
        return list(map(self.at, self.positions(roles, among.start, among.stop)))

    def jumps_to(self, address: int) -> list[Instruction]:
        """Return the direct jumps to an address. They are found by its bytes, with which their rows start."""
        jumps, wanted, at = [], address.to_bytes(_VALUE_SIZE, "little"), 0
        while (at := self._rows.find(wanted, at + 1)) >= 0:
            position, rest = divmod(at - _HEAD_SIZE, _ROW_SIZE)
            if not rest and position < self._count and self._roles[position] & DIRECT_JUMPS:
                jumps.append(self.at(position))
        return jumps


def instruction_in(isa: IsaName, start: int, code: bytes, rows: bytes, position: int) -> Instruction:
    """Return one instruction of the index's answer for some code that has no UNUSUAL row, without making a listing."""
    return _usual_instruction(isa, start, code, _ROW.unpack_from(rows, _HEAD_SIZE + position * _ROW_SIZE))


def row_count(rows: bytes) -> int:
    """Return how many instructions the index's answer has."""
    count: int = _HEAD.unpack_from(rows)[1]
    return count


def jump_targets(rows: bytes) -> list[int]:
    """Return where the direct jumps in the index's answer lead."""
    return [row[0] for row in _ROW.iter_unpack(rows[_HEAD_SIZE:]) if row[3] & DIRECT_JUMPS]


def without_values(rows: bytes) -> bytes:
    """Return what the index's answer says of some instructions, other than the addresses that they name."""
    return array.array("Q", rows)[1::2].tobytes()  # A row is two words, of which the first is the value.


def filler_bytes(listing: CodeListing) -> Iterator[int]:
    """Yield the address of each byte that only fills the space before a jump's target, and has misled the listing.

    That is a run of one value after a call, a jump or a return, as `.p2align 3, 5` leaves. Any other bytes may be code
    that capstone does not know. A jump past a prefix, such as `lock`, is no sign of filler either.
    """
    targets = {jump.target for jump in listing.select(Role.JUMP_INSIDE) if isinstance(jump.target, int)}
    for target in sorted(targets):
        if listing.position_of(target) is not None:
            continue
        earlier = listing[: listing.positions_in(range(listing.start, target)).stop]
        last = next((i for i in reversed(earlier) if not i.falls_through or i.transfer is Transfer.CALL), None)
        if last is None or last.end >= target or not targets.isdisjoint(range(last.end, target)):
            continue
        code = listing.code[last.end - listing.start :]
        over, entered = listing.instruction_over(target), lift(listing.isa, code[target - last.end :], target)
        is_prefix = over and entered and over.end == entered[0].end
        if entered and len(set(code[: target - last.end])) == 1 and not is_prefix:
            yield from range(last.end, target)
            return  # What follows was decoded out of step.
