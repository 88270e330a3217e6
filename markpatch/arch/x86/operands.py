"""Names x86's registers, and parses USDT operands in AT&T syntax."""

import re

from markpatch.arch.operands import parse_immediate, parse_sum
from markpatch.classes import NamedTuple
from markpatch.model import Memory, Place, Register


class RegisterPart(NamedTuple):
    """The full register that a name such as `eax` is part of, and the size of that part."""

    whole: str  # as the neutral form calls it
    size: int


def _registers() -> dict[str, RegisterPart]:
    names: dict[str, tuple[str, ...]] = {f"r{n}": (f"r{n}", f"r{n}d", f"r{n}w", f"r{n}b") for n in range(8, 16)}
    names |= {f"r{c}x": (f"r{c}x", f"e{c}x", f"{c}x", f"{c}l", f"{c}h") for c in "abcd"}
    names |= {f"r{base}": (f"r{base}", f"e{base}", base, f"{base}l") for base in ("si", "di", "bp", "sp")}
    return {
        name: RegisterPart("sp" if whole == "rsp" else whole, size)
        for whole, parts in names.items()
        for name, size in zip(parts, (8, 4, 2, 1, 1), strict=False)
    }


REGISTERS = _registers()
HIGH_BYTES = ("ah", "bh", "ch", "dh")


class RegisterRoles(NamedTuple):
    """Regular expressions for the registers that x86-64 or i386 allows in each role of an operand."""

    values: str
    bases: str
    indexes: str


_I386_ADDRESS = r"e(?:[abcd]x|[sd]i|[sb]p)"
_I386_VALUE = rf"{_I386_ADDRESS}|[abcd][xlh]|[sd]i|[sb]p|xmm[0-7]|st(?:\([0-7]\))?"
_AMD64_ADDRESS = rf"{_I386_ADDRESS}|r(?:[abcd]x|[sd]i|[sb]p)|r(?:[89]|1[0-5])d?"
_AMD64_VALUE = rf"{_AMD64_ADDRESS}|{_I386_VALUE}|[sd]il|[sb]pl|r(?:[89]|1[0-5])[wb]|xmm(?:[12]?[0-9]|3[01])"
BITS_32 = RegisterRoles(_I386_VALUE, _I386_ADDRESS, rf"(?!esp){_I386_ADDRESS}")
BITS_64 = RegisterRoles(_AMD64_VALUE, f"rip|{_AMD64_ADDRESS}", rf"(?![er]sp)(?:{_AMD64_ADDRESS})")

_MEMORY = (
    r"(?:%(?P<segment>[fg]s):)?(?P<offset>.*?)"
    r"(?:\((?:%(?P<base>\w+))?(?:, ?%(?P<index>\w+)(?:, ?(?P<scale>[1248]))?)?\))?"
)


def parse_place(text: str, roles: RegisterRoles) -> Place | None:
    """Parse an operand such as `%eax`, `$-1` or `40+table(%rip)`. Returns None if it is not understood."""
    if re.fullmatch(f"%(?:{roles.values})", text):
        return Register(text[1:])
    if text.startswith("$"):
        return parse_immediate(text, r"\$")
    match = re.fullmatch(_MEMORY, text)
    if match is None or (offset := parse_sum(match["offset"])) is None:
        return None
    base, index = match["base"], match["index"]
    if not (base or index or match["offset"]) or (base == "rip" and (index or not offset.symbol)):
        return None
    if (base and not re.fullmatch(roles.bases, base)) or (index and not re.fullmatch(roles.indexes, index)):
        return None
    scale = int(match["scale"] or 1)
    return Memory(base, index, scale, None, offset.displacement, offset.symbol, offset.modifier, match["segment"])
