"""What users have stored opens in every later release. The inputs here never change."""

import struct
from pathlib import Path

import pytest
from support.auditing import rules
from support.tools import build, markers, overwrite, run, switched_on

import markpatch
from markpatch.elf.opening import open_linked
from markpatch.markers.saved_slots import slot_symbol

MANIFEST_1 = """{"schema": 1, "files": [{"path": "old", "markers": [{"name": "old", "layout": "nop", "state": "off",
"format": "a\\tb",
"sites": [{"address": 4410, "isa": "x86-64", "function": "main", "file": "old.c", "line": 12}]}]}]}"""


@pytest.fixture
def old(tmp_path):
    return build(tmp_path / "old", Path(__file__).parents[1] / "data/table-format-1.s")


def test_table_format_1(old):
    (site,) = markers(old)["old"].sites
    assert (site.format, site.file, site.line, site.state, rules(old)) == ("a\tb", "old.c", 12, "off", [])
    assert run(switched_on(old, probe="probe")).stdout == "a\tb\n"


def test_manifest_schema_1(old, tmp_path):
    (tmp_path / "manifest.json").write_text(MANIFEST_1)
    assert markpatch.diff(tmp_path / "manifest.json", old) == []


def test_first_value_format_1(classic):
    slots = markers(classic)["boot"].sites[0].switch
    elf = open_linked(str(switched_on(classic, "boot")))[0]
    kept = elf.bytes_at(elf.symbols.size_field_offset(slot_symbol(elf, slots.jump_over)), 8)
    assert kept == struct.pack("<Q", slots.off_value << 5 | 0b00101)


def test_a_first_value_of_a_newer_format_is_an_error(classic):
    slots, on = markers(classic)["boot"].sites[0].switch, switched_on(classic, "boot")
    elf = open_linked(str(on))[0]
    field = elf.symbols.size_field_offset(slot_symbol(elf, slots.jump_over))
    overwrite(on, field, struct.pack("<Q", slots.off_value << 5 | 0b00110))
    with pytest.raises(markpatch.BadFileError, match=r"format 2, .* upgrade markpatch"):
        markpatch.disable(on, "boot", in_place=True)
