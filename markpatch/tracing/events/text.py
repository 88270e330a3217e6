"""Displays events as text. This takes each format apart once, and c_src/drain/text.c fills it in."""

import ctypes
import errno
import functools
import itertools
import struct
from collections.abc import Iterable, Iterator

from markpatch.classes import NamedTuple
from markpatch.layouts.buffers import TRACE_CUT_STRING, TRACE_NULL_STRING
from markpatch.layouts.drain import (
    ERROR_NAMES,
    LONGEST,
    NONE,
    PART_BARE_DECIMAL,
    PART_LONG,
    WIDEST,
    EventStruct,
    EventTypeStruct,
    PartStruct,
)
from markpatch.names import printable
from markpatch.native.drain import address_of, drain, output_buffer, struct_of
from markpatch.printf import FLOAT_LETTERS, Argument, Conversion, conversions
from markpatch.probes.fields import Labels

EventValue = int | float | bytes | None
EventValues = tuple[EventValue, ...]

EVENT = struct_of(EventStruct)  # its size, its entry in the catalog, the time, the pid and the tid
NULL_STRING, CUT_STRING = TRACE_NULL_STRING, TRACE_CUT_STRING  # CUT_STRING is added to a truncated one's length

_LABEL = struct.Struct("<QII")  # struct label
_PLAIN_BYTES = bytes(range(0x20, 0x7F)).translate(None, delete=b'"\\')
_NAMES = dict(errno.errorcode) | {
    errno.EDEADLK: "EDEADLK",
    errno.EOPNOTSUPP: "EOPNOTSUPP",
    125: "ECANCELED",
    133: "EHWPOISON",
}
ERRNO_NAMES = (ctypes.c_char_p * ERROR_NAMES)(
    *(_NAMES[code].encode() if code in _NAMES else None for code in range(ERROR_NAMES))
)


class CutString(bytes):
    """The start of a string that was too long to record."""


class Texts:
    """Gathers the texts that follow some structures, in one block for the drain."""

    def __init__(self, start: int) -> None:
        """`start` is the size of the structures."""
        self._start, self.data = start, bytearray()

    def add(self, text: bytes, align: int = 1) -> int:
        """Append some bytes, and return their offset in the block."""
        self.data += bytes(-len(self.data) % align) + text
        return self._start + len(self.data) - len(text)

    def add_labels(self, labels: Iterable[tuple[int, bytes]]) -> int:
        """Append an array of struct label for some values and their texts, and return its offset in the block."""
        in_order = sorted((value % 2**64, text) for value, text in labels)
        return self.add(b"".join(_LABEL.pack(value, self.add(text + b"\0"), len(text)) for value, text in in_order), 4)


class FormatPart(NamedTuple):
    """Some plain text, and what follows it."""

    text: bytes
    conversion: PartStruct  # Its text and its labels are left out.
    labels: tuple[tuple[int, bytes], ...] = ()


class NamedText(NamedTuple):
    """What follows the text of an event's format: its named values."""

    format: str = ""  # Its conversions are numbered.
    labels: tuple[tuple[int, Labels], ...] = ()  # for each enumeration, the index of its value and the names


def packed_event_type(name: str, format: str, codes: str, value_count: int, named: NamedText) -> bytes:
    """Return the drain's struct event_type, for values with these codes. The first `value_count` can be shown."""
    parts = [FormatPart(text, _packed(conversion)) for text, conversion in _parts(format)]
    by_index = {index: tuple((value, _encode(text)) for value, text in labels) for index, labels in named.labels}
    if named.format:
        for text, conversion in _parts(named.format):
            labels = by_index.get(conversion.value.number, ()) if conversion else ()
            parts.append(FormatPart(text, _packed(conversion), labels))
    for part in parts:
        part.conversion.flags |= PART_BARE_DECIMAL * _is_bare_decimal(part, codes[:value_count])
    return packed_parts(f"{printable(name)}: ".encode(), codes, value_count, parts)


def _is_bare_decimal(part: FormatPart, codes: str) -> bool:
    """Return whether a conversion is like a bare %d or %lu of an integer. Most are, and the drain has a short way."""
    own = part.conversion
    has_amounts = own.width or not own.precision == own.width_value == own.precision_value == NONE
    is_integer = 0 <= own.value < len(codes) and codes[own.value] not in "sd?"
    return chr(own.letter) in "diu" and is_integer and not (own.flags & ~PART_LONG or has_amounts or part.labels)


def _is_plain(part: FormatPart) -> bool:
    """Return whether a part gives only printable ASCII other than quotes and backslashes, whatever its value."""
    fixed = part.text + b"".join(label for _, label in part.labels)
    return chr(part.conversion.letter) not in "csm" and not fixed.translate(None, delete=_PLAIN_BYTES)


def packed_parts(name: bytes, codes: str, value_count: int, parts: list[FormatPart]) -> bytes:
    """Return a struct event_type with these parts."""
    texts = Texts(ctypes.sizeof(EventTypeStruct) + ctypes.sizeof(PartStruct) * len(parts))
    header = EventTypeStruct(count=len(codes), arguments=value_count, strings=codes.count("s"), part_count=len(parts))
    header.codes_at, header.name_at, header.name_size = texts.add(codes.encode()), texts.add(name), len(name)
    header.is_plain = all(map(_is_plain, parts))
    packed = [bytes(header)]
    for text, part, labels in parts:
        part.text_at, part.text_size = texts.add(text), len(text)
        part.labels_at, part.label_count = texts.add_labels(labels), len(labels)
        packed.append(bytes(part))
    return b"".join([*packed, texts.data])


def texts_of(events: bytes, count: int, event_types: "ctypes.Array[ctypes.c_char_p]") -> list[str]:
    """Return the text of each of some packed events, with bytes that are not UTF-8 as `\\xNN`."""
    texts: list[str] = []
    ends = (ctypes.c_uint32 * (1 << count.bit_length()))()  # ctypes keeps a class for each length
    next_event, output = ctypes.c_void_p(address_of(events)), output_buffer(2 * LONGEST)
    while left := count - len(texts):
        done = drain().drain_format(event_types, next_event, left, ERRNO_NAMES, output, len(output), ends)
        data, bounds = ctypes.string_at(output, ends[done - 1]), itertools.pairwise([0, *ends[:done]])
        texts += [data[start:end].decode(errors="backslashreplace") for start, end in bounds]
    return texts


def text_of(format: str, values: EventValues, named: NamedText | None = None) -> str:
    """Return the text of one event. This never raises: a missing or mistyped value reads `(?)`."""
    codes, words = "".join(map(_code, values)), b"".join(map(_word, values))
    strings = b"".join(value for value in values if isinstance(value, bytes))
    event_types = _only_event_type(format, codes, named or NamedText())
    return texts_of(bytes(EVENT.size) + words + strings, 1, event_types)[0]


@functools.lru_cache(maxsize=1024)
def _only_event_type(format: str, codes: str, named: NamedText) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * 1)(packed_event_type("", format, codes, len(codes), named))


def _code(value: object) -> str:
    """Return the letter by which the drain knows the type of a Python value."""
    if isinstance(value, int):
        return "q" if value < 0 else "Q"
    return "d" if isinstance(value, float) else "s" if value is None or isinstance(value, bytes) else "?"


def _word(value: object) -> bytes:
    """Return the 64 bits that stand for a Python value in a packed event."""
    if isinstance(value, float):
        return struct.pack("<d", value)
    if isinstance(value, bytes):
        return struct.pack("<Q", len(value) + CUT_STRING * isinstance(value, CutString))
    return struct.pack("<Q", value % 2**64 if isinstance(value, int) else NULL_STRING)


def _encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace")


def _parts(format: str) -> Iterator[tuple[bytes, Conversion | None]]:
    """Yield each piece of a format's plain text, with the conversion that follows it if one does."""
    end = 0
    for conversion in conversions(format):
        text, end = format[end : conversion.start].replace("%%", "%"), conversion.end
        if conversion.letter in ("C", "S"):
            yield _encode(text), conversion._replace(length="l", letter=conversion.letter.lower())
        elif conversion.is_known:
            yield _encode(text), conversion
        else:
            yield _encode(text + ("%" if conversion.letter == "%" else conversion.text)), None
    yield _encode(format[end:].replace("%%", "%")), None


def _packed(conversion: Conversion | None) -> PartStruct:
    """Return a struct part with the members that describe its conversion."""
    if conversion is None:
        return PartStruct()
    width = min(conversion.width, WIDEST) if isinstance(conversion.width, int) else 0
    precision = min(conversion.precision, WIDEST) if isinstance(conversion.precision, int) else NONE
    values = (
        part.number if isinstance(part, Argument) else NONE
        for part in (conversion.width, conversion.precision, conversion.value)
    )
    is_long = conversion.length in (("L", "ll", "q") if conversion.letter in FLOAT_LETTERS else ("l",))
    flags = sum(1 << bit for bit, flag in enumerate("-+ #0") if flag in conversion.flags) | PART_LONG * is_long
    return PartStruct(0, 0, width, precision, *values, ord(conversion.letter), flags, conversion.integer_size(8))
