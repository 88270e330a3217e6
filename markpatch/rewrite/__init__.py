"""Changing programs: plans, the edits that carry them out in a file, and writing that file safely."""
