"""Finds a file's restartable sequences: code that the kernel knows by its address, and abandons if it is interrupted.

Each has a `struct rseq_cs` (linux/rseq.h), by convention in the section __rseq_cs. A stripped file may have no
sections, and the convention is not binding, so the rest of the data is searched for such a structure too.
"""

import re
import struct
from collections.abc import Iterator

from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.pointers import data_ranges
from markpatch.native.byte_search import find_in_code
from markpatch.regexes import regex

SIGNATURE_SIZE = 4  # the kernel checks the bytes just before an abort handler

_SECTION = "__rseq_cs"
_SIZE = 32  # and the alignment
_START, _LENGTH, _ABORT = 8, 16, 24
_LENGTH_FIELD = struct.Struct(f"<{_LENGTH}xQ{_SIZE - _ABORT}x")  # It rules out most data, and quickly.
_LENGTH_LIMIT = 64 << 10
# Version 0, a few flags, the start, and a length of less than 64 KiB.
_DESCRIPTOR = regex(rb"\0\0\0\0[\0-\x07]\0\0\0.{8}(?!\0\0)..\0{6}", re.DOTALL)


class RestartableSequence(NamedTuple):
    """The addresses of one critical section."""

    start: int
    end: int  # just after the instruction that commits
    abort: int


def restartable_sequences(elf: ElfFile) -> list[RestartableSequence]:
    """Return the critical sections of a file.

    Outside __rseq_cs, a structure counts only if its abort handler has the signature that C libraries register.
    """
    named = [(section.address, section.address + section.size) for section in elf.sections if section.name == _SECTION]
    found = [sequence for start, end in named for sequence in _sequences_in(elf, start, end)]
    signature = elf.architecture.threads.rseq_signature
    if next(find_in_code(elf, signature), None) is None:
        return found
    for start, end in data_ranges(elf):
        for sequence in _sequences_in(elf, start, end):
            if elf.read_up_to(sequence.abort - SIGNATURE_SIZE, SIGNATURE_SIZE) == signature:
                found.append(sequence)
    return list(dict.fromkeys(found))


def _sequences_in(elf: ElfFile, start: int, end: int) -> Iterator[RestartableSequence]:
    """Yield every aligned structure in a range that looks like a struct rseq_cs."""
    start += -start % _SIZE
    data = elf.read_up_to(start, end - start) if start < end else b""
    lengths = _LENGTH_FIELD.iter_unpack(data[: len(data) - len(data) % _SIZE])
    for offset in (index * _SIZE for index, (length,) in enumerate(lengths) if 0 < length < _LENGTH_LIMIT):
        if not _DESCRIPTOR.match(data, offset):
            continue
        first, abort = (elf.pointer(start + offset + field) for field in (_START, _ABORT))
        if isinstance(first, int) and isinstance(abort, int) and elf.is_code(first) and elf.is_code(abort):
            length = int.from_bytes(data[offset + _LENGTH : offset + _ABORT], "little")
            yield RestartableSequence(first, first + length, abort)
