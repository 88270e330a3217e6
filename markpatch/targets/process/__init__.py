"""A running process as a target: its modules, its memory, and stopping it."""
