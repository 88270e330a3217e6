"""Total and self times, --sum, --folded and --tree."""

import random
import re

import pytest
from support.schemas import validated
from support.tools import cli
from support.tracing import GivenEventTypes, program

import markpatch
from markpatch.tracing.events.event import Event
from markpatch.tracing.events.fields import field_named
from markpatch.tracing.statistics.tally import Tally

NAMES = [f"{stem}_{word}" for stem in "abc" for word in ("begin", "end")]


def rows_for(events, **options):
    tally = Tally([], lambda: NAMES, **options)
    tally.add(GivenEventTypes({}).batch_of(events))
    tally.finish()
    return {row.name: row for row in tally.rows(None)}


@pytest.mark.parametrize("is_in_order", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_each_moment_of_a_thread_counts_once(seed, is_in_order):
    """Spans recurse, overlap and stay open. Out of order, each first event comes just before its last."""
    chance, events, open_spans, now = random.Random(seed), [], [], 0
    moments, own = {stem: set() for stem in "abc"}, dict.fromkeys("abc", 0)
    for _ in range(3000):
        tid, stem, now = chance.randrange(2), chance.choice("abc"), now + chance.randrange(3)
        first = next((it for it in reversed(open_spans) if (it.tid, it.marker[0]) == (tid, stem)), None)
        if first is None or chance.random() < 0.35:
            open_spans.append(Event(now, 1, tid, f"{stem}_begin", "", ()))
            events += open_spans[-1:] * is_in_order
            continue
        open_spans.remove(first)
        events += [first] * (not is_in_order) + [Event(now, 1, tid, f"{stem}_end", "", ())]
        new = {(tid, time) for time in range(first.time_ns, now)}
        own[stem] += len(new.difference(*moments.values()))
        moments[stem] |= new
    found = {name: (row.total_ns, row.self_ns) for name, row in rows_for(events, is_in_order=is_in_order).items()}
    assert found == {stem: (len(moments[stem]), own[stem]) for stem in "abc"}


@pytest.mark.parametrize(
    ("format", "values", "expected"),
    [("%lu", [2**64 - 1] * 3, 3 * 2**64 - 3), ("%d", [-5, 2], -3), ("%f", [0.5, 2.0], 2.5), ("%s", [b"x"], None)],
)
def test_a_sum_is_exact(format, values, expected):
    events = [Event(1, 1, 1, "tick", format, (value,)) for value in values]
    assert rows_for(events, summed=field_named("arg0"))["tick"].sum == expected


APP = """#define APART __attribute__((noipa))
struct request { long size; };
static jmp_buf out;
APART void *xmalloc(size_t size, struct request *request) { return request; }
APART int parse_word(int n) { if (n < 0) longjmp(out, 1); xmalloc(n, 0); MARK(seen, "%d", n); return n + 1; }
APART int parse_tail(int n) { return parse_word(n); }
APART int parse_line(int n) { xmalloc(100, &(struct request){7}); usleep(2000); return parse_word(n) * 2; }
APART int parse_none(void) { return 0; }
int main(void) {
    parse_line(3), parse_tail(20);
    if (!setjmp(out)) parse_line(-1);
    parse_none();
    return 0;
}"""


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return program(tmp_path_factory.mktemp("views"), APP, "-g")


@pytest.fixture(scope="module")
def recording(app):
    options = {"show": ["size", "request->size"], "stack": True}
    markpatch.record(functions=["xmalloc"], command=[app], output=(path := app.with_name("recording")), **options)
    return path


def test_folded_stacks_have_sums_or_counts(app, recording):
    expected = ["main;parse_line;parse_word;xmalloc 3", "main;parse_line;xmalloc 200", "main;parse_word;xmalloc 20"]
    assert cli("stat", "-f", "xmalloc", "--sum", "size", "--folded", "--", app).out.splitlines() == expected
    assert cli("stat", "--sum", "size", "--folded", "-i", recording).out.splitlines() == expected
    assert [line.split()[1] for line in cli("stat", "--folded", "-i", recording).out.splitlines()] == ["1", "2", "1"]


def test_an_unknown_value_is_not_added_and_is_a_key_of_its_own(recording):
    result = cli("stat", "--sum", "request->size", "--json", "-i", recording)
    (row,) = validated("stat", result.out)["rows"]
    assert (row["sum"], row["self_ns"], "are not in the sum: 2" in result.err) == (14, row["total_ns"], True)
    table = cli("stat", "--sum", "size", "--by", "request->size", "-i", recording).out
    assert [line.split()[-3:] for line in table.splitlines()] == [
        ["sum", "name", "request->size"],
        ["200", "xmalloc", "7"],
        ["23", "xmalloc", "?"],
    ]
    assert "cannot add up tid" in cli("stat", "--sum", "tid", "-i", recording).err


def tree(*words):
    """Return the lines of a tree, without their durations and their ids."""
    lines = cli("trace", "--tree", *words).out.splitlines()
    return [re.fullmatch(r" *(?:[0-9.]+[num]?s|\?|) +\d+/\d+  (.*)", line)[1] for line in lines]


def test_the_tree_nests_calls_and_tail_calls_and_closes_those_that_were_left(app, tmp_path):
    markpatch.record("seen", functions=["parse_*"], args=True, command=[app], output=tmp_path / "r")
    assert tree("-i", tmp_path / "r", "-f", "parse_*") == tree("-f", "parse_*", "-a", "--", app)
    assert tree("-i", tmp_path / "r") == [
        "parse_line(n=3) {",
        "  parse_word(n=3) {",
        "    seen: 3",
        "  } parse_word = 4",
        "} parse_line = 8",
        "parse_tail(n=20) {",
        "  parse_word(n=20) {",
        "    seen: 20",
        "  } parse_word = 21",
        "} parse_tail = 21",
        "parse_line(n=-1) {",
        "  parse_word(n=-1) unfinished",
        "} parse_line unfinished",
        "parse_none() = 0",
    ]
    nested = ["parse_line(n=3) {", "  parse_word(n=3) = 4", "} parse_line = 8"]
    assert tree("-i", tmp_path / "r", "--where", "ret == 4 or ret == 8") == nested
