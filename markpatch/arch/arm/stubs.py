"""Writes the stubs of probes on Arm and Thumb-2. A stub is in its site's mode, and the dispatcher in Arm mode."""

import re
from typing import ClassVar

from markpatch.arch.arm.encoder import ENCODERS, ArmEncoder
from markpatch.arch.arm.operands import CORE_NUMBERS
from markpatch.arch.calling_convention import CallingConvention, RecordPassing
from markpatch.arch.cfi import shown_return_address
from markpatch.arch.interface import SavedAt
from markpatch.arch.stubs import (
    FIRST_VECTOR,
    Modifier,
    ProbeStubs,
    Referent,
    SavedRegister,
    SectionReader,
    StubTemplate,
)
from markpatch.regexes import regex

_FRAME, _PUSHED = 76, 12  # the bytes that markpatch_enter pushes, and those that the stub pushes
_IP, _LR = 12, 14
_PUSHED_REGISTERS = (0, 1, _LR)
# In .ARM.attributes, Tag_CPU_arch comes first but for the conformance and the processor's names.
_CPU_ARCH = regex(rb"aeabi\0\x01.{4}(?:[\x43\x04\x05][^\0]*\0)*\x06(.)", re.DOTALL)
_ARMV7 = 10


class _ArmStubs(ProbeStubs):
    """The stub for either mode, which pushes r0, r1 and lr and calls the dispatcher with its struct site in r0."""

    encoder: ArmEncoder
    stack_pointer = _FRAME + _PUSHED
    modifiers: ClassVar[dict[str, Modifier]] = {}
    link_register = "lr"
    pops_argument_registers = True
    convention = CallingConvention(
        4,
        "sp",
        "r0",
        "r1",
        ("r0", "r1", "r2", "r3"),
        tuple(f"d{n}" for n in range(8)),
        aligns_pairs=True,
        records=RecordPassing.SPLIT,
        half_floats=tuple(f"s{n}" for n in range(16)),
    )
    dwarf_registers: ClassVar = {
        **{n: f"r{n}" for n in range(15)},
        **{64 + n: f"s{n}" for n in range(32)},
        **{256 + n: f"d{n}" for n in range(32)},
    }
    dwarf_preserved = frozenset([*range(4, 12), 13])

    def __init__(self, encoder: ArmEncoder) -> None:
        super().__init__(encoder)
        self.switch_width = len(self.isa.nop)

    def saved(self, register: str) -> SavedRegister | None:
        """Return where a register is saved. The core registers are saved in order, so a pair can be read as one."""
        if register in CORE_NUMBERS:
            number = CORE_NUMBERS[register]
            return SavedRegister(4 * number, 8 if number < _IP else 4)
        number = int(register[1:])
        if register[0] == "d":
            return SavedRegister(FIRST_VECTOR + 8 * number, 8)
        return SavedRegister(FIRST_VECTOR + 4 * number, 4 if number % 2 else 8)  # gcc names a double by its first half

    def register_sizes(self) -> dict[str, int]:
        vectors = {f"{kind}{n}": size for kind, size in (("d", 8), ("s", 4)) for n in range(32)}
        return dict.fromkeys(CORE_NUMBERS, 4) | vectors

    def write(self, stub: StubTemplate, has_switch: bool) -> None:
        encoder, isa = self.encoder, self.isa
        stub.pushed(0)
        stub.put("nop")
        stub.switch, stub.call_path = stub.size, stub.size + self.switch_width + encoder.jump_size
        stub.put(isa.branch(stub.switch, stub.call_path) or b"")
        stub.jump_back()
        stub.put("push {r0, r1, lr}")
        stub.pushed(_PUSHED, *(SavedAt(register, 4 * index) for index, register in enumerate(_PUSHED_REGISTERS)))
        stub.refer(lambda at, descriptor: encoder.address_into(0, at, descriptor), Referent.DESCRIPTOR)
        # r1 tells unwinders where to continue from the dispatcher. In a process the site may be a function's entry or
        # return, at which the function's own row does not hold, so there it is the stub's last jump.
        pop = encoder.fixed("pop {r0, r1, lr}")
        if has_switch:
            stub.refer(lambda at, site: encoder.address_into(1, at, shown_return_address(isa, site)), Referent.SITE)
        else:
            last_jump = stub.size + len(encoder.address_into(1, 0, 0)) + encoder.jump_size + len(pop)
            stub.put(encoder.address_into(1, stub.size, last_jump | isa.mode_bit))
        stub.refer(lambda at, enter: encoder.call(at, enter, "arm"), Referent.ENTER)
        stub.put(pop)
        stub.pushed(0)
        stub.jump_back()

    def thread_offset(self, offset: int, size: int, align: int) -> int:
        return offset + max(8, align)

    def file_refusal(self, section: SectionReader) -> str | None:
        match = _CPU_ARCH.search(section(".ARM.attributes"))
        if match and match[1][0] < _ARMV7:
            return "the file is built for processors before ARMv7, which could not run the added code"
        return None


STUBS = [_ArmStubs(encoder) for encoder in ENCODERS]
