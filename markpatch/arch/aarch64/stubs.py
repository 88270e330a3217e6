"""Writes the stubs of probes on AArch64."""

import re
from collections.abc import Iterable
from typing import ClassVar

from markpatch.arch.aarch64.encoder import ENCODER
from markpatch.arch.calling_convention import CallingConvention
from markpatch.arch.neutral import Instruction
from markpatch.arch.stubs import (
    FIRST_VECTOR,
    NO_REGISTER,
    STACK_POINTER,
    Modifier,
    ProbeStubs,
    SavedRegister,
    Stub,
    StubAddresses,
    StubWriter,
)

_FRAME, _PUSHED = 272, 32  # the bytes that markpatch_enter pushes, and those that the stub pushes
_FP, _LR = 29, 30
_SCALABLE = re.compile(r"\b[zp]\d+\b")


class _AArch64Stubs(ProbeStubs):
    """The AArch64 stub, which pushes x0 and lr and calls the dispatcher with its struct site in x0."""

    stack_pointer = _FRAME + _PUSHED
    switch_width = 4
    convention = CallingConvention(8, "sp", "x0", tuple(f"x{n}" for n in range(8)), tuple(f"d{n}" for n in range(8)))
    modifiers: ClassVar = {
        "lo12": Modifier("file", 0xFFF),
        **dict.fromkeys(["tprel_lo12", "tprel_lo12_nc"], Modifier("thread", 0xFFF)),
        **dict.fromkeys(["dtprel_lo12", "dtprel_lo12_nc"], Modifier("block", 0xFFF)),
    }

    def saved(self, register: str) -> SavedRegister | None:
        if register in ("sp", "xzr", "wzr"):
            return SavedRegister(STACK_POINTER if register == "sp" else NO_REGISTER, 8)
        match = re.fullmatch(r"([xwvqdshb])(\d\d?)", {"fp": "x29", "lr": "x30"}.get(register, register))
        if match is None or (number := int(match[2])) > 31:
            return None
        size = {"w": 4, "s": 4, "h": 2, "b": 1}.get(match[1], 8)
        if match[1] not in "xw":
            return SavedRegister(FIRST_VECTOR + 8 * number, size)
        if number == 31:
            return None
        return SavedRegister({0: _FRAME, _FP: 0, _LR: _FRAME + 8}.get(number, 8 + 8 * number), size)

    def write(self, writer: StubWriter, places: StubAddresses) -> Stub:
        switch, call_path = writer.at + 4, writer.at + 12
        writer.pushed(0)
        writer.put("nop")
        writer.jump(call_path)
        writer.jump(places.resume)
        writer.put(f"stp x0, x30, [sp, #-{_PUSHED:#x}]!")
        writer.pushed(_PUSHED)
        writer.frame.saved(0, 0)
        # During the call, rules that hold at any load address can find the site only in memory.
        writer.put(ENCODER.address_into(0, writer.at, writer.frame.return_address(places.site)))
        writer.put("str x0, [sp, #0x10]")
        writer.start_frame()
        writer.pushed(_PUSHED, return_address_at=0x10)
        writer.frame.saved(0, 0)
        writer.frame.saved(_LR, 8)
        writer.put(ENCODER.address_into(0, writer.at, places.description))
        writer.put(ENCODER.call(writer.at, places.enter, self.isa.name))
        writer.put(f"ldp x0, x30, [sp], #{_PUSHED:#x}")
        writer.start_frame()
        writer.pushed(0)
        writer.jump(places.resume)
        return Stub(writer.code, switch, call_path, writer.frames)

    def thread_offset(self, offset: int, size: int, align: int) -> int:
        return offset + max(16, align)

    def function_refusal(self, function: Iterable[Instruction]) -> str | None:
        if any(_SCALABLE.search(instruction.operands) for instruction in function):
            return "its function uses SVE registers, which the added code does not save"
        return None


STUBS = [_AArch64Stubs(ENCODER)]
