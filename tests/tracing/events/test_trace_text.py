"""An event's text against the C library's printf."""

import ctypes
import json
import math
import random
import struct
import subprocess
import sys
from typing import NamedTuple

import pytest
from support.schemas import validated
from support.tools import build_text

from markpatch.layouts.drain import LONGEST, WIDEST
from markpatch.tracing.events.event import Event

LIBC = ctypes.CDLL(None, use_errno=True)
BITS = {"hh": 8, "h": 16, "": 32, "ll": 64, "j": 64}  # the others are as wide as a pointer
FLOATS = [0.0, 0.5, 1.0, 1.5, 2.5, 0.1, 9.5, 15.5, 99.9, 999.9999, 999999.5, 1e-4, 9.9999999e-5, 1e15, 1e22, 1.03125]
FLOATS += [1.09375, 1.999999999, 5e-324, 1e-310, 2.2250738585072014e-308, 1.7976931348623157e308, math.inf, math.nan]
STRINGS = [None, b"", b"a", b"hello, world", "na\xefve \u20ac".encode(), b"\xff\xfe", b'%s\t"\\\x1b[m']
ERRNO = 2


class Argument(NamedTuple):
    type: str  # in C
    passed: object
    recorded: object


def text(format, *args):
    return Event(0, 1, 1, "marker", format, args).text


def integer(rng, length, letter, word):
    bits = BITS.get(length, word)
    passed = rng.choice([0, 1, -1, 1 << bits - 1, rng.randrange(-999, 999), rng.getrandbits(64)]) % 2 ** max(bits, 32)
    recorded = passed % 2**bits
    if letter in "di" and recorded >> bits - 1:
        recorded -= 2**bits
    kind = {"l": "unsigned long", "ll": "unsigned long long", "j": "uintmax_t", "z": "size_t", "t": "ptrdiff_t"}
    return Argument(kind.get(length, "unsigned"), passed, recorded)


def value(rng, letter, word):
    """A length modifier, and an argument to go with it."""
    if letter in "diuoxXbB":
        length = rng.choice(["", "", "hh", "h", "l", "ll", "j", "z", "t"])
        return length, integer(rng, length, letter, word)
    if letter == "p":
        return "", integer(rng, "l", "u", word)._replace(type="void *")
    if letter == "c":
        length = rng.choice(["", "", "l"])
        code = rng.randrange(1, 128 if length else 256)
        return length, Argument("int", code, code)
    if letter == "s":
        string = rng.choice(STRINGS)
        if (string is None or string.isascii()) and rng.random() < 0.3:
            return "l", Argument("wchar_t *", None if string is None else string.decode(), string)
        return "", Argument("char *", string, string)
    anything = struct.unpack("d", rng.randbytes(8))[0]
    number = rng.choice([*rng.sample(FLOATS, 3), anything, rng.random() * 10 ** rng.randrange(-6, 9)])
    number = math.copysign(number, rng.choice([1, -1]))
    length = rng.choice(["", "", "l", "L"])
    return length, Argument("long double" if length == "L" else "double", number, number)


def random_call(rng, word=64, letters="diuoxXbBpccssseEfFgGaAm"):
    """A format and its arguments, among which the errno of %m has no type."""
    numbered = rng.random() < 0.15
    format, arguments = "", []

    def take(argument):
        arguments.append(argument)
        return f"<{len(arguments) - 1}>" * numbered

    def amount():
        return rng.choice(["", "", "1", "3", "6", str(rng.randrange(1, 25)), None])

    def star():
        number = rng.randrange(-20, 20)
        return "*" + take(Argument("int", number, number))

    for _ in range(rng.choice([1, 1, 2, 3])):
        letter = rng.choice(letters.replace("m", "") if numbered else letters)
        spec = "".join(rng.sample("-+ #0'", rng.choice([0, 0, 1, 1, 2, 4])))
        width = amount()
        if numbered and width is None and letter in "eEfFgGaA":
            spec = spec.replace("0", "")  # with a negative width, glibc would put the zeros after the number
        spec += star() if width is None else width
        if rng.random() < 0.5:
            spec += "." + (star() if (precision := amount()) is None else precision)
        length, argument = ("", Argument(None, None, ERRNO)) if letter == "m" else value(rng, letter, word)
        format += f"%{take(argument)}{spec}{length}{letter}" + rng.choice(["", " ", "%%", "|\xe9"])
    if numbered:
        order = rng.sample(range(len(arguments)), len(arguments))
        for position, index in enumerate(order, 1):
            format = format.replace(f"<{index}>", f"{position}$")
        arguments = [arguments[index] for index in order]
    return format, arguments


def snprintf(format, arguments):
    types = {"int": ctypes.c_int, "unsigned": ctypes.c_uint, "char *": ctypes.c_char_p, "wchar_t *": ctypes.c_wchar_p}
    types |= {"double": ctypes.c_double, "long double": ctypes.c_longdouble}
    passed = [types.get(kind, ctypes.c_uint64)(item) for kind, item, _ in arguments if kind]
    buffer = ctypes.create_string_buffer(4096)
    ctypes.set_errno(ERRNO)
    size = LIBC.snprintf(buffer, ctypes.c_size_t(len(buffer)), format.encode(), *passed)
    assert 0 <= size < len(buffer), format
    return buffer[:size].decode(errors="backslashreplace")


@pytest.mark.parametrize("seed", range(4))
def test_text_is_what_printf_gives(seed):
    rng = random.Random(seed)
    for _ in range(3000):
        format, arguments = random_call(rng)
        recorded = [argument.recorded for argument in arguments]
        assert text(format, *recorded) == snprintf(format, arguments), (format, recorded)


@pytest.mark.parametrize("letter", ["a", "La", "g", "e", "f"])
def test_rounding_at_every_precision(letter):
    for number in FLOATS:
        argument = Argument("long double" if "L" in letter else "double", number, number)
        for format in (f"%{flag}.{precision}{letter}" for flag in ("", "#") for precision in range(18)):
            assert text(format, number) == snprintf(format, [argument]), (format, number)


@pytest.mark.parametrize("code", [0, 2, 11, 35, 95, 125, 133, 9999, -1])
def test_errno(code):
    buffer = ctypes.create_string_buffer(200)
    ctypes.set_errno(code)
    LIBC.snprintf(buffer, ctypes.c_size_t(len(buffer)), b"%m|%#m|%#8m")
    assert text("%m|%#m|%#8m", code, code, code) == buffer.value.decode()


@pytest.mark.parametrize(
    ("format", "args", "expected"),
    [
        ("%1$d %1$#x %m", (255, 2), "255 0xff No such file or directory"),
        ("%.2ls|%4ls|%lc", ("a\xe9".encode(), "\xe9".encode(), 0x20AC), "a|  \xe9|\u20ac"),
        ("%1$d %1$u %01$hhx %2$u %2$hd", (-1, 65535), "-1 4294967295 ff 65535 -1"),
        ("%c", (0,), "\0"),
        ("%d %d", (1,), "1 (?)"),
        ("%d %s %f", (b"x", 1, None), "(?) (?) (?)"),
        ("%y %d %", (1,), "%y 1 %"),
    ],
)
def test_unusual_calls(format, args, expected):
    assert text(format, *args) == expected


def test_sizes_are_bounded():
    assert len(text(f"%{'9' * 5000}d", 1)) == WIDEST
    assert len(text("%*d", -(2**31), 1)) == WIDEST
    assert len(text("%.*f", 2**31 - 1, 1.0)) == WIDEST + 2
    assert len(text("%4000d" * 500, *[1] * 500)) == LONGEST


def test_nonsense_gives_text():
    rng = random.Random(0)
    pieces = [*"%%%%%%*$.-+#0 19hlLdxospcmnagfSC\0\ud800\udc80\u0663", "1$", "99999999999"]
    values = [None, b"", b"\x80\x80", 0, -1, 2**64, 10**400, 0.5, math.nan, -math.inf]
    for _ in range(5000):
        format = "".join(rng.choices(pieces, k=rng.randrange(12)))
        assert len(text(format, *rng.choices(values, k=rng.randrange(4))).encode()) <= LONGEST


def literal(value):
    if isinstance(value, bytes):
        return '"' + "".join(f"\\{byte:03o}" for byte in value) + '"'
    if isinstance(value, str):
        return "L" + literal(value.encode())
    if not isinstance(value, float):
        return f"{value or 0}ull"
    digits = '__builtin_nan("")' if math.isnan(value) else "__builtin_inf()" if math.isinf(value) else abs(value).hex()
    return "-" * (math.copysign(1, value) < 0) + digits


def program(calls):
    """Marks each call and prints it, with a null byte after it."""
    lines = [f"#include <{name}.h>" for name in ("errno", "stddef", "stdint", "stdio", "markpatch")]
    lines.append("int main(void) {")
    for index, (format, arguments) in enumerate(calls):
        values = [f"({kind})({literal(passed)})" for kind, passed, _ in arguments if kind]
        call = ", ".join([literal(format.encode()), *values])
        lines.append(f"errno = {ERRNO}; MARK(m{index}, {call}); errno = {ERRNO}; printf({call}); putchar(0);")
    return "\n".join([*lines, "return 0; }", ""])


@pytest.mark.parametrize(("isa", "word"), [("x86_64", 64), ("i386", 32)])
def test_a_traced_program_reads_as_it_prints(isa, word, tmp_path):
    rng = random.Random(word)
    calls = [random_call(rng, word) for _ in range(300)]
    built = build_text(tmp_path, program(calls), "-w", "-fno-builtin", isa=isa)
    command = [sys.executable, "-m", "markpatch", "trace", "-e", "m*", "--json", "-o", tmp_path / "trace", "--", built]
    result = subprocess.run(command, capture_output=True, timeout=80)
    assert result.returncode == 0, result.stderr
    printed = result.stdout.decode(errors="backslashreplace").split("\0")[:-1]
    lines = (tmp_path / "trace").read_text().splitlines()
    validated("trace", lines[0])
    events = [json.loads(line) for line in lines]
    assert [event["marker"] for event in events] == [f"m{index}" for index in range(len(calls))], result.stderr
    rows = zip(calls, events, printed, strict=True)
    assert [(format, event, expected) for (format, _), event, expected in rows if event["text"] != expected] == []
