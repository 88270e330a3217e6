"""Writes and reads the files that `record` makes."""
