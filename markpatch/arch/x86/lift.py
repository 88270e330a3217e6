"""Lifts x86 instructions from capstone's text to the neutral form, `Instruction`."""

import functools
import re
from typing import Any

from markpatch.arch.capstone_library import Engine
from markpatch.arch.decoder import Decoder
from markpatch.arch.neutral import (
    BOUND,
    FLAGS,
    SP,
    Expr,
    Instruction,
    Load,
    Op,
    Store,
    Trait,
    Transfer,
    add,
    extend,
    mix,
    number,
    shift,
    split_operands,
)
from markpatch.arch.x86.operands import HIGH_BYTES, REGISTERS
from markpatch.regexes import regex

_SIZES = {
    "byte": 1,
    "word": 2,
    "dword": 4,
    "qword": 8,
    "tbyte": 10,
    "xword": 10,
    "xmmword": 16,
    "ymmword": 32,
    "zmmword": 64,
}
_MEMORY = regex(r"(?:(\w+) )?(?:ptr )?(?:(\w+):)?\[([^\]]*)\]")
_VECTOR = regex(r"[xyz]mm(\d+)")
_IDLE = regex(r"(e\w\w), (?:\1|(?:cs:)?\[\1(?: \+ eiz)?\])")  # how assemblers pad i386 code
_UD1 = re.compile(rb"([\x26\x2e\x36\x3e\x66\x67\x40-\x4f]{0,4}\x0f)[\xb9\xff]")
_ARITHMETIC: dict[str, Any] = {"add": "add", "sub": "sub", "or": "or", "and": "and", "xor": "xor"}
_STOPS = {"hlt", "ud0", "ud1", "ud2", "int3", "ljmp", "retf", "iretd", "iretq", "sysret"}
_READS_ONLY = (
    "prefetch",
    "clflush",
    "fld",
    "fild",
    "fadd",
    "fsub",
    "fmul",
    "fdiv",
    "fcom",
    "ldmxcsr",
    "mul",
    "div",
    "idiv",
)
_TRAITS = {
    "nop": Trait.PADDING,
    "endbr64": Trait.LANDING_PAD,
    "endbr32": Trait.LANDING_PAD,
    "mfence": Trait.FULL_BARRIER,
    "sfence": Trait.ORDERS_STORES,
    "lfence": Trait.ORDERS_LOADS,
}


def lift(decoder: Decoder, code: bytes, address: int) -> list[Instruction]:
    """Decode the instruction at the start of `code`, or both of a `call; pop`. The list is empty if it is unknown."""
    # capstone leaves out the operands of ud0 and ud1; imul has the same ones.
    trap = _UD1.match(code) if b"\x0f" in code[:5] else None
    line = decoder.disassemble_one(trap[1] + b"\xaf" + code[trap.end() :] if trap else code, address)
    if line is None:
        return []
    mnemonic = "ud1" if trap and line.mnemonic == "imul" else line.mnemonic
    if "ip" in line.operands or line.operands[:1].isdigit():  # it may count from the program counter, or be a branch
        instruction = _lifted(decoder, address, code[: line.size], mnemonic, line.operands)
    else:
        instruction = _lifted_once(decoder, 0, code[: line.size], mnemonic, line.operands).placed_at(address)
    if code.startswith(b"\xe8\0\0\0\0") and b"\x58" <= code[5:6] <= b"\x5f":
        # `call; pop` gets the program counter, whether or not the stack pointer is known.
        (pop,) = lift(decoder, code[5:], instruction.end)
        pop.sets, instruction.stores = (pop.sets[0], (pop.sets[1][0], instruction.end)), ()
        return [instruction, pop]
    return [instruction]


def _lifted(decoder: Decoder, address: int, code: bytes, mnemonic: str, operands: str) -> Instruction:
    instruction = Instruction(decoder.isa.name, address, code, mnemonic, operands)
    _X86Lifter(decoder, instruction).run()
    return instruction


_lifted_once = functools.lru_cache(maxsize=4096)(_lifted)  # compilers repeat themselves


@functools.cache
def _detailed_engine(decoder: Decoder) -> Engine:
    """Return a capstone engine that reports the registers that an instruction writes, which is slower."""
    return decoder.new_engine(has_details=True)


def _register(name: str) -> str | None:
    """Return the neutral name of a register, or None for any other operand."""
    if name in REGISTERS:
        return REGISTERS[name].whole
    vector = _VECTOR.match(name)
    return f"v{vector[1]}" if vector else None


class _X86Lifter:
    """Fills in the effects of one instruction from its mnemonic and operands."""

    def __init__(self, decoder: Decoder, instruction: Instruction) -> None:
        self._decoder = decoder
        self._instruction = instruction
        self._pointer_size = decoder.isa.pointer_size
        *self._prefixes, self._name = instruction.mnemonic.split()
        self._operands = split_operands(instruction.operands)

    def run(self) -> None:
        """Fill in the instruction's effects."""
        instruction, name = self._instruction, self._name
        if name in _TRAITS:
            instruction.traits = _TRAITS[name]
        elif name in ("lea", "mov") and _IDLE.fullmatch(instruction.operands) and self._pointer_size == 4:
            instruction.traits = Trait.PADDING
        elif not self._transfer() and not self._stack() and not self._data():
            self._unmodelled()
        if "lock" in self._prefixes or (name == "xchg" and instruction.stores):
            instruction.traits |= Trait.FULL_BARRIER
        if instruction.stores and name.removeprefix("v").startswith(("movnt", "maskmov", "movdir")):
            instruction.traits |= Trait.NON_TEMPORAL
        if name in ("syscall", "sysenter", "int"):
            instruction.traits |= Trait.SYSTEM_CALL
            instruction.sets = (("rax", mix()), ("rcx", mix()), ("r11", mix()))

    def _transfer(self) -> bool:
        """Fill in a branch, a return or a trap. Returns False for any other instruction."""
        instruction, name = self._instruction, self._name
        if name == "ret":
            instruction.transfer, instruction.sets = Transfer.RETURN, ((SP, add(SP, self._pointer_size)),)
        elif name in _STOPS:
            instruction.transfer, instruction.traits = Transfer.STOP, Trait.PADDING if name == "int3" else Trait.NONE
        elif (
            name == "call" and number(instruction.operands) == instruction.end
        ):  # the push of a `call; pop` for the program counter
            self._push(instruction.end)
        elif name == "call" or name.startswith(("j", "loop")) or name == "xbegin":
            instruction.transfer, instruction.target = Transfer.CALL if name == "call" else Transfer.JUMP, self._read(0)
            instruction.condition = None if name in ("call", "jmp") else FLAGS
            instruction.sets = (("rcx", mix("rcx")),) if name.startswith("loop") else ()
            instruction.traits = Trait.UNTRACKED if "notrack" in self._prefixes else Trait.NONE
        else:
            return False
        return True

    def _push(self, value: Expr) -> None:
        top = add(SP, -self._pointer_size)
        self._instruction.stores, self._instruction.sets = (Store(top, self._pointer_size, value),), ((SP, top),)

    def _stack(self) -> bool:
        """Fill in a push, a pop or a leave. Returns False for any other instruction."""
        instruction, name, pointer_size = self._instruction, self._name, self._pointer_size
        if name in ("push", "pushfq", "pushfd"):
            self._push(self._read(0) if self._operands else FLAGS)
        elif name in ("pop", "popfq", "popfd"):
            instruction.sets = ((SP, add(SP, pointer_size)),)
            if self._operands:
                self._write(0, Load(SP, pointer_size))
        elif name == "leave":
            instruction.sets = (("rbp", Load("rbp", pointer_size)), (SP, add("rbp", pointer_size)))
        else:
            return False
        return True

    def _data(self) -> bool:
        """Fill in a common two-operand move or arithmetic instruction. Returns False for any other instruction."""
        instruction, name = self._instruction, self._name
        if len(self._operands) != 2:
            return False
        if (
            name in ("mov", "movabs", "movnti")
            or (name in ("movq", "vmovq") and self._pointer_size == 8)
            or (name in ("movd", "vmovd") and self._pointer_size == 4)
        ):
            self._write(0, self._read(1))
        elif name in ("movzx", "movsx", "movsxd"):
            self._write(0, extend(self._read(1), 8 * self._size(1), name != "movzx"))
        elif name == "lea":
            self._write(0, self._address(1))
        elif name in _ARITHMETIC or (name == "shl" and number(self._operands[1]) is not None):
            result = Op(_ARITHMETIC.get(name, "shl"), (self._read(0), self._read(1)))
            self._write(0, result)
            instruction.sets += ((FLAGS, mix(result)),)
        elif name in ("cmp", "test"):
            bound = number(self._operands[1]) if name == "cmp" else None
            instruction.sets = (
                (FLAGS, mix(self._read(0), self._read(1))),
                *([] if bound is None else [(BOUND, bound)]),
            )
        elif name == "xchg":
            self._write(0, self._read(1))
            self._write(1, self._read(0))
        elif name.startswith("cmov"):
            self._write(0, self._read(1))
            instruction.condition = FLAGS
        else:
            return False
        return True

    def _unmodelled(self) -> None:
        """Fill in any other instruction: all that it writes depends, in some way, on its operands."""
        instruction = self._instruction
        if self._name == "cdqe":
            instruction.sets = (("rax", extend("rax", 32, True)),)
            return
        written = _detailed_engine(self._decoder).written_registers(instruction.code, instruction.address)
        if written is None:
            written = list(REGISTERS)
        replaces = self._name.removeprefix("v").startswith(("mov", "set", "cvt"))
        result = mix(*(self._read(index) for index in range(replaces, len(self._operands))))
        names = {FLAGS if name.endswith("flags") else _register(name) for name in written}
        instruction.sets = tuple((name, result) for name in names if name)
        if self._operands and not self._name.startswith(_READS_ONLY) and not self._name.endswith(("comiss", "comisd")):
            if "[" in self._operands[0] and not self._name.startswith(("cmps", "scas", "imul")) and self._name != "bt":
                self._write(0, result if self._name != "cmpxchg" else self._read(1))
            elif (first := _register(self._operands[0])) and first not in names and self._name != "bt":
                instruction.sets += ((first, result),)  # capstone's lists of written registers have holes

    def _size(self, index: int) -> int:
        text = self._operands[index]
        return REGISTERS[text].size if text in REGISTERS else _SIZES.get(text.partition(" ")[0], self._pointer_size)

    def _address(self, index: int) -> Expr:
        """Return the address in the memory operand with this index."""
        match = _MEMORY.match(self._operands[index])
        if match is None or match[2] in ("fs", "gs"):
            return mix()
        address: Expr = 0
        for term in match[3].replace(" - ", " + -").split(" + "):
            name, _, scale = term.partition("*")
            value = (
                self._instruction.end
                if name == "rip"
                else 0
                if name in ("riz", "eiz")
                else _register(name) or number(name)
            )
            address = add(address, shift(mix() if value is None else value, int(scale or 1).bit_length() - 1))
        return address

    def _read(self, index: int) -> Expr:
        """Return the value of the operand with this index."""
        text = self._operands[index]
        if "[" in text:
            return Load(self._address(index), self._size(index))
        if register := _register(text):
            return mix(register) if text in HIGH_BYTES else register
        value = number(text)
        return mix() if value is None else value

    def _write(self, index: int, value: Expr) -> None:
        """Record a write to the operand with this index."""
        instruction, text, size = self._instruction, self._operands[index], self._size(index)
        if "[" in text:
            instruction.stores += (Store(self._address(index), size, value),)
        elif register := _register(text):
            whole = value if size >= self._pointer_size else extend(value, 32) if size == 4 else mix(register, value)
            instruction.sets += ((register, whole),)
