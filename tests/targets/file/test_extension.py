"""Code and data added to linked files: the results are run, stripped, and extended again."""

import struct

import pytest
from support.extension import BUILDS, CALLER, MODES, extend, load, strip, write
from support.tools import build_text, check, launcher, markers, need, overwrite, run, switched_on

from markpatch.api.common.sources import Sources
from markpatch.errors import BadFileError, RefusedError
from markpatch.model import Edit
from markpatch.patching.target import FrameRules
from markpatch.targets.file import verification
from markpatch.targets.file.extension import Extension


@pytest.mark.parametrize("strips", [("gnu", "llvm"), ("llvm", "gnu")], ids="-".join)
@pytest.mark.parametrize("name", BUILDS)
def test_extended_files_run_before_and_after_strip(tmp_path, name, strips):
    isa, ld, mode = name.split("-")
    program = path = build_text(tmp_path, CALLER, "-O1", "-g3", "-Wl,--build-id", *MODES[mode], isa=isa, ld=ld)
    if mode == "shared":
        program = build_text(tmp_path, "int work(void); int main(void) { return work(); }", path, name="main", isa=isa)
    ranges, expected = [], ""
    for value, tool in enumerate([None, *strips], 1):
        ranges.append(extend(path, isa, value))
        expected += f"{value}:{10 * value + 1} "
        assert run(program, isa=isa).stdout == expected + "kind=1 sum=1"
        if tool:
            strip(path, tool, isa)
            assert run(program, isa=isa).stdout == expected + "kind=1 sum=1"
        assert load(path).added_ranges == ranges
    assert "Build ID" in check("readelf", "-n", path)
    assert {site.state for site in markers(switched_on(path))["demo_work"].sites} == {"call"}


def test_64k_pages(tmp_path):
    path = build_text(tmp_path, CALLER, "-static", isa="aarch64")
    extend(path, "aarch64", 4)
    assert check(*launcher("aarch64"), "-p", "65536", path) == "4:41 kind=1 sum=1"


THROWER = r"""
#include <cstdio>
extern "C" __attribute__((noipa)) void fail() { throw 42; }
extern "C" __attribute__((noipa)) void redirected() { std::puts("not redirected"); }
int main() { try { redirected(); } catch (int value) { std::printf("caught %d", value); } }
"""


@pytest.mark.parametrize("tool", ["gnu", "llvm"])
@pytest.mark.parametrize("ld", ["bfd", "gold", "lld", "mold"])
def test_an_exception_passes_through_an_added_frame(tmp_path, ld, tool):
    path = build_text(tmp_path, THROWER, "-g", suffix=".cpp", ld=ld)
    symbols = {line.split()[-1]: int(line[:16], 16) for line in check("nm", "--defined-only", path).splitlines()}
    elf, site = load(path), symbols["redirected"]
    extension = Extension(elf)
    at = extension.next_address()
    extension.add_code(struct.pack("<BBiBB", 0x50, 0xE8, symbols["fail"] - at - 6, 0x58, 0xC3))  # push, call, pop, ret
    extension.add_frame(FrameRules(at, at + 8, bytes.fromhex("0c0708 9001 41 0e10 46 0e08"), 16))
    jump = Edit("site", site, elf.offset_of(site), elf.read(site, 5), struct.pack("<Bi", 0xE9, at - site - 5), "", "")
    write(elf, extension.edits([jump]))
    assert run(path).stdout == "caught 42"
    assert Sources(load(path)).line_at(symbols["fail"]) == Sources(elf).line_at(symbols["fail"]) is not None
    extend(path, "x86_64", 1)
    assert run(path).stdout == "caught 42"
    strip(path, tool)
    assert run(path).stdout == "caught 42"


def test_a_file_with_no_section_headers(tmp_path):
    need("llvm-strip-19")
    path = build_text(tmp_path, CALLER)
    check("llvm-strip-19", "--strip-sections", path)
    assert [extend(path, "x86_64", value) for value in (1, 2)] == load(path).added_ranges
    assert run(path).stdout == "1:11 2:21 kind=1 sum=1"


def test_refusals(tmp_path):
    path = build_text(tmp_path, CALLER)
    with pytest.raises(RefusedError, match="no added segment"):
        verification.check_extended(load(path), str(path))
    with pytest.raises(RefusedError, match="the limit is"):
        Extension(load(path), 1 << 30)
    extend(path, "x86_64", 1)
    with pytest.raises(RefusedError, match="has room for"):
        Extension(load(path), 1 << 20)
    overwrite(path, load(path).added_header.segment.offset + 16, b"\2")
    with pytest.raises(BadFileError, match=r"format 2.*upgrade"):
        Extension(load(path))


@pytest.mark.parametrize("sections", [True, False])
@pytest.mark.parametrize("isa", ["x86_64", "thumb"])
def test_appended_data_stays_at_the_end_or_is_refused(isa, sections, tmp_path):
    need("llvm-strip-19")
    path = build_text(tmp_path, CALLER, isa=isa)
    if not sections:
        check("llvm-strip-19", "--strip-sections", path)
    bundle = path.read_bytes() + b"\0\0payload"
    path.write_bytes(bundle)
    with pytest.raises(RefusedError, match="9 bytes of data appended"):
        extend(path, isa, 1)
    assert path.read_bytes() == bundle
    switched = switched_on(path).read_bytes()
    assert (len(switched), switched[-9:]) == (len(bundle), bundle[-9:])
