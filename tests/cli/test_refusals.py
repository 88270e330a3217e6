"""Bad input: a message that names the file and the cause, exit 2, and nothing changed."""

import os

import pytest
from support.tools import build_text, cli, markers, overwrite, run, switched_on

import markpatch
from markpatch.arch import ISAS
from markpatch.arch.code import confirm_site
from markpatch.elf.opening import open_linked


def refusal(path, *arguments):
    before = path.read_bytes(), sorted(os.listdir(path.parent))
    status, out, err = cli("enable", path, *(arguments or ["*"]), "-o", path.with_name("out"))
    assert (status, out) == (2, "")
    assert err.startswith(f"markpatch: {path}: ")
    assert (path.read_bytes(), sorted(os.listdir(path.parent))) == before
    return err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "not an ELF file"),
        (lambda data: b"#!/bin/sh\n", "not an ELF file"),
        (lambda data: data[:30], "truncated"),
        (lambda data: data[:5000], "truncated"),
        (lambda data: data[:-10], "truncated"),
        (lambda data: data[:4] + b"\7" + data[5:], "corrupt"),
        (lambda data: data[:5] + b"\2" + data[6:], "big-endian"),
        (lambda data: data[:18] + b"\xf3\0" + data[20:], "RISC-V"),
        (lambda data: data[:32] + b"\xff" * 8 + data[40:], "corrupt"),
        (lambda data: data[:54] + b"\1\0" + data[56:], "corrupt"),
        (lambda data: data.replace(b"markpatch\0\0\0\1", b"markpatch\0\0\0\2"), "upgrade markpatch"),
        (lambda data: data.replace(b"markpatch\0\0\0\1\0\0\0", b"markpatch\0\0\0\1\0\0\0\xff")[: len(data)], "corrupt"),
    ],
)
def test_bad_file(server, damage, cause):
    server.write_bytes(damage(server.read_bytes()))
    assert cause in refusal(server)
    status, _, err = cli("list", server)
    assert (status, cause in err) == (2, True)


def test_things_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("missing", "No such file"), (".", "directory"), ("pipe", "not a regular file")]:
        status, _, err = cli("list", tmp_path / name)
        assert (status, cause in err) == (2, True)


def test_no_such_marker(server):
    assert "no marker matches 'req_strat' (did you mean 'req_start'" in refusal(server, "boot", "req_strat")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["req_*", "--inline"], "no inline probe"),
        (["boot", "--probe", "absent"], "no function 'absent'"),
        (["boot", "--probe", "slow_requests"], "not a function"),
        (["boot", "--probe", "printf"], "defined in another file"),
    ],
)
def test_impossible_probe(server, arguments, cause):
    assert cause in refusal(server, *arguments)


def test_unexpected_bytes_at_a_site(server):
    address = markers(server)["boot"].sites[0].address
    overwrite(server, open_linked(str(server))[0].offset_of(address), b"\xcc")
    assert "neither off nor on" in refusal(server)
    assert markers(server)["boot"].state is None
    assert markers(switched_on(server, "req_start"))["req_start"].state == "call"


def test_target_out_of_branch_range(tmp_path):
    text = """#include <markpatch.h>
    __attribute__((target("thumb"))) int main(void) {
        MARK(far, "x");
        __asm__ volatile("NOPS");
    }""".replace("NOPS", "nop\\n" * 1500)
    assert "out of branch range" in refusal(build_text(tmp_path, text, "-O2", isa="arm"))
    assert run(switched_on(build_text(tmp_path, text, "-O2", isa="thumb")), isa="thumb").stderr == "far: x\n"


@pytest.mark.parametrize(
    ("isa", "reach"), [("x86-64", (1 << 31) + 4), ("aarch64", (1 << 27) - 4), ("arm", (1 << 25) + 4), ("thumb", 2050)]
)
def test_branches_at_the_edge_of_their_range(isa, reach):
    source = 0x4000_0000
    assert confirm_site(isa, ISAS[isa].branch(source, source + reach), source, source + reach)
    assert ISAS[isa].branch(source, source + reach + ISAS[isa].alignment) is None


def test_landing_pads_are_enforced(tmp_path):
    """Without start files the library is marked for BTI, and qemu checks its indirect branches."""
    text = """#include <markpatch.h>
    __asm__(".text\\n.type bare, %function\\nbare: ret\\n.size bare, 4");
    void work(void) { MARK(m, "hit"); }"""
    flags = "-O2", "-mbranch-protection=standard", "-shared", "-fPIC", "-nostartfiles", "-DMARK_SLOTS"
    library = build_text(tmp_path, text, *flags, name="libwork.so", isa="aarch64")
    program = build_text(tmp_path, "void work(void); int main(void) { work(); }", library, isa="aarch64")
    assert "landing pad" in refusal(library, "m", "--probe", "bare")
    markpatch.enable(library, "m", in_place=True)
    result = run(program, isa="aarch64")
    assert (result.returncode, result.stderr) == (0, "m: hit\n")


def test_the_api_wants_one_destination(server):
    with pytest.raises(markpatch.MarkpatchError, match="exactly one"):
        markpatch.enable(server, "*")
