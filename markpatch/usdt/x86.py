"""Probes on x86-64. The other half is c_src/usdt/x86-64.S."""

import struct

from markpatch.arch.assembly import assemble
from markpatch.arch.moving import MOVERS
from markpatch.arch.x86 import REGISTERS
from markpatch.rewrite import cfi
from markpatch.usdt.machine import STACK_POINTER, Entry, ProbeMachine, Saved, Stub

_RED_ZONE = 128
_ORDER = (
    "r15",
    "r14",
    "r13",
    "r12",
    "r11",
    "r10",
    "r9",
    "r8",
    "rdi",
    "rsi",
    "rdx",
    "rcx",
    "rbx",
    "rbp",
    "return",
    "rax",
    "flags",
)
_VECTORS = 128  # the low halves of xmm0 to xmm15 come first
_RBX, _RBP, _RSP, _RIP = 3, 6, 7, 16


class X86Probes(ProbeMachine):
    isa = "x86-64"
    triple = "x86_64-linux-gnu"
    compiler_flags = ("-fcf-protection=branch",)
    stack_pointer = _VECTORS + 8 * len(_ORDER) + _RED_ZONE
    gate_width = 5

    def saved(self, register: str) -> Saved | None:
        if register in (f"xmm{n}" for n in range(16)):
            return Saved(8 * int(register[3:]), 8)
        if register not in REGISTERS:
            return None
        whole, size = REGISTERS[register]
        if whole == "sp":
            return Saved(STACK_POINTER, size)
        return Saved(_VECTORS + 8 * _ORDER.index(whole) + (register in ("ah", "bh", "ch", "dh")), size)

    def stub(self, at: int, site: int, description: int, enter: int, resume: int) -> Stub:
        mover, code, rules = MOVERS[self.isa], b"", b""

        def emit(instruction: bytes, pushed: int) -> None:
            """`pushed` is how far the stack pointer is from the site's while the instruction runs."""
            nonlocal code, rules
            rules += (
                cfi.interrupting(_RSP, pushed)
                + cfi.computed(_RIP, site - at - len(code))
                + cfi.advance(len(instruction))
            )
            code += instruction

        def text(instruction: str, pushed: int) -> None:
            emit(assemble(self.isa, instruction), pushed)

        # The site changes the flags even when it is off, so they are saved before it.
        text("nop", 0)
        text(f"lea rsp, [rsp - {_RED_ZONE:#x}]", 0)
        text("pushfq", _RED_ZONE)
        gate = at + len(code)
        back, call_path = gate + 5, gate + 19
        emit(mover.jump(gate, call_path), _RED_ZONE + 8)
        text("popfq", _RED_ZONE + 8)
        text(f"lea rsp, [rsp + {_RED_ZONE:#x}]", _RED_ZONE)
        emit(mover.jump(at + len(code), resume), 0)
        assert at + len(code) == call_path
        text("push rax", _RED_ZONE + 8)
        emit(
            b"\x48\x8d\x05" + struct.pack("<i", description - at - len(code) - 7), _RED_ZONE + 16
        )  # lea rax, [rip + ...]
        # An unwinder takes the rules from inside a call, but the program counter from after it.
        call = mover.call(at + len(code), enter, self.isa)
        emit(call[:1], _RED_ZONE + 16)
        rules += cfi.computed(_RIP, site - at - len(code) - 4) + cfi.advance(4)
        code += call[1:]
        text("pop rax", _RED_ZONE + 16)
        emit(mover.jump(at + len(code), back), _RED_ZONE + 8)
        return Stub(code, gate, call_path, rules, None)

    def enter_frame(self, entry: Entry) -> bytes:
        return b"".join(
            [
                cfi.define_frame(_RSP, 8) + cfi.saved_at(_RIP, 1) + cfi.advance(1),
                cfi.define_frame(_RSP, 16) + cfi.saved_at(_RBP, 2) + cfi.advance(3),
                cfi.define_frame(_RBP, 16) + cfi.advance(entry.framed - 4),
                cfi.saved_at(_RBX, 3) + cfi.advance(entry.unframed - entry.framed),
                cfi.define_frame(_RSP, 8) + cfi.unchanged(_RBP) + cfi.unchanged(_RBX),
            ]
        )

    def thread_offset(self, offset: int, size: int, align: int) -> int:
        return offset - (size + -size % align)
