"""Reads what /proc says of a process, without stopping it."""
