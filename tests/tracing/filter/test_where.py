"""--where: its grammar, its meaning, and that plain numbers are tested at the hit."""

import pytest
from support.tools import cli
from support.tracing import GivenEventTypes, program, run_traced, texts

import markpatch
from markpatch.tracing.events.event import Event
from markpatch.tracing.filter.parser import parse_where
from markpatch.tracing.filter.selection import Selection

SPAN = [
    Event(1000, 7, 8, "db:query__start", "%s %d %lu %f %s", (b"select 'x'", -3, 2**64 - 1, 0.5, None)),
    Event(2_501_000, 7, 8, "db:query__done", "%d", (0,)),
]


def keeps_span(text):
    selection = Selection(parse_where(text), lambda: [event.marker for event in SPAN])
    return selection.keep(GivenEventTypes({}).batch_of(SPAN)).events() == SPAN


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("arg1 == -3 and arg2 == 0xffffffffffffffff and arg3 < .75 and ret != 1", True),
        ("duration>2ms and duration <= 2.5 ms and duration < 1s and duration >= 2500us and duration != 1ns", True),
        ("""arg0 == "select 'x'" and arg0 == 'select \\'x\\'' and arg0 ~ sel* and name ~ 'db:*'""", True),
        ("pid == 7 or pid == 8 and tid == 0", True),
        ("(pid == 7 or pid == 8) and tid == 0", False),
        ("NOT pid == 7 OR not not tid == 8", True),
        ("name == db:query", True),
        ("arg4 == 0", None),
        ("not arg9 == 0", None),
        ("arg0 > 5", None),
        ("arg9 == 0 or pid == 7", True),
        ("arg9 == 0 and pid == 0", False),
    ],
)
def test_meaning(text, verdict):
    assert (keeps_span(text), keeps_span(f"not ({text})")) == (verdict is True, verdict is False)


@pytest.mark.parametrize(
    ("before", "rest", "why"),
    [
        ("", "", "expected a field"),
        ("arg0 ", "= 1", "write `==`"),
        ("arg0 == 1 ", "&& tid == 2", "write `and`"),
        ("duration > ", "10m", "the units are"),
        ("tid == ", "'x'", "tid is a number"),
        ("arg0 == ", "select", "text needs quotes"),
        ("arg0 ~ ", "'select", "not closed"),
        ("(arg0 == 1", "", "expected `)`"),
        ("arg0 ==", "", "expected a number"),
        ("__import__", "('os').system('true')", "expected one of"),
        ("(" * 50, "(" * 5000, "nested more than"),
    ],
)
def test_an_error_points_at_its_place(before, rest, why):
    with pytest.raises(markpatch.MarkpatchError) as raised:
        parse_where(before + rest)
    first, _, pointer = raised.value.lines()
    assert (why in first, pointer) == (True, " " * (2 + len(before)) + "^")


@pytest.mark.parametrize("chosen", [("-e", "app:ev"), ("-f", "hit")])
def test_a_misspelt_field_is_an_error(chosen, tmp_path):
    path = program(tmp_path, "int main(int count, char **words) { return hit(count); }", "-g")
    result = cli("trace", *chosen, "--where", "arg0 == 1 and durtion > 1", "--", path)
    assert result.status == 2 and "did you mean 'duration'" in result.err


FLOOD = """__attribute__((noipa)) long work(long n) { if (n == 1234) usleep(300000); return -n; }
__attribute__((noipa)) long deep(long n) { long sum = n ? deep(n - 1) + 1 : 0; __asm__ volatile(""); return sum; }
int main(void) {
    for (long n = 0; n < 100000; n++) {
        MARK(job_begin, "%ld %lu", n, -1UL - n);
        MARK(tick, "%d %s", (int)-n, n == 77 ? "this" : "other");
        long result = work(n);
        MARK(job_end, "%ld", result);
    }
    deep(1000);
}"""


@pytest.fixture(scope="module")
def flood(tmp_path_factory):
    return program(tmp_path_factory.mktemp("flood"), FLOOD)


@pytest.mark.parametrize(
    ("patterns", "function", "where", "expected"),
    [
        ("tick", "", "arg0 == -77 or arg0 < -99998", ["-77 this", "-99999 other"]),
        ("tick", "", "arg0 > -3 and not arg0 == 0 and arg1 ~ 'o*'", ["-1 other", "-2 other"]),
        ("tick", "", "tid == 1 or pid < 0 or arg5 == 0 or duration > 0", []),
        ("job_*", "", "arg1 > 0xfffffffffffffffe", [f"0 {2**64 - 1}", "0"]),
        ("job_*", "", "ret == -5", [f"5 {2**64 - 6}", "-5"]),
        ("job_end", "", "arg0 == -5", ["-5"]),
        ("", "work", "arg0 == 7 or ret == -9", ["7", "-7", "9", "-9"]),
        ("", "work=%ld", "duration > 290ms", ["1234", "-1234"]),
    ],
)
def test_an_unwanted_event_takes_no_buffer(patterns, function, where, expected, flood):
    events, trace = run_traced(patterns, flood, functions=function.split(), where=where, buffer_size=512)
    assert (texts(events), trace.dropped) == (expected, 0)
    if "duration > 2" in where:
        assert events[1].time_ns - events[0].time_ns >= 300e6


def test_the_hit_and_the_tool_agree_on_a_deep_recursion(flood, tmp_path):
    markpatch.record(functions=["deep=%ld"], command=[flood], output=tmp_path / "all")
    for where in "ret == 3 or ret == 900", "arg0 >= 998 or arg0 == 2", "not ret < 1000":
        with markpatch.trace(input=tmp_path / "all", where=where) as afterwards:
            expected = texts(afterwards)
        assert texts(run_traced("", flood, functions=["deep=%ld"], where=where)[0]) == expected != []


def test_a_handler_that_jumps_out_of_hits_leaves_the_open_spans_usable(tmp_path):
    """The jumps land anywhere in the recorder, also while it moves its spans or gives up the oldest."""
    text = """static sigjmp_buf back;
    static void leave(int number) { siglongjmp(back, 1); }
    __attribute__((noipa)) void deep(int depth) {
        MARK(job_begin, "%d", depth);
        MARK(other_begin, "%d", depth);
        if (depth) deep(depth - 1);
        MARK(job_end, "%d", 0);
        MARK(other_end, "%d", 0);
    }
    /* An abandoned hit counts as running until its frame is overwritten. Four of those block all later hits. */
    __attribute__((noipa)) void overwrite_stack(void) { char bytes[1 << 17]; explicit_bzero(bytes, sizeof bytes); }
    int main(void) {
        static volatile int jumps;
        signal(SIGALRM, leave);
        sigsetjmp(back, 1);
        overwrite_stack();
        if (jumps++ < 400) for (ualarm(20 + jumps % 50, 0);;) deep(jumps % 200);
        for (int n = 0; n < 100; n++) { MARK(after_begin, "%d", n); MARK(after_end, "%d", n % 2); }
    }"""
    events, trace = run_traced("*", program(tmp_path, text), where="ret == 1", buffer_size=256 << 20)
    assert ([event.args[0] for event in events[::2]], trace.status) == (list(range(1, 100, 2)), 0)
