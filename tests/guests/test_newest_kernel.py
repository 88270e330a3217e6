"""The installed package on Debian unstable's kernel, where only a thread's tracer may write to its code."""

import pytest
from support.kernels import LIVE_PROGRAMS, UNSTABLE, build_guest_programs, install_in_guest, run_scenes

pytestmark = pytest.mark.kernels

SCENES = """writing_code_needs_a_tracer switching running_and_loading tracing threads_at_work without_a_first_thread
    patching_live"""


def test_running_programs_are_switched_and_traced(tmp_path):
    """fixtures/guest/scenes.py has the checks."""
    package = install_in_guest(tmp_path, UNSTABLE)
    names = "libwork.so", "inside.so", "dynamic", "static", "spinner", "orphaned", *LIVE_PROGRAMS.split()
    build_guest_programs(tmp_path, package, "x86_64", names)
    run_scenes(UNSTABLE, tmp_path, {"x86_64": SCENES})
