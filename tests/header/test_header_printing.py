"""The built-in probe, of the header and of the agent, does no harm whatever descriptor 2 has become."""

import os
import re
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
from support.processes import native
from support.tools import FIXTURES, ISAS, build, launcher, switched_on, with_sdt

from markpatch.names import printable


class Printer(NamedTuple):
    command: list
    name: str
    directory: Path

    def run(self, *arguments, **options):
        """Run it, and return its standard output and its standard error."""
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        result = subprocess.run([*self.command, *arguments], cwd=self.directory, timeout=60, **options)
        assert result.returncode == 0
        return (result.stdout or b"").decode(), (result.stderr or b"").decode()

    def lines(self, *texts):
        return "".join(f"{self.name}: {text}\n" for text in texts)


@pytest.fixture(scope="module", params=[f"{isa}-{kind}" for isa in ISAS for kind in ("marker", "usdt")])
def built(request, tmp_path_factory):
    isa, kind = request.param.split("-")
    directory = tmp_path_factory.mktemp("printing")
    flags = "-O2", "-pthread", "-Wno-unused-result", f"-D{kind.upper()}", *with_sdt(directory), *native(isa)
    program = build(directory / "printing", FIXTURES / "header/printing.c", *flags, isa=isa)
    name, pattern = ("ev", "ev") if kind == "marker" else ("app:ev", "app:ev=%s")
    return [*([] if isa == "i386" else launcher(isa)), switched_on(program, pattern)], name


@pytest.fixture
def printer(built, tmp_path):
    return Printer(*built, tmp_path)


def test_text_is_escaped_as_trace_does(printer):
    texts = [
        b"/a\x1b[2J\napp:request: /forged\r\t\x7f\\",
        "caf\xe9 \x9b \u202e \u2028 \u20ac \U0001f600 \U000e0001".encode(),
        b"\x9b \xc0\x8a \xe2\x82 \xed\xa0\x80 \xf4\x90\x80\x80 \xff \xf0\x9f\x98",
        b"\x1b" * 200,
        b"\n\xc3\xa9" * 3000,
    ]
    expected = (printable(text.decode(errors="backslashreplace")) for text in texts)
    assert printer.run("text", *texts)[1] == printer.lines(*expected)


@pytest.mark.parametrize("flags", [os.O_WRONLY | os.O_CLOEXEC, os.O_WRONLY, os.O_RDWR, os.O_WRONLY | os.O_APPEND])
def test_a_data_file_that_got_descriptor_two_stays_empty(printer, flags):
    assert printer.run("opened", "catalog.db", str(flags), "after a hit")[1] == printer.lines("before")
    assert printer.run("opened", "catalog.db", str(flags))[1] == ""
    assert (printer.directory / "catalog.db").read_bytes() == b""


def test_a_databases_log_that_got_descriptor_two_stays_empty(printer):
    for flags in os.O_RDWR, os.O_WRONLY | os.O_APPEND | os.O_SYNC:
        printer.run("opened", "redo.log", str(flags))
    assert (printer.directory / "redo.log").read_bytes() == b""


@pytest.mark.parametrize(("isa", "mode"), [("x86_64", "-static"), ("thumb", "-static"), ("aarch64", "-static-pie")])
def test_a_patched_static_program_notes_standard_error_as_it_starts(isa, mode, tmp_path):
    flags = "-O2", "-pthread", "-Wno-unused-result", "-DUSDT", *with_sdt(tmp_path), mode
    program = build(tmp_path / "printing", FIXTURES / "header/printing.c", *flags, isa=isa)
    printer = Printer([*launcher(isa), switched_on(program, "app:ev=%s")], "app:ev", tmp_path)
    assert printer.run("opened", "catalog.db", str(os.O_WRONLY))[1] == ""
    assert (tmp_path / "catalog.db").read_bytes() == b""
    assert printer.run("text", "one")[1] == printer.lines("one")


def test_a_socket_that_got_descriptor_two_carries_nothing(printer):
    assert printer.run("connected")[1] == printer.lines("before")


def test_a_socket_is_written_to_unless_it_is_standard_input_too(printer):
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            printer.run("text", "to a client", stdin=theirs, stderr=theirs)
            printer.run("text", "to a journal", stderr=theirs)
        assert ours.recv(1000).decode() == printer.lines("to a journal")


@pytest.mark.parametrize("words", [["log"], ["Server.ERR.1"], ["messages", "standard output too"]])
def test_a_daemons_log_gets_the_lines(printer, words):
    assert printer.run("redirected", *words)[1] == printer.lines("before", "again")
    assert (printer.directory / words[0]).read_text() == printer.lines("after")


def test_a_file_from_the_shell_gets_the_lines(printer):
    with open(printer.directory / "events", "w") as events:
        printer.run("text", "one", stderr=events)
    assert (printer.directory / "events").read_text() == printer.lines("one")


@pytest.mark.parametrize("habit", ["default", "blocked", "pending"])
def test_a_failed_write_leaves_the_signals_as_they_were(printer, habit):
    assert printer.run("unread", "pipe", habit) == printer.run("unread", "socket", habit) == ("", "")
    printer.run("limited", habit)
    assert (printer.directory / "log").read_text() == printer.lines("first")[:5]


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_lines_that_nobody_reads_are_dropped_and_counted(printer, kind):
    written, own, rest = printer.run("full", kind)[0].partition("own\n")
    count = written.count("\n")
    assert (written, own) == (printer.lines(*["x" * 100] * count), "own\n")
    assert count > 20
    assert re.fullmatch(f"markpatch: lines dropped: {4000 - count}\n{printer.lines('last')}", rest)
