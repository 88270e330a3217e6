"""Writes the stubs of probes on AArch64."""

import re
from collections.abc import Iterable
from typing import ClassVar

from markpatch.arch.aarch64.encoder import ENCODER
from markpatch.arch.calling_convention import CallingConvention, RecordPassing
from markpatch.arch.cfi import shown_return_address
from markpatch.arch.interface import SavedAt
from markpatch.arch.neutral import Instruction
from markpatch.arch.stubs import (
    FIRST_VECTOR,
    NO_REGISTER,
    STACK_POINTER,
    Modifier,
    ProbeStubs,
    Referent,
    SavedRegister,
    StubTemplate,
)
from markpatch.regexes import regex

_FRAME, _PUSHED = 272, 32  # the bytes that markpatch_enter pushes, and those that the stub pushes
_LR = 30
SAVED_AT = (_FRAME, *range(16, 240, 8), 0, _FRAME + 8)  # where the dispatcher finds each of x0 to x30
_SCALABLE = regex(r"\b[zp]\d+\b")


class _AArch64Stubs(ProbeStubs):
    """The AArch64 stub, which pushes x0 and lr and calls the dispatcher with its struct site in x0."""

    stack_pointer = _FRAME + _PUSHED
    switch_width = 4
    can_record = True
    convention = CallingConvention(
        8,
        "sp",
        "x0",
        "x1",
        tuple(f"x{n}" for n in range(8)),
        tuple(f"d{n}" for n in range(8)),
        records=RecordPassing.SMALL_OR_BY_REFERENCE,
        result_address="x8",
    )
    dwarf_registers: ClassVar = {n: f"x{n}" for n in range(31)} | {31: "sp"} | {64 + n: f"d{n}" for n in range(32)}
    dwarf_preserved = frozenset([*range(19, 30), 31])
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
        return SavedRegister(SAVED_AT[number], size)

    def register_sizes(self) -> dict[str, int]:
        general = {f"{kind}{n}": size for kind, size in (("x", 8), ("w", 4)) for n in range(31)}
        vectors = {f"{kind}{n}": size for kind, size in (("v", 16), ("d", 8), ("s", 4)) for n in range(32)}
        return general | dict.fromkeys(["sp", "fp", "lr"], 8) | vectors

    def write(self, stub: StubTemplate, has_switch: bool) -> None:
        stub.switch, stub.call_path = 4, 12
        stub.pushed(0)
        stub.put("nop")
        stub.jump(stub.call_path)
        stub.jump_back()
        stub.put(f"stp x0, x30, [sp, #-{_PUSHED:#x}]!")
        stub.pushed(_PUSHED, SavedAt(0, 0))
        # During the call, rules that hold at any load address can find the site only in memory.
        stub.refer(lambda at, site: ENCODER.address_into(0, at, shown_return_address(self.isa, site)), Referent.SITE)
        stub.put("str x0, [sp, #0x10]")
        stub.end_frame()
        stub.pushed(_PUSHED, SavedAt(0, 0), SavedAt(_LR, 8), return_address_at=0x10)
        stub.refer(lambda at, descriptor: ENCODER.address_into(0, at, descriptor), Referent.DESCRIPTOR)
        stub.refer(lambda at, enter: ENCODER.call(at, enter, self.isa.name), Referent.ENTER)
        stub.put(f"ldp x0, x30, [sp], #{_PUSHED:#x}")
        stub.end_frame()
        stub.pushed(0)
        stub.jump_back()

    def thread_offset(self, offset: int, size: int, align: int) -> int:
        return offset + max(16, align)

    def function_refusal(self, function: Iterable[Instruction]) -> str | None:
        if any(_SCALABLE.search(instruction.operands) for instruction in function):
            return "its function uses SVE registers, which the added code does not save"
        return None


STUBS = [_AArch64Stubs(ENCODER)]
