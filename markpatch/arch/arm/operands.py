"""Names Arm's registers, and parses USDT operands in Arm's syntax."""

import re

from markpatch.arch.operands import NUMBER, UP_TO_30, indexed_memory, parse_immediate
from markpatch.model import Place, Register

# Not pc, whose value depends on who reads it.
CORE_NUMBERS = {f"r{n}": n for n in range(15)} | {"sb": 9, "sl": 10, "fp": 11, "ip": 12, "sp": 13, "lr": 14}

_CORE = "|".join(CORE_NUMBERS)
_REGISTER = rf"{_CORE}|[sd](?:{UP_TO_30}|31)"
_MEMORY = (
    rf"\[(?P<base>{_CORE})(?:, ?(?:"
    rf"(?P<index>{_CORE})(?:, ?[al]sl #(?P<shift>{UP_TO_30}|31))?"
    rf"|#(?P<displacement>-?{NUMBER})"
    r"))?\]"
)


def parse_place(text: str) -> Place | None:
    """Parse an operand such as `fp`, `#1` or `[r2, r1, lsl #1]`. Returns None if it is not understood."""
    if re.fullmatch(_REGISTER, text):
        return Register(text)
    match = re.fullmatch(_MEMORY, text)
    return indexed_memory(match) if match else parse_immediate(text, "#")
