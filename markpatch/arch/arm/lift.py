"""Lifts Arm and Thumb-2 instructions from capstone's text to the neutral form, `Instruction`.

Each instruction is decoded without its condition, so that mnemonics need no unpicking, and capstone never sees an IT
instruction, whose state it would carry into unrelated code.
"""

import re
from typing import Any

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
    barrier_traits,
    mix,
    number,
    shift,
    split_operands,
)
from markpatch.regexes import regex

CONDITIONS = ("eq", "ne", "hs", "lo", "mi", "pl", "vs", "vc", "hi", "ls", "ge", "lt", "gt", "le", "al", "nv")
_CORE = {f"r{n}": f"r{n}" for n in range(13)} | {
    "sb": "r9",
    "sl": "r10",
    "fp": "r11",
    "ip": "r12",
    "sp": SP,
    "lr": "lr",
}
_VECTOR = regex(r"([sdq])(\d+)")
_ARITHMETIC: dict[str, Any] = {
    "add": "add",
    "addw": "add",
    "sub": "sub",
    "subw": "sub",
    "orr": "or",
    "and": "and",
    "eor": "xor",
    "lsl": "shl",
}
_FLAG_SETTERS = {
    f"{name}s"
    for name in (*_ARITHMETIC, "lsr", "asr", "ror", "mov", "mvn", "bic", "rsb", "rsc", "adc", "sbc", "mul", "orn")
}
_TWO_RESULTS = {"umull", "smull", "umlal", "smlal", "umaal"}
_NO_RESULT = {"pld", "pldw", "pli", "mcr", "mcrr", "msr", "vmsr", "vcmp", "vcmpe", "yield", "hint", "clrex"}
_ACCESS = regex(r"(ldr|lda|str|stl)(ex)?(s?)([bhd]?)t?")
_MULTIPLE = regex(r"v?(ldm|stm)(ia|ib|da|db)?")
_SIZES = {"b": 1, "h": 2, "d": 4, "": 4}


def lift(decoder: Decoder, code: bytes, address: int) -> list[Instruction]:
    """Decode one instruction, or an IT instruction and its block. The list is empty if any is unknown."""
    if decoder.isa.name == "thumb":
        is_it = len(code) >= 2 and code[1] == 0xBF and code[0] & 15
        return _it_block(decoder, code, address) if is_it else _lift_one(decoder, code[:4], code[:4], address, None)
    if len(code) < 4:
        return []
    condition = code[3] >> 4
    if condition >= 14:
        return _lift_one(decoder, code[:4], code[:4], address, None)
    return _lift_one(decoder, code[:4], code[:3] + bytes([code[3] & 15 | 0xE0]), address, CONDITIONS[condition])


def _it_block(decoder: Decoder, code: bytes, address: int) -> list[Instruction]:
    """Decode an IT instruction and the up to four instructions that it makes conditional."""
    first, mask = divmod(code[0], 16)
    count = 5 - (mask & -mask).bit_length()
    conditions = [first] + [first & 14 | mask >> 3 - index & 1 for index in range(count - 1)]
    name = "it" + "".join("t" if condition == first else "e" for condition in conditions[1:])
    block = [Instruction("thumb", address, code[:2], name, CONDITIONS[first])]
    for condition in conditions:
        rest = code[block[-1].end - address :][:4]
        if len(rest) < 2 or (rest[1] == 0xBF and rest[0] & 15):
            return []
        if not (inner := _lift_one(decoder, rest, rest, block[-1].end, CONDITIONS[condition])):
            return []
        block += inner
    for instruction in block:
        instruction.block = address, block[-1].end
    return block


def _lift_one(
    decoder: Decoder, code: bytes, unconditional: bytes, address: int, condition: str | None
) -> list[Instruction]:
    """Decode one instruction, given its bytes both as they are and with the condition removed."""
    line = decoder.disassemble_one(unconditional, address)
    if line is None:
        return []
    name, dot, suffix = line.mnemonic.partition(".")
    if name[0] == "b" and name[1:] in CONDITIONS:
        name, condition = "b", name[1:]
    instruction = Instruction(decoder.isa.name, address, code[: line.size], name, line.operands)
    if condition and line.size == 2 and name in _FLAG_SETTERS:
        instruction.mnemonic = name = name[:-1]  # in an IT block the short forms leave the flags alone
    instruction.shown = f"{name}{condition or ''}{dot}{suffix} {line.operands}".rstrip()
    instruction.condition, instruction.condition_name = FLAGS if condition else None, condition
    _ArmLifter(instruction).run()
    return [instruction]


def _vector_names(text: str) -> list[str]:
    """Return the vector registers in an operand. They overlap, so each is named by the quadword that holds it."""
    return [f"q{int(n) // {'s': 4, 'd': 2, 'q': 1}[kind]}" for kind, n in _VECTOR.findall(text)]


class _ArmLifter:
    """Fills in the effects of one instruction from its mnemonic and operands."""

    def __init__(self, instruction: Instruction) -> None:
        self._instruction = instruction
        self._name = instruction.mnemonic
        self._operands = split_operands(instruction.operands)
        self._thumb = instruction.isa == "thumb"
        self._pc = instruction.address + (4 if self._thumb else 8)

    def run(self) -> None:
        """Fill in the instruction's effects."""
        if not (self._transfer() or self._system() or self._multiple() or self._memory()):
            self._data()

    def _read(self, text: str, modifier: str = "") -> Expr:
        """Return the value of a source operand, with any shift that follows it."""
        if text.startswith("-") and text[1:] in _CORE:
            return Op("sub", (0, self._read(text[1:], modifier)))
        constant = self._pc if text == "pc" else number(text)
        value = _CORE.get(text) or mix(*_vector_names(text)) if constant is None else constant
        if not modifier:
            return value
        kind, _, amount = modifier.partition(" ")
        bits = number(amount)
        return shift(value, bits) if kind == "lsl" and bits is not None else mix(value)

    def _write(self, text: str, value: Expr, *, loaded: bool = False) -> None:
        """Record a write to a destination operand. A write to pc is a jump or a return."""
        instruction = self._instruction
        if text == "pc":
            instruction.transfer, instruction.target = Transfer.RETURN if value == "lr" else Transfer.JUMP, value
            instruction.traits |= Trait.CHANGES_MODE if loaded or not self._thumb else Trait.NONE
        elif text in _CORE:
            instruction.sets += ((_CORE[text], value),)
        elif text.lower().startswith("apsr"):
            instruction.sets += ((FLAGS, value),)
        else:
            instruction.sets += tuple((name, mix(name, value)) for name in _vector_names(text))

    def _transfer(self) -> bool:
        """Fill in a branch, a return or a trap. Returns False for any other instruction."""
        instruction, name, operands = self._instruction, self._name, self._operands
        if name in ("udf", "bkpt", "trap"):
            instruction.transfer = Transfer.STOP
        elif name in ("b", "bl", "blx", "bx", "cbz", "cbnz"):
            instruction.target = self._read(operands[-1])
            instruction.transfer = (
                Transfer.CALL if "l" in name else Transfer.RETURN if instruction.target == "lr" else Transfer.JUMP
            )
            instruction.traits = Trait.CHANGES_MODE if "x" in name else Trait.NONE
            instruction.condition = self._read(operands[0]) if name[0] == "c" else instruction.condition
        elif name in ("tbb", "tbh"):
            base, *index = operands[0].strip("[]").split(", ")
            entry = Load(add(self._read(base), self._read(*index)), _SIZES[name[2]])
            instruction.transfer, instruction.target = Transfer.JUMP, add(self._pc, shift(entry, 1))
        else:
            return False
        return True

    def _system(self) -> bool:
        """Fill in a barrier, a system call or a hint. Returns False for any other instruction."""
        instruction, name = self._instruction, self._name
        if name in ("dmb", "dsb"):
            instruction.traits = barrier_traits(instruction.operands)
        elif name == "mcr" and re.fullmatch(r"p15, #0, \w+, c7, c10, #[45]", instruction.operands):  # ARMv6's barriers
            instruction.traits = Trait.FULL_BARRIER
        elif name == "svc":
            instruction.traits, instruction.sets = Trait.SYSTEM_CALL, (("r0", mix()),)
        elif name in ("isb", "nop", "clrex"):
            instruction.traits = {"isb": Trait.SYNCHRONISES, "nop": Trait.PADDING, "clrex": Trait.CLOSES_EXCLUSIVE}[
                name
            ]
        elif name == "mov" and instruction.operands in ("r8, r8", "r0, r0"):
            instruction.traits = Trait.PADDING
        else:
            return name in _NO_RESULT
        return True

    def _multiple(self) -> bool:
        """Fill in a push, a pop, or a load or store of a register list. Returns False for any other instruction."""
        instruction, name, operands = self._instruction, self._name, self._operands
        if name.removeprefix("v") in ("push", "pop"):
            name, operands = "stmdb" if name.endswith("push") else "ldm", ["sp!", *operands]
        match = _MULTIPLE.fullmatch(name)
        if match is None:
            return False
        base = self._read(operands[0].rstrip("!"))
        registers = operands[1].strip("{} ^").split(", ")
        size = 8 if registers[0][0] == "d" else 4
        total, mode = size * len(registers), match[2] or "ia"
        start = {"ia": 0, "ib": 4, "da": 4 - total, "db": -total}[mode]
        if operands[0].endswith("!"):
            self._write(operands[0][:-1], add(base, total if mode[0] == "i" else -total))
        for index, register in enumerate(registers):
            self._access(match[1] == "ldm", register, add(base, start + index * size), size, False)
        if instruction.transfer == Transfer.JUMP and base in (SP, "r11"):
            instruction.transfer = Transfer.RETURN
        return True

    def _access(self, loads: bool, register: str, address: Expr, size: int, signed: bool) -> None:
        if loads:
            self._write(register, Load(address, size, signed), loaded=True)
        else:
            self._instruction.stores += (Store(address, size, self._read(register)),)

    def _memory(self) -> bool:
        """Fill in a load or a store. Returns False for any other instruction."""
        instruction, operands = self._instruction, self._operands
        at = next((index for index, text in enumerate(operands) if text.startswith("[")), None)
        if at is None:
            return False
        base, *rest = operands[at].strip("[]!").split(", ")
        base = base.partition(":")[0]
        origin = self._pc & ~3 if base == "pc" else self._read(base)
        address = add(origin, self._read(*rest[:2])) if rest else origin
        if operands[at].endswith("!"):
            self._write(base, address if rest else mix(origin))
        elif at + 1 < len(operands):
            self._write(base, add(origin, self._read(*operands[at + 1 : at + 3])))
        registers = operands[:at]
        if match := _ACCESS.fullmatch(self._name):
            loads, size = match[1][0] == "l", _SIZES[match[4]]
            instruction.traits = {"lda": Trait.ACQUIRE, "stl": Trait.RELEASE}.get(match[1], Trait.NONE)
            if match[2]:
                instruction.traits |= Trait.OPENS_EXCLUSIVE if loads else Trait.CLOSES_EXCLUSIVE
                if not loads:
                    self._write(registers.pop(0), mix())
            for index, register in enumerate(registers):
                self._access(loads, register, add(address, index * size), size, bool(match[3]))
            if instruction.transfer == Transfer.JUMP and base == "sp" and at + 1 < len(operands):
                instruction.transfer = Transfer.RETURN
        elif registers:  # vldr, vst1 and the like
            kinds = [kind for kind, _ in _VECTOR.findall(registers[0])]
            size = 4 if "]" in registers[0] or kinds == ["s"] else 8 * max(len(kinds), 1)
            self._access("ld" in self._name, registers[0], address, size, False)
        return True

    def _data(self) -> None:
        """Fill in a data-processing instruction."""
        instruction, name, operands = self._instruction, self._name, self._operands
        if len(operands) < 2:
            return
        plain = name[:-1] if name in _FLAG_SETTERS else name
        if name in ("cmp", "cmn", "tst", "teq"):
            other = self._read(*operands[1:3])
            instruction.sets = ((FLAGS, mix(self._read(operands[0]), other)),)
            instruction.sets += ((BOUND, other),) if name == "cmp" and isinstance(other, int) else ()
            return
        value: Expr = mix(*map(self._read, operands if len(operands) == 2 else operands[1:]))
        if plain in ("mov", "movw") and len(operands) == 2:
            value = self._read(operands[1])
        elif plain == "mvn" and (constant := number(operands[1])) is not None:
            value = ~constant
        elif name == "movt":
            value = Op("or", (Op("and", (self._read(operands[0]), 0xFFFF)), shift(self._read(operands[1]), 16)))
        elif name == "adr":
            value = add(self._pc & ~3, self._read(operands[1]))
        elif plain in _ARITHMETIC:
            left, *right = operands if len(operands) == 2 else operands[1:]
            value = Op(_ARITHMETIC[plain], (self._read(left), self._operand(right)))
            if left == "pc" and number(right[0]) is not None:  # an adr
                value = Op(_ARITHMETIC[plain], (self._pc & ~3, self._operand(right)))
        self._write(operands[2] if name == "mrc" else operands[0], value)
        if plain in _TWO_RESULTS or (name == "vmov" and len(operands) > 2 and operands[0] in _CORE):
            self._write(operands[1], value)
        if name in _FLAG_SETTERS:
            instruction.sets += ((FLAGS, mix(value)),)

    def _operand(self, texts: list[str]) -> Expr:
        """Return the value of a second operand: a shifted register, a constant, or a byte and its rotation."""
        byte, rotation = number(texts[0]), number(texts[-1])
        if len(texts) == 2 and byte is not None and rotation is not None:
            return (byte >> rotation | byte << 32 - rotation) & 0xFFFFFFFF
        return self._read(*texts[:2])
