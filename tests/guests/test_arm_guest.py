"""The installed package on a real Arm kernel: Debian's for arm64, under qemu, which also runs 32-bit programs."""

import shutil

import pytest
from support import recorded_sites
from support.kernels import (
    KERNELS,
    LIVE_PROGRAMS,
    build_guest_programs,
    install_in_guest,
    install_package_in_guest,
    run_scenes,
)
from support.patched_calls import EARLY_RETURN
from support.tools import ARM_ISAS, FIXTURES, build_text
from support.values import build_with_generated_values

import markpatch

pytestmark = pytest.mark.kernels

# qemu is far slower with the standard's cipher for pointer authentication.
KERNEL = KERNELS[1]._replace(machine="qemu-system-aarch64 -M virt -cpu max,pauth-impdef=on")
SCENES = """switching running_and_loading tracing counting_calls unwinding blocked_calls remote_calls
    killing_the_tool under_yama installing_a_filter dropping_privileges limiting_memory finishing_a_write
    comparing_counts comparing_values patching_live unwinding_live_patches tracing_patches switching_a_flag
    tracing_a_flags_function"""
# Arm and Thumb programs use the same C library and system calls, so most scenes run in only one of the two modes.
SCENES_BY_ISA = {
    "aarch64": f"{SCENES} querying_sqlite recording_in_stubs",
    "arm": """switching tracing unwinding static_unwinding remote_calls dropping_privileges limiting_memory
        comparing_values unwinding_live_patches tracing_patches""",
    "thumb": """switching running_and_loading tracing counting_calls unwinding blocked_calls killing_the_tool
        installing_a_filter finishing_a_write comparing_counts comparing_values patching_live tracing_patches
        switching_a_flag""",
}
PROGRAMS = f"""libwork.so inside.so dynamic static calls unwinding blocked interrupted spinner rewriting stress-nop
    stress-slot sandbox dropper limiter writer static-unwinding generated patched patched_fix.o libflagged.so flagged
    {LIVE_PROGRAMS}"""


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    """The directory that holds the guest's files."""
    directory = tmp_path_factory.mktemp("guest")
    package = install_in_guest(directory, KERNEL)
    install_package_in_guest(directory, "sqlite")
    shutil.copy(FIXTURES / "tracing/queries.sql", directory / "tree")
    install_package_in_guest(directory, "libdw")
    for isa in ARM_ISAS:
        build_guest_programs(directory, package, isa, PROGRAMS.split())
        build_with_generated_values(directory / "tree" / isa, seed=0, isa=isa)
        folder = directory / "tree" / isa
        patches, fixes = [markpatch.Insert("guarded", EARLY_RETURN[isa])], [folder / "patched_fix.o"]
        markpatch.patch(folder / "patched", patches, fixes=fixes, output=folder / "patched.fixed")
    build_text(directory / "tree/aarch64", recorded_sites.source("aarch64"), "-O2", isa="aarch64", name="sites")
    return directory


def test_every_verb_that_needs_a_process(guest, pytestconfig):
    """fixtures/guest/scenes.py has the checks."""
    scenes = SCENES_BY_ISA
    if pytestconfig.option.all_combinations:
        scenes = scenes | dict.fromkeys(["arm", "thumb"], SCENES)
    output = run_scenes(KERNEL, guest, scenes)
    assert {"bti", "paca", "sve"} <= set(output[0].split())


def test_the_runtime_is_stressed_on_two_processors(guest, pytestconfig):
    isas = ARM_ISAS if pytestconfig.option.all_combinations else ["aarch64", "arm"]
    run_scenes(KERNEL, guest, dict.fromkeys(isas, "stressing_the_runtime"), processors=2)


@pytest.mark.on_request
def test_a_wrapper_goes_in_and_out_a_thousand_times(tmp_path):
    package = install_in_guest(tmp_path, KERNEL)
    build_guest_programs(tmp_path, package, "aarch64", ["libplugin.so", "service", "adding.o"])
    run_scenes(KERNEL, tmp_path, {"aarch64": "switching_a_wrapper:1000"})
