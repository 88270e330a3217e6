"""AArch64 instructions in the neutral form."""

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

_REGISTER = re.compile(r"\b([xwbhsdqvz])(\d+)\b")
_SIZES = {"x": 8, "w": 4, "b": 1, "h": 2, "s": 4, "d": 8, "q": 16}
_EXTENSIONS = {"b": 8, "h": 16, "w": 32, "x": 64}
_ARITHMETIC: dict[str, Any] = {"add": "add", "sub": "sub", "orr": "or", "and": "and", "eor": "xor", "lsl": "shl"}
_COMPARISONS = {"cmp", "cmn", "tst", "ccmp", "ccmn", "fcmp", "fcmpe", "fccmp", "fccmpe"}
_FLAG_SETTERS = {"adds", "subs", "ands", "bics", "adcs", "sbcs", "negs"}
_NO_RESULT = ("prfm", "prfum", "msr", "dc", "ic", "sys", "hint", "yield", "pac", "aut", "xpac", "clrex")
_ATOMIC = re.compile(r"(swp|casp?|(?:ld|st)(?:add|clr|eor|set|[su]max|[su]min))(a?)(l?)[bh]?")
_ACCESS = re.compile(r"(ld|st)(a|ap|l|la|ll)?(x|u|t|n)?(r|p)(s?)([bhw]?)")


def lift(decoder: Decoder, code: bytes, address: int) -> list[Instruction]:
    """As `Decoder.lift`."""
    line = decoder.disassemble_one(code[:4], address)
    if line is None:
        return []
    instruction = Instruction(decoder.isa.name, address, code[:4], line.mnemonic, line.operands)
    operands = split_operands(line.operands)
    if not _transfer(instruction, operands) and not _system(instruction) and not _memory(instruction, operands):
        _data(instruction, operands)
    return [instruction]


def _name(text: str) -> str | None:
    if text in ("sp", "wsp"):
        return SP
    match = _REGISTER.match(text.lstrip("{ "))
    return None if match is None else ("x" if match[1] in "xw" else "v") + match[2]


def _read(text: str, modifier: str = "") -> Expr:
    constant = 0 if text in ("xzr", "wzr") else number(text)
    value = _name(text) or mix() if constant is None else constant
    if "[" in text:  # one lane
        return mix(value)
    kind, _, amount = modifier.partition(" ")
    if kind[1:3] == "xt":
        value = extend(value, _EXTENSIONS[kind[3]], kind[0] == "s") if kind[3] != "x" else value
    elif kind and kind != "lsl":
        return mix(value)
    return shift(value, number(amount) or 0)


def _assign(text: str, value: Expr) -> tuple[tuple[str, Expr], ...]:
    name = _name(text)
    if name is None:
        return ()
    return ((name, mix(name, value) if "[" in text else extend(value, 32) if text[0] == "w" else value),)


def _transfer(it: Instruction, operands: list[str]) -> bool:
    name = it.mnemonic
    if name.startswith("ret"):
        it.transfer = Transfer.RETURN
    elif name in ("brk", "udf", "hlt"):
        it.transfer, it.traits = Transfer.STOP, Trait.NONE if any(it.code) else Trait.PADDING
    elif name in ("b", "bl", "cbz", "cbnz", "tbz", "tbnz") or name.startswith(("b.", "bc.")):
        it.transfer, it.target = Transfer.CALL if name == "bl" else Transfer.JUMP, number(operands[-1])
        it.condition = FLAGS if "." in name else _read(operands[0]) if len(operands) > 1 else None
        it.condition_name = name.partition(".")[2] or None
    elif name in ("br", "blr") or name.startswith(("bra", "blra")):
        it.transfer, it.target = Transfer.CALL if name.startswith("bl") else Transfer.JUMP, _read(operands[0])
        it.traits = Trait.TAKES_CALL_PAD if operands[0] in ("x16", "x17") else Trait.NONE
    else:
        return False
    return True


def _system(it: Instruction) -> bool:
    name = it.mnemonic
    if name in ("dmb", "dsb"):
        it.traits = barrier_traits(it.operands)
    elif name == "svc":
        it.traits, it.sets = Trait.SYSTEM_CALL, (("x0", mix()),)
    elif name in ("isb", "nop", "bti", "paciasp", "pacibsp"):
        it.traits = {"isb": Trait.SYNCHRONISES, "nop": Trait.PADDING}.get(name, Trait.LANDING_PAD)
    else:
        it.traits = Trait.CLOSES_EXCLUSIVE if name == "clrex" else Trait.NONE
        return name.startswith(_NO_RESULT)
    return True


def _address(operands: list[str], at: int) -> tuple[Expr, tuple[tuple[str, Expr], ...]]:
    """The address of operand `at`, and any change to its base register."""
    base, *rest = operands[at].strip("[]!").split(", ")
    address = add(_read(base), _read(*rest[:2])) if rest else _read(base)
    if operands[at].endswith("!"):
        return address, _assign(base, address)
    return address, _assign(base, add(address, _read(operands[at + 1]))) if at + 1 < len(operands) else ()


def _memory(it: Instruction, operands: list[str]) -> bool:
    name = it.mnemonic
    at = next((index for index, text in enumerate(operands) if text.startswith("[")), None)
    if at is None:
        if name not in ("ldr", "ldrsw") or (literal := number(operands[-1])) is None:
            return False
        it.sets = _assign(operands[0], Load(literal, 4 if name == "ldrsw" else _SIZES[operands[0][0]], name == "ldrsw"))
        return True
    address, it.sets = _address(operands, at)
    registers = operands[:at]
    if atomic := _ATOMIC.fullmatch(name):
        _atomic(it, atomic, registers, address)
    elif (access := _ACCESS.fullmatch(name)) and registers[-1][0] in _SIZES:
        _access(it, access, registers, address)
    else:  # vector structures and the like
        names = [
            f"v{match[2]}" if match[1] not in "xw" else f"x{match[2]}"
            for match in _REGISTER.finditer(" ".join(registers))
        ]
        size = 8 if "]" in "".join(registers) else 16 * max(len(names), 1)
        if name.startswith("st"):
            it.stores = (Store(address, size, mix(*names)),)
        else:
            it.sets += tuple((register, mix(register, Load(address, size))) for register in names)
    return True


def _access(it: Instruction, match: re.Match[str], registers: list[str], address: Expr) -> None:
    direction, order, kind, _, signed, suffix = match.groups()
    it.traits = {"a": Trait.ACQUIRE, "ap": Trait.WEAK_ACQUIRE, "l": Trait.RELEASE}.get(order, Trait.NONE)
    if kind == "x":
        it.traits |= Trait.OPENS_EXCLUSIVE if direction == "ld" else Trait.CLOSES_EXCLUSIVE
        if direction == "st":
            it.sets += _assign(registers.pop(0), mix())
    size = _EXTENSIONS[suffix] // 8 if suffix else _SIZES[registers[0][0]]
    for index, register in enumerate(registers):
        if direction == "st":
            it.stores += (Store(add(address, index * size), size, _read(register)),)
        else:
            value = Load(add(address, index * size), size, bool(signed))
            it.sets += _assign(register, value) or ((FLAGS, mix(FLAGS, value)),)  # into xzr it is still a load


def _atomic(it: Instruction, match: re.Match[str], registers: list[str], address: Expr) -> None:
    operation, acquires, releases = match.groups()
    size = {"b": 1, "h": 2}.get(it.mnemonic[-1], _SIZES[registers[0][0]]) * (2 if operation == "casp" else 1)
    old = Load(address, size)
    results = registers[: len(registers) // 2] if operation.startswith("cas") else registers[1:]
    new = _read(registers[0]) if operation == "swp" else _read(registers[1]) if operation == "cas" else mix(old)
    it.stores = (Store(address, size, new),)
    it.sets = tuple(pair for register in results for pair in _assign(register, old))
    acquired = bool(acquires and it.sets)  # with no register to load into, it does not acquire
    it.traits = Trait.ACQUIRE * acquired | Trait.RELEASE * bool(releases) | Trait.NONE
    if acquired and releases:
        it.traits |= Trait.FULL_BARRIER


def _data(it: Instruction, operands: list[str]) -> None:
    name = it.mnemonic
    if not operands:
        return
    sources = [_read(text) for text in operands[1:]]
    plain = name.removesuffix("s") if name in _FLAG_SETTERS else name
    value: Expr = mix(*sources)
    if name in _COMPARISONS:
        it.sets = ((FLAGS, mix(_read(operands[0]), value)),)
        it.sets += ((BOUND, sources[0]),) if name == "cmp" and isinstance(sources[0], int) else ()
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
        value, it.condition_name = Op("either", (sources[0], sources[1])), operands[-1]
    it.sets = _assign(operands[0], value) + (((FLAGS, mix(value)),) if name in _FLAG_SETTERS else ())
