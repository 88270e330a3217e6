"""A process that is on its way out is told from one that lives, so that a failure to reach it is no news."""

import ctypes
import os
import signal
import subprocess

from markpatch.errors import RefusedError
from markpatch.targets.process.procfs.maps import has_ended, is_ending
from markpatch.tracing.control.notices import Notices

PTRACE_CONT, PTRACE_SEIZE, PTRACE_O_TRACEEXIT = 7, 0x4206, 0x40


def ptrace(request, pid, data):
    assert ctypes.CDLL(None).ptrace(*map(ctypes.c_long, (request, pid, 0, data))) == 0


def notices_of_a_failure(pid):
    notices = Notices([])
    with notices.on_failure(pid, "it is not traced"):
        raise RefusedError("it cannot be reached")
    return notices.messages


def test_a_process_that_still_has_its_memory_may_be_ending():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        pid = process.pid
        assert (is_ending(pid), notices_of_a_failure(pid)) == (False, ["it cannot be reached (it is not traced)"])
        ptrace(PTRACE_SEIZE, pid, PTRACE_O_TRACEEXIT)  # This holds it at the very start of its exit.
        process.terminate()
        os.waitpid(pid, 0)
        ptrace(PTRACE_CONT, pid, signal.SIGTERM)
        os.waitpid(pid, 0)
        try:
            assert (has_ended(pid), is_ending(pid), notices_of_a_failure(pid)) == (False, True, [])
        finally:
            ptrace(PTRACE_CONT, pid, 0)
