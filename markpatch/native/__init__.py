"""Our compiled C: the agent and the runtime, from the package or else from a compiler."""
