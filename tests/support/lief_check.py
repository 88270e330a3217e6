"""LIEF, as a reader that shares no code with markpatch, reads every extended file that the tests write."""

import lief

from markpatch.elf.file import ElfFile, map_file


def assert_lief_agrees(path):
    """Check that LIEF reads the same segments, sections, symbols and build ID as markpatch."""
    ours = ElfFile(str(path), map_file(str(path))[0])
    options = lief.ELF.ParserConfig()
    options.parse_relocations = options.parse_overlay = False  # they take seconds in a large file
    options.count_mtd = options.DYNSYM_COUNT.SECTION
    theirs = lief.ELF.parse(str(path), options)
    assert [
        (it.raw_flags, it.file_offset, it.virtual_address, it.physical_size, it.virtual_size) for it in theirs.segments
    ] == [(it.flags, it.offset, it.address, it.file_size, it.size) for it in ours.segments]
    assert [(it.name, it.virtual_address, it.offset, it.size) for it in theirs.sections] == [
        (it.name, it.address, it.offset, it.size) for it in ours.sections
    ]
    assert (theirs.interpreter or None, list(theirs.libraries)) == (ours.interpreter, ours.needed)
    if ours.sections:
        for listed, table in (theirs.dynamic_symbols, ours.dynamic_symbols), (theirs.symtab_symbols, ours.symbols):
            if listed:
                assert [(it.name, it.value) for it in listed] == [
                    (it.name, it.value) for it in table.starting_with(b"")
                ]
    build_ids = {note.contents for note in ours.loaded_notes() if (note.owner, note.type) == (b"GNU", 3)}
    assert {bytes(it.description) for it in theirs.notes if it.type == it.TYPE.GNU_BUILD_ID} == build_ids
