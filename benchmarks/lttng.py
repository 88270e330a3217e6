"""Record bench:step from a command, with a session daemon of our own. Start this through `tools.apart`."""

import os
import re
import subprocess
import sys
import tempfile
import time

from benchmarks.tools import WORK, CannotRun, attempt, run, started

_CLIENT = "lttng", "--no-sessiond"


def _await(daemon: subprocess.Popen[str]) -> None:
    deadline = time.monotonic() + 15
    while isinstance(attempt(run, *_CLIENT, "list"), CannotRun):
        if daemon.poll() is not None or time.monotonic() > deadline:
            raise CannotRun("lttng-sessiond did not start")
        time.sleep(0.05)


def record(command: list[str], home: str) -> None:
    os.environ["LTTNG_HOME"] = home
    with started("lttng-sessiond", "--no-kernel", "--quiet", f"--load={home}", stdout=subprocess.DEVNULL) as daemon:
        _await(daemon)
        run(*_CLIENT, "create", "bench", f"--output={home}/trace")
        run(*_CLIENT, "enable-channel", "--userspace", "--subbuf-size=2M", "--num-subbuf=4", "events")
        run(*_CLIENT, "enable-event", "--userspace", "--channel=events", "bench:step")
        run(*_CLIENT, "start")
        print(run(*command).stdout)
        run(*_CLIENT, "stop")
        counts = re.findall(r"Discarded events: *(\d+)", run(*_CLIENT, "list", "bench").stdout)
        run(*_CLIENT, "destroy")
    sizes = [os.path.getsize(f"{folder}/{name}") for folder, _, names in os.walk(f"{home}/trace") for name in names]
    print(f"bytes: {sum(sizes)}", *(f"discarded: {count}" for count in counts), sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=WORK) as directory:
        if failure := attempt(record, sys.argv[1:], directory):
            sys.exit(str(failure))
