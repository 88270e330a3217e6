"""Reads source lines, inlining, types, variables and function signatures from DWARF, with libdw (libdw.py).

Start with debug_info.py, which opens a file's debug information. entries.py, types.py and lines.py read its parts, and
each other module answers one question from those, such as where a source line begins (line_places.py).
"""
