"""The loops over every function for moving unwind tables (c_src/index/frame_copies.c).

For PostgreSQL's 17,000 functions they would take Python 14 ms. The tables are arrays of signed 32-bit words.
"""

from __future__ import annotations

import ctypes
from array import array
from ctypes import c_int64, c_size_t, c_uint32, c_void_p

from markpatch.elf.file import address_of_bytes
from markpatch.native.code_index import index_library

_SMALLEST_FDE = 4  # words
_EVERY_WORD = range(-1 << 31, 1 << 31)


def _pointer(items: array[int], first: int = 0) -> c_void_p:
    return c_void_p(items.buffer_info()[0] + first * items.itemsize)


class PlainFrameLister:
    """Goes through an .eh_frame, and lists the FDEs in which only the distance to the code depends on the address."""

    def __init__(self, words: array[int]) -> None:
        self._words = words
        self._is_usual_common = array("B", [0]) * len(words)
        self._places, self._count = array("I", [0]) * (len(words) // _SMALLEST_FDE + 1), 0
        self._list = index_library().index_list_plain_frames
        self._list.restype = c_size_t

    def add_usual_common(self, at: int) -> None:
        """Note that the CIE at the index of a word is one whose FDEs have that form."""
        self._is_usual_common[at] = 1

    def list_from(self, at: int) -> int:
        """List the run of such FDEs that starts at the index of a word, and return the index after it."""
        position, table = c_size_t(at), (_pointer(self._words), c_size_t(len(self._words)))
        free = _pointer(self._places, self._count)
        self._count += self._list(*table, _pointer(self._is_usual_common), ctypes.byref(position), free)
        return position.value

    def places(self) -> array[int]:
        """Return for each listed FDE the index of the word with the distance to its code. That of the size follows."""
        return self._places[: self._count]


def add_to_words(data: bytearray, places: array[int], amount: int) -> None:
    """Add an amount to the words of some bytes at some indexes, which are in order."""
    assert not places or places[-1] < len(data) // 4
    words = c_void_p(address_of_bytes(data))
    index_library().index_add_to_words(words, _pointer(places), c_size_t(len(places)), c_uint32(amount))


def add_to_words_in(words: array[int], amount: int, values: range = _EVERY_WORD) -> None:
    """Add an amount to each word whose value is in a range."""
    bounds = c_int64(values.start), c_int64(values.stop)
    index_library().index_add_to_words_between(_pointer(words), c_size_t(len(words)), *bounds, c_uint32(amount))


def words_differ_by(
    words: array[int], others: array[int], amount: int, places: array[int] | None = None, offset: int = 0
) -> bool:
    """Return whether each word is greater by an amount than its counterpart in another array, which may be longer.

    With `places`, which are in order, only the word that is `offset` after each of those is compared.
    """
    assert not places or places[-1] + offset < len(words)
    if len(others) < len(words):
        return False
    chosen = (None, c_size_t(len(words))) if places is None else (_pointer(places), c_size_t(len(places)))
    tables = _pointer(words, offset), _pointer(others, offset)
    return bool(index_library().index_words_differ_by(*tables, *chosen, c_uint32(amount)))
