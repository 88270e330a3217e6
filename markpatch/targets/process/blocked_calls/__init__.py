"""Hides a ptrace stop from the system calls that it interrupts."""
