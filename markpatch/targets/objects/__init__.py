"""Patches object files, archives of them, and kernel modules (docs/objects.md)."""
