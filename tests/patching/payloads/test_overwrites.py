"""patch --bytes: raw bytes take effect in code and in data, or are refused."""

import subprocess

import pytest
from support.tools import ISAS, build, build_text, cli, markers, run

import markpatch
from markpatch import Bytes, Insert, Replace

PROGRAM = """#include <stdio.h>
int limit = 64, zero;
__thread int own = 1;
char letters[3] = "ab", more[3] = "cd";
int *pointer = &limit;
__attribute__((noipa)) int five(void) { return 5; }
int main(void) { fprintf(stdout, "%d %s %s %d old\\n", *pointer + zero + own, letters, more, five()); }
"""
RETURN_SEVEN = {"x86_64": "b8 07", "i386": "b8 07", "aarch64": "e0 00 80 52", "arm": "07 00 a0 e3", "thumb": "07 20"}
LOOP = """.intel_syntax noprefix; .globl main; .type main, @function
main: xor eax, eax; 1: inc eax; cmp eax, 3; jne 1b; lea eax, [rax + 1000]; sub eax, 1000; ret; .size main, . - main
.section .note.GNU-stack, "", @progbits\n"""


@pytest.mark.parametrize("is_object", [False, True], ids=["linked", "object"])
@pytest.mark.parametrize("isa", ISAS)
def test_code_and_data_change(isa, is_object, tmp_path):
    path = build_text(tmp_path, PROGRAM, "-O2", *["-c"] * is_object, isa=isa)
    patches = [Bytes("limit", b"\x09", expect="40"), Bytes("letters+1", "58"), Bytes("more", "59")]
    patches += [Bytes("five", RETURN_SEVEN[isa]), Bytes("bytes:20 6f 6c 64", b" new")]
    markpatch.patch(path, patches, in_place=True)
    program = build(tmp_path / "linked", path, isa=isa) if is_object else path
    assert run(program, isa=isa).stdout == "10 aX Yd 7 new\n"


@pytest.mark.parametrize("is_object", [False, True], ids=["linked", "object"])
def test_what_would_be_lost_or_do_harm_is_refused(is_object, tmp_path):
    path = build_text(tmp_path, PROGRAM, "-O2", *["-c"] * is_object)
    mistakes = [
        ("zero", "01", ".bss"),
        ("own", "01", "thread-local"),
        ("pointer+7", "01", "linker writes an address"),
        ("letters", "01 02 03 04", "past the end"),
        ("limit", "0x0100", "looks like a number"),
        ("limit", "1", "pairs of hexadecimal digits"),
        ("five", "90", "in the middle of `mov eax, 5`"),
        ("five", "31 c0", "in the middle of `mov eax, 5`"),
        ("five+5", "b8", "in the middle of an instruction"),
        ("five", "06", "no instruction"),
        ("five", "90" * 40, "past the end"),
    ]
    if not is_object:
        mistakes += [("stdout", "00", "copied here from a library"), (".dynamic", "00", "a table of the linker's")]
        mistakes += [("0x10", "00", "no section"), ("0x7000000", "00", "no section")]
    for place, data, cause in mistakes:
        status, _, err = cli("patch", path, "--at", place, "--bytes", data, "--dry-run")
        assert (status, cause in err) == (2, True), (place, err)


def test_bytes_among_branches_and_other_patches(tmp_path):
    path, patched = build_text(tmp_path, LOOP, suffix=".s"), tmp_path / "patched"

    def status(*patches):
        markpatch.patch(path, patches, output=patched)
        return run(patched).returncode

    with pytest.raises(markpatch.RefusedError, match="which would be inside an instruction"):
        status(Bytes("main", "0f 1f 40 00"))
    assert status(Bytes("main", "b8 09 00 00 00 0f 1f 40 00")) == 9  # The only branch into them goes too.
    assert status(Bytes("main+6", "05"), Insert("main+9", "lea eax, [rax + 1]")) == 6
    assert status(Insert("main+7", "nop"), Bytes("main+11", "e9")) == 4  # The insert must not displace that.
    for other in Bytes("main+5", "f8"), Replace("main+4", "nop"), Insert("main+4", "nop"):
        for patches in (other, Bytes("main+6", "05")), (Bytes("main+6", "05"), other):
            with pytest.raises(markpatch.RefusedError, match="overlaps the patch at main"):
                status(*patches)


def test_bytes_leave_a_marker_s_site_alone(server):
    address = markers(server)["boot"].sites[0].address
    assert "marker's site" in cli("patch", server, "--at", address, "--bytes", "90", "--dry-run").err


def test_in_a_process_the_live_copy_of_a_variable_changes(tmp_path):
    library = build_text(tmp_path, "int limit = 5; int get(void) { return limit; }", "-fPIC", "-shared", name="lib.so")
    text = """#include <stdio.h>
    extern int limit; int get(void), zero;
    int main(void) { while (getchar() > 0) { printf("%d %d %d\\n", limit, get(), zero); fflush(stdout); } }"""
    program = build_text(tmp_path, text, "-no-pie", "-fno-pie", library)
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:

        def values():
            process.stdin.write(b"?")
            return process.stdout.readline()

        assert values() == b"5 5 0\n"
        original = cli("patch", "--pid", process.pid, "--module", "lib.so", "--at", "limit", "--bytes", "07")
        assert (original.status, "uses another module's 'limit'" in original.err) == (2, True)
        patches = "--at", "limit", "--bytes", "07", "--at", "zero", "--bytes", "09"
        assert cli("patch", "--pid", process.pid, "--module", "program", *patches).status == 0
        assert values() == b"7 7 9\n"
        assert cli("revert", "limit", "--pid", process.pid).status == 0
        assert values() == b"5 5 0\n"
