"""In every build of the fixture matrix, patching the objects and then linking behaves as linking and then patching."""

import shutil

import pytest
from support import server
from support.auditing import findings
from support.objects import MatrixBuild, instructions
from support.tools import binutil, check, cli, markers, matrix, run

import markpatch

NAMES = [name for name in matrix() if "lto" not in name]


def behaviour(build, files):
    result = run(files[0], isa=build.isa)
    assert (result.returncode, result.stdout) == (0, server.OUTPUT)
    states = {name: marker.state for file in files for name, marker in markers(file).items()}
    return result.stderr.splitlines(), states


def verdicts(files):
    return sorted((it.rule, it.severity, it.marker or "", it.function or "") for it in findings(*files))


def with_probes(files):
    markpatch.enable(files[0], "boot", "req_[des]*", probe="log_probe", in_place=True)
    markpatch.enable(files[0], "req_timing", inline=True, in_place=True)
    markpatch.enable(files[-1], "store_scan", probe="store_probe", in_place=True)


def with_barriers(files):
    """One before each call of two functions. Most of those instructions have a relocation."""
    for file, function in ((files[0], "main"), (files[-1], "store_fetch")):
        code = instructions(file, function)
        calls = [place for place, it in code.items() if it.mnemonic in ("call", "bl", "blx") and len(it.code) > 3]
        calls = [place for place in calls if "[esp" not in code[place].operands]  # a call through the stack cannot move
        assert markpatch.fence(file, before=calls, in_place=True).edits


def switch_off(files):
    for file in files:
        markpatch.disable(file, "*", in_place=True)


@pytest.mark.parametrize("name", NAMES)
def test_build(name, tmp_path):
    build = MatrixBuild(name)
    objects = build.compile(tmp_path)
    originals = [file.read_bytes() for file in objects]
    linked = build.link(objects, tmp_path / "linked")
    assert verdicts(objects) == verdicts(linked)
    off = behaviour(build, linked)

    for file in objects + linked:
        markpatch.enable(file, "*", in_place=True)
    on = behaviour(build, linked)
    assert on[0] == ([] if build.variant == "classic" else server.HITS)
    assert behaviour(build, build.link(objects, tmp_path / "on")) == on
    switch_off(objects + linked)
    assert [file.read_bytes() for file in objects] == originals

    for files in (objects, linked):
        with_probes(files)
    switched = [shutil.copy(file, file.with_suffix(".on")) for file in objects]
    for files in (objects, linked):
        with_barriers(files)
    late = build.link(objects, tmp_path / "probed")
    probed = behaviour(build, linked)
    assert set(server.INLINE_HITS) < set(probed[0])
    assert behaviour(build, late) == probed
    assert verdicts(objects) == verdicts(late) == verdicts(linked)
    switch_off(late)  # what was saved in the objects has come through the link
    assert behaviour(build, late) == off
    switch_off(switched)
    assert [file.read_bytes() for file in switched] == originals


@pytest.mark.parametrize("name", NAMES[::4])
def test_a_partial_link(name, tmp_path):
    """After `ld -r`, names such as .LC0 and $d repeat."""
    build, whole = MatrixBuild(name), tmp_path / "whole.o"
    objects = build.compile(tmp_path)
    check(binutil("ld", build.isa), "-r", *objects, "-o", whole)
    linked = build.link([whole], tmp_path / "linked")
    assert verdicts([whole]) == verdicts(linked)
    for files in ([whole], linked):
        with_probes(files)
    with_barriers([whole])
    assert behaviour(build, build.link([whole], tmp_path / "late")) == behaviour(build, linked)


@pytest.mark.parametrize("name", ["x86_64-gcc-bfd-O2-pie-nop-lto", "x86_64-clang-lld-O2-pie-nop-lto"])
def test_an_lto_object_has_no_code_to_switch(name, tmp_path):
    status, _, err = cli("enable", MatrixBuild(name).compile(tmp_path)[0], "*", "--in-place")
    assert (status, "no code until it is linked" in err) == (2, True)
