"""What glibc's printf prints in the C locale, for formats and values that cannot be trusted."""

import errno
import functools
import math
import os
from collections.abc import Callable

from markpatch.arch import architecture_of_host
from markpatch.printf import FLOAT_LETTERS, INTEGER_LETTERS, Argument, Conversion, conversions

EventValue = int | float | bytes | None
EventValues = tuple[EventValue, ...]

CUT_MARK = b"...(cut)"
WIDEST = 4096  # of a width or a precision
LONGEST = 65536  # bytes of text, where the conversions would give more

_LONG_DOUBLE = ("L", "ll", "q")
_HOST = architecture_of_host()
_HAS_EXTENDED = _HOST is not None and _HOST.has_extended_long_double
_ERROR_NAMES = {**errno.errorcode, errno.EDEADLK: "EDEADLK", errno.EOPNOTSUPP: "EOPNOTSUPP"}
_ERROR_NAMES |= {125: "ECANCELED", 133: "EHWPOISON"}


class CutString(bytes):
    """The start of a string that was too long to record."""


@functools.lru_cache(maxsize=1024)
def renderer(format: str) -> Callable[[EventValues], str]:
    """A function from the values to the text. It never raises: a missing or mistyped value reads `(?)`."""
    parts = _parse(format)
    fields = [part for part in parts if isinstance(part, Conversion)]

    def general(values: EventValues) -> str:
        text = bytearray()
        for part in parts:
            text += part if isinstance(part, bytes) else _convert(part, values)
            if len(text) > LONGEST:
                break
        return text[:LONGEST].decode(errors="backslashreplace")

    template = _template(parts, fields)
    if template is None:
        return general
    floats = [field.value.number for field in fields if field.letter in FLOAT_LETTERS]
    # Python spells nan, infinity and a null %p or %#x differently. It raises for a null string.
    nonzero = [f.value.number for f in fields if f.letter == "p" or (f.letter in "xX" and "#" in f.flags)]
    strings = [field.value.number for field in fields if field.letter == "s"]

    def direct(values: EventValues) -> str:
        try:
            return (template % values).decode()
        except (TypeError, ValueError, OverflowError):
            return general(values)

    def guarded(values: EventValues) -> str:
        try:
            text = template % values
            for index in floats:
                if not math.isfinite(values[index]):  # type: ignore[arg-type]
                    return general(values)
            for index in nonzero:
                if not values[index]:
                    return general(values)
            for index in strings:
                if type(values[index]) is CutString:
                    return general(values)
            return text.decode()
        except (TypeError, ValueError, OverflowError):
            return general(values)

    return guarded if floats or nonzero or strings else direct


def _encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace")


def _parse(format: str) -> list[bytes | Conversion]:
    """Plain text and conversions, whose amounts are bounded and whose wide letters are spelled with `l`."""
    parts: list[bytes | Conversion] = []
    end = 0
    for it in conversions(format):
        parts.append(_encode(format[end : it.start].replace("%%", "%")))
        end = it.end
        if not it.is_known:
            parts.append(b"%" if it.letter == "%" else _encode(it.text))
            continue
        if it.letter in "CS":
            it = it._replace(length="l", letter=it.letter.lower())
        parts.append(it._replace(width=_bounded(it.width), precision=_bounded(it.precision)))
    parts.append(_encode(format[end:].replace("%%", "%")))
    return [part for part in parts if part != b""]


def _bounded(amount: int | Argument | None) -> int | Argument | None:
    return min(amount, WIDEST) if isinstance(amount, int) else amount


def _template(parts: list[bytes | Conversion], fields: list[Conversion]) -> bytes | None:
    """The same format for Python's % operator, if there is one."""
    if any(field.value.number != index for index, field in enumerate(fields)):
        return None
    template = []
    size = 0
    for part in parts:
        if isinstance(part, bytes):
            template.append(part.replace(b"%", b"%%"))
            continue
        flags, width, precision, length, letter = part.flags, part.width or 0, part.precision, part.length, part.letter
        if isinstance(width, Argument) or isinstance(precision, Argument):
            return None
        if letter in "diuxXop":
            if precision == 0 or (letter == "o" and "#" in flags):
                return None
            allowed = ("-+ " if letter in "dip" else "-#") + ("0" if precision is None else "")
            if letter == "p":
                flags, allowed, letter = flags + "#", allowed + "#", "x"
        elif letter in "eEfF" or (letter in "gG" and "#" not in flags):
            allowed = "-+ #0"
        elif letter in "cs" and length != "l":
            allowed = "-"
        else:
            return None
        size += max(width, precision or 0)
        kept = "".join(flag for flag in allowed if flag in flags)
        template.append(f"%{kept}{width or ''}{'' if precision is None else f'.{precision}'}{letter}".encode())
    return b"".join(template) if size <= WIDEST else None


def _convert(field: Conversion, values: EventValues) -> bytes:
    flags, width, precision, length, letter = field.flags, field.width or 0, field.precision, field.length, field.letter
    try:
        if isinstance(width, Argument):
            width = _whole(values[width.number])
            flags += "-" * (width < 0)
            width = min(abs(width), WIDEST)
        if isinstance(precision, Argument):
            precision = _whole(values[precision.number])
            precision = None if precision < 0 else min(precision, WIDEST)
        if letter == "n":
            return b""
        value = values[field.value.number]
        if letter == "s":
            return _pad(_string(value, precision, wide=length == "l"), flags, width)
        if letter in FLOAT_LETTERS:
            if not isinstance(value, int | float):
                raise TypeError
            return _float(float(value), flags, width, precision, length, letter)
        value = _whole(value)
        if letter == "c":
            return _pad(_character(value) if length == "l" else bytes([value & 0xFF]), flags, width)
        if letter == "m":
            if name := _error(value, flags):
                return _pad(name.encode()[:precision], flags, width)
            letter = "d"
        if letter == "p" and not value:
            return _pad(b"(nil)", flags, width)
        if letter in INTEGER_LETTERS:  # a numbered argument may serve conversions of several sizes and signs
            span = 1 << 8 * field.integer_size(8)
            value = (value + span // 2) % span - span // 2 if letter in "di" else value % span
        return _integer(value, flags, width, precision, letter)
    except (IndexError, TypeError, ValueError, OverflowError):
        return b"(?)"


def _whole(value: EventValue) -> int:
    if not isinstance(value, int):
        raise TypeError
    return value


def _pad(text: bytes, flags: str, width: int) -> bytes:
    return text.ljust(width) if "-" in flags else text.rjust(width)


def _pad_number(prefix: str, digits: str, flags: str, width: int, zeros: bool) -> bytes:
    if zeros and "0" in flags and "-" not in flags:
        digits = digits.rjust(width - len(prefix), "0")
    return _pad((prefix + digits).encode(), flags, width)


def _sign(negative: bool, flags: str) -> str:
    return "-" if negative else "+" if "+" in flags else " " if " " in flags else ""


def _string(value: EventValue, precision: int | None, wide: bool) -> bytes:
    if value is None:
        return b"(null)" if precision is None or precision >= len("(null)") else b""
    if not isinstance(value, bytes):
        raise TypeError
    while wide and precision and precision < len(value) and value[precision] & 0xC0 == 0x80:
        precision -= 1  # a wide character is written whole or not at all
    is_cut = isinstance(value, CutString) and (precision is None or precision > len(value))
    return value[:precision] + CUT_MARK * is_cut


def _character(code: int) -> bytes:
    return (chr(code) if 0 <= code < 0xD800 or 0xE000 <= code < 0x110000 else "\ufffd").encode()


def _error(code: int, flags: str) -> str | None:
    return _ERROR_NAMES.get(code) if "#" in flags else os.strerror(code)


def _integer(value: int, flags: str, width: int, precision: int | None, letter: str) -> bytes:
    prefix = _sign(value < 0, flags if letter in "dip" else "")
    if letter == "p":
        flags, letter = flags + "#", "x"
    digits = format(abs(value), {"i": "d", "u": "d", "B": "b"}.get(letter, letter))
    if precision is not None:
        digits = digits.lstrip("0").zfill(precision)
    if "#" in flags:
        if letter == "o" and not digits.startswith("0"):
            digits = "0" + digits
        elif letter in "xXbB" and value:
            prefix += "0" + letter
    return _pad_number(prefix, digits, flags, width, zeros=precision is None)


def _float(value: float, flags: str, width: int, precision: int | None, length: str, letter: str) -> bytes:
    prefix = _sign(math.copysign(1, value) < 0, flags)
    value = abs(value)
    point = "#" * ("#" in flags)
    if not math.isfinite(value):
        digits = str(value)
    elif letter in "aA":
        prefix += "0x"
        digits = _hexadecimal(value, precision, bool(point), extended=_HAS_EXTENDED and length in _LONG_DOUBLE)
    else:
        precision = 6 if precision is None else precision
        digits = format(value, f"{point}.{precision}{letter.lower()}")
        if point and letter in "gG" and "e+" in digits and value < 10**precision:
            # When rounding carries %#g over into an exponent, glibc leaves the zeros out.
            digits = "1." + digits[digits.index("e") :]
    if letter.isupper():
        prefix, digits = prefix.upper(), digits.upper()
    return _pad_number(prefix, digits, flags, width, zeros=math.isfinite(value))


def _hexadecimal(value: float, precision: int | None, point: bool, extended: bool) -> str:
    """A double has one bit before the point, and an extended long double four."""
    places, leading = (15, 4) if extended else (13, 1)
    exponent = math.frexp(value)[1] - leading if value else 0
    if not extended:
        exponent = max(exponent, -1022)
    mantissa = int(math.ldexp(value, 4 * places - exponent))
    if precision is not None and precision < places:
        unit = 16 ** (places - precision)
        mantissa, rest = divmod(mantissa, unit)
        mantissa += 2 * rest + (mantissa & 1) > unit  # to nearest, ties to even
        places = precision
        if mantissa >> 4 * places == 16:
            mantissa, exponent = mantissa >> 4, exponent + 4
    digits = f"{mantissa:0{places + 1}x}"
    fraction = digits[1:].rstrip("0").ljust(precision or 0, "0")
    return f"{digits[0]}{'.' if fraction or point else ''}{fraction}p{exponent:+}"
