"""Brings libmarkpatch into a process, and talks to it over its control channel."""
