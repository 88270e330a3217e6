"""Describes what can be traced, as a `Probe` (probe.py) whose points have named and typed fields (fields.py).

usdt.py makes such records for USDT probes and functions.py for a function's entry and return, and sources.py is the way
in to both. A compiled marker has its points in the program already, so markers.py gives only its fields. This package
only describes probes: markpatch.patching finds patch sites for them and writes their code.

source_lines.py makes the probes of source lines, and patched_functions.py those of a function that has a named patch.
values/ says where a variable is, for a probe and for the arguments of `patch --call`.
"""
