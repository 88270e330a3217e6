"""Reads and writes .ARM.exidx, by which Arm programs unwind.

A row is two words: where some code starts, and how to unwind it.
"""

import re
import struct
from collections.abc import Iterator, Sequence

from markpatch.arch.arm.operands import CORE_NUMBERS
from markpatch.arch.interface import AddedRow, IndexRow, IndexRules, PoppedFrame, Reader, SavedAt, UnwindIndex
from markpatch.regexes import regex

_ROW = struct.Struct("<II")
_CANNOT_UNWIND = 1
_IS_INLINE = 1 << 31  # otherwise the second word is the distance to the instructions
_SHORT_FORM, _LONG_FORM = 0x80, 0x81  # the first bytes of the entries that have no personality routine of their own
_FP, _SP, _LR, _PC = 11, 13, 14, 15
# Instructions. The first two have the number of words in their low bits, and the third that of a register.
_RAISE, _LOWER, _STACK_FROM, _FINISH, _POP_LOW, _POP_HIGH = 0x00, 0x40, 0x90, 0xB0, 0xB100, 0x8000
_POP_RANGE, _RAISE_FAR, _POP_VECTORS, _POP_VECTOR_RANGE = 0xA0, 0xB2, (0xC8, 0xC9), 0xD0
_LONGEST_STEP = 256
_INSTRUCTION = regex(rb"[\x80-\x8f\xb1\xb3\xc6-\xc9].|\xb2[\x80-\xff]*.|.", re.DOTALL)
_UP_TO_FINISH = regex(rb"(?:[\x80-\x8f\xb1\xb3\xc6-\xc9].|\xb2[\x80-\xff]*.|[^\xb0])*", re.DOTALL)


def _follow(address: int, word: int) -> int:
    """Return the address that a prel31 word at an address points to."""
    return address + (word & 0x3FFFFFFF) - (word & 0x40000000)


def _distance(address: int, target: int) -> int:
    """Return the prel31 word for `address` that points to `target`."""
    return target - address & 0x7FFFFFFF


def _has_head(entry: bytes) -> bool:
    """Return whether the words that give an entry's size are there. A damaged row may point outside the file."""
    return len(entry) >= 8 or (len(entry) >= 4 and bool(entry[3] & _SHORT_FORM))


def _handlers(read: Reader, table: int) -> int | None:
    """Return the address of an entry's language-specific data, if it has any.

    That data follows the personality routine's address and the unwind instructions.
    """
    head = read(table, 8)
    return None if len(head) < 8 or head[3] & 0x80 else table + 8 + 4 * head[7]


def _instructions(words: bytes) -> bytes:
    """Convert between unwind instructions and the words that hold them, most significant byte first."""
    return b"".join(words[at : at + 4][::-1] for at in range(0, len(words), 4))


def _move_stack(distance: int) -> bytes:
    steps = (min(left, _LONGEST_STEP) for left in range(abs(distance), 0, -_LONGEST_STEP))
    return bytes((_RAISE if distance > 0 else _LOWER) | step // 4 - 1 for step in steps)


def _pop(register: int) -> bytes:
    return (_POP_LOW | 1 << register if register < 4 else _POP_HIGH | 1 << register - 4).to_bytes(2, "big")


def _popped_registers(instruction: bytes) -> list[int]:
    """Return the core registers that an unwind instruction pops."""
    first, mask = instruction[0], int.from_bytes(instruction, "big")
    if first & 0xF0 == _POP_RANGE:
        return [*range(4, 5 + (first & 7)), *[_LR] * (first >> 3 & 1)]
    mask = (mask & 0xFFF) << 4 if first & 0xF0 == _POP_HIGH >> 8 else mask & 15 if first == _POP_LOW >> 8 else 0
    return [register for register in range(16) if mask >> register & 1]


def _stack_distance(instruction: bytes) -> int | None:
    """Return how far an unwind instruction moves the stack pointer, if it restores no core register."""
    first = instruction[0]
    if first < 2 * _LOWER:
        return (4 * (first & 0x3F) + 4) * (-1 if first & _LOWER else 1)
    if first == _RAISE_FAR:
        return 0x204 + 4 * sum((byte & 0x7F) << 7 * index for index, byte in enumerate(instruction[1:]))
    if first in _POP_VECTORS:
        return 8 * ((instruction[-1] & 15) + 1)
    return 8 * ((first & 7) + 1) if first & 0xF8 == _POP_VECTOR_RANGE else None


class ExceptionIndex(UnwindIndex):
    """The format of .ARM.exidx. Linkers merge equal neighbouring rows, so one row may span several functions."""

    segment_type = 0x70000001
    row_size = _ROW.size
    lookup_lag = 2

    def rows(self, read: Reader, address: int, size: int) -> Iterator[IndexRow]:
        data = read(address, size)
        for at, (code, how) in enumerate(_ROW.iter_unpack(data[: len(data) & ~7])):
            row = address + _ROW.size * at
            is_apart = how != _CANNOT_UNWIND and not how & _IS_INLINE
            table = _follow(row + 4, how)
            can_unwind = _has_head(read(table, 8)) if is_apart else how != _CANNOT_UNWIND
            handlers = _handlers(read, table) if is_apart else None
            yield IndexRow(_follow(row, code) & ~1, row, can_unwind, handlers)

    def rules_of(self, read: Reader, row: IndexRow) -> IndexRules:
        at = row.address + 4
        if not (how := int.from_bytes(read(at, 4), "little")) & _IS_INLINE:
            at = _follow(at, how)
        data = _instructions(read(at, 8 + 4 * 255))
        if data[0] == _SHORT_FORM:
            return IndexRules(data[1:4])
        if data[0] & _SHORT_FORM:
            return IndexRules(data[2 : 4 + 4 * data[1]])
        return IndexRules(data[5 : 8 + 4 * data[4]], _follow(at, int.from_bytes(data[:4], "big")))

    def popping(self, base: int, size: int, saved: Sequence[SavedAt]) -> bytes:
        instructions, at = b"" if base == _SP else bytes([_STACK_FROM | base]), 0
        latest = _PC  # the register that the last instruction pops
        for register, offset in sorted(saved, key=lambda place: place.offset):
            if register > _PC:
                continue
            if offset == at and 4 <= latest < register:  # One instruction pops any of r4 and above, in their order.
                mask = int.from_bytes(instructions[-2:], "big") | int.from_bytes(_pop(register), "big")
                instructions = instructions[:-2] + mask.to_bytes(2, "big")
            else:
                instructions += _move_stack(offset - at) + _pop(register)
            latest, at = register, offset + 4
        return instructions + _move_stack(size - at)

    def popped_by(self, instructions: bytes) -> PoppedFrame | None:
        base, size, saved = _SP, 0, list[SavedAt]()
        for instruction in _INSTRUCTION.findall(instructions):
            if instruction[0] == _FINISH:
                break
            if instruction[0] & 0xF0 == _STACK_FROM and not saved:
                base, size = instruction[0] & 15, 0
            elif registers := _popped_registers(instruction):
                saved += (SavedAt(register, size + 4 * index) for index, register in enumerate(registers))
                size += 4 * len(registers)
            elif (distance := _stack_distance(instruction)) is not None:
                size += distance
            else:
                return None
        return None if any(place.register in (_SP, _PC) for place in saved) else PoppedFrame(base, size, saved)

    def before_return(self, mnemonic: str, operands: str) -> bytes | None:
        if (mnemonic, operands) == ("bx", "lr"):
            return b""
        if mnemonic.removesuffix(".w") == "pop" and "pc" in operands:
            return b"".join(_pop(CORE_NUMBERS.get(name, _PC)) for name in re.findall(r"\w+", operands))
        return None

    def past_the_stub(self, base: int) -> bytes | None:
        """Pop the site's r4 to r14 and the stub's return address, which c_src/dispatcher/arch/arm.S keeps at r11."""
        return bytes([_STACK_FROM | _FP]) + (_POP_HIGH | 0xFFF).to_bytes(2, "big") if base == _FP else None

    def whole_row(self, rules: IndexRules | None) -> bytes | None:
        if rules is None:
            return _ROW.pack(0, _CANNOT_UNWIND)
        needed = _UP_TO_FINISH.match(rules.instructions)
        if rules.personality is not None or needed is None or len(needed[0]) > 3:
            return None
        return bytes(4) + _instructions(bytes([_SHORT_FORM]) + needed[0].ljust(3, bytes([_FINISH])))

    def entry(self, rules: IndexRules, address: int) -> bytes:
        if rules.personality is None:
            head, end = bytes([_LONG_FORM]), bytes(4)  # an empty list of descriptors
        else:
            head, end = _distance(address, rules.personality).to_bytes(4, "big"), b""
        instructions = rules.instructions + bytes([_FINISH]) * (-(len(head) + 1 + len(rules.instructions)) % 4)
        more_words = (len(head) % 4 + 1 + len(instructions)) // 4 - 1
        return _instructions(head + bytes([more_words]) + instructions) + end

    def compiled_rows(self, table: bytes, address: int) -> tuple[list[AddedRow], bytes]:
        rows, entries = [], bytearray(len(table))
        for number, (code, how) in enumerate(_ROW.iter_unpack(table[: len(table) & ~7])):
            row = address + _ROW.size * number
            entry = None if how == _CANNOT_UNWIND else row if how & _IS_INLINE else _follow(row + 4, how)
            _ROW.pack_into(entries, row - address, how, 0)  # with an empty list of descriptors
            rows.append(AddedRow(_follow(row, code) & ~1, entry))
        return rows, bytes(entries)

    def extended(self, table: bytes, old_address: int, new_address: int, added: Sequence[AddedRow]) -> bytes:
        rows: list[tuple[int, int, int | None]] = []  # the start, the second word, and any entry that it points to
        for number, (code, how) in enumerate(_ROW.iter_unpack(table[: len(table) & ~7])):
            old = old_address + _ROW.size * number
            is_apart = how != _CANNOT_UNWIND and not how & _IS_INLINE
            rows.append((_follow(old, code), how, _follow(old + 4, how) if is_apart else None))
        rows += [(start, _CANNOT_UNWIND, entry) for start, entry in added]
        copy = bytearray()
        # Of two rows with one start, the later holds, and the sort keeps an added row later.
        for start, how, entry in sorted(rows, key=lambda row: row[0] & ~1):
            new = new_address + len(copy)
            copy += _ROW.pack(_distance(new, start), how if entry is None else _distance(new + 4, entry))
        return bytes(copy)


EXCEPTION_INDEX = ExceptionIndex()
