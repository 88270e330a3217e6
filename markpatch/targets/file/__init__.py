"""Patches a linked file: computes its edits, adds a segment, and writes the result safely."""
