"""The thread-local relocations and the glue code with which a fix is linked for AArch64."""

import struct
from collections.abc import Collection

from markpatch.arch.aarch64.linking import ACCESS_LOW, ADD_LOW, ADRP, CALL, JUMP, LINKING, LITERAL
from markpatch.arch.linking import BitField, Bits, Formula, RelocationKind
from markpatch.arch.static_linking import Glue, OperandField, StaticLinking, ThreadModel, ThreadRelocation, ThreadWord

_PAGE, _LOW, _LOW_OF_WORD = (LINKING.kinds[type] for type in (ADRP, ADD_LOW, ACCESS_LOW[3]))
_ADD = BitField(4, (Bits(0, 12, 10),))
_MOVE_WIDE = BitField(4, (Bits(0, 16, 5),))
_RETURN, _ADR, _BR = 0xD65F03C0, 0x10000000, 0xD61F0000


def _code(*words: int) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


def _local_exec(kind: RelocationKind) -> ThreadRelocation:
    return ThreadRelocation(ThreadModel.LOCAL_EXEC, kind)


class _UnsignedAdd(BitField):
    """The operand of an `add`, which has no sign."""

    def read(self, code: bytes) -> int:
        return super().read(code) % (1 << 12)


class _AArch64StaticLinking(StaticLinking):
    """For AArch64. Glue may change x16, as a linker's veneers do, and `br x16` may land where a call would."""

    more_kinds = {  # noqa: RUF012
        314: RelocationKind(BitField.whole(4), Formula.RELATIVE),  # PLT32
        315: RelocationKind(BitField.whole(4), Formula.RELATIVE, through_got=True),  # GOTPCREL32
    }
    hints = (569,)  # TLSDESC_CALL
    thread_relocations = (
        {
            513: ThreadRelocation(ThreadModel.GENERAL_DYNAMIC, _PAGE),
            514: ThreadRelocation(ThreadModel.GENERAL_DYNAMIC, _LOW),
            541: ThreadRelocation(ThreadModel.INITIAL_EXEC, _PAGE),
            542: ThreadRelocation(ThreadModel.INITIAL_EXEC, _LOW_OF_WORD),
            543: ThreadRelocation(ThreadModel.INITIAL_EXEC, LINKING.kinds[LITERAL]),
            549: _local_exec(RelocationKind(_UnsignedAdd(4, _ADD.parts), Formula.ABSOLUTE, shift=12)),
            550: _local_exec(RelocationKind(_UnsignedAdd(4, _ADD.parts), Formula.ABSOLUTE)),
            551: _local_exec(_LOW),
            562: ThreadRelocation(ThreadModel.DESCRIPTOR, _PAGE),
            563: ThreadRelocation(ThreadModel.DESCRIPTOR, _LOW_OF_WORD),
            564: ThreadRelocation(ThreadModel.DESCRIPTOR, _LOW),
        }
        # TLSLE_MOVW_TPREL_G2, G1, G1_NC, G0 and G0_NC; then the unchecked TLSLE_LDST_TPREL_LO12 types
        | {
            544 + index: _local_exec(RelocationKind(_MOVE_WIDE, Formula.ABSOLUTE, shift=shift, cut_at=16))
            for index, shift in enumerate((32, 16, 16, 0, 0))
        }
        | {553 + 2 * scale: _local_exec(LINKING.kinds[type]) for scale, type in enumerate(ACCESS_LOW[:4])}
    )
    thread_words = dict(zip(ThreadWord, (1028, 1029, 1030, 1031), strict=True))  # noqa: RUF012

    # adrp x16; ldr x16, [x16]; br x16
    slot_jump = Glue(_code(0x90000010, 0xF9400210, 0xD61F0200), (OperandField(0, ADRP), OperandField(4, ACCESS_LOW[3])))
    jump = Glue(_code(0x14000000), (OperandField(0, JUMP),))
    # adrp x16; add x16, x16; br x16
    far_jump = Glue(_code(0x90000010, 0x91000210, 0xD61F0200), (OperandField(0, ADRP), OperandField(4, ADD_LOW)))
    call_keeping_arguments = Glue(
        # stp x2, x30, [sp, #-16]!; stp x0, x1, [sp, #-16]!; bl; and the two ldp
        _code(0xA9BF7BE2, 0xA9BF07E0, 0x94000000, 0xA8C107E0, 0xA8C17BE2),
        (OperandField(8, CALL),),
        {4: 16, 8: 32, 16: 16, 20: 0},
        link_register_at=8,
    )
    leave = Glue(_code(_RETURN))
    # ldr x0, [x0, #8]; mrs x1, tpidr_el0; add x0, x0, x1; ret
    thread_address = Glue(_code(0xF9400400, 0xD53BD041, 0x8B010000, _RETURN))
    thread_descriptor = Glue(_code(0xF9400400, _RETURN))

    data_slack = 16 << 20
    landing_pad_flag = "-mbranch-protection=standard"

    def compiler_flags(self, has_protection: bool, mode_bit: int, header_flags: int) -> list[str]:
        """Outline atomics would call libgcc.a, and need its constructor."""
        return ["-mno-outline-atomics", *[self.landing_pad_flag] * has_protection]

    def may_need_pads(self, code: bytes, relocated: Collection[int]) -> bool:
        """Look for an `adr`, and for a `br` through any register but x16 and x17."""
        words = (word for (word,) in struct.iter_unpack("<I", code[: len(code) & -4]))
        return any(word & 0x9F000000 == _ADR or (word & ~0x3E0 == _BR and word >> 6 & 15 != 8) for word in words)


STATIC_LINKING = _AArch64StaticLinking()
