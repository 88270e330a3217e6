"""The installed package on a real Arm kernel: Debian's for arm64, under qemu, which also runs 32-bit programs."""

import shutil

import pytest
from support.kernels import KERNELS, install_in_arm64_guest
from support.tools import ARM_ISAS, FIXTURES, build, with_sdt

pytestmark = pytest.mark.kernels

SOURCES = FIXTURES / "guest"
SCENES = "switching running_and_loading tracing counting_calls stressing_the_runtime killing_the_tool under_yama"
SCRIPT = """export PATH=/usr/bin:/bin
grep Features /proc/cpuinfo
python3.11 /scenes.py {}
"""


def build_programs(folder, isa, runtime):
    """libwork.so has no start files, which in Debian lack the landing pads that it is marked as having."""
    folder.mkdir(parents=True)
    shutil.copy(runtime, folder)
    flags = "-O2", "-pthread", *with_sdt(folder), *["-mbranch-protection=standard"] * (isa == "aarch64")
    library, beside = ("-shared", "-fPIC"), (f"-L{folder}", "-Wl,-rpath,$ORIGIN")
    programs = {
        "libwork.so": [SOURCES / "work.c", *library, "-nostartfiles"],
        "inside.so": [SOURCES / "inside.c", *library],
        "dynamic": [SOURCES / "asked.c", *beside, "-lwork"],
        "static": [SOURCES / "asked.c", SOURCES / "work.c", "-static"],
        "calls": [FIXTURES / "tracing/calls.cpp", "-DROUNDS=2", "-static"],
        "spinner": [FIXTURES / "tracing/spinner.c", "-DALARM_US=20000", "-static"],
        "rewriting": [FIXTURES / "runtime/rewriting.c"],
        "stress-nop": [FIXTURES / "runtime/stress.c", *beside, "-lmarkpatch"],
        "stress-slot": [FIXTURES / "runtime/stress.c", "-DMARK_SLOTS", *beside, "-lmarkpatch"],
    }
    for name, arguments in programs.items():
        build(folder / name, *arguments, *flags, isa=isa)


def test_every_verb_that_needs_a_process(tmp_path):
    """fixtures/guest/scenes.py has the checks."""
    package = install_in_arm64_guest(tmp_path)
    for isa in ARM_ISAS:
        runtime = package / "built" / ("aarch64" if isa == "aarch64" else "arm") / "libmarkpatch.so"
        build_programs(tmp_path / "tree" / isa, isa, runtime)
    kernel = KERNELS[1]._replace(machine="qemu-system-aarch64 -M virt -cpu max,pauth-impdef=on")
    script = SCRIPT.format(" ".join(f"/{isa}" for isa in ARM_ISAS))
    output = kernel.boot(tmp_path, script, SOURCES / "scenes.py").output
    print(*output, sep="\n")
    assert {"bti", "paca", "sve"} <= set(output[0].split())
    passed = [tuple(line.split()[1:3]) for line in output if line.startswith("passed ")]
    assert passed == [(isa, scene) for isa in ARM_ISAS for scene in SCENES.split()]
