"""Counts events and times spans, for `stat`."""
