"""Seeded random traces with every kind of event and awkward value, and random conditions for them."""

import math
import struct

from markpatch.probes.fields import DOUBLE, INT, UNKNOWN, Field, FieldType, TypeKind
from markpatch.probes.probe import ProbeKind
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import DETAILED, DETAILS, FRAME, GAP, HEADER, EventType, parse
from markpatch.tracing.events.stacks import ModuleNames, StackNames
from markpatch.tracing.events.text import CutString, _word
from support.tracing import GivenEventTypes

_POINTER, _STRING = FieldType(TypeKind.POINTER, 8), FieldType(TypeKind.STRING, 8)
_UNTYPED, _UNSIGNED = FieldType(TypeKind.UNTYPED, 8), FieldType(TypeKind.UNSIGNED, 8)
_COLOURS = (0, "RED"), (1, "GRÜN"), (1, "ALIAS"), (-1, 'no"ne'), (7, "odd\udc80")


def _named(name, field_type, *inside, labels=()):
    return Field(name + "".join(f".{step}" for step in inside), field_type, None, False, (name, *inside), labels)


def _function(name, entry_format, entry_fields, return_format, return_fields):
    frame = Field("frame", _POINTER, is_argument=False)
    return [
        EventType.of(ProbeKind.FUNCTION_ENTRY, f"{name}:entry", entry_format, [*entry_fields, frame]),
        EventType.of(ProbeKind.FUNCTION_RETURN, f"{name}:return", return_format, [*return_fields, frame]),
    ]


_PARAMETERS = [
    *(_named("colour", INT, labels=_COLOURS), _named("path", _STRING), _named("ratio", DOUBLE)),
    *(_named("at", INT, "x"), _named("at", _UNSIGNED, "ys", 0), _named("at", _STRING, "ys", 1)),
    *(_named("lost", UNKNOWN), _named("small", FieldType(TypeKind.POINTER, 4))),
]
_SPANS = [
    [EventType.of_marker("job_begin", "%d %s"), EventType.of_marker("job_end", "%ld")],
    [EventType.of_marker("é\x1b_start", "%f"), EventType.of_marker("é\x1b_done", "")],
    _function("plain", "%ld", [Field("arg0", _UNTYPED)], "%ld", [Field("ret", _UNTYPED)]),
    _function("map", "%s", [Field("arg0", _STRING)], "%p", [Field("ret", _POINTER)]),
    _function("rich", "", _PARAMETERS, "", [_named("ret", INT)._replace(is_argument=True), _named("path", _STRING)]),
    _function("rich", "", _PARAMETERS[:2], "%s", [Field("ret", _STRING)]),  # another copy, with other values
]
_LONE = [
    *(EventType.of_marker("tick", "%d %lu"), EventType.of_marker("bare", "")),
    *(EventType.of_marker('q"\\\udc80', "%s\t%c|%5.2s\n"), EventType.of_marker("real", "%g %.2f %hhd %m")),
    EventType.of(ProbeKind.USDT, "app:ev", "%ld %d", [Field("arg0", _UNTYPED), Field("arg1", UNKNOWN)]),
]
TYPES = [*_LONE, *(event_type for pair in _SPANS for event_type in pair)]
NAMES = sorted({event_type.name for event_type in TYPES})

_INTEGERS = 0, 1, 2, 7, -1, -2, 10, 255, 2**31 - 1, 2**31, 2**32 - 1, 2**53 + 1, 2**63 - 1, -(2**63)
_REALS = 0.0, -0.0, 0.5, 1.0, 2.5, -7.0, 0.1, 1e16, 1e-5, 2.0**53, 2.0**64, 5e-324, math.inf, -math.inf, math.nan
_PIECES = [
    *(b"a", b"b", b"ab", b"plain text", b"ret=", b'"', b"\\", b"\n", b"\t", b"\r", b"\x08", b"\x1b[2J", b"\x7f"),
    *(character.encode() for character in "é\x9b\xa0\u202e\u2028漢\ufffd\U0001f600\U000e0001\U0010ffff"),
    *(b"\xff", b"\x80", b"\xc3", b"\xc0\x80", b"\xe2\x80", b"\xed\xa0\x80", b"\xf0\x80\x80\x80", b"\xf4\x90\x80\x80"),
]
_FUNCTIONS = ["__markpatch1_hit", "main", "a\x1bb", "ab"]  # of module 1, at 0x100, 0x200 and so on
_FRAMES = [(1, 0x110), (1, 0x210), (1, 0x220), (1, 0x310), (1, 0x410), (1, 0x999), (0, 0x7F00), (5, 1)]


class _NamedEventTypes(GivenEventTypes):
    def __init__(self):
        super().__init__(dict(enumerate(TYPES)))
        starts = [0x100, 0x200, 0x300, 0x400]
        self.stacks = StackNames()
        self.stacks.add_names(1, ModuleNames("/lib/é.so", starts, [at + 0x100 for at in starts], _FUNCTIONS))
        self.stacks.lines[1, 0x210] = 'ma"in.c', 12

    def stack(self, frames):
        return self.stacks.stack(frames)


def random_real(chance):
    """Return a double: a special one, a short decimal, or any bits at all."""
    anything = struct.unpack("<d", chance.randbytes(8))[0]
    return chance.choice([chance.choice(_REALS), chance.randrange(-(10**6), 10**6) / 1000, anything])


def _random_value(chance, field, code):
    if field.type == UNKNOWN or (code == "s" and chance.random() < 0.1):
        return None
    if code == "s":
        text = b"".join(chance.choices(_PIECES[: chance.choice([3, None])], k=chance.choice([0, 1, 1, 2, 3, 12])))
        return CutString(text) if chance.random() < 0.2 else text
    if code == "d":
        return random_real(chance)
    return chance.choice(_INTEGERS) if chance.random() < 0.8 else chance.getrandbits(chance.randrange(1, 65))


def _record(chance, event_type, call, time_ns, has_stacks):
    values = [_random_value(chance, *pair) for pair in zip(event_type.fields, event_type.codes, strict=True)]
    if event_type.is_function:
        values[-1] = call
    body = b"".join(map(_word, values)) + b"".join(value for value in values if isinstance(value, bytes))
    body += bytes(-len(body) % 8)
    began_ns = max(time_ns - chance.randrange(5000), 0) if chance.random() < 0.05 else 0  # The recorder held it back.
    frames = chance.choices(_FRAMES, k=chance.randrange(5)) if has_stacks else []
    if is_detailed := bool(frames or began_ns):
        body += b"".join(FRAME.pack(*frame) for frame in frames) + DETAILS.pack(began_ns, len(frames))
    return HEADER.pack(HEADER.size + len(body), TYPES.index(event_type) | DETAILED * is_detailed, time_ns) + body


def random_batches(chance, count, has_stacks=False, has_gaps=False):
    """Return the batches of a trace of a few threads. Most spans nest; some overlap, are left, or lack one end."""
    event_types, packed, time_ns = _NamedEventTypes(), [], chance.choice([0, 10**9, 2**62])
    threads = {ids: [] for ids in chance.sample([(7, 7), (7, 8), (9, 9), (7 + (1 << 22), 7)], chance.randint(1, 4))}
    begins_often = chance.choice([0.3, 0.4, 0.7])
    for _ in range(count):
        ids, open_spans = chance.choice(list(threads.items()))
        time_ns += chance.randrange(10 ** chance.choice([0, 2, 3, 3, 4, 6, 9, 12]))
        call = open_spans[-1][1] if open_spans else 1 << 40
        if (kind := chance.random()) < begins_often:
            first, last = chance.choice(_SPANS)
            call -= chance.choice([16, 16, 16, 16, 16, 16, 0, -16])  # a call, a tail call, or one after a longjmp
            open_spans.append((last, call))
            record = _record(chance, first, call, time_ns, has_stacks)
        elif kind < 0.8 and open_spans:
            last, call = open_spans.pop(-1 if chance.random() < 0.9 else chance.randrange(len(open_spans)))
            record = _record(chance, last, call, time_ns, has_stacks)
        elif kind > 0.98 and has_gaps:
            missing = chance.choice([(0, 2**64 - 1, GAP), (call, call, chance.randrange(len(TYPES)))])
            record = HEADER.pack(HEADER.size + 24, GAP, time_ns) + struct.pack("<QQQ", *missing)
        else:
            record = _record(chance, chance.choice(_LONE if kind < 0.96 else TYPES), call, time_ns, has_stacks)
        packed.append(parse(record, 1, event_types, *ids).events)
    cuts = [0, *sorted(chance.choices(range(count), k=3)), count]
    return [Batch(event_types, b"".join(packed[start:end]), end - start) for start, end in zip(cuts, cuts[1:])]  # noqa: B905, RUF007


_NUMBERS = [*map(str, _INTEGERS), "0.5", "-0.5", "2.5", "0.1", "1e16", "9007199254740992", "-1e30", "1e30", "2us", "1s"]
_TEXTS = ["", "a", "ab", "aba", "b", "é", "RED", "GRÜN", "main", "plain", "job", "0x7f00", "\\\\xff", "\udc80"]
_GLOBS = ["*", "a*", "*a", "a?", "ab", "[ab]*", "*[!a]", "*é*", "?", "-*", "*1*", "*e+*", "*.5", "R*", "n?n", "*\\\\x*"]
_FIELDS = "arg0 arg0 arg0 arg1 arg1 ret ret duration duration pid tid name stack colour path ratio at.x lost small"


def random_condition(chance, depth=2):
    """Return the text of a --where."""
    if depth and chance.random() < 0.5:
        parts = [random_condition(chance, depth - 1) for _ in range(chance.randint(1, 3))]
        return f"not ({parts[0]})" if len(parts) == 1 else f"({chance.choice([' and ', ' or ']).join(parts)})"
    field, sign = chance.choice(_FIELDS.split()), chance.choice(["==", "!=", "<", "<=", ">", ">=", "~"])
    if sign == "~":
        return f"{field} ~ '{chance.choice(_GLOBS)}'"
    is_text = field in ("name", "stack") or (field not in ("duration", "pid", "tid") and chance.random() < 0.4)
    return f"{field} {sign} '{chance.choice(_TEXTS)}'" if is_text else f"{field} {sign} {chance.choice(_NUMBERS)}"
