"""The arguments of a USDT note: SIZE@EXPR, where EXPR is in the assembler's syntax.

Loads are generated from these, so a form that is not understood for certain has no place.
"""

import re
from collections.abc import Callable

from markpatch.elf.headers import Machine
from markpatch.model import Immediate, Memory, Operand, Place, Register

_WORD = re.compile(r"(?:\[[^][@]*\]|\([^()@]*\)|\S)+")  # spaces within brackets do not end an operand
_SIZED = re.compile(r"(-?)(1|2|4|8|16)(f?)@(.*)", re.DOTALL)
_NUMBER = r"(?:0x[0-9a-fA-F]{1,16}|[1-9][0-9]{0,19}|0)"  # a leading zero would mean octal
_TERM = re.compile(
    rf"(?P<sign>[+-]?)(?:(?P<number>{_NUMBER})|(?P<symbol>[A-Za-z_.][\w.$]*)(?:@(?P<modifier>[A-Za-z]+))?)(?=[+-]|$)"
)

_I386_ADDRESS = r"e(?:[abcd]x|[sd]i|[sb]p)"
_I386_REGISTER = rf"{_I386_ADDRESS}|[abcd][xlh]|[sd]i|[sb]p|xmm[0-7]|st(?:\([0-7]\))?"
_X86_64_ADDRESS = rf"{_I386_ADDRESS}|r(?:[abcd]x|[sd]i|[sb]p)|r(?:[89]|1[0-5])d?"
_X86_64_REGISTER = rf"{_X86_64_ADDRESS}|{_I386_REGISTER}|[sd]il|[sb]pl|r(?:[89]|1[0-5])[wb]|xmm(?:[12]?[0-9]|3[01])"
_X86_MEMORY = re.compile(
    r"(?:%(?P<segment>[fg]s):)?(?P<offset>.*?)"
    r"(?:\((?:%(?P<base>\w+))?(?:, ?%(?P<index>\w+)(?:, ?(?P<scale>[1248]))?)?\))?"
)

_TO_30 = r"(?:[12]?[0-9]|30)"
_AARCH64_REGISTER = rf"[xw](?:{_TO_30}|zr)|w?sp|[vbhsdq](?:{_TO_30}|31)"
_AARCH64_MEMORY = re.compile(
    rf"\[(?P<base>x{_TO_30}|sp)(?:, ?(?:"
    rf"(?P<index>[xw]{_TO_30})(?:, ?(?P<extend>lsl|[su]xtw|sxtx)(?: #?(?P<shift>[0-4]))?)?"
    rf"|#?(?P<displacement>-?{_NUMBER})"
    r"|#?:(?P<modifier>lo12|d?tprel_lo12(?:_nc)?):(?P<offset>[^]]+)"
    r"))?\]"
)

_ARM_CORE = r"r(?:[0-9]|1[0-4])|sb|sl|fp|ip|sp|lr"  # not pc, whose value depends on who reads it
_ARM_REGISTER = rf"{_ARM_CORE}|[sd](?:{_TO_30}|31)"
_ARM_MEMORY = re.compile(
    rf"\[(?P<base>{_ARM_CORE})(?:, ?(?:"
    rf"(?P<index>{_ARM_CORE})(?:, ?[al]sl #(?P<shift>{_TO_30}|31))?"
    rf"|#(?P<displacement>-?{_NUMBER})"
    r"))?\]"
)


def parse_operands(text: str, machine: Machine) -> tuple[Operand, ...]:
    return tuple(_operand(word, _PLACES[machine]) for word in _WORD.findall(text))


def _operand(word: str, place: Callable[[str], Place | None]) -> Operand:
    if sized := _SIZED.fullmatch(word):
        sign, size, is_float, text = sized.groups()
        return Operand(text, int(size), bool(sign), bool(is_float), place(text))
    return Operand(word, None, None, False, place(word))


def _immediate(text: str, prefix: str) -> Immediate | None:
    match = re.fullmatch(rf"{prefix}(-?{_NUMBER})", text)
    return Immediate(int(match[1], 0)) if match else None


def _offset(text: str) -> tuple[int, str | None, str | None] | None:
    """A sum of numbers and at most one symbol, as (displacement, symbol, modifier)."""
    if text.startswith("(") and text.endswith(")"):
        text = text[1:-1]
    displacement, symbol, modifier, at = 0, None, None, 0
    while at < len(text):
        term = _TERM.match(text, at)
        if term is None or (term["symbol"] and (symbol or term["sign"] == "-")):
            return None
        if term["symbol"]:
            symbol, modifier = term["symbol"], term["modifier"]
        else:
            displacement += int(term["sign"] + term["number"], 0)
        at = term.end()
    return displacement, symbol, modifier


def _x86(text: str, registers: str, bases: str, indexes: str) -> Place | None:
    if re.fullmatch(f"%(?:{registers})", text):
        return Register(text[1:])
    if text.startswith("$"):
        return _immediate(text, r"\$")
    match = _X86_MEMORY.fullmatch(text)
    if match is None or (offset := _offset(match["offset"])) is None:
        return None
    base, index = match["base"], match["index"]
    displacement, symbol, modifier = offset
    if not (base or index or match["offset"]) or (base == "rip" and (index or not symbol)):
        return None
    if (base and not re.fullmatch(bases, base)) or (index and not re.fullmatch(indexes, index)):
        return None
    return Memory(base, index, int(match["scale"] or 1), None, displacement, symbol, modifier, match["segment"])


def _i386(text: str) -> Place | None:
    return _x86(text, _I386_REGISTER, _I386_ADDRESS, rf"(?!esp){_I386_ADDRESS}")


def _x86_64(text: str) -> Place | None:
    return _x86(text, _X86_64_REGISTER, f"rip|{_X86_64_ADDRESS}", rf"(?![er]sp)(?:{_X86_64_ADDRESS})")


def _aarch64(text: str) -> Place | None:
    if re.fullmatch(_AARCH64_REGISTER, text):
        return Register(text)
    if not (match := _AARCH64_MEMORY.fullmatch(text)):
        return _immediate(text, "#?")
    if match["modifier"]:
        offset = _offset(match["offset"])
        if offset is None or offset[1] is None or offset[2]:
            return None
        return Memory(match["base"], displacement=offset[0], symbol=offset[1], modifier=match["modifier"])
    extension = match["extend"] if match["extend"] in ("sxtw", "uxtw") else None
    if match["index"] and match["index"].startswith("w") != bool(extension):
        return None
    return _indexed(match, extension)


def _arm(text: str) -> Place | None:
    if re.fullmatch(_ARM_REGISTER, text):
        return Register(text)
    match = _ARM_MEMORY.fullmatch(text)
    return _indexed(match, None) if match else _immediate(text, "#")


def _indexed(match: re.Match[str], extension: str | None) -> Memory:
    scale = 1 << int(match["shift"] or 0)
    return Memory(match["base"], match["index"], scale, extension, int(match["displacement"] or "0", 0))


_PLACES = {Machine.X86_64: _x86_64, Machine.I386: _i386, Machine.AARCH64: _aarch64, Machine.ARM: _arm}
