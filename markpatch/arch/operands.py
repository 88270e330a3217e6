"""Parses the arguments of a USDT note: SIZE@EXPR, where EXPR is in the assembler's syntax.

This is the part that all assemblers share. Loads are generated from the result, so an operand whose form is not
understood for certain gets no location.
"""

import functools
import re

from markpatch.arch.interface import Architecture
from markpatch.classes import NamedTuple
from markpatch.model import Immediate, Memory, Operand

NUMBER = r"(?:0x[0-9a-fA-F]{1,16}|[1-9][0-9]{0,19}|0)"  # a leading zero would mean octal
UP_TO_30 = r"(?:[12]?[0-9]|30)"

_WORD = r"(?:\[[^][@]*\]|\([^()@]*\)|\S)+"  # spaces within brackets do not end an operand
_SIZED = r"(?s)(-?)(1|2|4|8|16)(f?)@(.*)"
_TERM = rf"(?P<sign>[+-]?)(?:(?P<number>{NUMBER})|(?P<symbol>[A-Za-z_.][\w.$]*)(?:@(?P<modifier>[A-Za-z]+))?)(?=[+-]|$)"


class Sum(NamedTuple):
    """Numbers and at most one symbol, added together."""

    displacement: int
    symbol: str | None
    modifier: str | None  # what follows the symbol's @


@functools.lru_cache(maxsize=1024)
def parse_operands(text: str, architecture: Architecture) -> tuple[Operand, ...]:
    """Parse the argument string of a note into operands."""
    return tuple(_operand(word, architecture) for word in re.findall(_WORD, text))


def _operand(word: str, architecture: Architecture) -> Operand:
    if sized := re.fullmatch(_SIZED, word):
        sign, size, is_float, text = sized.groups()
        return Operand(text, int(size), bool(sign), bool(is_float), architecture.parse_place(text))
    return Operand(word, None, None, False, architecture.parse_place(word))


def parse_immediate(text: str, prefix: str) -> Immediate | None:
    """Parse a number that follows `prefix`, which is a regular expression. Returns None for any other text."""
    match = re.fullmatch(rf"{prefix}(-?{NUMBER})", text)
    return Immediate(int(match[1], 0)) if match else None


def parse_sum(text: str) -> Sum | None:
    """Parse a sum such as `40+table` or `table@GOTOFF-8`. Returns None for any other text."""
    if text.startswith("(") and text.endswith(")"):
        text = text[1:-1]
    displacement, symbol, modifier, at = 0, None, None, 0
    while at < len(text):
        term = re.compile(_TERM).match(text, at)
        if term is None or (term["symbol"] and (symbol or term["sign"] == "-")):
            return None
        if term["symbol"]:
            symbol, modifier = term["symbol"], term["modifier"]
        else:
            displacement += int(term["sign"] + term["number"], 0)
        at = term.end()
    return Sum(displacement, symbol, modifier)


def indexed_memory(match: re.Match[str], extension: str | None = None) -> Memory:
    """Build a memory operand from a match with the groups base, index, shift and displacement."""
    scale = 1 << int(match["shift"] or 0)
    return Memory(match["base"], match["index"], scale, extension, int(match["displacement"] or "0", 0))
