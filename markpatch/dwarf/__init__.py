"""Reads source lines, inlining, types, variables and function signatures from DWARF, with libdw (libdw.py)."""
