"""Standard streams that are closed or broken."""

import errno
import io
import os
import sys


class _Closed(io.TextIOBase):
    """Stands for a stream that was closed when we started, for which Python has None."""

    def write(self, _text: str) -> int:
        raise OSError(errno.EBADF, "it is closed")


def prepare_streams() -> None:
    """The descriptors are left as they are, for a command that we start."""
    if sys.stdout is None:
        sys.stdout = _Closed()
    elif isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.stderr is None:
        sys.stderr = _Closed()


def give_up_on(stream: object) -> None:
    """Lose what a stream could not write, or the flush at exit would fail again."""
    if isinstance(stream, io.TextIOWrapper):
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, stream.fileno())
        os.close(nowhere)
