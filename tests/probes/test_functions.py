"""trace -f: a function's entry and exits."""

import json
import re
from collections import Counter

import pytest
from support.processes import Target, native
from support.tools import FIXTURES, build, check, cli, exhaustive, need
from support.tracing import code_of, finish, program, rows_of, run_traced, slices, texts

import markpatch
from markpatch.elf.opening import open_linked

APART = "__attribute__((noipa))"


def calls(directory, *flags, isa="x86_64", cc="gcc"):
    return build(directory / "calls", FIXTURES / "tracing/calls.cpp", "-pthread", *native(isa), *flags, isa=isa, cc=cc)


def by_callgrind(path):
    """How often each function was called."""
    need("valgrind")
    options = "--tool=callgrind", "--compress-strings=no", "--separate-recs=1", f"--callgrind-out-file={path}.counts"
    printed, counts = check("valgrind", *options, path), Counter()
    for name, count in re.findall(
        r"^cfn=(.*probed.*)\ncalls=(\d+)", path.with_suffix(".counts").read_text(), re.MULTILINE
    ):
        counts[name] += 0 if "cold" in name.rpartition(".")[2] and "." in name else int(count)
    counts["probed_loop"] = 120  # where its loop begins at its first instruction, callgrind counts each round
    return printed, +counts


def lines(events):
    return [f"{event.marker} {event.text}".strip() for event in events]


@pytest.mark.parametrize(
    ("isa", "cc", "flags"),
    [
        ("x86_64", "gcc", "-O2"),
        ("x86_64", "clang", "-Os -gdwarf-4 -falign-functions=8"),
        ("x86_64", "gcc", "-O2 -fcf-protection=full -rdynamic -s"),
        exhaustive("x86_64", "gcc", "-O0"),
        exhaustive("x86_64", "gcc", "-O2 -static -fpatchable-function-entry=5"),
        ("i386", "gcc", "-O2"),
    ],
)
def test_counts_equal_callgrinds(isa, cc, flags, tmp_path, capfd):
    # callgrind cannot run the others as they are, and counts in their twin.
    (tmp_path / "twin").mkdir()
    printed, expected = by_callgrind(calls(tmp_path / "twin", *(it for it in flags.split() if it != "-s"), cc=cc))
    statistics = markpatch.stat(functions=["*probed*"], command=[calls(tmp_path, *flags.split(), isa=isa, cc=cc)])
    rows = rows_of(statistics)
    assert (statistics.status, statistics.notices, capfd.readouterr().out) == (0, [], printed)
    assert {name: row.count + row.unfinished for name, row in rows.items()} == expected
    unfinished = {name: row.unfinished for name, row in rows.items() if row.unfinished}
    assert unfinished == {"probed_thrower": 40, "probed_passer": 40, "probed_jumper": 240}
    assert len(rows) == 16


def test_the_timeline_is_a_flame_chart(tmp_path):
    out = tmp_path / "timeline.json"
    assert (
        cli("trace", "-f", "probed_*", "--perfetto", "-o", out, "--", calls(tmp_path, "-O2", "-DROUNDS=2")).status == 0
    )
    records = json.loads(out.read_text())["traceEvents"]
    own = [it for it in records if it["tid"] == it["pid"]]
    catcher, passer, thrower = (
        min(it[1:] for it in slices(own) if it[0] == f"probed_{name}") for name in ("catcher", "passer", "thrower")
    )
    assert catcher[0] < passer[0] < thrower[0] < thrower[1] <= passer[1] <= catcher[1]
    assert Counter(it["name"] for it in own if it["args"].get("unfinished")) == {
        "probed_thrower": 1,
        "probed_passer": 1,
        "probed_jumper": 4,
    }
    assert {it["ph"] for it in own} == {"M", "B", "E"}
    assert not any(it["args"].get("continued") for it in own)


ARGUMENTS = f"""
{APART} int many(int a, double b, const char *c, long long d, int e, int f, int g, int h, long i, double j) {{
    return -a;
}}
{APART} void nothing(void) {{ __asm__ volatile(""); }}
{APART} int passing(int n) {{ nothing(); return many(n, 2.5, "three", 4LL << 40, 5, 6, 7, 8, -9, 10.5) + 1; }}
{APART} int tail(int n) {{ return passing(n); }}
int main(void) {{ return tail(1); }}"""


@pytest.mark.parametrize("kind", ["dynamic", "i386"])
def test_a_format_reads_the_arguments_by_the_calling_convention(kind, tmp_path):
    path = program(tmp_path, ARGUMENTS, "-g", "-fno-pie", "-no-pie", kind=kind)
    words = ["many=%d %g %s %llx %d %d %d %d %ld %g", "tail=%d", "nothing"]
    events, trace = run_traced("", path, functions=words)
    assert (trace.status, trace.notices) == (0, [])
    assert [event.args for event in events] == [
        *((1,), (), (None,)),
        *((1, 2.5, b"three", 4 << 40, 5, 6, 7, 8, -9, 10.5), (-1,), (0,)),
    ]
    assert lines(events)[:3] == ["tail:entry 1", "nothing:entry", "nothing:return ?"]
    assert lines(run_traced("", path, functions=["many=%3$s %2$g %1$d"])[0])[0] == "many:entry three 2.5 1"
    assert list(rows_of(markpatch.stat(functions=["many"], by=["arg1", "ret"], command=[path]))) == [("many", 2.5, -1)]


def test_the_executable_comes_before_its_libraries(tmp_path):
    library = program(tmp_path, "int twin(int n) { return n; } int own(int n) { return n; }", "-shared", name="libx.so")
    text = f'{APART} static int twin(int n) {{ return n; }} int main(void) {{ void *it = dlopen("{library}", RTLD_NOW);'
    text += (
        'return twin(1) + ((int (*)(int))dlsym(it, "twin"))(2) + ((int (*)(int))dlsym(it, "own"))(3) + !getppid(); }'
    )
    path = program(tmp_path, text)

    def entries(*words):
        return [line for line in lines(run_traced("", path, functions=words)[0]) if "entry" in line]

    assert entries("twin=%d", "own=%d") == ["twin:entry 1", "own:entry 3"]
    assert entries("twin@libx=%d", "getppid@libc.so.*") == ["twin:entry 2", "getppid:entry"]
    assert entries("twin@*=%d") == ["twin:entry 1", "twin@libx.so:entry 2"]


def test_names_come_from_a_debug_file_and_are_demangled(tmp_path):
    path = calls(tmp_path, "-O2", "-g", "-DROUNDS=1")
    check("objcopy", "--only-keep-debug", path, f"{path}.debug")
    check("strip", path)
    status, _, err = cli("trace", "-f", "probed_cold", "--", path)
    assert (status, "is stripped and has no debug file" in err) == (2, True)
    check("objcopy", f"--add-gnu-debuglink={path}.debug", path)
    for word, count in ("shapes::Box::probed_area", 2), ("*area(int)", 1), ("_ZN6shapes3Box11probed_areaEd", 1):
        rows = rows_of(markpatch.stat(functions=[word], command=[path]))
        assert [name[:24] for name in rows] == count * ["shapes::Box::probed_area"]
    assert "did you mean 'probed_cold'" in cli("stat", "-f", "probed_clod", "--", path).err


@pytest.mark.parametrize("cc_flags", ["-DNOP", "-DMARK_SLOTS"])
def test_a_function_that_starts_with_a_marker_or_a_probe(cc_flags, tmp_path):
    text = f"""{APART} int marked(int n) {{ MARK(inside, "%d", n); return n + 1; }}
    int main(void) {{ return marked(1) + hit(2) - 13; }}"""
    path = program(tmp_path, text, cc_flags, "-fno-ipa-cp")
    both = ["marked:entry", "inside 1", "marked:return 2", "hit:entry", "app:ev 2", "hit:return 11"]
    for patterns, expected in (
        ("inside app:ev", both),
        ("", [line for line in both if "entry" in line or "return" in line]),
    ):
        events, trace = run_traced(patterns, path, functions=["marked", "hit"])
        assert (lines(events), trace.status, trace.notices) == (expected, 0, [])


ODD = r"""#define FUNCTION(name, code) \
    __asm__(".text; .globl " #name "; .type " #name ", @function;" #name ":" code "; .size " #name ", . - " #name)
FUNCTION(unknown, "ret; .byte 6");
FUNCTION(choosing, "test %edi, %edi; jnz hit; mov $5, %eax; ret");
int choosing(int);
int (*volatile kept)(int) = hit;
int main(void) { return choosing(0) + choosing(1) - 13; }"""


def test_a_conditional_tail_jump_counts_only_when_it_is_taken(tmp_path):
    events, trace = run_traced("", program(tmp_path, ODD), functions=["choosing=%d"])
    assert (texts(events), trace.status) == (["0", "5", "1", "8"], 0)


TAILS = f"""static jmp_buf escape;
int (*volatile hook)(int);
{APART} static int last(int n) {{ if (n < 0) longjmp(escape, 1); usleep(1000 * n); return -n; }}
{APART} static int middle(int n) {{ return last(n + 1); }}
{APART} int first(int n) {{ return hook ? hook(n) : middle(n + 1); }}
{APART} int deep(int n);
{APART} static int down(int n) {{ volatile int below = n ? deep(n - 1) : 0; return below + 1; }}
{APART} int deep(int n) {{ return down(n); }}
int main(void) {{
    int sum = first(0) + first(28);
    if (!setjmp(escape))
        first(-9);
    sum += middle(0);
    hook = last;
    return sum + first(1) + deep(3000) != 3001 - 34;
}}"""


@pytest.mark.parametrize(("kind", "flags"), [("dynamic", "-g"), ("i386", "-g -fno-pie -no-pie")])
def test_a_call_lasts_until_its_tail_call_returns(kind, flags, tmp_path):
    path = program(tmp_path, TAILS, *flags.split(), kind=kind)
    events, trace = run_traced("", path, functions=["first=%d"])
    assert (texts(events), trace.status, trace.notices) == (["0", "-2", "28", "-30", "-9", "1", "?"], 0, [])
    assert events[3].time_ns - events[2].time_ns >= 30_000_000
    assert trace.markers == {"first:entry", "first:return"}
    nested = "first:entry, middle:entry, last:entry, last:return -2, middle:return -2, first:return -2"
    assert lines(run_traced("", path, functions=["first", "middle", "last"])[0])[:6] == nested.split(", ")
    assert texts(run_traced("", path, functions=["deep"])[0])[3001:] == [str(n + 1) for n in range(3001)]


def test_a_tail_call_needs_no_symbol_and_one_that_cannot_be_followed_is_named(tmp_path):
    path = program(tmp_path, TAILS, "-rdynamic", "-s")
    events, trace = run_traced("", path, functions=["first=%d"], where="duration > 29ms and arg0 > 1", stack=True)
    assert texts(events)[0] == "28"
    assert [[frame.function for frame in event.stack[:2]] for event in events] == 2 * [["first", "main"]]
    assert [notice.partition(";")[0] for notice in trace.notices] == [
        "'first' has a tail call that cannot be followed, such as one through a pointer"
    ]


WRAPPERS = f"""{APART} int rest(int ms) {{ return usleep(1000 * ms); }}
{APART} int outer(int ms) {{ return rest(ms + 1); }}
{APART} size_t size(const char *text) {{ return strlen(text); }}
int main(void) {{ ANSWER(usleep(1), outer(30), size("an indirect function")) }}"""


@pytest.mark.parametrize(("is_running", "flag"), [(False, "-fplt"), (True, "-fplt"), (False, "-fno-plt")])
def test_a_tail_call_into_a_library_lasts_until_that_returns(is_running, flag, tmp_path):
    path, options = program(tmp_path, WRAPPERS, "-g", flag), {"functions": ["outer", "size"], "where": "duration >= 0"}
    if is_running:
        with Target(path, user=None) as target:
            before = code_of(target.pid)
            with markpatch.trace(pid=target.pid, **options) as trace:
                target.ask()
                events = finish(trace)
            assert code_of(target.pid) == before
    else:
        events, trace = run_traced("", "sh", "-c", f"echo | {path}", **options)
    assert lines(events) == ["outer:entry", "outer:return 0", "size:entry", "size:return ?"]
    assert events[1].time_ns - events[0].time_ns >= 31_000_000
    assert [notice.split()[0] for notice in trace.notices if "tail call" in notice] == ["'size'"]


def test_stat_names_a_function_that_it_times_only_in_part(tmp_path):
    command = "sh", "-c", f"echo | {program(tmp_path, WRAPPERS)}"
    notices = markpatch.stat(functions=["outer", "size"], command=command).notices
    assert [notice.split()[0] for notice in notices if "tail call" in notice] == ["'size'"]


def test_a_retpoline_is_not_followed(tmp_path):
    path = program(tmp_path, TAILS, "-mindirect-branch=thunk", "-fcf-protection=none")
    row = rows_of(markpatch.stat(functions=["first"], command=[path]))["first"]
    assert (row.count, row.unfinished) == (3, 1)


def test_what_cannot_be_patched_is_named_and_left_alone(tmp_path):
    path = program(tmp_path, ODD)
    result = cli("stat", "-f", "unk*", "choosing", "-o", tmp_path / "out", "--", path)
    assert (result.status, "cannot trace the function 'unknown': the instruction at" in result.err) == (0, True)
    for word, why in [
        ("unknown", "cannot be decoded"),
        ("strlen@libc", "only chooses one of several versions"),
        ("main=" + "%d" * 12, "at most 11 arguments"),
        ("main=%n", "is not supported"),
        ("main@", "is not PATTERN[@MODULE][=FORMAT]"),
        ("main@libabsent", "no file that matches 'libabsent'"),
    ]:
        result = cli("trace", "-f", word, "choosing", "--", path)
        assert (result.status, why in result.err) == (2, True), result.err


def test_busy_threads_are_patched_and_put_back(tmp_path):
    text = f"""{APART} long step(long n) {{ return n % 3 ? n + 1 : n + 2; }}
    {APART} long two(long n) {{ return step(step(n)) - n; }}
    static void *spin(void *unused) {{ for (long n = 0;; n++) if (two(n) != (n % 3 == 1 ? 2 : 3)) abort(); }}
    int main(void) {{
        pthread_t thread;
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
        for (int n = 0; n < 2; n++) pthread_create(&thread, 0, spin, 0);
        ANSWER(hit(n))
    }}"""
    with Target(program(tmp_path, text), user=None) as target:
        before = code_of(target.pid)
        for words in 4 * [["step"], ["step", "two=%ld"]]:
            with markpatch.trace(functions=words, pid=target.pid, count=100) as trace:
                assert len({event.marker for event in trace}) == 2 * len(words)
            assert target.ask()[0] == "ok"
        assert code_of(target.pid) == before


def test_code_just_after_the_headers_is_put_back(tmp_path):
    """A small program for Arm is laid out so by default."""
    text = '/**/ #include <unistd.h>\nint main(void) { char c; while (read(0, &c, 1) == 1) write(1, "ok\\n", 3); }'
    path = program(tmp_path, text, "-no-pie", "-Wl,-z,noseparate-code", kind="i386")
    assert open_linked(str(path))[0].symbols.named("_init")[0].value % 4096 < 1024
    with Target(path, user=None) as target:
        before = code_of(target.pid)
        with markpatch.trace(functions=["_init", "main"], pid=target.pid) as trace:
            assert code_of(target.pid) != before
        assert (code_of(target.pid), trace.notices) == (before, [])


def test_two_traces_share_a_function(tmp_path):
    with Target(program(tmp_path, 'int main(void) { ANSWER(printf("%d", hit(n))) }'), user=None) as target:
        first = markpatch.trace(functions=["hit=%d"], pid=target.pid)
        with first, markpatch.trace("app:ev", functions=["hit"], pid=target.pid) as second:
            target.ask()
            assert texts(finish(second)) == ["", "1", "8"]
            target.ask()
            assert texts(finish(first)) == ["1", "8", "2", "11"]
