"""A running process as a target. Start with `ProcessTarget` in target.py.

modules.py          opens a process, and finds the executable and the libraries in its memory.
open_files.py       keeps the files of those, which processes share.
probes.py           switches a module's probes. Their code is a patch set (patch_sets.py) in a scratch region.
transaction.py      writes a plan's steps to memory.
live_patches/       puts named patches in, and takes them out.
procfs/             reads /proc, and stops nothing.
ptrace/             stops threads from a helper process, and makes remote calls in them.
blocked_calls/      hides a stop from the system calls that it interrupts.
unwinding/          tells unwinders and debuggers about added code.
agent/, runtime/    bring the tracing agent and libmarkpatch into a process, and talk to them.
launch/             prepares a command to be started.

A remote call is a system call or a function call that a stopped thread makes for markpatch. A module's bias is what
loading has added to the addresses in its file; a run-time address includes it.
"""
