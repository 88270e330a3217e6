"""Maps the tracing agent into a process, and gives it orders."""
