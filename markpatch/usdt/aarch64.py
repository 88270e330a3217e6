"""Probes on AArch64. The other half is c_src/usdt/aarch64.S."""

import re

from markpatch.arch.aarch64.move import address_into
from markpatch.arch.assembly import assemble
from markpatch.arch.moving import MOVERS
from markpatch.rewrite.cfi import Interruption
from markpatch.usdt.machine import FIRST_VECTOR, NO_REGISTER, STACK_POINTER, ProbeMachine, Saved, Stub

_FRAME, _PUSHED = 272, 32
_FP, _LR = 29, 30


class AArch64Probes(ProbeMachine):
    isa = "aarch64"
    triple = "aarch64-linux-gnu"
    compiler_flags = ("-mbranch-protection=bti", "-mno-outline-atomics")
    stack_pointer = _FRAME + _PUSHED
    gate_width = 4

    def saved(self, register: str) -> Saved | None:
        if register in ("sp", "xzr", "wzr"):
            return Saved(STACK_POINTER if register == "sp" else NO_REGISTER, 8)
        match = re.fullmatch(r"([xwvqdshb])(\d\d?)", {"fp": "x29", "lr": "x30"}.get(register, register))
        if match is None or (number := int(match[2])) > 31:
            return None
        size = {"w": 4, "s": 4, "h": 2, "b": 1}.get(match[1], 8)
        if match[1] not in "xw":
            return Saved(FIRST_VECTOR + number, size)
        return Saved({0: _FRAME, _FP: 0, _LR: _FRAME + 8}.get(number, 8 + 8 * number), size) if number < 31 else None

    def stub(self, at: int, site: int, description: int, enter: int, resume: int, is_pic: bool) -> Stub:
        mover, frame, call_path = MOVERS[self.isa], Interruption(self.isa, at, is_pic), at + 12
        frame.row(at, site, 0)
        code = assemble(self.isa, "nop") + mover.jump(at + 4, call_path) + mover.jump(at + 8, resume)
        code += assemble(self.isa, f"stp x0, x30, [sp, #-{_PUSHED:#x}]!")
        frame.row(at + len(code), site, _PUSHED)
        frame.saved(0, 0)
        frame.saved(_LR, 8)
        # The program's own unwinder can find the site only in memory: in a leaf function x30 is live.
        code += address_into(0, at + len(code), frame.return_address(site)) + assemble(self.isa, "str x0, [sp, #0x10]")
        frame.row(at + len(code), site, _PUSHED)
        frame.return_address_at(0x10)
        code += address_into(0, at + len(code), description)
        code += mover.call(at + len(code), enter, self.isa) + assemble(self.isa, f"ldp x0, x30, [sp], #{_PUSHED:#x}")
        frame.row(at + len(code), site, 0)
        frame.restored(0)
        frame.restored(_LR)
        return Stub(code + mover.jump(at + len(code), resume), at + 4, call_path, frame)

    def thread_offset(self, offset: int, size: int, align: int) -> int:
        return offset + max(16, align)
