"""The relocation types of Arm object files.

Where a wide Thumb instruction is taken as a number, its first halfword is the lower.
"""

from markpatch.arch.linking import BitField, Bits, BranchField, Formula, Linking, RelocationKind
from markpatch.model import IsaName

MOVE_WIDE: dict[IsaName, int] = {"arm": 43, "thumb": 47}  # the first of four: movw, movt, and both for distances
CALL, JUMP = 28, 29
THUMB_CALL, _THUMB_JUMP, _THUMB_CONDITIONAL = 10, 30, 51
_THUMB_ON_ZERO, _THUMB_SHORT, _THUMB_SHORT_CONDITIONAL = 52, 102, 103
THUMB_BRANCHES = THUMB_CALL, _THUMB_JUMP, _THUMB_CONDITIONAL, _THUMB_ON_ZERO, _THUMB_SHORT, _THUMB_SHORT_CONDITIONAL
_THUMB_STAYS = 1 << 28  # tells bl from blx


class _LongThumbBranch(BitField):
    """The distance field of bl and b.w. Two of its bits are stored inverted in a branch that leads forward."""

    def read(self, code: bytes) -> int:
        return self._inverted(super().read(code))

    def write(self, code: bytes, number: int) -> bytes:
        return super().write(code, self._inverted(number))

    def _inverted(self, number: int) -> int:
        return number if number & 1 << 24 else number ^ 3 << 22


class _ForwardBranch(BitField):
    """The distance field of cbz and cbnz, which has no sign."""

    def read(self, code: bytes) -> int:
        return super().read(code) % (1 << 7)


_WORD = BitField.whole(4)
_ARM_BRANCH = RelocationKind(BitField(4, (Bits(2, 24, 0),)), Formula.BRANCH, bias=-8)
_LONG = _LongThumbBranch(4, (Bits(1, 11, 16), Bits(12, 10, 0), Bits(22, 1, 27), Bits(23, 1, 29), Bits(24, 1, 10)))
_CONDITIONAL = BitField(4, (Bits(1, 11, 16), Bits(12, 6, 0), Bits(18, 1, 29), Bits(19, 1, 27), Bits(20, 1, 10)))
_ARM_HALF = BitField(4, (Bits(0, 12, 0), Bits(12, 4, 16)))
_THUMB_HALF = BitField(4, (Bits(0, 8, 16), Bits(8, 3, 28), Bits(11, 1, 10), Bits(12, 4, 0)))


def wide_jump(source: int, target: int) -> bytes:
    """Return a Thumb b.w from `source` to `target`."""
    return _LONG.write(b"\0\xf0\0\x90", target - source - 4)


def _thumb_branch(field: BitField) -> RelocationKind:
    return RelocationKind(field, Formula.BRANCH, bias=-4)


def _halves(first: int, field: BitField) -> dict[int, RelocationKind]:
    """Return the four relocation types of movw and movt, numbered from `first`."""
    return {
        first: RelocationKind(field, Formula.ABSOLUTE, cut_at=16),
        first + 1: RelocationKind(field, Formula.ABSOLUTE, shift=16, cut_at=16),
        first + 2: RelocationKind(field, Formula.RELATIVE, cut_at=16, counts_from_label=True),
        first + 3: RelocationKind(field, Formula.RELATIVE, shift=16, cut_at=16, counts_from_label=True),
    }


class _ArmLinking(Linking):
    """The R_ARM relocation types, by number."""

    has_addends = False
    unwind_sections = (".ARM.exidx", ".ARM.extab")
    kinds = (
        {
            1: _ARM_BRANCH,  # PC24
            2: RelocationKind(_WORD, Formula.ABSOLUTE),
            3: RelocationKind(_WORD, Formula.RELATIVE),
            24: RelocationKind(_WORD, Formula.FROM_GOT),  # GOTOFF32
            25: RelocationKind(_WORD, Formula.RELATIVE),  # BASE_PREL
            26: RelocationKind(_WORD, Formula.FROM_GOT, through_got=True),  # GOT_BREL
            27: _ARM_BRANCH,  # PLT32
            38: RelocationKind(_WORD, Formula.ABSOLUTE),  # TARGET1
            41: RelocationKind(_WORD, Formula.RELATIVE, through_got=True),  # TARGET2
            42: RelocationKind(BitField(4, (Bits(0, 31, 0),)), Formula.RELATIVE),  # PREL31
            96: RelocationKind(_WORD, Formula.RELATIVE, through_got=True),  # GOT_PREL
            CALL: _ARM_BRANCH,
            JUMP: _ARM_BRANCH,
            THUMB_CALL: _thumb_branch(_LONG),
            _THUMB_JUMP: _thumb_branch(_LONG),
            _THUMB_CONDITIONAL: _thumb_branch(_CONDITIONAL),
            _THUMB_ON_ZERO: _thumb_branch(_ForwardBranch(2, (Bits(1, 5, 3), Bits(6, 1, 9)))),
            _THUMB_SHORT: _thumb_branch(BitField(2, (Bits(1, 11, 0),))),
            _THUMB_SHORT_CONDITIONAL: _thumb_branch(BitField(2, (Bits(1, 8, 0),))),
        }
        | _halves(MOVE_WIDE["arm"], _ARM_HALF)
        | _halves(MOVE_WIDE["thumb"], _THUMB_HALF)
    )

    def branch_field(self, isa: IsaName, code: bytes) -> BranchField:
        if isa == "arm":  # a conditional call cannot change modes, so it counts as a jump
            return BranchField(CALL if code[3] in (0xEB, 0xFA, 0xFB) else JUMP, 0)
        if len(code) == 2:
            return BranchField({0xB: _THUMB_ON_ZERO, 0xD: _THUMB_SHORT_CONDITIONAL}.get(code[1] >> 4, _THUMB_SHORT), 0)
        if code[3] & 0x40:
            return BranchField(THUMB_CALL, 0)
        return BranchField(_THUMB_JUMP if code[3] & 0x10 else _THUMB_CONDITIONAL, 0)

    def fill(self, type: int, code: bytes, target: int, place: int, mode_bit: int | None, got: int = 0) -> bytes:
        """Apply a relocation. A call of a function becomes bl or blx, whichever arrives in the function's mode."""
        if self.kinds[type].formula is Formula.BRANCH:
            target &= ~1
        if type == CALL and mode_bit is not None:
            code = code[:3] + bytes([0xFA | target >> 1 & 1 if mode_bit else 0xEB])
        if type == THUMB_CALL:
            word = int.from_bytes(code, "little")
            if mode_bit is not None:
                word = word & ~_THUMB_STAYS | _THUMB_STAYS * mode_bit
            code, place = word.to_bytes(4, "little"), place if word & _THUMB_STAYS else place & ~3
        return super().fill(type, code, target, place, mode_bit, got)


LINKING = _ArmLinking()
