"""The thread-local relocations and the glue code with which a fix is linked for 32-bit Arm."""

import struct

from markpatch.arch.arm.linking import CALL, JUMP, THUMB_BRANCHES, THUMB_CALL
from markpatch.arch.linking import BitField, Formula, RelocationKind
from markpatch.arch.static_linking import Glue, OperandField, StaticLinking, ThreadModel, ThreadRelocation, ThreadWord

_NUMBER = RelocationKind(BitField.whole(4), Formula.ABSOLUTE)
_DISTANCE = RelocationKind(BitField.whole(4), Formula.RELATIVE)
_REL32 = 3
_SOFT_FLOAT = 0x200  # EF_ARM_ABI_FLOAT_SOFT
_ADDRESS_INTO_IP = 0xE59FC004, 0xE08FC00C  # ldr ip, [pc, #4]; add ip, pc, ip
_RETURN = 0xE12FFF1E  # bx lr


def _code(*words: int) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


class _ArmStaticLinking(StaticLinking):
    """For Arm and Thumb-2. Glue is Arm code, and may change ip, as a linker's veneers do."""

    hints = (40,)  # V4BX
    thread_relocations = {  # noqa: RUF012
        104: ThreadRelocation(ThreadModel.GENERAL_DYNAMIC, _DISTANCE),
        105: ThreadRelocation(ThreadModel.LOCAL_DYNAMIC, _DISTANCE),
        106: ThreadRelocation(ThreadModel.IN_BLOCK, _NUMBER),
        107: ThreadRelocation(ThreadModel.INITIAL_EXEC, _DISTANCE),
        108: ThreadRelocation(ThreadModel.LOCAL_EXEC, _NUMBER),
    }
    thread_words = dict(zip(ThreadWord, (17, 18, 19, 13), strict=True))  # noqa: RUF012

    slot_jump = Glue(_code(*_ADDRESS_INTO_IP, 0xE59CF000, 0), (OperandField(12, _REL32),))  # ldr pc, [ip]
    jump = Glue(_code(0xEA000000), (OperandField(0, JUMP, -8),))
    far_jump = Glue(_code(*_ADDRESS_INTO_IP, 0xE12FFF1C, 0), (OperandField(12, _REL32),))  # bx ip
    mode_switch = bytes.fromhex("7847 c046")  # bx pc; nop
    call_keeping_arguments = Glue(
        _code(0xE92D4007, 0xEB000000, 0xE8BD4007),  # push {r0-r2, lr}; bl; pop {r0-r2, lr}
        (OperandField(4, CALL, -8),),
        {4: 16, 12: 0},
        link_register_at=4,
    )
    leave = Glue(_code(_RETURN))
    # ldr r0, [r0, #4]; mrc p15, 0, r1, c13, c0, 3; add r0, r0, r1; bx lr
    thread_address = Glue(_code(0xE5900004, 0xEE1D1F70, 0xE0800001, _RETURN))

    data_slack = 2 << 20

    def compiler_flags(self, has_protection: bool, mode_bit: int, header_flags: int) -> list[str]:
        return ["-mthumb" if mode_bit else "-marm", *["-mfloat-abi=soft"] * bool(header_flags & _SOFT_FLOAT)]

    def branch_mode_bit(self, type: int) -> int:
        return int(type in THUMB_BRANCHES)

    def can_change_mode(self, type: int) -> bool:
        return type in (CALL, THUMB_CALL)


STATIC_LINKING = _ArmStaticLinking()
