"""Displays events as text. This takes each format apart once, and c_src/drain/text.c writes the lines."""

import ctypes
import errno
import functools
import struct
from collections.abc import Iterator, Sequence

from markpatch.classes import NamedTuple
from markpatch.layouts.buffers import TRACE_CUT_STRING, TRACE_NULL_STRING
from markpatch.layouts.drain import ERROR_NAMES, NONE, PART_LONG, WIDEST, EventStruct, EventTypeStruct, PartStruct
from markpatch.names import printable
from markpatch.native.drain import RenderingStruct, address_of, drain, output_buffer, struct_of
from markpatch.printf import FLOAT_LETTERS, Argument, Conversion, conversions
from markpatch.probes.fields import Labels

EventValue = int | float | bytes | None
EventValues = tuple[EventValue, ...]

EVENT = struct_of(EventStruct)  # its size, its entry in the catalog, the time, the pid and the tid
NULL_STRING, CUT_STRING = TRACE_NULL_STRING, TRACE_CUT_STRING  # CUT_STRING is added to a truncated one's length

_LABEL = struct.Struct("<QII")  # struct label
_USUAL_LINE = 100  # bytes
_NAMES = dict(errno.errorcode) | {
    errno.EDEADLK: "EDEADLK",
    errno.EOPNOTSUPP: "EOPNOTSUPP",
    125: "ECANCELED",
    133: "EHWPOISON",
}
_ERROR_NAMES = (ctypes.c_char_p * ERROR_NAMES)(
    *(_NAMES[code].encode() if code in _NAMES else None for code in range(ERROR_NAMES))
)


class CutString(bytes):
    """The start of a string that was too long to record."""


class Lines(NamedTuple):
    """The texts of some events, each ended by a newline."""

    data: bytes
    ends: Sequence[int]  # where each line ends in `data`, after its newline
    odd: list[int]  # the indexes of the lines that have more than printable ASCII

    def line(self, index: int) -> str:
        """Return one line without its newline, and with bytes that are not UTF-8 as `\\xNN`."""
        return self.data[self.ends[index - 1] if index else 0 : self.ends[index] - 1].decode(errors="backslashreplace")


class NamedText(NamedTuple):
    """What follows the text of an event's format: its named values."""

    format: str = ""  # Its conversions are numbered.
    labels: tuple[tuple[int, Labels], ...] = ()  # for each enumeration, the index of its value and the names


def packed_event_type(name: str, format: str, codes: str, value_count: int, named: NamedText) -> bytes:
    """Return the drain's struct event_type, for values with these codes. The first `value_count` can be shown."""
    parts: list[tuple[bytes, Conversion | None, Labels]] = [
        (text, conversion, ()) for text, conversion in _parts(format)
    ]
    if named.format:
        by_index = dict(named.labels)
        parts += [(text, it, by_index.get(it.value.number, ()) if it else ()) for text, it in _parts(named.format)]
    texts_at, texts = ctypes.sizeof(EventTypeStruct) + ctypes.sizeof(PartStruct) * len(parts), bytearray()

    def add(data: bytes, align: int = 1) -> int:
        """Append some bytes to the texts, and return their offset."""
        texts.extend(bytes(-len(texts) % align) + data)
        return texts_at + len(texts) - len(data)

    head = f"{printable(name)}: ".encode()
    header = EventTypeStruct(count=len(codes), arguments=value_count, strings=codes.count("s"), part_count=len(parts))
    header.codes_at, header.name_at, header.name_size = add(codes.encode()), add(head), len(head)
    packed = [bytes(header)]
    for text, conversion, labels in parts:
        in_order = sorted((value % 2**64, _encode(label)) for value, label in labels)
        table = b"".join(_LABEL.pack(value, add(label), len(label)) for value, label in in_order)
        packed.append(bytes(PartStruct(add(text), len(text), *_fields(conversion), 0, add(table, 4), len(labels))))
    return b"".join([*packed, texts])


def rendered(
    events: bytes, count: int, event_types: "ctypes.Array[ctypes.c_char_p]", has_heads: bool
) -> Iterator[Lines]:
    """Yield the lines of some packed events. With `has_heads`, each starts with its time, its thread and its name."""
    indexes = ctypes.c_uint32 * (1 << count.bit_length())
    ends, odd, size = indexes(), indexes(), _USUAL_LINE * count
    job = RenderingStruct(ctypes.addressof(_ERROR_NAMES), address_of(events), count, has_heads)
    job.ends, job.odd = ctypes.addressof(ends), ctypes.addressof(odd)
    while job.left:
        output = output_buffer(size)
        job.capacity, job.written, job.lines, job.odd_lines = len(output), 0, 0, 0
        drain().drain_render(job, event_types, output)
        if job.lines:
            yield Lines(
                ctypes.string_at(output, job.written),
                memoryview(ctypes.string_at(ends, 4 * job.lines)).cast("I"),
                odd[: job.odd_lines],
            )
        else:
            size = 4 * len(output)


def text_of(format: str, values: EventValues, named: NamedText | None = None) -> str:
    """Return the text of one event. This never raises: a missing or mistyped value reads `(?)`."""
    codes, words = "".join(map(_code, values)), b"".join(map(_word, values))
    strings = b"".join(value for value in values if isinstance(value, bytes))
    event_types = _only_event_type(format, codes, named or NamedText())
    (lines,) = rendered(bytes(EVENT.size) + words + strings, 1, event_types, has_heads=False)
    return lines.line(0)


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


def _fields(conversion: Conversion | None) -> tuple[int, ...]:
    """Return the members of a struct part that describe its conversion."""
    if conversion is None:
        return 0, NONE, NONE, NONE, NONE, 0, 0, 0
    width = min(conversion.width, WIDEST) if isinstance(conversion.width, int) else 0
    precision = min(conversion.precision, WIDEST) if isinstance(conversion.precision, int) else NONE
    values = (
        part.number if isinstance(part, Argument) else NONE
        for part in (conversion.width, conversion.precision, conversion.value)
    )
    is_long = conversion.length in (("L", "ll", "q") if conversion.letter in FLOAT_LETTERS else ("l",))
    flags = sum(1 << bit for bit, flag in enumerate("-+ #0") if flag in conversion.flags) | PART_LONG * is_long
    return width, precision, *values, ord(conversion.letter), flags, conversion.integer_size(8)
