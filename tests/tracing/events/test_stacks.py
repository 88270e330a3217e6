"""--stack"""

import re

import pytest
from support.schemas import validated
from support.tools import cli, overwrite
from support.tracing import program, rows_of, run_traced

import markpatch
from markpatch.elf.opening import open_linked

APART = "__attribute__((noipa))"
CHAIN = f"""static volatile int sink;
{APART} int leaf(int n) {{ MARK(inside, "%d", n); return n + 1; }}
{APART} int probed(int n) {{ STAP_PROBE1(app, here, n); return leaf(n) + 1; }}
{APART} int aligned(int n) {{
    _Alignas(64) volatile char wide[64], long_one[n];
    wide[0] = long_one[0] = 1;
    return probed(wide[0]) + long_one[0];
}}
{APART} int compare(const void *a, const void *b) {{ return aligned(3) + 1; }}
{APART} void handler(int number) {{ int pair[2] = {{0}}; qsort(pair, 2, sizeof *pair, compare); sink++; }}
{APART} void outer(void) {{ raise(SIGUSR1); sink++; }}
int main(void) {{ signal(SIGUSR1, handler); outer(); return 0; }}"""
OWN = ["leaf", "probed", "aligned", "compare", "handler", "outer", "main"]


def own(event):
    return [frame.function for frame in event.stack if frame.function in OWN]


@pytest.mark.parametrize(
    ("kind", "flag"),
    [("dynamic", "-O2"), ("dynamic", "-O0"), ("static", "-fno-omit-frame-pointer"), ("asan", "-O1"), ("i386", "-O2")],
)
def test_callers_are_found_through_a_library_and_a_signal(kind, flag, tmp_path):
    path = program(tmp_path, CHAIN, flag, kind=kind)
    events, trace = run_traced("inside app:here", path, functions=["leaf"], stack=True)
    assert trace.status == 0
    assert {event.marker: own(event) for event in events} == {
        "app:here": OWN[1:],
        **dict.fromkeys(["leaf:entry", "inside", "leaf:return"], OWN),
    }
    assert {(event.stack[0].function, event.stack[0].module) for event in events} == {(it, str(path)) for it in OWN[:2]}


def test_a_stack_is_shown_tested_and_grouped_by(tmp_path):
    text = f"""{APART} int one(int n) {{ return hit(n) + 1; }} {APART} int two(int n) {{ return hit(n) + hit(n + 1); }}
    int main(void) {{ return !(one(1) + two(2)); }}"""
    path, out = program(tmp_path, text), tmp_path / "out"
    cli("trace", "-f", "hit=%d", "--where", "stack == one and duration > 0", "--json", "-o", out, "--", path)
    entry, _ = (validated("trace", line) for line in out.read_text().splitlines())
    assert (entry["args"], [frame["function"] for frame in entry["stack"][:3]]) == ([1], ["hit", "one", "main"])
    cli("trace", "-e", "app:ev", "--stack", "--count", "1", "-o", out, "--", path)
    assert [line.partition("+")[0] for line in out.read_text().splitlines()[1:3]] == [
        "    hit (program",
        "    one (program",
    ]
    rows = rows_of(markpatch.stat(functions=["hit"], by=["stack"], command=[path]))
    assert {stack[1]: row.count for (_, stack), row in rows.items()} == {"one": 1, "two": 2}


def test_a_wild_stack_does_not_fault_the_program(tmp_path):
    """Its unwind entry says that the frame is wherever its argument points."""
    text = r"""__asm__(".text; .globl wild; .type wild, @function; wild: .cfi_startproc; push %rbp; mov %rdi, %rbp;"
        ".cfi_def_cfa %rbp, 16; .cfi_offset %rbp, -16; call *kept(%rip); pop %rbp; ret; .cfi_endproc;"
        ".size wild, . - wild");
    int (*kept)(int) = hit;
    void wild(void *);
    int main(void) {
        void **pages = mmap(0, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mprotect(pages + 512, 4096, PROT_NONE);
        pages[0] = pages + 2, pages[1] = pages[3] = (char *)wild + 8, pages[2] = pages;
        pages[4] = pages, pages[5] = (void *)-1;
        void *frames[] = {0, (void *)-8, (void *)(1UL << 60), pages + 511, pages + 512, pages, pages + 4};
        for (int n = 0; n < 7; n++) wild(frames[n]);
    }"""
    events, trace = run_traced("app:ev", program(tmp_path, text), stack=True)
    assert (trace.status, [len(event.stack) for event in events]) == (0, [2, 2, 2, 2, 2, 64, 3])


LINES = """/* Each call is the last code of its line, so its return address belongs to the next. */
#include <sys/sdt.h>
static volatile int sink;
__attribute__((noinline)) void leaf(void) {
    STAP_PROBE(app, here);
    sink++;
}
static inline __attribute__((always_inline)) void inlined(void) { leaf(); }
__attribute__((noinline)) void middle(void) {
    inlined();
    sink++;
}
int main(void) {
    middle();
    sink++;
    middle();
    return 0;
}"""


def lines_in(output):
    stacks = (validated("trace", line)["stack"][:3] for line in output.splitlines())
    return [[(frame["function"], frame["file"].rpartition("/")[2], frame["line"]) for frame in each] for each in stacks]


@pytest.mark.parametrize(("flag", "where"), [("-O0", []), ("-O2", []), ("-O2", ["--where", "stack == main"])])
def test_a_frame_has_the_line_of_its_call_and_a_recording_keeps_it(flag, where, tmp_path):
    path, out, recording = program(tmp_path, LINES, "-g", flag), tmp_path / "out", tmp_path / "recording"
    expected = [[("leaf", "program.c", 5), ("middle", "program.c", 10), ("main", "program.c", n)] for n in (14, 16)]
    cli("trace", "-e", "app:here", "--stack", *where, "--json", "-o", out, "--", path)
    assert lines_in(out.read_text()) == expected
    cli("record", "-e", "app:here", "--stack", *where, "-o", recording, "--", path)
    path.unlink()
    assert lines_in(cli("trace", "-i", recording, "--json").out) == expected
    assert re.search(r"\n    middle \(program\+0x\w+\) at \S*program.c:10\n", cli("trace", "-i", recording).out)


def test_frames_have_no_lines_if_debug_information_is_damaged(tmp_path):
    path = program(tmp_path, LINES, "-g")
    overwrite(path, open_linked(str(path))[0].section_named(".debug_line").offset, b"\xf0" * 64)
    events, trace = run_traced("app:here", path, stack=True)
    assert [(event.stack[0].function, event.stack[0].line) for event in events] == [("leaf", None)] * 2
    assert ["source lines of its stack frames are unknown" in notice for notice in trace.notices] == [True]
