"""Recording markers as events, and writing the events out."""
