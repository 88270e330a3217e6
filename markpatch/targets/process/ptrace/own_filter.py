"""Keeps markpatch from calling ptrace while it runs under a seccomp filter that would kill it for that."""

from markpatch.kernel import filter_allows_ptrace
from markpatch.targets.process.procfs.maps import DeniedError


def require_ptrace(subject: str) -> None:
    """Raise DeniedError unless we may call ptrace. `subject` names the process or program that needs it."""
    if not filter_allows_ptrace():
        raise DeniedError(
            f"{subject}: cannot be traced: markpatch runs under a seccomp filter that forbids ptrace; allow it with "
            "SystemCallFilter=@debug in a systemd unit, or with --cap-add=SYS_PTRACE in a container"
        )
