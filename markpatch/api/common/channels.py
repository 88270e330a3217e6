"""What `load` and `unload` share: reaching a process whose control channel is not open yet."""

import socket

from markpatch.targets.process.procfs.maps import DeniedError
from markpatch.targets.process.runtime import channel


def connect_to_new_runtime(pid: int, timeout: float, despite_seccomp: bool) -> socket.socket:
    """Have a process open its control channel, loading the runtime into it if need be, and connect to that."""
    from markpatch.targets.process.module_cache import ModuleCache
    from markpatch.targets.process.runtime.injection import open_channel
    from markpatch.targets.process.target import change_process

    try:
        change_process(pid, open_channel, ModuleCache(despite_seccomp))
    except DeniedError as denial:
        way_out = f"process {pid}: if it is started with `markpatch run --control`, it is reached without ptrace"
        raise DeniedError(*denial.lines(), way_out) from None
    return channel.connect(pid, timeout, is_expected=True)
