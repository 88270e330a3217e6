"""Prepares a command to be started, and finds the libraries that it will load."""
