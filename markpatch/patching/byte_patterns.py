"""Finds code by its bytes, for a PLACE such as `bytes:48 8b ?? 05`."""

import re
from collections.abc import Iterator

from markpatch.elf.file import ElfFile
from markpatch.elf.headers import SHF_ALLOC, SHF_EXECINSTR, SHT_PROGBITS


def parse_byte_pattern(text: str) -> re.Pattern[bytes]:
    """Compile pairs of hexadecimal digits, where `??` is any byte. Raises ValueError with the cause."""
    if not re.fullmatch(r"(?:\s*(?:[0-9a-fA-F]{2}|\?\?))+\s*", text):
        raise ValueError("each byte must be two hexadecimal digits, or ?? for any")
    pairs = re.findall(r"\S\S", text)
    if set(pairs) == {"??"}:
        raise ValueError("it needs a byte other than ??")
    return re.compile(b"".join(b"." if pair == "??" else rb"\x" + pair.encode() for pair in pairs), re.DOTALL)


def addresses_matching(elf: ElfFile, pattern: re.Pattern[bytes]) -> Iterator[int]:
    """Yield each address in a file's code at which some bytes are, and an instruction could start."""
    alignment = min(isa.alignment for isa in elf.architecture.instruction_sets)
    return _search(elf, pattern, elf.code_ranges, alignment)


def data_matching(elf: ElfFile, pattern: re.Pattern[bytes]) -> Iterator[int]:
    """Yield each address in a file's loaded data at which some bytes are."""
    sections = (section for section in elf.sections if section.type == SHT_PROGBITS and section.name != ".got")
    data = (section for section in sections if section.flags & (SHF_ALLOC | SHF_EXECINSTR) == SHF_ALLOC)
    return _search(elf, pattern, [(section.address, section.address + section.size) for section in data], 1)


def _search(elf: ElfFile, pattern: re.Pattern[bytes], ranges: list[tuple[int, int]], alignment: int) -> Iterator[int]:
    for start, end in ranges:
        code, at = elf.read_stored(start, end - start), 0
        while found := pattern.search(code, at):
            if (start + found.start()) % alignment == 0:
                yield start + found.start()
            at = found.start() + 1
