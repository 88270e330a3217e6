"""What `load` and `unload` share: reaching a process whose control channel is not open yet."""

import socket

from markpatch.targets.process.procfs.maps import DeniedError
from markpatch.targets.process.runtime import channel


def connect_to_new_runtime(pid: int, timeout: float, despite_seccomp: bool) -> socket.socket:
    """Have a process open its control channel, loading the runtime into it if need be, and connect to that."""
    from markpatch.targets.process.ptrace.deputy import ask_deputies, bring_runtime

    try:
        bring_runtime(pid, despite_seccomp)
    except DeniedError as denial:
        if not ask_deputies(pid, despite_seccomp, timeout):
            way_out = f"process {pid}: if it is started with `markpatch run --control`, it is reached without ptrace"
            raise DeniedError(*denial.lines(), way_out) from None
    return channel.connect(pid, timeout, is_expected=True)
