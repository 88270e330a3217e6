"""MARK_USDT, as a debugger sees it."""

import re
import struct

import pytest
from support.tools import check, fixture_build, need


@pytest.mark.parametrize(
    "name",
    ["x86_64-gcc-bfd-O2-pie-nop-usdt", "x86_64-clang-lld-O2-pie-slot-usdt-gc", "i386-gcc-bfd-O2-static-nop-usdt"],
)
def test_gdb_reads_the_arguments(name, tmp_path):
    need("gdb")
    (program,) = fixture_build(name, tmp_path)
    commands = [
        *("break -probe-stap mark:req_start", "break -probe-stap mark:req_done", "run"),
        *("print $_probe_argc", "print $_probe_arg0", 'printf "$ = %s\\n", $_probe_arg1', "continue"),
        *("print $_probe_arg1", "print $_probe_arg2", "delete", "break -probe-stap mark:store_scan"),
        *("continue 1", "continue", "print $_probe_arg1"),
    ]
    output = check("gdb", "-nx", "-batch", *(f"-ex={command}" for command in commands), program)
    bits_of_five = struct.unpack("<Q", struct.pack("<d", 5.0))[0]
    expected = ["2", "7", "/index", "5000000512", str(bits_of_five), "-4294967296"]
    assert re.findall(r"^\$\d* = (.*)$", output, re.MULTILINE) == expected
