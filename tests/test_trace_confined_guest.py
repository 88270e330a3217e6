"""Seccomp, dropped privileges and limits on memory under a real Arm kernel, which qemu-user cannot stand in for."""

import pytest
from support.kernels import KERNELS, install_in_guest
from support.tools import ARM_ISAS, FIXTURES, build, with_sdt

pytestmark = pytest.mark.exhaustive


def test_programs_that_confine_themselves(tmp_path):
    """fixtures/tracing/confined_scenes.py has the checks."""
    kernel = KERNELS[1]
    install_in_guest(tmp_path, kernel)
    for isa in ARM_ISAS:
        (folder := tmp_path / "tree" / isa).mkdir(parents=True)
        flags = "-O2", "-pthread", "-Wno-unused-result", "-Wno-unused-parameter", *with_sdt(folder)
        for name in "sandbox", "dropper", "limiter":
            build(folder / name, FIXTURES / f"tracing/{name}.c", *flags, isa=isa)
    script = f"export PATH=/usr/bin:/bin\npython3.11 /confined_scenes.py {' '.join(f'/{isa}' for isa in ARM_ISAS)}\n"
    output = kernel.boot(tmp_path, script, FIXTURES / "tracing/confined_scenes.py").output
    print(*output, sep="\n")
    assert [line.split()[-1] for line in output if line.startswith("result ")] == 8 * len(ARM_ISAS) * ["True"]
