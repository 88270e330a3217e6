"""Describes what can be traced. Markers, USDT notes and functions are the sources of a probe."""
