"""Hostile files are refused quickly, and cannot steer a terminal."""

import struct
import sys

import pytest
from support.tools import build_text, check, cli, overwrite

from markpatch.elf.opening import open_linked
from markpatch.markers import table


def test_names_cannot_put_control_characters_on_a_terminal(tmp_path):
    text = '#include <markpatch.h>\n#line 1 "EVILf.c"\nint EVILg(void) { MARK(EVILm, "EVIL"); MARK(EVILm, "x");'
    program = build_text(tmp_path, text + "return 0; } int main(void) {}", "-DMARK_USDT")
    original = tmp_path / "original.json"
    original.write_text(cli("list", "--json", program).out)
    program.write_bytes(program.read_bytes().replace(b"EVIL", b"\x1b\xc2\x9b\r"))
    commands = [["list"], ["list", "--json"], ["audit"], ["audit", "--sarif"], ["diff", original]]
    commands = [[*command, program] for command in commands]
    commands += [["show", program, "*"], ["enable", program, "*", "--dry-run"], ["show", program, "\x1b\x9b\rn"]]
    for command in commands:
        printed = "".join(cli(*command)[1:])
        assert "1b" in printed
        assert printed.replace("\n", "").isprintable(), command


def test_too_many_program_headers(server):
    overwrite(server, 56, struct.pack("<H", 300))
    assert "the limit is 256" in cli("list", server).err


def test_too_many_records(server, monkeypatch):
    monkeypatch.setattr(table, "MOST_RECORDS", 5)
    assert "over the limit of 5 records" in cli("list", server).err


def test_symbols_that_all_share_one_long_name(tmp_path):
    name = "__mark_kprobe_" + "x" * 60000
    labels = "".join(f"s{n}:\\n" for n in range(5000))
    program = build_text(tmp_path, f'__asm__("{name}:\\n{labels}"); int main(void) {{}}')
    elf = open_linked(str(program))[0]
    symbols, offset = elf.section_named(".symtab"), elf.contents(elf.section_named(".strtab")).index(name.encode())
    for at in range(symbols.offset, symbols.offset + symbols.size, 24):
        overwrite(program, at, struct.pack("<I", offset))
    status, _, err = cli("list", program)
    assert (status, "over the limit" in err) == (2, True)


@pytest.mark.parametrize("verb", ["list", "config"])
def test_heavy_libraries_are_imported_only_when_needed(verb, server):
    arguments = ["list", str(server)] if verb == "list" else ["config", "--cflags"]
    script = f"import sys, markpatch.cli; markpatch.cli.main({arguments}); print(*sys.modules)"
    assert {"capstone", "keystone", "lief", "elftools"} & set(check(sys.executable, "-c", script).split()) == set()
