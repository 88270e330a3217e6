"""Checks the constants of assembly in which they follow a `#`. keystone drops the bits of one that do not fit."""

import re

from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.expressions import as_signed, evaluate, fits_in
from markpatch.regexes import regex

# A constant fills the rest of an operand. Its `#` is optional, but a sign before a register is none.
_CONSTANT = regex(r"(?P<lead>#|(?<=[ ,\[]))(?! ?[-+] ?[A-Za-z])(?P<value> ?[-+~(\d][^,\]!}]*)")
_FRACTION = regex(r"\s*[-+]?\d+(?:\.\d*(?:e[-+]?\d+)?|e[-+]?\d+)\s*", re.IGNORECASE)
_NUMBER = regex(r"(?<![\w.])(-?(?:0x[0-9a-f]+|\d+(?:\.\d*)?(?:e[-+]?\d+)?))(?:, lsl #(\d\w*))?", re.IGNORECASE)


def with_plain_constants(statement: str, bits: int, takes_fractions: bool) -> str:
    """Return a statement with each constant evaluated. Raises CannotEncodeError unless it has at most `bits` bits."""

    def plain(match: re.Match[str]) -> str:
        text = match["value"]
        if text.strip() == "-0" or (takes_fractions and _FRACTION.fullmatch(text)):
            return match[0]
        value = evaluate(text)
        if value.terms:
            raise CannotEncodeError(f"'{value.terms[0].name}' is not a number")
        number = as_signed(value.constant) if bits < 64 else value.constant
        if not fits_in(number, bits):
            raise CannotEncodeError(f"{text.strip()} is too large for it")
        is_index = not match["lead"] and statement[match.start() - 1] == "["
        return str(number) if is_index else f"#{number}"

    return _CONSTANT.sub(plain, statement)


def check_constants(written: str, decoded: str, widths: tuple[int, ...]) -> None:
    """Raise CannotEncodeError if an instruction decodes with other constants than its operands were written with.

    A negative number may come back as an unsigned one, or the reverse, with any of the `widths` in bits. Operands with
    more or fewer numbers are another spelling, such as a barrier's option by its name, and are not compared.
    """
    ours, theirs = _numbers(written), _numbers(decoded)
    for meant, found in zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ():
        low, high = sorted((meant, found))
        if low != high and not any(-(1 << bits - 1) <= low < 0 and high - low == 1 << bits for bits in widths):
            raise CannotEncodeError(f"it cannot hold the constant {meant}")


def _numbers(operands: str) -> list[float]:
    """Return the numbers in some operands, each with any shift that follows it applied."""
    numbers: list[float] = []
    for digits, shift in _NUMBER.findall(operands):
        number = int(digits, 16) if "x" in digits else int(digits) if digits.lstrip("-").isdigit() else float(digits)
        numbers.append(number * 2 ** min(int(shift or "0", 0), 64))
    return numbers
