"""Describes what can be traced, as a `Probe` (probe.py) whose points have named and typed fields (fields.py).

There are three sources of that record: markers.py, usdt.py and functions.py. This package only describes probes.
markpatch.patching finds patch sites for them and writes their code.
"""
