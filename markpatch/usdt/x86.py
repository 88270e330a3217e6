"""Probes on x86-64. The other half is c_src/usdt/x86-64.S."""

import struct

from markpatch.arch.assembly import assemble
from markpatch.arch.moving import MOVERS
from markpatch.arch.x86 import REGISTERS
from markpatch.rewrite.cfi import Interruption
from markpatch.usdt.machine import FIRST_VECTOR, STACK_POINTER, ProbeMachine, Saved, Stub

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
_RAX = 0  # as DWARF numbers it


class X86Probes(ProbeMachine):
    isa = "x86-64"
    triple = "x86_64-linux-gnu"
    compiler_flags = ("-fcf-protection=branch",)
    stack_pointer = 8 * len(_ORDER) + _RED_ZONE
    gate_width = 5

    def saved(self, register: str) -> Saved | None:
        if register in (f"xmm{n}" for n in range(16)):
            return Saved(FIRST_VECTOR + int(register[3:]), 8)
        if register not in REGISTERS:
            return None
        whole, size = REGISTERS[register]
        if whole == "sp":
            return Saved(STACK_POINTER, size)
        return Saved(8 * _ORDER.index(whole) + (register in ("ah", "bh", "ch", "dh")), size)

    def stub(self, at: int, site: int, description: int, enter: int, resume: int, is_pic: bool) -> Stub:
        mover, code, frame = MOVERS[self.isa], b"", Interruption(self.isa, at, is_pic)

        def emit(instruction: bytes, pushed: int) -> None:
            """`pushed` is how far the stack pointer is from the site's while the instruction runs."""
            nonlocal code
            frame.row(at + len(code), site, pushed)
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
        lea_rax = b"\x48\x8d\x05" + struct.pack("<i", description - at - len(code) - 7)
        emit(lea_rax, _RED_ZONE + 16)
        frame.saved(_RAX, 0)
        call = at + len(code)
        emit(mover.call(call, enter, self.isa), _RED_ZONE + 16)
        frame.inside_call(call, at + len(code), site)
        text("pop rax", _RED_ZONE + 16)
        emit(mover.jump(at + len(code), back), _RED_ZONE + 8)
        frame.restored(_RAX)
        return Stub(code, gate, call_path, frame)

    def thread_offset(self, offset: int, size: int, align: int) -> int:
        return offset - (size + -size % align)
