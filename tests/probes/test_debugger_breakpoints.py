"""gdb's breakpoint on a traced function does not land inside the jump at its entry."""

import os

import pytest
from elftools.elf.elffile import ELFFile
from support.processes import Target
from support.tools import FIXTURES, build, build_text, capture, need
from support.tracing import finish, texts

import markpatch
from markpatch.dwarf.prologues import PrologueEnds
from markpatch.elf.opening import open_linked

# clang ends the prologue of `work` one byte after its start at -O2, and four bytes after it at -O0.
PROGRAM = r"""#include <stdio.h>
volatile int count;
__attribute__((noinline)) void other(void) { __asm__ volatile(""); }
__attribute__((noinline)) int work(void) {
    count++;
    other();
    return count;
}
int main(void) { while (getchar() != EOF) printf("%d\n", work()), fflush(stdout); }"""


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_gdb_stops_in_a_traced_function(cc, level, tmp_path):
    need("gdb")
    program = build_text(tmp_path, PROGRAM, level, "-g", cc=cc)
    with Target(program, user=None) as target, markpatch.trace(functions=["work"], pid=target.pid) as trace:
        request = f"shell echo > /proc/{os.getpid()}/fd/{target.process.stdin.fileno()}"
        script = ["break work", request, "continue", "detach"]
        out = capture("gdb", "-nx", "-batch", "-p", target.pid, *(f"-ex={line}" for line in script), timeout=60).stdout
        assert "Breakpoint 1, work ()" in out
        assert (target.process.stdout.readline(), target.ask()[0]) == ("2\n", "3")
        assert texts(finish(trace)) == ["", "2", "", "3"]


@pytest.mark.parametrize(("isa", "version"), [("x86_64", 5), ("thumb", 4)])
def test_prologue_ends_are_those_that_pyelftools_finds(isa, version, tmp_path):
    program = build(tmp_path / "workload", FIXTURES / "workload.c", "-O2", f"-gdwarf-{version}", isa=isa, cc="clang")
    with program.open("rb") as stream:
        dwarf = ELFFile(stream).get_dwarf_info()
        entries = [entry for unit in dwarf.iter_CUs() for entry in dwarf.line_program_for_CU(unit).get_entries()]
    rows = [entry.state for entry in entries if entry.state]
    ends = PrologueEnds(open_linked(str(program))[0])
    expected = {row.address for row in rows if row.prologue_end}
    assert len(expected) > 5
    assert {row.address for row in rows if ends.has_any(range(row.address, row.address + 1))} == expected
