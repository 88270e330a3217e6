"""Running processes: starting them with the runtime, talking to it, and switching their markers from outside."""
