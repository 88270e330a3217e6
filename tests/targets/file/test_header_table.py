"""The program header table grows, and the build ID stays where a core dump has it."""

import re
import subprocess

import lief
import pytest
from support.extension import BUILDS, CALLER, MODES, extend, load, strip
from support.tools import build_text, capture, check, cli, need, run, with_sdt

import markpatch
from markpatch.elf.headers import PT_NOTE


def listed_notes(path):
    """The owner, the type and the address of each note that a PT_NOTE covers, as LIEF finds those."""
    found, binary = [], lief.ELF.parse(str(path))
    for segment in binary.segments:
        data, at = bytes(segment.content), 0
        while segment.type == segment.TYPE.NOTE and at < len(data):
            owner_size, size, kind = (int.from_bytes(data[at + n : at + n + 4], "little") for n in (0, 4, 8))
            found.append((data[at + 12 : at + 12 + owner_size].rstrip(b"\0"), kind, segment.file_offset + at))
            at += 12 + (owner_size + 3 & ~3) + (size + 3 & ~3)
    return found


def build_id_offset(path):
    (offset,) = (offset for owner, kind, offset in listed_notes(path) if (owner, kind) == (b"GNU", 3))
    return offset


@pytest.mark.parametrize("name", [*BUILDS, "x86_64-bfd-shared", "x86_64-gold-shared", "aarch64-bfd-shared"])
def test_no_entry_is_lost_and_the_build_id_stays_in_the_first_page(name, tmp_path):
    isa, ld, mode = name.split("-")
    path = build_text(tmp_path, CALLER, "-Wl,--build-id", *MODES[mode], isa=isa, ld=ld)
    before, notes = load(path).segments, {note[:2] for note in listed_notes(path)}
    extend(path, isa, 1)
    # Newer versions of GNU ld leave nothing in a static file's first page that could move. The ABI tag's entry goes.
    if mode == "static" and any(it.type == PT_NOTE and it.offset > 4096 for it in before):
        before.remove([it for it in before if it.type == PT_NOTE][-1])
    assert sorted(it.type for it in load(path).segments) == sorted([1, *(it.type for it in before)])
    assert mode == "static" or {note[:2] for note in listed_notes(path)} == notes
    assert build_id_offset(path) < 4096
    strip(path, "gnu", isa)
    assert build_id_offset(path) < 4096


PROBED = """#include <stdio.h>
#include <sys/sdt.h>
int work(int n) { STAP_PROBE1(app, ev, n); return printf("%d\\n", n) < 0 || fflush(stdout); }
#ifndef LIBRARY
int main(int n, char **) { return work(n) || getchar() > 0; }
#endif
"""


@pytest.mark.parametrize("stripping", [None, "gnu", "llvm"])
@pytest.mark.parametrize("name", ["bfd-pie", "bfd-static", "lld-nopie", "gold-shared"])
def test_a_core_dump_finds_the_build_id(name, stripping, tmp_path):
    need("gcore", "eu-unstrip")
    ld, mode = name.split("-")
    program = path = build_text(tmp_path, PROBED, "-O2", "-Wl,--build-id", *MODES[mode], *with_sdt(tmp_path), ld=ld)
    if mode == "shared":
        main = "int work(int), getchar(void); int main(void) { return work(1) || getchar() > 0; }"
        program = build_text(tmp_path, main, path, name="main")
    build_id = re.search(r"Build ID: (\w+)", check("readelf", "-n", path))[1]
    assert "build ID" not in "".join(markpatch.enable(path, "app:ev", in_place=True).notices)
    if stripping:
        strip(path, stripping)
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert (process.stderr.readline(), process.stdout.readline()) == (b"app:ev: 1\n", b"1\n")
        check("gcore", "-o", tmp_path / "core", process.pid)
    path.unlink()  # so that only the core can tell
    assert f" {build_id}@" in capture("eu-unstrip", "-n", "--core", tmp_path / f"core.{process.pid}").stdout


def test_a_build_id_that_must_leave_the_first_page_is_said_to(tmp_path):
    path = build_text(tmp_path, PROBED, "-O2", "-static", *with_sdt(tmp_path), isa="aarch64")
    assert "a core dump will not show" in cli("enable", path, "app:ev", "--in-place").err
    assert run(path, isa="aarch64", input="").stderr == "app:ev: 1\n"


def test_a_dynamic_file_needs_no_note(tmp_path):
    path = build_text(tmp_path, PROBED, "-O2", "-Wl,--build-id=none", *MODES["shared"], *with_sdt(tmp_path))
    assert listed_notes(path) == []
    markpatch.enable(path, "app:ev", in_place=True)
    program = build_text(tmp_path, "int work(int); int main(void) { return work(5); }", path, name="main")
    assert run(program).stderr == "app:ev: 5\n"


def test_a_note_that_code_refers_to_stays_where_it_is(tmp_path):
    text = r"""#include <stdio.h>
    #include <sys/sdt.h>
    __asm__(".pushsection .note.own, \"a\", @note; .balign 4;"
            ".long 4, 4, 99; .asciz \"GNU\"; own: .long 77; .popsection");
    extern const int own __attribute__((visibility("hidden")));
    int main(void) { STAP_PROBE(app, ev); printf("%d", own); }"""
    path = build_text(tmp_path, text, "-O2", *with_sdt(tmp_path))
    markpatch.enable(path, "app:ev", in_place=True)
    assert (run(path).stdout, run(path).stderr) == ("77", "app:ev: \n")


@pytest.mark.parametrize("stripping", [None, "gnu"])
@pytest.mark.parametrize("ld", ["bfd", "gold", "lld"])
def test_patchelf_can_grow_the_table_again(ld, stripping, tmp_path):
    need("patchelf")
    path = build_text(tmp_path, PROBED, "-O2", "-Wl,--build-id", *MODES["shared"], *with_sdt(tmp_path), ld=ld)
    program = build_text(tmp_path, "int work(int); int main(void) { return work(5); }", path, name="main")
    build_id = re.search(r"Build ID: \w+", check("readelf", "-n", path))[0]
    markpatch.enable(path, "app:ev", in_place=True)
    if stripping:
        strip(path, stripping)
    check("patchelf", "--set-rpath", "/nowhere" * 500, path)
    assert (run(program).stderr, build_id in check("readelf", "-n", path)) == ("app:ev: 5\n", True)
