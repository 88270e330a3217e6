"""Probes on AArch64. The other half is c_src/usdt/aarch64.S."""

import re

from markpatch.arch.aarch64.move import address_into
from markpatch.arch.assembly import assemble
from markpatch.arch.moving import MOVERS
from markpatch.rewrite import cfi
from markpatch.usdt.machine import NO_REGISTER, STACK_POINTER, Entry, ProbeMachine, Saved, Stub

_FRAME, _VECTORS, _PUSHED = 784, 272, 32
_FP, _LR, _SP = 29, 30, 31
_RESUME_COLUMN = 96  # libgcc's spare column. In a leaf function x30 is live, so it cannot hold the site's address.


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
            return Saved(_VECTORS + 16 * number, size)
        return Saved({0: _FRAME, _FP: 0, _LR: _FRAME + 8}.get(number, 8 + 8 * number), size) if number < 31 else None

    def stub(self, at: int, site: int, description: int, enter: int, resume: int) -> Stub:
        mover, call_path = MOVERS[self.isa], at + 12
        code = assemble(self.isa, "nop") + mover.jump(at + 4, call_path) + mover.jump(at + 8, resume)
        code += assemble(self.isa, f"stp x0, x30, [sp, #-{_PUSHED:#x}]!")
        code += address_into(0, at + len(code), site) + assemble(self.isa, "str x0, [sp, #0x10]")
        rules = cfi.define_frame(_SP, 0) + cfi.undefined(_RESUME_COLUMN) + cfi.advance(len(code))
        rules += cfi.define_frame(_SP, _PUSHED) + cfi.saved_at(_RESUME_COLUMN, 2) + cfi.saved_at(_LR, 3)
        framed = len(code)
        code += address_into(0, at + len(code), description)
        code += mover.call(at + len(code), enter, self.isa) + assemble(self.isa, f"ldp x0, x30, [sp], #{_PUSHED:#x}")
        rules += cfi.advance(len(code) - framed) + cfi.undefined(_RESUME_COLUMN)
        return Stub(code + mover.jump(at + len(code), resume), at + 4, call_path, rules, _RESUME_COLUMN)

    def enter_frame(self, entry: Entry) -> bytes:
        return b"".join(
            [
                cfi.define_frame(_SP, 0) + cfi.advance(4),
                cfi.define_frame(_SP, _FRAME) + cfi.advance(entry.framed - 4),
                cfi.define_frame(_FP, _FRAME) + cfi.saved_at(_FP, _FRAME // 8) + cfi.saved_at(_LR, _FRAME // 8 - 1),
                cfi.advance(entry.unframed - entry.framed),
                cfi.define_frame(_SP, _FRAME) + cfi.unchanged(_FP) + cfi.unchanged(_LR) + cfi.advance(4),
                cfi.define_frame(_SP, 0),
            ]
        )

    def thread_offset(self, offset: int, size: int, align: int) -> int:
        return offset + max(16, align)
