"""Seccomp, dropped privileges and limits on memory under a real Arm kernel, which qemu-user cannot stand in for."""

import pytest
from support.kernels import KERNELS, install_in_guest
from support.tools import FIXTURES, build, with_sdt

pytestmark = [pytest.mark.kernels, pytest.mark.on_request]

# An emulated trace of a 32-bit program takes about a minute. Those of either mode have the same C library.
WAYS = {
    "aarch64": "prctl syscall inline wrapper strict setuid capset limits",
    "arm": "limits inline setuid",
    "thumb": "wrapper prctl",
}


def test_programs_that_confine_themselves(tmp_path):
    """fixtures/tracing/confined_scenes.py has the checks."""
    kernel = KERNELS[1]
    install_in_guest(tmp_path, kernel)
    for isa in WAYS:
        (folder := tmp_path / "tree" / isa).mkdir(parents=True)
        flags = "-O2", "-pthread", "-Wno-unused-result", "-Wno-unused-parameter", *with_sdt(folder)
        for name in "sandbox", "dropper", "limiter":
            build(folder / name, FIXTURES / f"tracing/{name}.c", *flags, isa=isa)
    cases = [f"/{isa}:{way}" for isa, ways in WAYS.items() for way in ways.split()]
    script = f"export PATH=/usr/bin:/bin\npython3.11 /confined_scenes.py {' '.join(cases)}\n"
    output = kernel.boot(tmp_path, script, FIXTURES / "tracing/confined_scenes.py").output
    print(*output, sep="\n")
    assert [line for line in output if line.startswith("result ")] == [f"result {case} True" for case in cases]
