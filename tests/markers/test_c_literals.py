"""A marker's format, a `--call` and assembly all read C's escape sequences alike."""

import pytest

from markpatch.arch.encoder import CannotEncodeError
from markpatch.c_literals import literal_value
from markpatch.patching.calls.syntax import parse_call
from markpatch.patching.instructions import CannotPatchError
from markpatch.patching.payloads.statements import split_statements


def test_a_character_is_the_same_everywhere():
    for escape, value in {r"\n": 10, r"\e": 27, r"\'": 39, r"\\": 92, r"\7": 7, r"\101": 65, r"\x7f": 127}.items():
        assert literal_value(f'"{escape}"'.encode()) == chr(value)
        assert parse_call(f"f('{escape}')").arguments[0].meaning.value == value
        assert split_statements(f"push '{escape}'", "#").texts == [f"push ({value})"]


def test_a_string_of_a_call_is_as_in_c():
    assert parse_call(r'f("\u00e9\1012\x0041")').arguments[0].meaning.data == "éA2A".encode()


def test_only_what_a_compiler_has_accepted_may_have_a_bad_escape():
    assert literal_value(rb'"\q\501\x141\ud800"') == "qAA?"
    for escape in (r"\q", r"\501", r"\x141", r"\ud800", r"\x"):
        with pytest.raises(CannotPatchError, match=rf"column 3, \{escape} is "):
            parse_call(f'f("{escape}")')
    for character in (r"\q", r"\501", "é", "\udce9"):
        with pytest.raises(CannotEncodeError, match="is not one byte"):
            split_statements(f"push '{character}'", "#")
