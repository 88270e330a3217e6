"""Unwind tables for added code, in the forms that files, object files and processes have in common."""
