"""Counts the instructions that a site adds to a loop while it is off, beside sys/sdt.h and LTTng."""

import re
from collections.abc import Iterator

from benchmarks.report import Row, Target
from benchmarks.tools import PROGRAMS, WORK, apart, attempt, build, need, run

TITLE = "An off site"
METHOD = """callgrind counts the instructions of one loop, built by `gcc -O2` with each kind of site and with none.
The figure is the difference for each round. The computed arguments are `i ^ 0x55` and `sum / 7`. The second loop
passes `i * 7 + 3` and `i`: the optimiser may keep such a value in a counter of its own, which it then updates even
while the site is off."""

_ROUNDS = 100_000
_LOOPS = {"computed": ("-DFIRST=i ^ 0x55", "-DSECOND=sum / 7"), "reducible": ("-DFIRST=i * 7 + 3", "-DSECOND=i")}
_PEERS = {"sys/sdt.h": "SDT", "LTTng-UST": "LTTNG"}


def _instructions(site: str, loop: str) -> float:
    need("valgrind")
    libraries = ("-llttng-ust", "-ldl") if site == "LTTNG" else ()
    program = build(f"off_{site.lower()}_{loop}", PROGRAMS / "off.c", f"-DSITE_{site}", *_LOOPS[loop], *libraries)
    command = "valgrind", "--tool=callgrind", "--toggle-collect=work", f"--callgrind-out-file={WORK}/callgrind.out"
    log = run(*(apart(*command) if libraries else command), program, _ROUNDS).stderr
    return sum(map(int, re.findall(r"Collected : (\d+)", log))) / _ROUNDS  # LTTng forks, and each child reports 0


def _added(site: str, loop: str, bare: float) -> float:
    return round(_instructions(site, loop) - bare, 2)


def rows() -> Iterator[Row]:
    for loop, arguments, target in (
        ("computed", "computed arguments", Target("at most", 1, of_ratio=False)),
        ("reducible", "`i * 7 + 3`", None),
    ):
        bare = _instructions("NONE", loop)
        ours = _added("MARK", loop, bare)
        for peer, site in _PEERS.items():
            theirs = attempt(_added, site, loop, bare)
            yield Row(f"instructions added by an off site, {arguments}", ours, "", peer, theirs, target)
