"""A program whose probes have every kind of field that a recording stub loads, and the checks of its events.

The guests run these checks too, so this module needs only markpatch.
"""

import random
import struct
from typing import NamedTuple

import markpatch

ROUNDS = 300
_WORDS = 80  # in the program's `given`: the registers, the vector registers, the slots of the stack, and the flags
_FIRST_VECTOR, _FIRST_SLOT = 32, 64


class Machine(NamedTuple):
    """What differs between the instruction sets."""

    registers: list[str]  # as USDT notes name them
    vectors: list[str]
    slots: list[str]  # two words of the stack; the second is found through the frame pointer
    constant: str  # a format
    set_flags: str  # an instruction that sets them all, and changes nothing else
    flag_bits: int


MACHINES = {
    "x86_64": Machine(
        [f"%{name}" for name in ("rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", *(f"r{n}" for n in range(8, 16)))],
        [f"%xmm{n}" for n in range(16)],
        ["8(%rsp)", "-16(%rbp)"],
        "${}",
        "cmp $0x1000, %r8",
        0xCD5,
    ),
    "aarch64": Machine(
        [f"x{n}" for n in range(31)],
        [f"d{n}" for n in range(32)],
        ["[sp, 8]", "[x29, -16]"],
        "{}",
        "cmp x8, #0",
        0xF0000000,
    ),
}
_CONSTANTS = 0, -1, 4096, -4097, 0x7FFFFFFF, 0x123456789ABCDEF, -(1 << 63)
_SIZES = 1, -1, 2, -2, 4, -4, 8, -8  # as in a note, where a negative one is signed


def given(round, index):
    """Return a word of the program's `given`."""
    return (round * _WORDS + index + 1) * 0x9E3779B97F4A7C15 % 2**64 & ~(1 << 62)  # As a double, it is finite.


def _narrowed(value, size):
    return int.from_bytes(value.to_bytes(8, "little")[: abs(size)], "little", signed=size < 0)


def _operands(machine):
    """Return the operands that need no memory, and those on the stack. Each is a text, and its value by round."""

    def number(size, place, index):
        return f"{size}@{place}", lambda round: _narrowed(given(round, index), size)

    def double(place, index):
        return f"8f@{place}", lambda round: struct.unpack("<d", struct.pack("<Q", given(round, index)))[0]

    found = [number(8, name, index) for index, name in enumerate(machine.registers)]
    found += [number(size, machine.registers[index], index) for index, size in enumerate(_SIZES)]
    found += [(f"-8@{machine.constant.format(value)}", lambda _, value=value: value) for value in _CONSTANTS]
    found += [double(name, index) for index, name in enumerate(machine.vectors, _FIRST_VECTOR)]
    slots = enumerate(machine.slots, _FIRST_SLOT)
    return found, [number(size, slot, index) for index, slot in slots for size in _SIZES]


def _probes(machine):
    """Return the operands of each probe: first those that need no memory, and then those on the stack."""
    return [[operands[at : at + 12] for at in range(0, len(operands), 12)] for operands in _operands(machine)]


def source(isa):
    """Return the C text of the program, which is some definitions and then fixtures/tracing/recorded_sites.h."""
    machine = MACHINES[isa]

    def notes(probes, first):
        texts = (" ".join(text for text, _ in operands) for operands in probes)
        return " ".join(f'NOTE("p{number}", "0", "{text}") ROOM' for number, text in enumerate(texts, first))

    in_registers, on_stack = _probes(machine)
    return f"""#define ROUNDS {ROUNDS}
#define FLAG_BITS {machine.flag_bits}UL
#define PROBES_OF_REGISTERS {notes(in_registers, 0)}
#define PROBES_OF_THE_STACK {notes(on_stack, len(in_registers))}
#define PROBE_BEFORE_NEW_FLAGS NOTE("last", "0", "8@{machine.registers[2]}") "{machine.set_flags}\\n"
#include "tracing/recorded_sites.h"
"""


def _shown_by(path, *arguments, **options):
    with markpatch.trace("app:*", command=[path, *arguments], **options) as trace:
        events = [(event.marker, event.args) for event in trace]
    assert (trace.status, trace.dropped, trace.notices) == (0, 0, []), (trace.status, trace.dropped, trace.notices)
    return events


def check_fields(path, isa):
    """The program checks that its registers and flags are kept, and that most of its hits use only a stub's stack."""
    probes = [operands for some in _probes(MACHINES[isa]) for operands in some]
    expected = []
    for round in range(2 * ROUNDS):  # In the second half, the slots are in another page than the stub's frame.
        expected += [(f"app:p{n}", tuple(value(round) for _, value in probe)) for n, probe in enumerate(probes)]
        expected.append(("app:last", (given(round, 2),)))
    found = _shown_by(path, "fields")
    assert found == expected, next(pair for pair in zip([*found, None], expected, strict=False) if pair[0] != pair[1])


_EDGES = 0, 1, 5, 127, 128, 255, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, -1, -128, -(2**31), -(2**63)
_EDGE_SIZES = -1, 2, -4, 4, -8, 8  # of the arguments of app:edges


def _condition(chooser, depth):
    """Return a random condition, which means the same to --where as to Python."""
    if depth == 0:
        operator = chooser.choice(["==", "!=", "<", "<=", ">", ">="])
        return f"arg{chooser.randrange(len(_EDGE_SIZES))} {operator} {chooser.choice(_EDGES)}"
    left, right = (_condition(chooser, chooser.randrange(depth)) for _ in range(2))
    return f"{chooser.choice(['', 'not '])}({left} {chooser.choice(['and', 'or'])} {right})"


def check_condition(path, seed):
    """The program checks that most of its hits use only a stub's stack, whether they pass or not."""
    condition, count = _condition(random.Random(seed), 3), len(_EDGES)
    pairs = [(_EDGES[hit % count], _EDGES[hit // count % count]) for hit in range(3 * count**2)]
    events = [tuple(_narrowed(pair[n % 2] % 2**64, size) for n, size in enumerate(_EDGE_SIZES)) for pair in pairs]
    passing = [args for args in events if eval(condition, {f"arg{n}": value for n, value in enumerate(args)})]
    found = _shown_by(path, "edges", *(str(edge % 2**64) for edge in _EDGES), where=condition)
    assert [args for _, args in found] == passing, condition
