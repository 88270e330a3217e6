"""show --at"""

import os
import re

import pytest
from support.tools import ISAS, binutil, build_text, check, cli, switched_on, with_sdt

import markpatch

TEXT = """#include <markpatch.h>
#include <sys/sdt.h>
int puts(const char *);
volatile int sink;
__attribute__((noinline)) int work(int n) {
    sink = n * 12345;
    MARK(step, "%d", n);
    sink += n + 77777;
    STAP_PROBE1(app, tick, n);
    sink += puts("hello");
    return sink * 99991;
}
int main(int count, char **words) { return work(count) == !words; }
"""


def built(directory, *flags, isa="x86_64"):
    return build_text(directory, TEXT, "-O1", "-g", *with_sdt(directory), *flags, isa=isa)


def view_of(path, place, **options):
    (view,) = markpatch.show_place(path, place, **options)
    return view


def notes_of(view):
    return [note for line in view.code for note in line.notes]


@pytest.mark.parametrize("isa", ISAS)
def test_code_lines_and_patches_are_shown(isa, tmp_path):
    path = built(tmp_path, isa=isa)
    view = view_of(path, "work")
    dump = check(binutil("objdump", isa), "--disassemble=work", "--no-show-raw-insn", path)
    theirs = [int(address, 16) for address in re.findall(r"^ +(\w+):\t(?!\.(?:word|short))", dump, re.MULTILINE)]
    assert [line.address for line in view.code if line.text != "(data)"] == theirs
    assert sorted(notes_of(view)) == ["USDT probe app:tick (off)", "call path of step", "marker step (off)"]
    (call,) = (line for line in view.code if line.text.endswith("<puts@plt>"))
    assert (call.line, call.source, view.added, view.notices) == (10, 'sink += puts("hello");', (), ())

    patched = tmp_path / "patched"
    markpatch.patch(switched_on(path, "step", "app:tick"), [markpatch.Insert(call.address, "nop")], output=patched)
    view = view_of(patched, "work")
    assert {"USDT probe app:tick (call)", "marker step (call)"} <= set(notes_of(view))
    targets = {int(note.split()[-1], 16) for note in notes_of(view) if note.startswith("patched: leads")}
    assert targets and targets <= {line.address for run in view.added for line in run}
    (inserted,) = (run for run in view.added if run[0].address == max(targets))
    assert "nop" in [line.text for line in inserted]
    assert "(bad)" not in [line.text for line in view.code]


def test_a_window_is_printed_around_the_place(tmp_path):
    path = built(tmp_path)
    code = view_of(path, "work").code
    call = next(index for index, line in enumerate(code) if "puts" in line.text)
    place = f"work+{code[call].address - code[0].address:#x}"
    status, out, err = cli("show", path, "--at", place, "--context", 1)
    assert (status, err, out.partition(" in ")[0]) == (0, "", place)
    shown = re.findall(r"^ (=>|  ) +(\w+)  ", out, re.MULTILINE)
    assert shown == [("=>" if at == call else "  ", f"{code[at].address:x}") for at in (call - 1, call, call + 1)]
    assert 'program.c:10  sink += puts("hello");\n' in out
    assert "no instruction starts at the place" in cli("show", path, "--at", code[call].address + 1).err

    os.utime(tmp_path / "program.c", (0, path.stat().st_mtime + 9))
    _, out, err = cli("show", path, "--at", place)
    assert ("program.c:10\n" in out, "hello" in out, "program.c: is newer than" in err) == (True, False, True)


@pytest.mark.parametrize("isa", ["x86_64", "thumb"])
def test_a_stripped_file_is_shown_by_address(isa, tmp_path):
    path = built(tmp_path, isa=isa)
    whole = view_of(path, "work", context=3)
    check(binutil("strip", isa), path)
    view = view_of(path, whole.address | (isa == "thumb"), context=3)
    assert [(line.code, line.file) for line in view.code] == [(line.code, None) for line in whole.code]
    assert len(view.notices) == (isa == "thumb")


def test_an_object_file_has_offsets_and_the_names_of_its_relocations(tmp_path):
    path, patched = built(tmp_path, "-c"), tmp_path / "patched.o"
    (call,) = (line for line in view_of(path, "work").code if line.text == "call puts")
    assert call.line == 10
    assert re.search(rf"^ +{call.address:x}:\t.*call", check("objdump", "--disassemble=work", path), re.MULTILINE)
    markpatch.patch(path, [markpatch.Insert(f".text+{call.address}", "nop")], output=patched)
    view = view_of(patched, "work")
    assert any(re.fullmatch(r"patched: leads to added code at \.\S+\+0x\w+", note) for note in notes_of(view))
    assert "nop" in [line.text for line in view.added[0]]


COPIED = """volatile int sink;
static inline __attribute__((always_inline)) void note(int n) {
    sink = n * 12345;
}
__attribute__((noinline)) void one(int n) { note(n); sink += 77777; }
int main(int count, char **words) { note(count); one(count); return !words; }
"""


def test_each_copy_of_a_line_is_shown_and_listed(tmp_path):
    path, patched = build_text(tmp_path, COPIED, "-O1", "-g"), tmp_path / "patched"
    views = markpatch.show_place(path, "program.c:3", context=0)
    assert [(view.name.partition("+")[0], view.code[0].line) for view in views] == [("one", 3), ("main", 3)]
    listed = markpatch.list_functions("program.c:3", paths=path).functions
    assert [(each.name, each.address, each.line, each.refusal) for each in listed] == [
        ("program.c:3", view.address, 3, None) for view in views
    ]
    assert (listed[0].symbol, listed[0].signature) == ("one", "void one(int n)")
    for words in ["list", "-f", "program.c:1", path], ["show", path, "--at", "program.c:1"]:
        assert "the line has no code" in cli(*words).err
    markpatch.patch(path, [markpatch.Insert(views[0].address, "nop")], output=patched)
    assert [len(view.added) for view in markpatch.show_place(patched, "program.c:3", context=0)] == [1, 0]


def test_mistakes_in_a_place_are_explained(tmp_path):
    path = built(tmp_path)
    for words, message in [
        ([], "give either"),
        (["step", "--at", "work"], "give either"),
        (["step", "--context", 1], "goes with --at"),
        (["--at", "work", "--context", -1], "at least 0"),
        (["--at", "wrok"], "did you mean 'work'"),
        (["--at", "sink"], "not code"),
        (["--at", 1 << 40], "no code at"),
    ]:
        status, out, err = cli("show", path, *words)
        assert (status, out, message in err) == (2, "", True), err
