"""Tells a process's unwinders and debuggers about the code that markpatch adds."""
