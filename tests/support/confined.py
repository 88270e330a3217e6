"""Programs that confine themselves."""

import fcntl
import functools
import subprocess
import sys

from support.tools import FIXTURES
from support.tracing import eventually, has_buffers, program

# `forbid` adds a seccomp filter with an action for one system call.
FILTER = """#include <linux/filter.h>
#include <linux/seccomp.h>
static void forbid(int call, unsigned action) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, action), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules});
}
"""
# A program that runs its arguments as a command, for which ptrace is forbidden.
WITHOUT_PTRACE = (
    FILTER
    + "int main(int count, char **words) { forbid(SYS_ptrace, SECCOMP_RET_ERRNO | EPERM); execv(words[1], words + 1); }"
)
_KERNEL_HEADERS = "-idirafter", "/usr/include", "-idirafter", "/usr/include/x86_64-linux-gnu"  # musl-gcc has none


def start_trace(pid, pattern):
    """Return the process of a `markpatch trace`, once that has attached."""
    command = [sys.executable, "-m", "markpatch", "trace", "-e", pattern, "--pid", str(pid)]
    tool = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    eventually(lambda: has_buffers(pid))
    with open(f"/proc/{pid}/mem", "rb") as memory:
        fcntl.flock(memory, fcntl.LOCK_EX)  # the tool holds this until it has attached
    return tool


def builder(name, directory):
    """Return a function that builds fixtures/tracing/NAME.c for a key of KINDS, or with some flags."""

    @functools.cache
    def build(kind="dynamic", *flags):
        text = (FIXTURES / f"tracing/{name}.c").read_text()
        headers = _KERNEL_HEADERS if "musl" in kind else ()
        quiet = ["-Wl,--no-warnings"] if "static" in kind else []  # about dlopen
        return program(directory, text, *headers, *quiet, *flags, kind=kind, name="".join([name, "-", kind, *flags]))

    return build
