"""Parses and applies the expression of `--where`."""
