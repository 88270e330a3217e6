"""Brings processes into a live trace, follows them, and takes them out again. tracing/session.py drives it.

preflight.py        refuses a trace that cannot work, before anything has changed.
attach.py           is the ptrace backend. `PtraceBackend.attach` is where a process is attached to.
attachments.py      plans what it changes in one process.
matcher.py          finds the markers, USDT probes and functions that `attach` is to switch on.
channel_backend.py  has the runtime record instead, where ptrace is forbidden.
monitor.py          calls `attach` again after a dlopen or an exec, from a thread of its own.
patch_stacks.py     lets --stack pass through the code of live patches.
detach.py           puts every process back as it was.

A root is the command, or a process that --pid names. A process has joined a trace once it has mapped the trace's
buffers. It can be in several traces at once; the tracing agent keeps a session for each, in a numbered slot.
"""
