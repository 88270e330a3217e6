"""Checks that markers are placed and ordered correctly. A rule is a small function that yields findings."""
