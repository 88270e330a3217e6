"""Reads source lines, inlining and function signatures from DWARF, with libdw (libdw.py)."""
