"""The environment for a command that markpatch starts."""

import contextlib
import os


def given_environment() -> dict[str, str]:
    """Return the environment that we were given, without the LC_CTYPE that Python adds in the C locale."""
    environment = dict(os.environ)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        environment.pop("LC_CTYPE", None)
        if b"LC_CTYPE" in given:
            environment["LC_CTYPE"] = os.fsdecode(given[b"LC_CTYPE"])
    return environment
