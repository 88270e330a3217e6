"""Writes the stubs of probes on x86-64 and i386."""

import abc
from typing import ClassVar

from markpatch.arch.calling_convention import CallingConvention, RecordPassing
from markpatch.arch.interface import SavedAt
from markpatch.arch.stubs import (
    FIRST_VECTOR,
    STACK_POINTER,
    Modifier,
    ProbeStubs,
    Referent,
    SavedRegister,
    SectionReader,
    StubTemplate,
)
from markpatch.arch.x86.encoder import BITS_32, BITS_64, X86Encoder
from markpatch.arch.x86.operands import HIGH_BYTES, REGISTERS

_VECTORS = tuple(f"xmm{number}" for number in range(16))
SAVED_IN_64_BITS = (
    *(f"r{n}" for n in range(15, 7, -1)),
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
_SAVED_ACCUMULATOR = SavedAt(0, 0)  # DWARF gives it the number 0


class _X86Stubs(ProbeStubs):
    """The x86 stub, which pushes the flags and the accumulator and calls the dispatcher."""

    encoder: X86Encoder
    switch_width = 5
    order: tuple[str, ...]  # the registers that the stub and markpatch_enter save, from the lowest address
    red_zone: int
    pushes: tuple[str, str]  # of the flags, and of the accumulator
    pops: tuple[str, str]

    def saved(self, register: str) -> SavedRegister | None:
        pointer_size = self.isa.pointer_size
        if register in _VECTORS[: 2 * pointer_size]:
            return SavedRegister(FIRST_VECTOR + 8 * int(register[3:]), 8)
        if register not in REGISTERS:
            return None
        whole, size = REGISTERS[register]
        if whole == "sp":
            return SavedRegister(STACK_POINTER, size)
        return SavedRegister(pointer_size * self.order.index(whole) + (register in HIGH_BYTES), size)

    @abc.abstractmethod
    def _load_descriptor(self, at: int, descriptor: int) -> bytes:
        """Return code that tells markpatch_enter, through the accumulator, where the struct site is.

        The call follows.
        """

    def write(self, stub: StubTemplate, has_switch: bool) -> None:
        """Write a stub. Each instruction has an unwind row, since a row gives the site as a distance from the pc."""
        pointer_size, below = self.isa.pointer_size, self.red_zone

        def emit(code: bytes | str, pushed: int) -> None:
            stub.pushed(pushed)
            stub.put(code)

        step_down, step_up = (f"lea rsp, [rsp {sign} {below:#x}]" for sign in "-+")
        emit("nop", 0)
        if below:
            emit(step_down, 0)
        emit(self.pushes[0], below)  # The switch changes the flags even when it is off.
        stub.switch, back = stub.size, stub.size + self.switch_width
        stub.call_path = back + 1 + (len(self.encoder.fixed(step_up)) if below else 0) + self.encoder.jump_size
        emit(self.encoder.jump(stub.switch, stub.call_path), below + pointer_size)
        emit(self.pops[0], below + pointer_size)
        if below:
            emit(step_up, below)
        stub.pushed(0)
        stub.jump_back()
        assert stub.size == stub.call_path
        self._call(stub)
        stub.pushed(below + pointer_size)
        stub.jump(back)

    def _call(self, stub: StubTemplate) -> None:
        """Append the call of markpatch_enter. The word for the flags must already be on the stack."""
        pushed = self.red_zone + 2 * self.isa.pointer_size
        stub.pushed(pushed - self.isa.pointer_size)
        stub.put(self.pushes[1])
        stub.pushed(pushed, _SAVED_ACCUMULATOR)
        stub.refer(self._load_descriptor, Referent.DESCRIPTOR)
        stub.pushed(pushed, _SAVED_ACCUMULATOR, call_size=self.encoder.jump_size)
        stub.refer(self.encoder.direct_call, Referent.ENTER)
        stub.pushed(pushed, _SAVED_ACCUMULATOR)
        stub.put(self.pops[1])

    def thread_offset(self, offset: int, size: int, align: int) -> int:
        return offset - (size + -size % align)


class _Amd64Stubs(_X86Stubs):
    """The x86-64 stub, which first steps over the red zone."""

    order = SAVED_IN_64_BITS
    can_record = True
    convention = CallingConvention(
        8,
        "rsp",
        "rax",
        "rdx",
        ("rdi", "rsi", "rdx", "rcx", "r8", "r9"),
        tuple(f"xmm{n}" for n in range(8)),
        first_on_stack=8,
        records=RecordPassing.BY_WORDS,
    )
    dwarf_registers: ClassVar = dict(
        enumerate([*["rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp"], *(f"r{n}" for n in range(8, 16))])
    ) | {17 + n: f"xmm{n}" for n in range(16)}
    dwarf_preserved = frozenset([3, 6, 7, 12, 13, 14, 15])
    red_zone = 128
    stack_pointer = 8 * len(order) + red_zone
    pushes, pops = ("pushfq", "push rax"), ("popfq", "pop rax")
    modifiers: ClassVar = {"": Modifier("file"), "tpoff": Modifier("thread"), "dtpoff": Modifier("block")}
    pc_register = "rip"
    thread_segment = "fs"
    relaxed_block_lookups = (bytes.fromhex("666666 64488b0425 00000000"),)  # a padded `mov %fs:0, %rax`

    def register_sizes(self) -> dict[str, int]:
        return {name: part.size for name, part in REGISTERS.items()} | dict.fromkeys(_VECTORS, 16)

    def _load_descriptor(self, at: int, descriptor: int) -> bytes:
        return BITS_64.address_into_accumulator(at, descriptor)

    def write(self, stub: StubTemplate, has_switch: bool) -> None:
        """Write a stub. One with no switch skips popf, which takes a quarter of a hit's time.

        markpatch_enter restores the flags itself.
        """
        if has_switch:
            super().write(stub, has_switch)
            return
        stub.pushed(0)
        stub.put("lea rsp, [rsp - 0x80]")
        stub.pushed(self.red_zone)
        stub.put("pushfq")
        self._call_and_leave(stub)

    def recording_template(self, load_bias: int | None) -> StubTemplate:
        """Return a template that only leaves a word for the flags. The recording stub saves them, if it must."""
        stub = StubTemplate(self.encoder, load_bias)
        stub.pushed(0)
        stub.put("lea rsp, [rsp - 0x88]")
        self._call_and_leave(stub)
        stub.end_frame()
        return stub

    def _call_and_leave(self, stub: StubTemplate) -> None:
        self._call(stub)
        stub.pushed(self.red_zone + 8)
        stub.put("lea rsp, [rsp + 0x88]")
        stub.pushed(0)
        stub.jump_back()


class _I386Stubs(_X86Stubs):
    """The i386 stub."""

    # gcc takes two neighbours of this order for a value of 8 bytes.
    order = ("rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "return", "the stub's rax", "flags")
    convention = CallingConvention(4, "esp", "eax", "edx", first_on_stack=4)
    dwarf_registers: ClassVar = dict(enumerate(["eax", "ecx", "edx", "ebx", "esp", "ebp", "esi", "edi"])) | {
        21 + n: f"xmm{n}" for n in range(8)
    }
    dwarf_preserved = frozenset(range(3, 8))
    red_zone = 0
    stack_pointer = 4 * len(order)
    pushes, pops = ("pushfd", "push eax"), ("popfd", "pop eax")
    modifiers: ClassVar = {
        "": Modifier("file"),
        "gotoff": Modifier("got"),
        "ntpoff": Modifier("thread"),
        "dtpoff": Modifier("block"),
    }
    thread_segment = "gs"
    # `mov %gs:0, %eax`, and the padding for a direct call and for one through the GOT.
    relaxed_block_lookups = (bytes.fromhex("65a1 00000000 908d742600"), bytes.fromhex("65a1 00000000 8db600000000"))

    def saved(self, register: str) -> SavedRegister | None:
        saved = super().saved(register)
        starts_pair = register in ("eax", "edx", "ecx", "ebx", "esi", "edi")
        return saved._replace(size=8) if saved and starts_pair else saved

    def register_sizes(self) -> dict[str, int]:
        wide_only = "sil", "dil", "bpl", "spl"
        names = (name for name in REGISTERS if not name.startswith("r") and name not in wide_only)
        return {name: REGISTERS[name].size for name in names} | dict.fromkeys(_VECTORS[:8], 16)

    def knows_pairs(self, section: SectionReader) -> bool:
        """Return False for a file from clang, which may pair any two registers. A note names only the first."""
        return b"clang" not in section(".comment")

    def _load_descriptor(self, at: int, descriptor: int) -> bytes:
        """Return code that loads the struct site's distance from the call's return address."""
        return BITS_32.with_number("mov eax, 0x10000000", descriptor - at - 10)


STUBS = [_Amd64Stubs(BITS_64), _I386Stubs(BITS_32)]
