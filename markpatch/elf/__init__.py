"""Reads ELF files: headers, symbols, relocations, notes and unwind tables.

pyelftools reads DWARF. The fixed-size tables are read with `struct` over an mmap instead: pyelftools needs 5.9 s for
200,000 symbols and 1.3 s for as many relocations, where `struct` needs 0.08 s, and the same readers have to work on the
memory of a process.
"""
