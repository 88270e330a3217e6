"""Records that are filled in by columns are those that `struct` packs one by one."""

import struct

import pytest

from markpatch.templates import signed_words, stamped, wrapped_words


@pytest.mark.parametrize("count", [0, 1, 5])
def test_columns_fill_unaligned_fields_and_leave_the_rest(count):
    layout, numbers = struct.Struct("<Bi2sqIB"), range(-2, count - 2)
    columns = {
        1: signed_words(numbers),
        7: wrapped_words((number << 40 for number in numbers), 8),
        15: wrapped_words(number + (1 << 32) for number in numbers),
    }
    expected = [layout.pack(7, number, b"ab", number << 40, number % (1 << 32), 9) for number in numbers]
    assert stamped(layout.pack(7, 0, b"ab", 0, 0, 9), count, columns) == b"".join(expected)


def test_a_signed_field_is_not_cut_short():
    with pytest.raises(OverflowError):
        signed_words([1 << 31])
