"""Copes with standard streams that are closed or broken."""

import errno
import io
import os
import sys


class _Closed(io.TextIOBase):
    """Stands for a stream that was closed when we started, for which Python has None."""

    def write(self, _text: str) -> int:
        raise OSError(errno.EBADF, "it is closed")


def prepare_streams() -> None:
    """Make sys.stdout and sys.stderr safe to print to. Their descriptors stay as they are, for the command."""
    if sys.stdout is None:
        sys.stdout = _Closed()
    elif isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.stderr is None:
        sys.stderr = _Closed()


def give_up_on(stream: object) -> None:
    """Send the rest of a failed stream to /dev/null, so that the flush at exit does not fail again."""
    if isinstance(stream, io.TextIOWrapper):
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, stream.fileno())
        os.close(nowhere)
