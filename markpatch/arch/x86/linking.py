"""The relocation types of x86 object files."""

from markpatch.arch.linking import BitField, BranchField, Formula, Linking, RelocationKind
from markpatch.model import IsaName

DISTANCE, BRANCH = 2, 4  # PC32 and PLT32, in both
_BYTE, _WORD, _QUAD = BitField.whole(1), BitField.whole(4), BitField.whole(8)
_SHARED = {BRANCH: RelocationKind(_WORD, Formula.BRANCH, bias=-4)}
_SHORT_BRANCH = RelocationKind(_BYTE, Formula.BRANCH, bias=-1)
_GOT_DISTANCE = RelocationKind(_WORD, Formula.RELATIVE, through_got=True)
_GOT_OFFSET = RelocationKind(_WORD, Formula.FROM_GOT, through_got=True)


class _X86Linking(Linking):
    """What the relocations of x86-64 and i386 share."""

    sequence_tail = 9  # the call of __tls_get_addr, and a nop after it
    counts_from_end = True
    short_branch: int
    address_operand: int  # the type for an address as a 32-bit operand

    def branch_field(self, isa: IsaName, code: bytes) -> BranchField:
        return BranchField(BRANCH, len(code) - 4) if len(code) > 4 else BranchField(self.short_branch, len(code) - 1)


class _Amd64Linking(_X86Linking):
    """The R_X86_64 relocation types, by number."""

    has_addends = True
    short_branch, address_operand = 15, 11
    kinds = _SHARED | {
        1: RelocationKind(_QUAD, Formula.ABSOLUTE),
        DISTANCE: RelocationKind(_WORD, Formula.RELATIVE),
        9: _GOT_DISTANCE,  # GOTPCREL
        10: RelocationKind(_WORD, Formula.ABSOLUTE),
        address_operand: RelocationKind(_WORD, Formula.ABSOLUTE),  # 32S
        short_branch: _SHORT_BRANCH,
        24: RelocationKind(_QUAD, Formula.RELATIVE, counts_from_label=True),  # PC64
        25: RelocationKind(_QUAD, Formula.FROM_GOT),  # GOTOFF64
        26: RelocationKind(_WORD, Formula.RELATIVE),  # GOTPC32
        27: RelocationKind(_QUAD, Formula.FROM_GOT, through_got=True),  # GOT64
        29: RelocationKind(_QUAD, Formula.RELATIVE, counts_from_label=True),  # GOTPC64
        31: RelocationKind(_QUAD, Formula.FROM_GOT),  # PLTOFF64
        41: _GOT_DISTANCE,  # GOTPCRELX
        42: _GOT_DISTANCE,  # REX_GOTPCRELX
    }
    thread_local = (21, 22, 23)  # DTPOFF32, GOTTPOFF, TPOFF32


class _I386Linking(_X86Linking):
    """The R_386 relocation types, by number."""

    has_addends = False
    short_branch, address_operand = 23, 1
    kinds = _SHARED | {
        address_operand: RelocationKind(_WORD, Formula.ABSOLUTE, cut_at=32),
        DISTANCE: RelocationKind(_WORD, Formula.RELATIVE, counts_from_label=True),
        3: _GOT_OFFSET,  # GOT32
        9: RelocationKind(_WORD, Formula.FROM_GOT),  # GOTOFF
        10: RelocationKind(_WORD, Formula.RELATIVE, counts_from_label=True),  # GOTPC
        short_branch: _SHORT_BRANCH,
        43: _GOT_OFFSET,  # GOT32X
    }
    thread_local = (15, 16, 17, 32)  # TLS_IE, TLS_GOTIE, TLS_LE, TLS_LDO_32


BITS_64, BITS_32 = _Amd64Linking(), _I386Linking()
