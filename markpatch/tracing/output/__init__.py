"""Writes events as text, JSON Lines or a timeline."""
