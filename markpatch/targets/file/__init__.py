"""Patches a linked file: computes its edits, adds a segment, and writes the result safely.

target.py          has `FileTarget`, which commits steps. edits.py turns those into edits of the file.
added_segment.py   is the space for added code. extension.py and layout.py add it to the file.
dynamic.py         adds relocations, imports and libraries, and version_needs.py the versions of those imports.
output.py          writes the copy, and names it once verification.py has read it back.
named_patches.py   has `FilePatches`, the target of `patch` and `revert`.
link_space.py      is the added segment as the linker of fixes sees it. imports.py looks up a fix's new imports.
record_space.py    finds a place for the record of a patch that adds no segment.
reverting.py       takes a patch out, by undo_record.py if it can. Object files use these three too.
"""
