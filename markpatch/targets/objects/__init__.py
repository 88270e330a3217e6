"""Patches object files, archives of them, and kernel modules (docs/objects.md).

target.py          has `ObjectTarget`, which commits steps. member.py is one of its object files.
editor.py          applies the steps to that, and changes.py collects what they add.
code_space.py      is the space for trampolines, and unwind_rows.py adds their unwind rules.
layout.py          writes a file that has grown, with the tables of tables.py. verification.py reads it back.
named_patches.py   has `ObjectPatches`, the target of `patch` and `revert`. undoing.py puts the old code back.
fix_merging.py     merges a user's fix into the file, and symbol_versions.py versions a kernel module's new imports.
merging.py         merges markpatch's own compiled C into it, for print_guard.py.
"""
