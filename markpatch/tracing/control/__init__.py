"""Attaches to processes, follows them through dlopen, fork and exec, and detaches."""
