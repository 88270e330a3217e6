"""The thread-local relocations and the glue code with which a fix is linked for x86."""

import re
from collections.abc import Collection

from markpatch.arch.linking import BitField, Formula, RelocationKind
from markpatch.arch.static_linking import Glue, OperandField, StaticLinking, ThreadModel, ThreadRelocation, ThreadWord
from markpatch.arch.x86.linking import BRANCH, DISTANCE

_WORD, _QUAD = BitField.whole(4), BitField.whole(8)
_NUMBER, _LONG_NUMBER = RelocationKind(_WORD, Formula.ABSOLUTE), RelocationKind(_QUAD, Formula.ABSOLUTE)
_DISTANCE, _FROM_GOT = RelocationKind(_WORD, Formula.RELATIVE), RelocationKind(_WORD, Formula.FROM_GOT)
_ABSOLUTE_32, _GOT32, _GOT32X = 1, 3, 43


class _X86StaticLinking(StaticLinking):
    """What x86-64 and i386 share."""

    jump = Glue(bytes.fromhex("e9 00000000"), (OperandField(1, BRANCH, -4),))
    leave = Glue(b"\xc3")
    data_slack = 64 << 20
    landing_pad_flag = "-fcf-protection=full"

    def compiler_flags(self, has_protection: bool, mode_bit: int, header_flags: int) -> list[str]:
        return [self.landing_pad_flag] if has_protection else []


class _Amd64StaticLinking(_X86StaticLinking):
    """For x86-64."""

    more_kinds = {  # noqa: RUF012
        28: RelocationKind(_QUAD, Formula.RELATIVE, through_got=True),  # GOTPCREL64
        43: RelocationKind(_WORD, Formula.RELATIVE, through_got=True),  # CODE_4_GOTPCRELX
    }
    hints = (35,)  # TLSDESC_CALL
    thread_relocations = {  # noqa: RUF012
        17: ThreadRelocation(ThreadModel.IN_BLOCK, _LONG_NUMBER),
        18: ThreadRelocation(ThreadModel.LOCAL_EXEC, _LONG_NUMBER),
        19: ThreadRelocation(ThreadModel.GENERAL_DYNAMIC, _DISTANCE),
        20: ThreadRelocation(ThreadModel.LOCAL_DYNAMIC, _DISTANCE),
        21: ThreadRelocation(ThreadModel.IN_BLOCK, _NUMBER),
        22: ThreadRelocation(ThreadModel.INITIAL_EXEC, _DISTANCE),
        23: ThreadRelocation(ThreadModel.LOCAL_EXEC, _NUMBER),
        34: ThreadRelocation(ThreadModel.DESCRIPTOR, _DISTANCE),
    }
    thread_words = dict(zip(ThreadWord, (16, 17, 18, 36), strict=True))  # noqa: RUF012

    slot_jump = Glue(bytes.fromhex("ff25 00000000"), (OperandField(2, DISTANCE, -4),))  # jmp *slot(%rip)
    call_keeping_arguments = Glue(
        bytes.fromhex("57 56 52 e800000000 5a 5e 5f"),  # push %rdi, %rsi and %rdx; call; pop them
        (OperandField(4, BRANCH, -4),),
        {1: 8, 2: 16, 3: 24, 9: 16, 10: 8, 11: 0},
    )
    thread_address = Glue(bytes.fromhex("64488b042500000000 48034708 c3"))  # mov %fs:0, %rax; add 8(%rdi), %rax; ret
    thread_descriptor = Glue(bytes.fromhex("488b4008 c3"))  # mov 8(%rax), %rax; ret

    def may_need_pads(self, code: bytes, relocated: Collection[int]) -> bool:
        leas = re.finditer(rb"[\x48-\x4f]\x8d[\x05\x0d\x15\x1d\x25\x2d\x35\x3d]", code)  # of an operand from %rip
        return any(lea.end() not in relocated for lea in leas)


class _I386StaticLinking(_X86StaticLinking):
    """For i386."""

    hints = (40,)  # TLS_DESC_CALL
    thread_relocations = {  # noqa: RUF012
        15: ThreadRelocation(ThreadModel.INITIAL_EXEC, _NUMBER),
        16: ThreadRelocation(ThreadModel.INITIAL_EXEC, _FROM_GOT),
        17: ThreadRelocation(ThreadModel.LOCAL_EXEC, _NUMBER),
        18: ThreadRelocation(ThreadModel.GENERAL_DYNAMIC, _FROM_GOT),
        19: ThreadRelocation(ThreadModel.LOCAL_DYNAMIC, _FROM_GOT),
        32: ThreadRelocation(ThreadModel.IN_BLOCK, _NUMBER),
        39: ThreadRelocation(ThreadModel.DESCRIPTOR, _FROM_GOT),
    }
    thread_words = dict(zip(ThreadWord, (35, 36, 14, 41), strict=True))  # noqa: RUF012
    thread_address_function = "___tls_get_addr"

    # Any register may hold an argument, and a call through a pointer has no GOT in %ebx. So this replaces its own
    # return address: call 1f; 1: push %eax; mov 4(%esp), %eax; mov slot-1b(%eax), %eax; mov %eax, 4(%esp); pop; ret.
    # The int3 makes it a real call to the processor, whose prediction of later returns so stays right.
    slot_jump = Glue(
        bytes.fromhex("e801000000 cc 50 8b442404 8b8000000000 89442404 58 c3"),
        (OperandField(13, DISTANCE, 8),),
        {6: 4, 7: 8, 22: 4},
    )
    fixed_slot_jump = Glue(bytes.fromhex("ff25 00000000"), (OperandField(2, _ABSOLUTE_32),))  # jmp *slot
    call_keeping_arguments = Glue(
        bytes.fromhex("ff74240c ff74240c ff74240c e800000000 83c40c"),  # push 12(%esp) thrice; call; add $12, %esp
        (OperandField(13, BRANCH, -4),),
        {4: 4, 8: 8, 12: 12, 20: 0},
    )
    thread_address = Glue(bytes.fromhex("8b4004 65030500000000 c3"))  # mov 4(%eax), %eax; add %gs:0, %eax; ret
    thread_descriptor = Glue(bytes.fromhex("8b4004 c3"))  # mov 4(%eax), %eax; ret

    private_convention = "__attribute__((regparm(3))) if gcc compiled it, or fastcall if clang did"

    def is_absolute_got_operand(self, type: int, before: bytes) -> bool:
        """An operand with no base register is that, as from -fno-pic with -fno-plt. A `push` of the offset is not."""
        return type in (_GOT32, _GOT32X) and len(before) >= 2 and before[-1] & 0xC7 == 5 and before[-2] in b"\x8b\xff"


BITS_64, BITS_32 = _Amd64StaticLinking(), _I386StaticLinking()
