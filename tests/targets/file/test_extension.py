"""Code and data added to linked files: the results are run, stripped, and extended again."""

import os
import struct

import pytest
from support.tools import binutil, build_text, capture, check, launcher, markers, need, overwrite, run, switched_on

from markpatch.dwarf.lines import LineTable
from markpatch.elf.file import ElfFile, map_file
from markpatch.errors import BadFileError, RefusedError
from markpatch.model import Edit
from markpatch.patching.target import FrameRules
from markpatch.targets.file import verification
from markpatch.targets.file.extension import Extension
from markpatch.targets.file.output import Original, write_copy

# Follows each added note to a function that returns a number, and to a counter.
CALLER = r"""
#include <markpatch.h>
#include <markpatch/notes.h>
#include <stdio.h>
static volatile char zeroes[70000];
static __thread volatile int local = 1;
static int visit(struct markpatch_loaded *module, size_t size, void *data) {
    __UINTPTR_TYPE__ note = 0;
    (void)size, (void)data;
    while ((note = markpatch_next_note(module, 77, note))) {
        const int *fields = (const int *)note;
        printf("%d:%d ", ((int (*)(void))(note + fields[1]))(), ++*(int *)(note + fields[2]));
    }
    if ((note = markpatch_next_note(module, MARKPATCH_NOTE_MODULE, 0))) {
        const struct markpatch_module *table = (const void *)note;
        printf("kind=%d ", MARKPATCH_FOLLOW(const struct markpatch_record *, table->records)->kind <= MARKPATCH_SLOT);
    }
    return 0;
}
int work(void) {
    int sum = local;
    for (unsigned i = 0; i < sizeof zeroes; i++) sum += zeroes[i]++;
    MARK(demo_work, "%d", sum);
    markpatch_each_loaded(visit, 0);
    return printf("sum=%d", sum) < 0;
}
#ifndef LIBRARY
int main(void) { return work(); }
#endif
"""
MODES = {
    "pie": ["-fPIE", "-pie"],
    "nopie": ["-fno-pie", "-no-pie"],
    "static": ["-static"],
    "staticpie": ["-fPIE", "-static-pie"],
    "shared": ["-fPIC", "-shared", "-DLIBRARY"],
}
BUILDS = """
x86_64-bfd-pie x86_64-bfd-static x86_64-gold-nopie x86_64-lld-staticpie x86_64-mold-pie x86_64-lld-shared
i386-bfd-nopie i386-gold-shared aarch64-bfd-static aarch64-bfd-staticpie aarch64-gold-pie aarch64-lld-nopie
aarch64-mold-shared arm-bfd-nopie arm-gold-shared thumb-bfd-static thumb-lld-pie
""".split()  # noqa: SIM905


def returning(isa, value):
    if isa == "aarch64":
        return struct.pack("<II", 0x52800000 | value << 5, 0xD65F03C0)
    if isa in ("arm", "thumb"):
        return struct.pack("<II", 0xE3A00000 | value, 0xE12FFF1E)
    return struct.pack("<BIB", 0xB8, value, 0xC3)


def load(path):
    return ElfFile(str(path), map_file(str(path))[0])


def write(elf, edits):
    write_copy(
        Original(elf.path, elf.data, os.stat(elf.path)),
        edits,
        elf.path,
        lambda new: verification.check_extended(elf, new),
    )


def extend(path, isa, value):
    elf = load(path)
    extension = Extension(elf, 4)
    extension.write_data(extension.data_address, struct.pack("<i", 10 * value))
    expected = extension.next_address()
    code = extension.add_code(returning(isa, value))
    assert code == expected
    extension.add_note(77, lambda at: struct.pack("<Iii", 1, code - at, extension.data_address - at))
    write(elf, extension.edits())
    return code, code + len(returning(isa, value))


def strip(path, tool, isa="x86_64"):
    need("llvm-strip-19")
    result = capture(binutil("strip", isa) if tool == "gnu" else "llvm-strip-19", path)
    assert (result.returncode, result.stderr) == (0, "")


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
    assert LineTable(load(path).data).find(symbols["fail"]) == LineTable(elf.data).find(symbols["fail"]) is not None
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
