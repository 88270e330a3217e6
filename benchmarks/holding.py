"""Traces a PostgreSQL server for a moment, and prints the longest that any thread was held, in milliseconds."""

import mmap
import sys
import time

import markpatch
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
with markpatch.trace("postgresql:query__*", pid=int(sys.argv[1]), children=True, count=100) as trace:
    list(trace)
print(1000 * longest[0])
