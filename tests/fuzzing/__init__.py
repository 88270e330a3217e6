"""Seeded mutation fuzzing of markpatch's own parsers. `make fuzz` runs it at length, and a test briefly."""
