"""Opens a file's DWARF with pyelftools. That is slow to import, so only a file that has DWARF brings this in."""

from typing import Any

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import Section


class _FileWithoutHashTables(ELFFile):
    """To find any section, pyelftools parses every hash table, which takes it 0.1 s in a large program."""

    def _make_gnu_hash_section(self, section_header: Any, name: str) -> Any:
        return Section(section_header, name, self)

    _make_elf_hash_section = _make_gnu_hash_section


def read_dwarf(stream: Any) -> Any:
    """Return the DWARFInfo of an ELF file. On a damaged file this raises whatever pyelftools does."""
    return _FileWithoutHashTables(stream).get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)
