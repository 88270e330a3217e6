"""Finds every value in a file that may be a pointer."""

from collections.abc import Iterator

from markpatch.elf.file import ElfFile
from markpatch.elf.headers import SHF_ALLOC, SHT_PROGBITS
from markpatch.elf.relocations import word_code
from markpatch.model import Pointer

_ARRAYS = (14, 15, 16)  # the section types of the arrays of constructors and destructors


def data_ranges(elf: ElfFile, with_code: bool = False) -> list[tuple[int, int]]:
    """Return the (start, end) ranges of the program's own loaded data, and also of its code if `with_code`.

    The dynamic linker's tables are left out, unless the file has no sections to tell them by.
    """
    if not elf.sections:
        return [(segment.address, segment.address + segment.file_size) for segment in elf.loads]
    return [
        (section.address, section.address + section.size)
        for section in elf.sections
        if section.flags & SHF_ALLOC
        and section.type in (SHT_PROGBITS, *_ARRAYS)
        and elf.holds(section.address, section.size)
        and (with_code or not elf.is_code(section.address))
    ]


def pointers_between(elf: ElfFile, low: int, high: int) -> Iterator[tuple[int, Pointer]]:
    """Yield (address, value) for each pointer into the range from `low` to `high`, or to another module.

    In a file with a fixed address, any aligned word that looks like a pointer counts as one.
    """
    for relocation in elf.relocations.except_beyond(elf.architecture.relocations.relative, high):
        value = elf.resolve(relocation) if relocation.type and elf.segment_at(relocation.address) else None
        if value is not None and (not isinstance(value, int) or low <= value < high):
            yield relocation.address, value
    if elf.is_position_independent:
        words = ((address, elf.word_at(address)) for address in elf.relocations.packed())
        yield from ((address, word) for address, word in words if low <= word < high)
        return
    for start, end in data_ranges(elf, with_code=True):
        start += -start % elf.pointer_size
        if (size := (end - start) // elf.pointer_size * elf.pointer_size) > 0:
            view = memoryview(elf.read(start, size)).cast(word_code(elf.pointer_size))  # type: ignore[call-overload]
            yield from (
                (start + index * elf.pointer_size, word) for index, word in enumerate(view) if low <= word < high
            )
