"""Programs that confine themselves."""

import functools

from support.tools import FIXTURES
from support.tracing import program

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
_KERNEL_HEADERS = "-idirafter", "/usr/include", "-idirafter", "/usr/include/x86_64-linux-gnu"  # musl-gcc has none


def builder(name, directory):
    """Return a function that builds fixtures/tracing/NAME.c for a key of KINDS, or with some flags."""

    @functools.cache
    def build(kind="dynamic", *flags):
        text = (FIXTURES / f"tracing/{name}.c").read_text()
        headers = _KERNEL_HEADERS if "musl" in kind else ()
        quiet = ["-Wl,--no-warnings"] if "static" in kind else []  # about dlopen
        return program(directory, text, *headers, *quiet, *flags, kind=kind, name="".join([name, "-", kind, *flags]))

    return build
