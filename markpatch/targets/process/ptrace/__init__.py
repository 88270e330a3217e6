"""Stops the threads of a process, and makes remote calls in them."""
