"""list and show."""

import json

import pytest
from support import server as expected
from support.schemas import validated
from support.tools import FIXTURES, ISAS, binutil, build, check, cli, fixture_build, markers, overwrite, switched_on

import markpatch
from markpatch.c_literals import literal_value


def test_table(server):
    status, out, err = cli("list", server)
    heading, *rows = out.splitlines()
    assert (status, err) == (0, "")
    assert heading.split() == ["NAME", "LAYOUT", "STATE", "FORMAT", "FUNCTION", "LOCATION", "ADDRESS"]
    address = markers(server)["boot"].sites[0].address
    assert rows[0].split() == ["boot", "nop", "off", '"ready"', "main", "server.c:60", hex(address)]
    assert "\x1b" not in out


def test_json(server):
    document = validated("list", cli("list", "--json", server, switched_on(server, "boot")).out)
    assert document == markpatch.manifest(markpatch.list_markers(server, f"{server}.on"))
    off, on = ({marker["name"]: marker for marker in file["markers"]} for file in document["files"])
    assert list(off) == expected.NAMES
    assert (off["boot"]["state"], on["boot"]["state"], on["req_done"]["state"]) == ("off", "call", "off")
    assert off["req_done"]["format"] == "id=%d total=%lu load=%.2f%%"


def test_what_a_stripped_file_does_not_know_is_null(server):
    check("strip", server)
    (site,) = json.loads(cli("list", "--json", server).out)["files"][0]["markers"][0]["sites"]
    assert (site["function"], site["file"], site["line"]) == (None, "server.c", 60)


def test_no_section_headers(server):
    overwrite(server, 0x28, bytes(8))
    overwrite(server, 0x3C, bytes(4))
    assert list(markers(server)) == expected.NAMES
    assert markers(switched_on(server))["boot"].state == "call"


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_the_2006_convention_takes_lines_from_dwarf(cc, tmp_path):
    (program,) = fixture_build(f"x86_64-{cc}-bfd-O0-pie-classic-g", tmp_path)
    (site,) = markers(program)["req_start"].sites
    assert (site.function, site.file.removeprefix("./"), site.line, site.format) == ("handle", "server.c", 40, None)


@pytest.mark.parametrize("variant", ["-DNOP", "-DMARK_SLOTS", "-DCLASSIC=1"])
@pytest.mark.parametrize("isa", ISAS)
def test_object_file(isa, variant, tmp_path):
    flags = "-c", "-O2", "-ffunction-sections", variant
    path = build(tmp_path / "store.o", FIXTURES / "store.c", *flags, isa=isa)
    (marker,) = markers(path).values()
    label = next(line for line in check(binutil("nm", isa), path).splitlines() if line.endswith("kprobe_store_scan"))
    assert (marker.name, marker.state, marker.sites[0].function) == ("store_scan", "off", "store_fetch")
    assert int(label.split()[0], 16) in [site.address for site in marker.sites]
    assert marker.format == (None if "CLASSIC" in variant else "row=%d offset=%lld")
    assert "jump_over" in cli("show", path, "*").out or variant == "-DNOP"


@pytest.mark.parametrize("flags", ["rcs", "rcsT"])
def test_archive(flags, tmp_path):
    build(tmp_path / "a_member_with_a_long_name.o", FIXTURES / "store.c", "-c", "-O2")
    build(tmp_path / "bare.o", FIXTURES / "server.c", "-c", "-DMARK_DISABLE")
    check("ar", flags, "lib.a", "a_member_with_a_long_name.o", "bare.o", cwd=tmp_path)
    listings = markpatch.list_markers(tmp_path / "lib.a")
    assert [(listing.path, [marker.name for marker in listing.markers]) for listing in listings] == [
        (f"{tmp_path}/lib.a(a_member_with_a_long_name.o)", ["store_scan"]),
        (f"{tmp_path}/lib.a(bare.o)", []),
    ]
    assert cli("list", tmp_path / "lib.a").err == ""


def test_show(classic, server):
    out = cli("show", classic, "req_timing").out
    for text in ("jump_over", "jump_call", "jump_inline", "<__mark_empty_function>", "<- site (off)", "inline target"):
        assert text in out
    lines = cli("show", switched_on(server), "boot").out.splitlines()
    assert "jmp" in next(line for line in lines if "<- site (call)" in line)


@pytest.mark.parametrize(
    ("spelling", "value"),
    [
        (rb'"a" "b"', "ab"),
        (rb'"\x4" "1\1012\e\u00e9"', "\x041A2\x1b\xe9"),
        (rb'R"x(a\n")x" u8"\""', 'a\\n""'),
        (rb'"cut\0off"', "cut"),
        (rb'"open', ""),
    ],
)
def test_c_spelling(spelling, value):
    assert literal_value(spelling) == value
