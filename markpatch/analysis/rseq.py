"""Finds a file's restartable sequences: code that the kernel knows by its address, and abandons if it is interrupted.

Each has a `struct rseq_cs` (linux/rseq.h), by convention in the section __rseq_cs. A stripped file may have no
sections, and the convention is not binding, so the rest of the data is searched for such a structure too.
"""

import functools
import operator
from collections.abc import Iterable, Iterator

from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.pointers import data_ranges
from markpatch.native.byte_search import find_in_code

SIGNATURE_SIZE = 4  # the kernel checks the bytes just before an abort handler

_SECTION = "__rseq_cs"
_SIZE = 32  # and the alignment
_START, _LENGTH, _ABORT = 8, 16, 24
# A descriptor has version 0, a few flags, and a length that is above 0 and below 64 KiB.
_FLAGS, _MOST_FLAGS = 4, 7
_ZERO_BYTES = 0, 1, 2, 3, 5, 6, 7, *range(_LENGTH + 2, _ABORT)
_IS_ZERO = bytes([1]) + bytes(255)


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
    signature = elf.architecture.rseq_signature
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
    for offset in _descriptor_offsets(data[: len(data) - len(data) % _SIZE]):
        first, abort = (elf.pointer(start + offset + field) for field in (_START, _ABORT))
        if isinstance(first, int) and isinstance(abort, int) and elf.is_code(first) and elf.is_code(abort):
            length = int.from_bytes(data[offset + _LENGTH : offset + _ABORT], "little")
            yield RestartableSequence(first, first + length, abort)


def _descriptor_offsets(data: bytes) -> Iterator[int]:
    """Yield the offsets at which the version, the flags and the length are those of a descriptor.

    Each byte of the structure is tested at all offsets at once, as a large integer with a byte for each offset.
    """
    count = len(data) // _SIZE

    def any_bits(positions: Iterable[int]) -> bytes:
        columns = (int.from_bytes(data[position::_SIZE], "little") for position in positions)
        return functools.reduce(operator.or_, columns).to_bytes(count, "little")

    has_zeros = int.from_bytes(any_bits(_ZERO_BYTES).translate(_IS_ZERO), "little")
    is_empty = int.from_bytes(any_bits([_LENGTH, _LENGTH + 1]).translate(_IS_ZERO), "little")
    fits, index = (has_zeros & ~is_empty).to_bytes(count, "little"), -1
    while (index := fits.find(1, index + 1)) >= 0:
        if data[index * _SIZE + _FLAGS] <= _MOST_FLAGS:
            yield index * _SIZE
