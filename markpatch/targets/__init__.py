"""The things that can be patched: linked files, object files and processes."""
