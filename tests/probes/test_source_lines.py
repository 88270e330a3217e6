"""trace -f FILE:LINE."""

import pytest
from support.processes import Target, native
from support.tools import build, build_text, cli, exhaustive
from support.tracing import code_of, finish
from support.values import fields_of

import markpatch

STORE = r"""#include <stdio.h>
struct table { int used; int keys[64]; };
static struct table tables[2];
volatile int sink, rounds = 3;

static inline __attribute__((always_inline)) void put(struct table *table, int key)
{
    table->keys[table->used & 63] = key; /* put */
    table->used++;
    sink = key;
}

__attribute__((noinline)) void fill(int count) /* fill */
{
    for (int index = 0; index < count; index++) {
        put(&tables[0], 10 + index);
        fflush(stdout);
    }
    /* nothing */
    put(&tables[1], count);
}

__attribute__((noinline)) int step(int value)
{
    value += 1; /* first */
    value += 2; /* second */
    return value * sink;
}

int main(int count, char **words)
{
    (void)words;
    while (count < 2 || getchar() != EOF) {
        fill(rounds);
        sink = step(rounds);
        if (count < 2 || puts("ok") < 0 || fflush(stdout))
            break;
    }
    return 0;
}
"""


def line(comment):
    return f"store.c:{STORE[: STORE.index(f'/* {comment} */')].count(chr(10)) + 1}"


def store(directory, *flags, isa="x86_64", cc="gcc"):
    return build_text(directory, STORE, *flags, *native(isa), name="store", isa=isa, cc=cc)


@pytest.mark.parametrize(
    ("isa", "cc", "flags"),
    [
        ("x86_64", "gcc", "-O2"),
        ("x86_64", "gcc", "-O0"),
        ("x86_64", "clang", "-O0"),
        exhaustive("x86_64", "gcc", "-O2 -gdwarf-4 -fcf-protection=full"),
        ("x86_64", "clang", "-O2"),
        ("i386", "gcc", "-O2"),
    ],
)
def test_every_inlined_copy_of_a_line_reports_its_variables(isa, cc, flags, tmp_path):
    path = store(tmp_path, "-g", *flags.split(), isa=isa, cc=cc)
    found = fields_of(path, line("put"), line("fill"), show=["key", "table->used", "count"])
    assert [name for name, _ in found] == [line("fill"), *[line("put")] * 4]
    assert found[0][1]["count"] == 3
    shown = [(fields["key"], fields["table->used"]) for _, fields in found[1:]]
    expected = [(10, 0), (11, 1), (12, 2), (3, 0)]
    if cc == "clang" and flags == "-O2":
        pairs = zip(sum(shown, ()), sum(expected, ()), strict=True)
        assert all(value in (None, right) for value, right in pairs) and shown[3][0] == 3
    else:
        assert shown == expected


def test_a_statement_without_an_instruction_sees_the_values_from_before_it(tmp_path):
    path = store(tmp_path, "-g", "-O2")
    for place, value in ("step", 3), (line("first"), 3), (line("second"), 4):
        assert fields_of(path, place, show=["value"])[0][1] == {"value": value}


def test_a_line_is_filtered_counted_and_recorded(tmp_path):
    path, recording, place = store(tmp_path, "-g", "-O2"), tmp_path / "run.rec", line("put")
    assert fields_of(path, place, where="key == 11") == [(place, {"key": 11})]
    assert [row.count for row in markpatch.stat(functions=[place], command=[path]).rows] == [4]
    assert cli("record", "-f", place, "-f", "step", "--show", "key", "-o", recording, "--", path).status == 0
    path.unlink()
    replayed = cli("trace", "-i", recording, "-f", place, "--where", "key < 11").out.splitlines()
    assert [text.split()[-2:] for text in replayed] == [[f"{place}:", "key=10"], [f"{place}:", "key=3"]]


def test_a_line_of_a_running_process(tmp_path):
    with Target(store(tmp_path, "-g", "-O2"), "wait", user=None) as target:
        before = code_of(target.pid)
        with markpatch.trace(functions=[line("put")], show=["key"], pid=target.pid) as trace:
            assert target.ask()[0] == "ok"
            assert [event.fields["key"] for event in finish(trace)] == [10, 11, 12, 3]
        assert code_of(target.pid) == before


@pytest.mark.parametrize(
    ("flag", "arguments", "message"),
    [
        ("-g", [line("nothing")], "the line has no code of its own; the nearest with code: "),
        ("-g", ["tore.c:8"], "names no source file 'tore.c'"),
        ("-g0", [line("put")], "has no debug information"),
        ("-g", [line("put"), "--show", "kye"], "there is no variable 'kye'; its parameters are table, key"),
        ("-g", [line("put") + "=%d"], "use --show"),
    ],
)
def test_a_line_that_cannot_be_had_is_an_error(flag, arguments, message, tmp_path):
    result = cli("trace", "-f", *arguments, "--", store(tmp_path, flag, "-O2"))
    assert result.status == 2 and message in result.err


def test_two_files_of_one_name_need_more_of_the_path(tmp_path):
    for folder, text in ("a", "int one(void) { return 1; }"), ("b", "int one(void); int main(void) { return !one(); }"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "util.c").write_text(text)
    path = build(tmp_path / "program", tmp_path / "a/util.c", tmp_path / "b/util.c", "-g")
    assert "several files are named so" in cli("trace", "-f", "util.c:1", "--", path).err
    assert fields_of(path, "a/util.c:1") == [("a/util.c:1", {})]


def test_a_line_is_a_place_to_patch(tmp_path):
    path = store(tmp_path, "-g", "-O0")
    markpatch.patch(path, [markpatch.Insert(line("second"), "mov dword ptr [rbp - 4], 40")], output=tmp_path / "new")
    assert fields_of(tmp_path / "new", "main", show=["sink"])[1][1] == {"sink": 42 * 3}
    with pytest.raises(markpatch.RefusedError, match="could be any of 2 places"):
        markpatch.patch(path, [markpatch.Insert(line("put"), "nop")], dry_run=True)


@pytest.mark.parametrize("level", ["-O0", "-O2", "-O3"])
def test_a_macro_counts_once_and_an_unrolled_loop_in_each_round(level, tmp_path):
    text = """#include <markpatch.h>
    volatile int sink, rounds = 5;
    #define TWICE(n) do { sink = n; if (sink > 1) sink = 2 * n; } while (0)
    int main(void) {
        for (int n = 0; n < 3; n++)
            TWICE(n);
        for (int n = 0; n < rounds; n++)
            MARK(round, "%d", n);
    }"""
    rows = markpatch.stat(
        functions=["program.c:6", "program.c:8"], command=[build_text(tmp_path, text, "-g", level)]
    ).rows
    assert {row.name: row.count for row in rows} == {"program.c:6": 3, "program.c:8": 5}
