"""Writes an object file whose sections have changed their sizes. LIEF lays it out again.

LIEF 1.0 does that well, but what it writes into the tables is not what it read. It sends a relocation to the wrong
symbol where local names repeat, exchanges relocations that share an offset, leaves a symbol table's count of locals as
it was, misaligns a table that it has rebuilt, and overwrites gcc's .init_array and notes. Adding a section raises
IndexError. So it is asked only to make space, and each section then gets its bytes from `tables`.
"""

import lief

from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.objects import ObjectFile
from markpatch.errors import RefusedError
from markpatch.targets.objects.changes import ObjectChanges
from markpatch.targets.objects.tables import NewSection, new_sections
from markpatch.targets.objects.verification import check_rewritten

_STEP = 64  # sections grow by multiples of this, which keeps those after them aligned


def rewrite(changes: ObjectChanges, data: bytes) -> bytes:
    """Return the file with all its changes. `data` is the file with its data edits already applied."""
    elf = ObjectFile(changes.elf.path, data)
    sections = new_sections(changes, elf)
    result = _with_contents(ElfFile(elf.path, _with_sections_grown(elf, sections)), elf.header, sections)
    check_rewritten(changes, data, result)
    return result


def _with_sections_grown(elf: ObjectFile, sections: list[NewSection]) -> bytes:
    """Have LIEF enlarge each section that has grown, and return the resulting file."""
    growths = {index: len(sections[index].contents) - elf.sections[index].size for index in range(elf.section_count)}
    growths = {index: growth for index, growth in growths.items() if growth > 0}
    if not growths:
        return bytes(elf.data)
    lief.logging.disable()
    lief.disable_leak_warning()  # The command exits without collecting its objects, which LIEF would list as leaks.
    reading = lief.ELF.ParserConfig()
    reading.parse_relocations = reading.parse_symtab_symbols = reading.parse_notes = False
    binary = lief.ELF.parse(bytes(elf.data), reading)
    if binary is None or len(binary.sections) != elf.section_count:
        raise RefusedError(f"{elf.path}: cannot be rewritten: LIEF cannot read it")
    for index, growth in growths.items():
        binary.extend(binary.sections[index], growth + -growth % _STEP)
    writing = lief.ELF.Builder.config_t()
    writing.static_symtab = writing.symtab = writing.rela = writing.notes = False
    return binary.write_to_bytes(writing)


def _with_contents(grown: ElfFile, header: headers.Header, sections: list[NewSection]) -> bytes:
    """Write every section's contents and header into the file that LIEF has laid out.

    New sections go at the end, and the section headers then follow them.
    """
    data, pointer_size, table = bytearray(grown.data), grown.pointer_size, bytearray()
    for index, (section, contents) in enumerate(sections):
        if index < len(grown.sections):
            offset = grown.sections[index].offset
        else:
            data += bytes(-len(data) % pointer_size)
            offset = len(data)
        data[offset : offset + len(contents)] = contents
        size = section.size if section.type in (0, headers.SHT_NOBITS) else len(contents)
        table += headers.SECTION[pointer_size].pack(*section._replace(offset=offset, size=size)[:-1])
    start = grown.header.shoff
    if len(sections) > len(grown.sections) or start % pointer_size:
        data += bytes(-len(data) % pointer_size)
        start = len(data)
    data[start : start + len(table)] = table
    data[: headers.HEADER[pointer_size].size] = headers.HEADER[pointer_size].pack(
        *header._replace(shoff=start, shnum=len(sections))
    )
    return bytes(data)
