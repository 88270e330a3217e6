"""Other people's binaries in the 2006 symbol convention."""

import pytest
from support import server
from support.tools import build, build_text, check, cli, fixture_build, markers, run, switched_on

import markpatch

PRELUDE = """#include <stdio.h>
#include "markers.h"
"""
PROBE = "PROBE void probe(const char *format, ...) { puts(format); }\n"


def test_a_marker_on_the_empty_function_is_pointed_out(classic):
    status, _, err = cli("enable", classic, "boot", "--in-place")
    assert status == 0
    assert "'boot' is on but still calls the empty function" in err
    assert "empty function" not in cli("enable", classic, "boot", "--probe", "log_probe", "--in-place").err
    assert "empty function" not in cli("enable", classic, "boot", "--in-place").err


def test_the_2006_declaration_works_unoptimised_only(tmp_path):
    (program,) = fixture_build("x86_64-gcc-bfd-O0-pie-fault2006", tmp_path)
    assert run(switched_on(program, "boot", probe="log_probe")).stderr == "log_probe: ready\n"
    (program,) = fixture_build("x86_64-gcc-bfd-O2-pie-fault2006", tmp_path)
    assert {name: marker.layout for name, marker in markers(program).items()} == dict.fromkeys(server.NAMES, "label")
    status, _, err = cli("enable", program, "boot", "--in-place")
    assert status == 2
    assert "label with no slots" in err


def test_names_that_look_like_roles(tmp_path):
    names = ["a", "a_call", "kprobe_b", "kprobe_c_call", "d_jump", "e_jump_over", "f_jump_call"]
    text = PRELUDE + PROBE + "int main(void) {" + "".join(f'MARK({name}, "{name}");' for name in names) + "}"
    program = build_text(tmp_path, text, "-O1", "-DCLASSIC=1")
    assert sorted(markers(program)) == sorted(names)
    for name in names:
        assert run(switched_on(program, name, probe="probe")).stdout == name + "\n"


@pytest.mark.parametrize(
    ("cc", "flags"), [("gcc", []), ("gcc", ["-flto"]), ("clang", ["-flto"]), ("clang", ["-mretpoline"])]
)
def test_one_name_in_several_files(cc, flags, tmp_path):
    sources = [tmp_path / f"{name}.c" for name in ("one", "two", "main")]
    for source in sources[:2]:
        body = f'static __attribute__((noinline)) void same(void) {{ MARK(m, "{source.stem}"); }}'
        source.write_text(f"{PRELUDE}{body}\nvoid {source.stem}(void) {{ same(); }}")
    sources[2].write_text(PRELUDE + PROBE + "void one(void), two(void); int main(void) { one(); two(); }")
    program = build(tmp_path / "program", *sources, "-O2", "-DCLASSIC=1", *flags, cc=cc, ld=cc == "clang" and "lld")
    assert run(switched_on(program, probe="probe")).stdout == "one\ntwo\n"


@pytest.mark.parametrize("isa", ["x86_64", "i386", "aarch64", "thumb"])
def test_a_symbolic_relocation_can_name_another_files_probe(isa, tmp_path):
    text = PRELUDE + PROBE + 'void work(int n) { printf("%d:", n); MARK(m, "n=%d;", n); }'
    library = build_text(tmp_path, text, "-O2", "-DCLASSIC=1", "-shared", "-fPIC", name="libwork.so", isa=isa)
    program = build_text(tmp_path, "void work(int); int main(void) { work(4); }", library, isa=isa)
    original = library.read_bytes()
    for probe, output in [("printf", "4:n=4;"), ("probe", "4:n=%d;\n"), ("printf", "4:n=4;")]:
        markpatch.enable(library, "m", probe=probe, in_place=True)
        assert run(program, isa=isa).stdout == output
    markpatch.disable(library, "m", in_place=True)
    assert library.read_bytes() == original


def test_a_probe_that_the_file_shipped_with_is_restored(tmp_path):
    text = '#include <stdio.h>\n#define __mark_empty_function shipped\n#include "markers.h"\n' + PROBE
    program = build_text(tmp_path, text + 'int main(void) { MARK(m, "x"); }', "-O2", "-DCLASSIC=1")
    original = program.read_bytes()
    markpatch.enable(program, "m", probe="probe", in_place=True)
    markpatch.disable(program, "m", in_place=True)
    assert program.read_bytes() == original


def test_a_stripped_file_says_why_it_has_no_markers(classic):
    check("strip", classic)
    status, _, err = cli("enable", classic, "*", "--in-place")
    assert status == 2
    assert "stripped" in err
    assert "stripped" in cli("list", classic).err
