"""Parses USDT operands in AArch64's syntax."""

import re

from markpatch.arch.operands import NUMBER, UP_TO_30, indexed_memory, parse_immediate, parse_sum
from markpatch.model import Memory, Place, Register

_REGISTER = rf"[xw](?:{UP_TO_30}|zr)|w?sp|[vbhsdq](?:{UP_TO_30}|31)"
_MEMORY = (
    rf"\[(?P<base>x{UP_TO_30}|sp)(?:, ?(?:"
    rf"(?P<index>[xw]{UP_TO_30})(?:, ?(?P<extend>lsl|[su]xtw|sxtx)(?: #?(?P<shift>[0-4]))?)?"
    rf"|#?(?P<displacement>-?{NUMBER})"
    r"|#?:(?P<modifier>lo12|d?tprel_lo12(?:_nc)?):(?P<offset>[^]]+)"
    r"))?\]"
)


def parse_place(text: str) -> Place | None:
    """Parse an operand such as `x0`, `[sp, 64]` or `[x21, #:lo12:table]`. Returns None if it is not understood."""
    if re.fullmatch(_REGISTER, text):
        return Register(text)
    if not (match := re.fullmatch(_MEMORY, text)):
        return parse_immediate(text, "#?")
    if match["modifier"]:
        offset = parse_sum(match["offset"])
        if offset is None or offset.symbol is None or offset.modifier:
            return None
        return Memory(match["base"], displacement=offset.displacement, symbol=offset.symbol, modifier=match["modifier"])
    extension = match["extend"] if match["extend"] in ("sxtw", "uxtw") else None
    if match["index"] and match["index"].startswith("w") != bool(extension):
        return None
    return indexed_memory(match, extension)
