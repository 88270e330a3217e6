"""The records of a scratch region, which are JSON objects.

That of a large patch set takes megabytes, and most readers want only a small member of it. So each member is written on
a line of its own, and a long line is parsed only if its value is asked for.
"""

import io
import itertools
import json
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

Record = Mapping[str, Any]

_LONG = 1 << 14
_ITEMS_AT_ONCE = 500
_records_in_use: "weakref.WeakValueDictionary[bytes, StoredRecord]" = weakref.WeakValueDictionary()
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def record_text(record: Record) -> bytes:
    """Return the JSON of a record. A member that is an iterator becomes an array, and is never all in memory."""
    text = io.BytesIO()
    for index, (name, value) in enumerate(record.items()):
        text.write(b"%s%s:" % (b",\n" if index else b"{", _encode(name).encode()))
        text.writelines(part.encode() for part in _value_parts(value))
    text.write(b"}")
    return text.getvalue()


def _value_parts(value: Any) -> Iterator[str]:
    """Yield the JSON of a member's value, a part at a time."""
    if not isinstance(value, Iterator):
        yield _encode(value)
        return
    yield "["
    separator = ""
    while items := list(itertools.islice(value, _ITEMS_AT_ONCE)):
        yield separator + _encode(items)[1:-1]
        separator = ","
    yield "]"


def stored_record(text: bytes) -> "StoredRecord":
    """Return the record that some text holds. Those who read the same text at the same time share one."""
    if (record := _records_in_use.get(text)) is None:
        record = _records_in_use[text] = StoredRecord(text)
    return record


class StoredRecord(Record):
    """A record that is read from its text. Making one, and reading a member, raise ValueError if that is damaged."""

    def __init__(self, text: bytes) -> None:
        self._values: dict[str, Any] = {}
        self._unparsed: dict[str, memoryview] = {}
        if not text.startswith(b"{") or not text.endswith(b"}"):
            raise ValueError("it is no object")
        start, is_one_line = 1, b"\n" not in text  # An earlier release has put all the members on one line.
        while start < len(text):
            end = text.find(b",\n", start) % len(text)  # The last line ends at the closing brace.
            if end - start < _LONG or is_one_line:
                self._values |= json.loads(b"{%s}" % text[start:end])
            else:
                colon = text.index(b":", start)
                self._unparsed[str(json.loads(text[start:colon]))] = memoryview(text)[colon + 1 : end]
            start = end + len(b",\n")

    def __getitem__(self, name: str) -> Any:
        return json.loads(bytes(self._unparsed[name])) if name in self._unparsed else self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values or name in self._unparsed

    def __iter__(self) -> Iterator[str]:
        return iter([*self._values, *self._unparsed])

    def __len__(self) -> int:
        return len(self._values) + len(self._unparsed)
