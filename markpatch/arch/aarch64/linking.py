"""The relocation types of AArch64 object files."""

from markpatch.arch.linking import BitField, Bits, BranchField, Formula, Linking, RelocationKind
from markpatch.model import IsaName

LITERAL, ADR, ADRP, ADD_LOW = 273, 274, 275, 277
ACCESS_LOW = (278, 284, 285, 286, 299)  # for a load or a store of 1, 2, 4, 8 and 16 bytes
_TEST_BRANCH, _CONDITIONAL, JUMP, CALL = 279, 280, 282, 283

_PAGES = BitField(4, (Bits(12, 2, 29), Bits(14, 19, 5)))
_HALF = BitField(4, (Bits(0, 16, 5),))


def _words(count: int, position: int) -> BitField:
    return BitField(4, (Bits(2, count, position),))


def _low_bits(scale: int, through_got: bool = False) -> RelocationKind:
    return RelocationKind(BitField(4, (Bits(scale, 12 - scale, 10),)), Formula.ABSOLUTE, through_got, cut_at=12)


class _AArch64Linking(Linking):
    """The R_AARCH64 relocation types, by number."""

    has_addends = True
    kinds = (
        {
            257: RelocationKind(BitField.whole(8), Formula.ABSOLUTE),
            258: RelocationKind(BitField.whole(4), Formula.ABSOLUTE),
            260: RelocationKind(BitField.whole(8), Formula.RELATIVE),
            261: RelocationKind(BitField.whole(4), Formula.RELATIVE),
            LITERAL: RelocationKind(_words(19, 5), Formula.RELATIVE),
            ADR: RelocationKind(BitField(4, (Bits(0, 2, 29), Bits(2, 19, 5))), Formula.RELATIVE),
            ADRP: RelocationKind(_PAGES, Formula.PAGES),
            276: RelocationKind(_PAGES, Formula.PAGES),
            ADD_LOW: _low_bits(0),
            _TEST_BRANCH: RelocationKind(_words(14, 5), Formula.BRANCH),
            _CONDITIONAL: RelocationKind(_words(19, 5), Formula.BRANCH),
            JUMP: RelocationKind(_words(26, 0), Formula.BRANCH),
            CALL: RelocationKind(_words(26, 0), Formula.BRANCH),
            309: RelocationKind(_words(19, 5), Formula.RELATIVE, through_got=True),  # GOT_LD_PREL19
            311: RelocationKind(_PAGES, Formula.PAGES, through_got=True),  # ADR_GOT_PAGE
            312: _low_bits(3, through_got=True),  # LD64_GOT_LO12_NC
            313: RelocationKind(BitField(4, (Bits(3, 12, 10),)), Formula.FROM_GOT, through_got=True),  # GOTPAGE_LO15
        }
        | {type: _low_bits(scale) for scale, type in enumerate(ACCESS_LOW)}
        # MOVW_UABS_G0 to G3, of which each but the last has a second type that is not checked
        | {263 + n: RelocationKind(_HALF, Formula.ABSOLUTE, shift=n // 2 * 16, cut_at=16) for n in range(7)}
    )
    thread_local = range(541, 560)  # initial-exec and local-exec

    def branch_field(self, isa: IsaName, code: bytes) -> BranchField:
        if code[3] & 0x7C == 0x14:
            return BranchField(CALL if code[3] & 0x80 else JUMP, 0)
        return BranchField(_TEST_BRANCH if code[3] & 0x7E == 0x36 else _CONDITIONAL, 0)


LINKING = _AArch64Linking()
