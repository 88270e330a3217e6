"""The memory that the tool shares with traced processes."""
