"""Runs a compiler command through the build cache, for builds that another process starts. See `wheels.py`."""

import subprocess
import sys

from support.build_cache import cached_build


def main(command):
    """Run a command, or take its output file from the cache."""

    def build():
        if status := subprocess.call(command):
            sys.exit(status)

    if "-o" in command:
        cached_build(command, None, build)
    else:
        build()


if __name__ == "__main__":
    main(sys.argv[1:])
