"""Runs the markpatch command that the arguments give, and then prints the longest that it has held any thread.

The time is in milliseconds, on a line of its own.
"""

import mmap
import os
import runpy
import sys
import time

from markpatch.targets.process.ptrace.tracee import Tracee

since: dict[Tracee, float] = {}
longest = memoryview(mmap.mmap(-1, 8)).cast("d")  # shared, since threads are held by forks of this process
interrupt, release = Tracee.interrupt, Tracee.release


def timed_interrupt(tracee: Tracee) -> None:
    since.setdefault(tracee, time.perf_counter())
    interrupt(tracee)


def timed_release(tracee: Tracee) -> None:
    asked = time.perf_counter()  # the thread may take our processor as it is let go
    release(tracee)
    longest[0] = max(longest[0], asked - since.pop(tracee, asked))


Tracee.interrupt, Tracee.release = timed_interrupt, timed_release
if command := os.fork():  # The command may end its process without returning.
    status = os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])
    print(1000 * longest[0])
    sys.exit(status)
runpy.run_module("markpatch", run_name="__main__")
