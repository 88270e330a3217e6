"""Tracing on a real Arm kernel: Debian's for arm64, under qemu, which also runs 32-bit programs."""

import json

import pytest
from support.kernels import KERNELS, install_in_arm64_guest
from support.tools import FIXTURES, build, build_text, with_sdt

pytestmark = pytest.mark.kernels

ASKED = """#include <markpatch.h>
#include <stdio.h>
#include <sys/sdt.h>
__attribute__((noipa)) int leaf(int n) { MARK(inside, "%d", n); STAP_PROBE1(app, ev, n); return n * n; }
__attribute__((noipa)) int work(int n, double half, long long wide, const char *text) { return leaf(n) + 3; }
int main(void) {
    puts("ready"), fflush(stdout), getchar();
    for (int n = 0; n < 4; n++) if (work(n, n / 4.0, n * 0x100000000LL, "text") != n * n + 3) return 1;
}"""
PROGRAMS = {"aarch64": ["-mbranch-protection=standard"], "thumb": [], "arm": []}
COUNTS = {"probed_recursion": [1860, 0], "probed_passer": [4, 4], "probed_jumper": [16, 16], "probed_loop": [8, 0]}


def test_functions_markers_probes_and_stacks(tmp_path):
    """The processor has BTI, pointer authentication and SVE."""
    install_in_arm64_guest(tmp_path)
    files = [FIXTURES / "tracing/guest.py"]
    for isa, flags in PROGRAMS.items():
        flags = "-O2", "-static", "-pthread", *flags
        files.append(build(tmp_path / f"{isa}.calls", FIXTURES / "tracing/calls.cpp", "-DROUNDS=2", *flags, isa=isa))
        extra = "-Wno-unused-parameter", *with_sdt(tmp_path)
        files.append(build_text(tmp_path, ASKED, *flags, *extra, name=f"{isa}.asked", isa=isa))
    kernel = KERNELS[1]._replace(machine="qemu-system-aarch64 -M virt -cpu max,pauth-impdef=on")
    output = kernel.boot(tmp_path, f"/usr/bin/python3.11 /guest.py {' '.join(PROGRAMS)}", *files).output
    print(*output, sep="\n")
    results = dict(zip(PROGRAMS, (json.loads(line) for line in output if line.startswith("{")), strict=True))
    for isa, found in results.items():
        assert found["statuses"] == [0, 0]
        assert [event[:2] for event in found["events"]] == [
            *(["work:entry", f"2 0.5 {2 << 32} text"], ["inside", "2"], ["app:ev", "2"], ["work:return", "7"])
        ]
        refused = [notice.split("'")[1] for notice in found["notices"]]
        assert isa != "aarch64" or refused == []
        assert len(found["rows"]) + len(refused) == 14
        assert all(found["rows"][name] == counts for name, counts in COUNTS.items() if name not in refused), found
    stacks = [event[2] for event in results["aarch64"]["events"]]
    assert (stacks[0][:2], stacks[1], stacks[2]) == (["work", "main"], *2 * [["leaf", "work", "main"]])
