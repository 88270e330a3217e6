"""A linked file as a target: its edits, its added segment, and writing the result safely."""
