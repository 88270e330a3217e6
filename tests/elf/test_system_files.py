"""list and audit, on every ELF file of the system."""

import os

import pytest
from support.tools import cli, overwrite

import markpatch

OURS = (b"\3\0", b"\x28\0", b"\x3e\0", b"\xb7\0")  # e_machine


def elf_files(root):
    for directory, _, names in os.walk(root):
        for path in (os.path.join(directory, name) for name in names):
            if os.path.isfile(path) and not os.path.islink(path) and os.access(path, os.R_OK):
                with open(path, "rb") as file:
                    start = file.read(20)
                if start[:4] == b"\x7fELF" and start[18:20] in OURS and start[5] == 1:
                    yield path


@pytest.mark.parametrize("root", ["/usr/bin", "/usr/sbin", "/usr/libexec", "/usr/lib"])
def test_no_crash_and_no_false_error(root):
    complaints, count = [], 0
    for count, path in enumerate(elf_files(root), 1):  # noqa: B007
        try:
            markpatch.list_markers(path)
            complaints += [
                f"{path}: {finding.message}" for finding in markpatch.audit(path) if finding.severity != "note"
            ]
        except markpatch.BadFileError as error:
            complaints += [] if "32-bit" in str(error) else [str(error)]  # x32 files name our machine
    assert (complaints, count > 0) == ([], True)


def test_no_section_headers(server, classic):
    for program in (server, classic):
        overwrite(program, 0x28, bytes(8))
        overwrite(program, 0x3C, bytes(4))
        assert (cli("list", program).status, cli("audit", program).status) == (0, 0)
    assert "req_start" in cli("list", server).out
