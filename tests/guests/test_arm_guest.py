"""The installed package on a real Arm kernel: Debian's for arm64, under qemu, which also runs 32-bit programs."""

import pytest
from support.kernels import KERNELS, build_guest_programs, install_in_guest, run_scenes
from support.tools import ARM_ISAS

pytestmark = pytest.mark.kernels

SCENES = """switching running_and_loading tracing counting_calls unwinding blocked_calls remote_calls
    stressing_the_runtime killing_the_tool under_yama"""
# Arm and Thumb programs use the same C library and system calls, so most scenes run in only one of the two modes.
SCENES_BY_ISA = {
    "aarch64": SCENES,
    "arm": "switching tracing unwinding remote_calls stressing_the_runtime",
    "thumb": "switching running_and_loading tracing counting_calls unwinding blocked_calls killing_the_tool",
}
PROGRAMS = """libwork.so inside.so dynamic static calls unwinding blocked interrupted spinner rewriting stress-nop
    stress-slot"""


def test_every_verb_that_needs_a_process(tmp_path, pytestconfig):
    """fixtures/guest/scenes.py has the checks."""
    kernel = KERNELS[1]._replace(machine="qemu-system-aarch64 -M virt -cpu max,pauth-impdef=on")
    package = install_in_guest(tmp_path, kernel)
    for isa in ARM_ISAS:
        build_guest_programs(tmp_path, package, isa, PROGRAMS.split())
    scenes = dict.fromkeys(ARM_ISAS, SCENES) if pytestconfig.option.all_combinations else SCENES_BY_ISA
    output = run_scenes(kernel, tmp_path, scenes)
    assert {"bti", "paca", "sve"} <= set(output[0].split())
