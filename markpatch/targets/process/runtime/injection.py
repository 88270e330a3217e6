"""Brings the runtime and its control channel into a process that was started without them."""

import os
from typing import BinaryIO

from markpatch.errors import RefusedError
from markpatch.kernel import create_memory_file
from markpatch.markers.runtimes import has_runtime
from markpatch.targets.process.agent.tracing_agent import LONGEST_PATH, TracingAgent
from markpatch.targets.process.lifecycle_hooks import function_named
from markpatch.targets.process.modules import Module
from markpatch.targets.process.ptrace.remote_calls import RemoteThread
from markpatch.targets.process.ptrace.safe_points import SafePoints
from markpatch.targets.process.runtime.preload import runtime_to_open
from markpatch.targets.process.target import ProcessTarget

_WAY_OUT = "start it with `markpatch run -- COMMAND`"


def open_channel(target: ProcessTarget) -> None:
    """Have the runtime in a process open its control channel. If the process has no runtime, load one first."""
    libc = next((module for module in target.modules if _function(module, "__errno_location")), None)
    addresses = _entry_points(target)
    if libc is None or not (addresses.get("open_channel") or {"dlopen", "dlsym", "dlerror"} <= addresses.keys()):
        raise RefusedError(
            f"{target.name}: it has no control channel, and no dlopen that markpatch can find, as it is static, or "
            f"its C library is old or has been replaced on disk; {_WAY_OUT}, or link it with libmarkpatch.a and set "
            "MARKPATCH_CONTROL=1"
        )
    is_musl = libc.file is not None and function_named(libc.file, "gnu_get_libc_version") is None
    runtime = (
        None if "open_channel" in addresses else runtime_to_open(target.process.architecture, is_musl, target.name)
    )
    agent = TracingAgent.find_or_add(target)
    agent.find_or_add_load_stack()

    def load(thread: RemoteThread) -> None:
        agent.state.set_errno_function(_function(libc, "__errno_location"))
        path = os.fsencode(runtime or "")
        if len(path) <= LONGEST_PATH and _sees(target, runtime) and agent.load_runtime(thread, addresses, path) is None:
            return
        # The process is another user's, or has another root directory. So it is passed the file itself.
        with open(runtime or os.devnull, "rb") as file, _readable_copy(file.read()) as copy:
            if why := agent.load_runtime(thread, addresses, files=[copy.fileno()]):
                raise RefusedError(f"{target.name}: it cannot load the runtime: {why}; {_WAY_OUT}")

    target.fill_regions(load, SafePoints(target.process, target.modules, libc).choice())


def _function(module: Module, name: str) -> int:
    """Return the run-time address of a module's function, or 0 if it has none of that name."""
    pointer = function_named(module.file, name) if module.file else None
    return module.bias + pointer if pointer else 0


def _entry_points(target: ProcessTarget) -> dict[str, int]:
    """Return the functions through which the channel can be opened, by their field names in a struct remote_call."""
    if runtimes := [module for module in target.modules if has_runtime(module)]:
        if opener := _function(runtimes[0], "__mark_open_channel"):
            return {"open_channel": opener}
        raise RefusedError(
            f"{target.name}: it has no control channel, and the runtime in {runtimes[0].path} cannot open one now, "
            "as it is old or stripped; start it with MARKPATCH_CONTROL=1"
        )
    for module in target.modules:
        if not module.is_executable and _function(module, "dlopen") and _function(module, "dlinfo"):
            return {name: at for name in ("dlopen", "dlsym", "dlerror") if (at := _function(module, name))}
    return {}


def _sees(target: ProcessTarget, path: str | None) -> bool:
    """Return whether a path names the same file in the process as it does here."""
    try:
        return path is None or os.path.samefile(path, f"{target.process.directory}/root{path}")
    except OSError:
        return False


def _readable_copy(contents: bytes) -> BinaryIO:
    """Return a file in memory with these contents, which a process of any user can map."""
    copy = open(create_memory_file("libmarkpatch.so"), "wb", buffering=0)  # noqa: SIM115 - the caller closes it
    copy.write(contents)
    return copy
