"""Every build of the fixture matrix is listed, patched in each way, and run."""

import pytest
from elftools.elf.elffile import ELFFile
from support import server
from support.tools import FIXTURES, binutil, check, fixture_build, isa_name, markers, matrix, run

import markpatch


def own_markers(files):
    return {name: (file, m) for file in files for name, m in markers(file).items() if m.layout != "usdt"}


def switch(file, verb, *patterns, **options):
    """Patch in place, and hold the result to the edits that were reported."""
    expected = bytearray(file.read_bytes())
    for edit in verb(file, *patterns, in_place=True, **options).edits:
        assert expected[edit.offset : edit.offset + len(edit.old)] == edit.old
        expected[edit.offset : edit.offset + len(edit.old)] = edit.new
    assert file.read_bytes() == expected


def served(files, isa):
    result = run(files[0], isa=isa)
    assert (result.returncode, result.stdout) == (0, server.OUTPUT)
    return result.stderr.splitlines()


@pytest.mark.parametrize("name", matrix())
def test_build(name, tmp_path):
    isa, _, _, _, _, variant, *_ = name.split("-")
    files = fixture_build(name, tmp_path)
    originals = [file.read_bytes() for file in files]
    found = own_markers(files)
    assert sorted(found) == server.NAMES
    for marker_name, (_, marker) in found.items():
        assert (marker.layout, marker.state) == ("nop" if variant == "nop" else "slot", "off")
        assert {site.isa for site in marker.sites} == {isa_name(isa)}
        if variant != "classic":
            for site in marker.sites:
                source = (FIXTURES / site.file).read_text().splitlines()
                assert f"({marker_name}," in source[site.line - 1]
    for file in files:
        with open(file, "rb") as stream:
            dynamic = ELFFile(stream).get_section_by_name(".dynamic")
            assert dynamic is None or not list(dynamic.iter_tags("DT_TEXTREL"))
    assert served(files, isa) == []

    for file in files:
        switch(file, markpatch.enable, "*")
    assert {marker.state for _, marker in own_markers(files).values()} == {"call"}
    assert served(files, isa) == ([] if variant == "classic" else server.HITS)

    switch(files[0], markpatch.enable, "boot", "req_*", probe="log_probe")
    switch(files[-1], markpatch.enable, "store_scan", probe="store_probe")
    assert served(files, isa) == server.probed_hits()

    for file in files:
        switch(file, markpatch.disable, "*")
    switch(files[0], markpatch.enable, "req_timing", inline=True)
    assert markers(files[0])["req_timing"].state == "inline"
    assert served(files, isa) == server.INLINE_HITS

    switch(files[0], markpatch.disable, "req_timing")
    assert [file.read_bytes() for file in files] == originals

    if variant != "classic":
        for file in files:
            check(binutil("strip", isa), file)
            switch(file, markpatch.enable, "*")
        assert markers(files[0])["req_error"].format == 'id=%d "%s" not found'
        assert served(files, isa) == server.HITS
