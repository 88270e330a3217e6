"""The kinds of payload that the planner can put into a program: probes, a user's assembly or bytes, and barriers."""
