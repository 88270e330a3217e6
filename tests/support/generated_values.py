"""Generates functions with mixed parameters, and compares what a trace shows of them with what the program prints.

The guests run the comparison too, so it imports nothing else from here.
"""

import json
import random
import subprocess
from typing import NamedTuple

import markpatch

BUILDS = [("gcc", "-O0"), ("gcc", "-O2"), ("clang", "-O0"), ("clang", "-O2")]
_HEAD = r"""#include <stdio.h>
enum color { RED, GREEN = 5, BLUE = -2 };
struct pair { int a, b; };
struct mixed { double d; long long n; };
struct floats { float x, y; };
struct bits { unsigned low : 3; int middle : 7; unsigned high : 20; };
struct large { long long first; short rest[3]; const char *name; };
static volatile long long sink;
static volatile double real_sink;
#define COLOR(c) ((c) == RED ? "RED" : (c) == GREEN ? "GREEN" : "BLUE")
"""


class _Kind(NamedTuple):
    """A type, with C text in which `@` stands for a variable of it."""

    name: str
    make: object  # gives an initializer, from a random.Random
    json: str  # a printf format that gives its JSON
    parts: str  # the arguments of that format
    use: str  # a statement that needs all of it
    is_number: bool = False


def _integer(name, bits, is_signed):
    low = -(1 << bits - 1) + 1 if is_signed else 0
    wide, letter, suffix = ("long long", "d", "LL") if is_signed else ("unsigned long long", "u", "ULL")

    def make(chance):
        return f"{chance.randrange(low, low + (1 << bits) - 2)}{suffix}"

    return _Kind(name, make, f"%ll{letter}", f"({wide})@", "sink = @;", is_number=True)


def _real(chance):
    return chance.randrange(-4000, 4000) / 8


def _word(chance):
    return '"' + "".join(chance.choices("abcdefgh /", k=chance.randrange(12))) + '"'


_SCALARS = [
    *(_integer(f"{sign} {name}", bits, sign == "signed") for sign in ("signed", "unsigned") for name, bits in
      [("char", 8), ("short", 16), ("int", 30), ("long", 30), ("long long", 62)]),
    *(_Kind(name, _real, "%.3f", "(double)@", "real_sink = @;", is_number=True) for name in ("float", "double") * 2),
    _Kind("enum color", lambda it: it.choice(["RED", "GREEN", "BLUE"]), r'\"%s\"', "COLOR(@)", "sink = @;"),
    _Kind("const char *", _word, r'\"%s\"', "@", "sink = *@;"),
]  # fmt: skip
_RECORDS = [
    _Kind("struct pair", lambda it: f"{{{it.randrange(-99, 99)}, {it.randrange(-99, 99)}}}",
          r'{\"a\": %d, \"b\": %d}', "@.a, @.b", "sink = @.a; sink = @.b;"),
    _Kind("struct mixed", lambda it: f"{{{_real(it)}, {it.randrange(1 << 60)}LL}}",
          r'{\"d\": %.3f, \"n\": %lld}', "@.d, @.n", "real_sink = @.d; sink = @.n;"),
    _Kind("struct floats", lambda it: f"{{{_real(it)}, {_real(it)}}}",
          r'{\"x\": %.3f, \"y\": %.3f}', "@.x, @.y", "real_sink = @.x; real_sink = @.y;"),
    _Kind("struct bits", lambda it: f"{{{it.randrange(8)}, {it.randrange(-64, 64)}, {it.randrange(1 << 20)}}}",
          r'{\"low\": %d, \"middle\": %d, \"high\": %d}', "@.low, @.middle, @.high",
          "sink = @.low; sink = @.middle; sink = @.high;"),
    _Kind("struct large", lambda it: f"{{{it.randrange(1 << 50)}LL, {{1, -{it.randrange(999)}, 3}}, {_word(it)}}}",
          r'{\"first\": %lld, \"rest\": [%d, %d, %d], \"name\": \"%s\"}',
          "@.first, @.rest[0], @.rest[1], @.rest[2], @.name",
          "sink = @.first; sink = @.rest[0] + @.rest[1] + @.rest[2]; sink = *@.name;"),
]  # fmt: skip


def generate_unit(seed, name, count=16):
    """Return C text with `void NAME(void)`, which calls functions probed_NAME_N, and prints each call as JSON."""
    chance, texts, calls = random.Random(seed), [_HEAD], []
    for number in range(count):
        function = f"probed_{name}_{number}"
        kinds = [
            chance.choice(_RECORDS if chance.random() < 0.15 else _SCALARS) for _ in range(chance.randrange(1, 11))
        ]
        result = chance.choice([*_SCALARS, *_RECORDS])
        texts.append(_definition(chance, function, kinds, result))
        calls.append(_call(function, kinds, result))
    return "\n".join([*texts, f"void {name}(void) {{", *calls, "}\n"])


def _definition(chance, function, kinds, result):
    """Return a function and the variables that it is called with. Some begin by changing a parameter."""
    lines = [f"{kind.name} {function}_p{at} = {kind.make(chance)};" for at, kind in enumerate(kinds)]
    lines.append(f"{result.name} {function}_result = {result.make(chance)};")
    parameters = ", ".join(f"{kind.name} p{at}" for at, kind in enumerate(kinds))
    lines.append(
        f"{chance.choice(['', '', 'static '])}__attribute__((noinline)) {result.name} {function}({parameters}) {{"
    )
    if chance.random() < 0.3 and kinds[-1].is_number:
        lines.append(f"    p{len(kinds) - 1} += 1;")
    if chance.random() < 0.5:
        lines.append("    fflush(stderr);")
    lines += ["    " + kind.use.replace("@", f"p{at}") for at, kind in enumerate(kinds)]
    return "\n".join([*lines, f"    return {function}_result;", "}"])


def _call(function, kinds, result):
    arguments = [f"{function}_p{at}" for at in range(len(kinds))]
    fields = ", ".join(rf"\"p{at}\": {kind.json}" for at, kind in enumerate(kinds))
    parts = ", ".join(kind.parts.replace("@", argument) for kind, argument in zip(kinds, arguments, strict=True))
    return rf"""    {{
        {result.name} result = {function}({", ".join(arguments)});
        printf("[\"{function}\", {{{fields}}}, {result.json}]\n", {parts}, {result.parts.replace("@", "result")});
    }}"""


class Coverage(NamedTuple):
    """How many parameters were compared, and those of which any part was unknown."""

    total: int
    unknown: list


def compare_with_own_values(path):
    """Trace a program of such units, and require that no value is wrong. Returns what is known at the entries."""
    printed = subprocess.run([path], capture_output=True, check=True, text=True).stdout
    expected = {function: (arguments, result) for function, arguments, result in map(json.loads, printed.splitlines())}
    with markpatch.trace(functions=["probed_*"], args=True, command=[path, "quiet"]) as trace:
        events = list(trace)
    assert (trace.status, trace.dropped) == (0, 0)
    wrong, unknown, total = [], [], 0
    for event in events:
        symbol, _, boundary = event.marker.rpartition(":")
        arguments, result = expected[symbol.partition(".")[0]]
        wanted = arguments if boundary == "entry" else arguments | {"ret": result}
        for name, value in wanted.items():
            shown = json.loads(json.dumps(event.fields.get(name), default=bytes.decode))
            if not _is_right_or_unknown(shown, value):
                wrong.append((event.marker, name, shown, value))
            if boundary == "entry":
                total += 1
                unknown += [(symbol, name, value)] if shown != value else []
    assert not wrong, wrong
    assert sum(event.fields.get("ret") is not None for event in events) > len(expected) / 2
    assert len(events) == 2 * len(expected), trace.notices
    return Coverage(total, unknown)


def _is_right_or_unknown(shown, value):
    if isinstance(shown, dict) and isinstance(value, dict):
        return shown.keys() == value.keys() and all(_is_right_or_unknown(shown[key], value[key]) for key in value)
    if isinstance(shown, list) and isinstance(value, list):
        return len(shown) == len(value) and all(map(_is_right_or_unknown, shown, value))
    return shown in (None, value)


def generate_main(names):
    """Return the C text of a program that runs some units. With any argument, it prints nothing."""
    calls = "".join(f"    void {name}(void);\n    {name}();\n" for name in names)
    quiet = '    if (count > 1 && !freopen("/dev/null", "w", stdout))\n        return 1;\n'
    return f"#include <stdio.h>\nint main(int count, char **words) {{\n    (void)words;\n{quiet}{calls}}}\n"
