"""Maps the tracing agent into a process, and drives it with remote calls."""
