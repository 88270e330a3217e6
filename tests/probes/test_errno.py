"""A probe function cannot change errno, even in a library that never uses errno itself."""

import pytest
from support.processes import Target, native
from support.tools import ISAS, build_text, run, with_sdt

import markpatch

LIBRARY = """#include <sys/sdt.h>
#include <unistd.h>
void spoil(const char *format, int n) { if (format) close(n); }
int work(int n) { STAP_PROBE1(app, ev, n); __asm__ volatile("nop; nop; nop; nop; nop"); return n; }"""
PROGRAM = r"""#include <errno.h>
#include <stdio.h>
int work(int);
int main(void) {
    while (getchar() != EOF) { errno = 42; work(-1); printf("%d\n", errno); fflush(stdout); }
}"""


def built(directory, isa):
    library = build_text(directory, LIBRARY, "-O2", "-shared", "-fPIC", *with_sdt(directory), name="work.so", isa=isa)
    return build_text(directory, PROGRAM, library, *native(isa), isa=isa), library


@pytest.mark.parametrize("isa", ISAS)
def test_in_a_file(isa, tmp_path):
    program, library = built(tmp_path, isa)
    assert markpatch.enable(library, "app:ev", probe="spoil", in_place=True).notices == ()
    assert run(program, isa=isa, input="\n").stdout == "42\n"


@pytest.mark.parametrize("isa", ISAS[:2])
def test_in_a_process(isa, tmp_path):
    with Target(built(tmp_path, isa)[0], user=None) as target:
        markpatch.enable_process(target.pid, "app:ev", probe="spoil")
        assert target.ask() == ("42", [])
