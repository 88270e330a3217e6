"""DWARF unwinding rules for added code."""

from collections.abc import Sequence

from markpatch.model import IsaName

_STACK_AND_PC = {"x86-64": (7, 16, 8), "i386": (4, 8, 4)}  # DWARF's register numbers, and the word size


def uleb(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + uleb(value >> 7)


def sleb(value: int) -> bytes:
    return bytes([value & 0x7F]) if -0x40 <= value < 0x40 else bytes([value & 0x7F | 0x80]) + sleb(value >> 7)


def advance(distance: int) -> bytes:
    return b"\x04" + distance.to_bytes(4, "little") if distance else b""


def define_frame(register: int, offset: int) -> bytes:
    """The caller's stack pointer is this register plus an offset."""
    return b"\x0c" + uleb(register) + uleb(offset)


def saved_at(register: int, words_below: int) -> bytes:
    return b"\x05" + uleb(register) + uleb(words_below)


def unchanged(register: int) -> bytes:
    return b"\x08" + uleb(register)


def undefined(register: int) -> bytes:
    return b"\x07" + uleb(register)


def interrupting(stack: int, pushed: int) -> bytes:
    """A frame that has pushed this many bytes on the stack of the code it interrupts.

    libgcc tells frames apart by their frame address, so this one may not share that code's.
    """
    return define_frame(stack, pushed + 4) + computed(stack, pushed)


def computed(register: int, offset: int) -> bytes:
    """The caller's value of a register is its value here plus an offset."""
    expression = bytes([0x70 + register]) + sleb(offset)
    return b"\x16" + uleb(register) + uleb(len(expression)) + expression


def resuming_frame(isa: IsaName, start: int, rows: Sequence[tuple[int, int, bool]]) -> bytes | None:
    """Rules that make a trampoline look as if it had interrupted the code that it was moved from.

    Each row is an offset in the trampoline, the original address that stands for it, and whether a
    return address has been pushed. The unwinder then goes on with the original function's own rules.
    Only x86 has a DWARF register for the program counter that libgcc can compute from.
    """
    if isa not in _STACK_AND_PC:
        return None
    stack, pc, word = _STACK_AND_PC[isa]
    rules, position = b"", 0
    for offset, original, has_pushed in rows:
        rules += (
            advance(offset - position)
            + interrupting(stack, word * has_pushed)
            + computed(pc, original - start - offset)
        )
        position = offset
    return rules
