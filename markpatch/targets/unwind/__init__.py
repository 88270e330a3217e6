"""Writes unwind tables for added code, in the forms that files, object files and processes share."""
