"""Reads ELF files: headers, symbols, relocations, notes and unwind tables.

Start with `ElfFile` in file.py, and with the `Image` (image.py) that it shares with a process's modules.

objects.py, archives.py                       make object files look like linked ones
unwind.py, frame_rules.py, unwind_rows.py     read unwind tables, parse their rules, and unwind a frame by those
link_map.py, library_search.py, versions.py   find the libraries that a file loads, and the versions that it needs
added.py, patch_records.py, patch_layout.py   are the formats of what markpatch adds to a file
patched_view.py                               shows a file's patches to a trace as code of its own

The fixed-size tables are read with `struct` over an mmap. pyelftools needs 5.9 s for 200,000 symbols and 1.3 s for as
many relocations, where `struct` needs 0.08 s, and the same readers have to work on the memory of a process.
"""
