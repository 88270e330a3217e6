"""Writes the stubs of probes on Arm and Thumb-2. A stub is in its site's mode, and the dispatcher in Arm mode."""

import re
from typing import ClassVar

from markpatch.arch.arm.encoder import ENCODERS, ArmEncoder
from markpatch.arch.arm.operands import CORE_NUMBERS
from markpatch.arch.calling_convention import CallingConvention
from markpatch.arch.stubs import (
    FIRST_VECTOR,
    Modifier,
    ProbeStubs,
    SavedRegister,
    SectionReader,
    Stub,
    StubAddresses,
    StubWriter,
)

_FRAME, _PUSHED = 76, 12  # the bytes that markpatch_enter pushes, and those that the stub pushes
_IP, _LR = 12, 14
_PUSHED_REGISTERS = (0, 1, _LR)
# In .ARM.attributes, Tag_CPU_arch comes first but for the conformance and the processor's names.
_CPU_ARCH = re.compile(rb"aeabi\0\x01.{4}(?:[\x43\x04\x05][^\0]*\0)*\x06(.)", re.DOTALL)
_ARMV7 = 10


class _ArmStubs(ProbeStubs):
    """The stub for either mode, which pushes r0, r1 and lr and calls the dispatcher with its struct site in r0."""

    encoder: ArmEncoder
    stack_pointer = _FRAME + _PUSHED
    modifiers: ClassVar[dict[str, Modifier]] = {}
    link_register = "lr"
    convention = CallingConvention(
        4, "sp", "r0", ("r0", "r1", "r2", "r3"), tuple(f"d{n}" for n in range(8)), aligns_pairs=True
    )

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

    def write(self, writer: StubWriter, places: StubAddresses) -> Stub:
        frame, encoder = writer.frame, self.encoder
        writer.pushed(0)
        writer.put("nop")
        switch, call_path = writer.at, writer.at + self.switch_width + encoder.jump_size
        writer.put(self.isa.branch(switch, call_path) or b"")
        writer.jump(places.resume)
        writer.put("push {r0, r1, lr}")
        writer.pushed(_PUSHED)
        for index, register in enumerate(_PUSHED_REGISTERS):
            frame.saved(register, 4 * index)
        writer.put(encoder.address_into(0, writer.at, places.description))
        # r1 tells unwinders where to continue from the dispatcher. In a process the site may be a function's entry or
        # return, at which the function's own row does not hold, so there it is the stub's last jump.
        pop = encoder.fixed("pop {r0, r1, lr}")
        last_jump = writer.at + len(encoder.address_into(1, writer.at, writer.at)) + encoder.jump_size + len(pop)
        onward = frame.return_address(places.site) if places.needs_switch else last_jump | self.isa.mode_bit
        writer.put(encoder.address_into(1, writer.at, onward))
        writer.put(encoder.call(writer.at, places.enter, "arm"))
        writer.put(pop)
        writer.pushed(0)
        for register in _PUSHED_REGISTERS:
            frame.restored(register)
        writer.jump(places.resume)
        return Stub(writer.code, switch, call_path, writer.frames)

    def thread_offset(self, offset: int, size: int, align: int) -> int:
        return offset + max(8, align)

    def file_refusal(self, section: SectionReader) -> str | None:
        match = _CPU_ARCH.search(section(".ARM.attributes"))
        if match and match[1][0] < _ARMV7:
            return "the file is built for processors before ARMv7, which could not run the added code"
        return None


STUBS = [_ArmStubs(encoder) for encoder in ENCODERS]
