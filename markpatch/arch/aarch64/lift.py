"""Lifts AArch64 instructions from capstone's text to the neutral form, `Instruction`."""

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
    extend,
    mix,
    number,
    shift,
    split_operands,
)
from markpatch.regexes import regex

_REGISTER = regex(r"\b([xwbhsdqvz])(\d+)\b")
_SIZES = {"x": 8, "w": 4, "b": 1, "h": 2, "s": 4, "d": 8, "q": 16}
_EXTENSIONS = {"b": 8, "h": 16, "w": 32, "x": 64}
_ARITHMETIC: dict[str, Any] = {"add": "add", "sub": "sub", "orr": "or", "and": "and", "eor": "xor", "lsl": "shl"}
_COMPARISONS = {"cmp", "cmn", "tst", "ccmp", "ccmn", "fcmp", "fcmpe", "fccmp", "fccmpe"}
_FLAG_SETTERS = {"adds", "subs", "ands", "bics", "adcs", "sbcs", "negs"}
_NO_RESULT = ("prfm", "prfum", "msr", "dc", "ic", "sys", "hint", "yield", "pac", "aut", "xpac", "clrex")
_ATOMIC = regex(r"(swp|casp?|(?:ld|st)(?:add|clr|eor|set|[su]max|[su]min))(a?)(l?)[bh]?")
_ACCESS = regex(r"(ld|st)(a|ap|l|la|ll)?(x|u|t|n)?(r|p)(s?)([bhw]?)")


def lift(decoder: Decoder, code: bytes, address: int) -> list[Instruction]:
    """Decode the instruction at the start of `code`. The list is empty if it is unknown."""
    line = decoder.disassemble_one(code[:4], address)
    if line is None:
        return []
    instruction = Instruction(decoder.isa.name, address, code[:4], line.mnemonic, line.operands)
    operands = split_operands(line.operands)
    if not _transfer(instruction, operands) and not _system(instruction) and not _memory(instruction, operands):
        _data(instruction, operands)
    return [instruction]


def _name(text: str) -> str | None:
    """Return the neutral name of a register operand, or None for any other operand."""
    if text in ("sp", "wsp"):
        return SP
    match = _REGISTER.match(text.lstrip("{ "))
    return None if match is None else ("x" if match[1] in "xw" else "v") + match[2]


def _read(text: str, modifier: str = "") -> Expr:
    """Return the value of a source operand, with any shift or extension that follows it."""
    constant = 0 if text in ("xzr", "wzr") else number(text)
    value = constant if constant is not None else (_name(text) or mix())
    if "[" in text:  # one lane
        return mix(value)
    kind, _, amount = modifier.partition(" ")
    if kind[1:3] == "xt":
        value = extend(value, _EXTENSIONS[kind[3]], kind[0] == "s") if kind[3] != "x" else value
    elif kind and kind != "lsl":
        return mix(value)
    return shift(value, number(amount) or 0)


def _assign(text: str, value: Expr) -> tuple[tuple[str, Expr], ...]:
    """Return the (register, value) pairs for a write to a destination operand."""
    name = _name(text)
    if name is None:
        return ()
    if "[" in text:  # Only one lane changes.
        return ((name, mix(name, value)),)
    return ((name, extend(value, 32) if text[0] == "w" else value),)


def _transfer(instruction: Instruction, operands: list[str]) -> bool:
    """Fill in a branch, a return or a trap. Returns False for any other instruction."""
    name = instruction.mnemonic
    if name.startswith("ret"):
        instruction.transfer = Transfer.RETURN
    elif name in ("brk", "udf", "hlt"):
        instruction.transfer, instruction.traits = Transfer.STOP, Trait.NONE if any(instruction.code) else Trait.PADDING
    elif name in ("b", "bl", "cbz", "cbnz", "tbz", "tbnz") or name.startswith(("b.", "bc.")):
        instruction.transfer, instruction.target = (
            Transfer.CALL if name == "bl" else Transfer.JUMP,
            number(operands[-1]),
        )
        instruction.condition = FLAGS if "." in name else _read(operands[0]) if len(operands) > 1 else None
        instruction.condition_name = name.partition(".")[2] or None
    elif name in ("br", "blr") or name.startswith(("bra", "blra")):
        instruction.transfer, instruction.target = (
            Transfer.CALL if name.startswith("bl") else Transfer.JUMP,
            _read(operands[0]),
        )
        instruction.traits = Trait.TAKES_CALL_PAD if operands[0] in ("x16", "x17") else Trait.NONE
    else:
        return False
    return True


def _system(instruction: Instruction) -> bool:
    """Fill in a barrier, a system call or a hint. Returns False for any other instruction."""
    name = instruction.mnemonic
    if name in ("dmb", "dsb"):
        instruction.traits = barrier_traits(instruction.operands)
    elif name == "svc":
        instruction.traits, instruction.sets = Trait.SYSTEM_CALL, (("x0", mix()),)
    elif name in ("isb", "nop", "bti", "paciasp", "pacibsp"):
        instruction.traits = {"isb": Trait.SYNCHRONISES, "nop": Trait.PADDING}.get(name, Trait.LANDING_PAD)
    else:
        instruction.traits = Trait.CLOSES_EXCLUSIVE if name == "clrex" else Trait.NONE
        return name.startswith(_NO_RESULT)
    return True


def _address(operands: list[str], at: int) -> tuple[Expr, tuple[tuple[str, Expr], ...]]:
    """Return the address in operand number `at`, and any write-back to its base register."""
    base, *rest = operands[at].strip("[]!").split(", ")
    address = add(_read(base), _read(*rest[:2])) if rest else _read(base)
    if operands[at].endswith("!"):
        return address, _assign(base, address)
    return address, _assign(base, add(address, _read(operands[at + 1]))) if at + 1 < len(operands) else ()


def _memory(instruction: Instruction, operands: list[str]) -> bool:
    """Fill in an instruction that accesses memory. Returns False for any other instruction."""
    name = instruction.mnemonic
    at = next((index for index, text in enumerate(operands) if text.startswith("[")), None)
    if at is None:
        if name not in ("ldr", "ldrsw") or (literal := number(operands[-1])) is None:
            return False
        instruction.sets = _assign(
            operands[0], Load(literal, 4 if name == "ldrsw" else _SIZES[operands[0][0]], name == "ldrsw")
        )
        return True
    address, instruction.sets = _address(operands, at)
    registers = operands[:at]
    if atomic := _ATOMIC.fullmatch(name):
        _atomic(instruction, atomic, registers, address)
    elif (access := _ACCESS.fullmatch(name)) and registers[-1][0] in _SIZES:
        _access(instruction, access, registers, address)
    else:  # vector structures and the like
        names = [
            f"v{match[2]}" if match[1] not in "xw" else f"x{match[2]}"
            for match in _REGISTER.finditer(" ".join(registers))
        ]
        size = 8 if "]" in "".join(registers) else 16 * max(len(names), 1)
        if name.startswith("st"):
            instruction.stores = (Store(address, size, mix(*names)),)
        else:
            instruction.sets += tuple((register, mix(register, Load(address, size))) for register in names)
    return True


def _access(instruction: Instruction, match: re.Match[str], registers: list[str], address: Expr) -> None:
    """Fill in a load or a store of one or two registers."""
    direction, order, kind, _, signed, suffix = match.groups()
    instruction.traits = {"a": Trait.ACQUIRE, "ap": Trait.WEAK_ACQUIRE, "l": Trait.RELEASE}.get(order, Trait.NONE)
    if kind == "x":
        instruction.traits |= Trait.OPENS_EXCLUSIVE if direction == "ld" else Trait.CLOSES_EXCLUSIVE
        if direction == "st":
            instruction.sets += _assign(registers.pop(0), mix())
    size = _EXTENSIONS[suffix] // 8 if suffix else _SIZES[registers[0][0]]
    for index, register in enumerate(registers):
        if direction == "st":
            instruction.stores += (Store(add(address, index * size), size, _read(register)),)
        else:
            value = Load(add(address, index * size), size, bool(signed))
            instruction.sets += _assign(register, value) or ((FLAGS, mix(FLAGS, value)),)  # into xzr it is still a load


def _atomic(instruction: Instruction, match: re.Match[str], registers: list[str], address: Expr) -> None:
    """Fill in an atomic read-modify-write instruction."""
    operation, acquires, releases = match.groups()
    size = {"b": 1, "h": 2}.get(instruction.mnemonic[-1], _SIZES[registers[0][0]]) * (2 if operation == "casp" else 1)
    old = Load(address, size)
    results = registers[: len(registers) // 2] if operation.startswith("cas") else registers[1:]
    new = _read(registers[0]) if operation == "swp" else _read(registers[1]) if operation == "cas" else mix(old)
    instruction.stores = (Store(address, size, new),)
    instruction.sets = tuple(pair for register in results for pair in _assign(register, old))
    acquired = bool(acquires and instruction.sets)  # with no register to load into, it does not acquire
    instruction.traits = Trait.ACQUIRE * acquired | Trait.RELEASE * bool(releases) | Trait.NONE
    if acquired and releases:
        instruction.traits |= Trait.FULL_BARRIER


def _data(instruction: Instruction, operands: list[str]) -> None:
    """Fill in a data-processing instruction."""
    name = instruction.mnemonic
    if not operands:
        return
    sources = [_read(text) for text in operands[1:]]
    plain = name.removesuffix("s") if name in _FLAG_SETTERS else name
    value: Expr = mix(*sources)
    if name in _COMPARISONS:
        instruction.sets = ((FLAGS, mix(_read(operands[0]), value)),)
        instruction.sets += ((BOUND, sources[0]),) if name == "cmp" and isinstance(sources[0], int) else ()
        return
    if name in ("adr", "adrp", "mov", "movz", "fmov") and len(operands) <= 3:
        value = _read(*operands[1:])
    elif name == "movk":
        bits = number(operands[2].partition(" ")[2]) or 0 if len(operands) > 2 else 0
        value = Op("or", (Op("and", (_read(operands[0]), ~(0xFFFF << bits))), shift(sources[0], bits)))
    elif name in ("sxtb", "sxth", "sxtw", "uxtb", "uxth"):
        value = _read(operands[1], name)
    elif plain in _ARITHMETIC and operands[0][0] in "xws" and 3 <= len(operands) <= 4:
        value = Op(_ARITHMETIC[plain], (sources[0], _read(*operands[2:])))
    elif name == "csel":
        value, instruction.condition_name = Op("either", (sources[0], sources[1])), operands[-1]
    instruction.sets = _assign(operands[0], value) + (((FLAGS, mix(value)),) if name in _FLAG_SETTERS else ())
