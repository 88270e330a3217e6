"""Files, manifests, baselines and recordings that release 25f354f made open today with the same results."""

import json
import sys

import pytest
from support import server as expected
from support.processes import Target
from support.release import unpack_release
from support.tools import FIXTURES, ISAS, build, build_text, capture, cli, run, switched_on, with_sdt

import markpatch

SOURCES = FIXTURES / "server.c", FIXTURES / "store.c"

# One of each kind of event: a marker span, a USDT probe, and functions that return, recurse and make a tail call.
RECORDED = r"""#include <markpatch.h>
#include <sys/sdt.h>
#define KEPT __attribute__((noipa))
static volatile long sink;
KEPT long leaf(long n) { for (int i = 0; i < 3; i++) sink += n; return n * 3 - 4; }
KEPT long hands_over(long n) { sink += n; sink += n; return leaf(n + 1); }
KEPT long recurses(long n) { sink += n; long below = n ? recurses(n - 1) : 0; sink += below; return below + 1; }
int main(void) {
    for (int n = 0; n < 6; n++) {
        MARK(req_start, "%d %s %.2f %p %#lx", n, n % 2 ? "odd \"one\"" : "even", n / 4.0, (void *)16, -1L);
        STAP_PROBE2(app, step, n, -n);
        sink += hands_over(n) + recurses(2);
        MARK(req_done, "%d", n);
    }
    MARK(bare, "no values");
    return 0;
}"""
PROBES = "-e", "req_*", "-e", "bare", "-e", "app:step", "-f", "leaf", "-f", "hands_over", "-f", "recurses"
QUESTIONS = [
    ["trace"],
    ["trace", "--json"],
    ["trace", "-e", "req_*", "bare", "app:step", "-f", "recurses", "--perfetto"],
    ["trace", "-f", "hands_over", "--where", "ret > 5", "--json"],
    ["trace", "-e", "req_*", "--where", "duration > 0ns and arg0 != 2"],
    ["stat", "--json"],
    ["stat", "--by", "arg0", "--json"],
]

ANSWERING = r"""#include <stdio.h>
#include <sys/sdt.h>
int main(void) {
    for (int n = 0; getchar() > 0; n++) {
        STAP_PROBE1(app, step, n);
        puts("ok");
        fflush(stdout);
    }
}"""


@pytest.fixture(scope="module")
def second():
    return unpack_release("25f354f")


def keeps(old, new):
    """Whether a JSON document has every key and value of an older one. It may have more keys."""
    if isinstance(old, dict):
        return all(key in new and keeps(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(keeps, old, new))
    return old == new


def assert_same_listing(second, path):
    assert keeps(json.loads(second.tool("list", "--json", path)), json.loads(cli("list", "--json", path).out))


@pytest.mark.parametrize("isa", ISAS)
def test_a_program_that_it_built_and_switched_on(second, isa, tmp_path):
    program = build(tmp_path / "server", *SOURCES, "-O2", "-g", isa=isa, include=second.include)
    patched = tmp_path / "patched"
    second.tool("enable", program, "*", "-o", patched)
    assert_same_listing(second, patched)
    assert run(switched_on(program), isa=isa).stderr == run(patched, isa=isa).stderr
    assert run(patched, isa=isa).stderr.splitlines() == expected.HITS
    markpatch.disable(patched, "*", in_place=True)
    assert patched.read_bytes() == program.read_bytes()


def test_an_object_that_it_switched_on(second, tmp_path):
    store = build(tmp_path / "store.o", SOURCES[1], "-c", "-O2", include=second.include)
    patched = tmp_path / "patched.o"
    second.tool("enable", store, "*", "-o", patched)
    assert_same_listing(second, patched)
    assert "store_scan" in run(build(tmp_path / "on", SOURCES[0], patched)).stderr
    markpatch.disable(patched, "*", in_place=True)
    assert run(build(tmp_path / "off", SOURCES[0], patched)).stderr == ""


def test_a_file_whose_usdt_probes_it_patched(second, tmp_path):
    program = build(tmp_path / "forms", FIXTURES / "usdt/forms.c", "-O1")
    second.tool("enable", program, "app:floats", "--in-place")
    floats, memory = "app:floats: 1.5 1.5 0.100000001", "app:memory: -7 10 -20 30 60 -20"
    assert_same_listing(second, program)
    assert run(switched_on(program, "app:memory")).stderr.splitlines() == [memory, floats]
    markpatch.disable(program, "*", in_place=True)
    assert run(program).stderr == ""
    assert cli("trace", "-e", "app:floats", "-o", tmp_path / "events", "--", program).status == 0
    assert floats in (tmp_path / "events").read_text()


def test_a_file_that_it_patched_with_assembly(second, tmp_path):
    text = "__attribute__((noipa)) int %s(void) { return 1; }\n"
    program = build_text(tmp_path, text % "one" + text % "two" + "int main(void) { return 10 * one() + two(); }", "-O2")
    second.tool("patch", program, "--at", "one", "--replace", "mov eax, 2; add eax, 1", "--in-place")
    assert run(program).returncode == 31
    assert cli("patch", program, "--at", "two", "--replace", "mov eax, 2; add eax, 2", "--in-place").status == 0
    assert run(program).returncode == 34


def test_its_manifest(second, tmp_path):
    old = build(tmp_path / "old", *SOURCES, "-O2", "-g", include=second.include)
    manifest = tmp_path / "markers.json"
    manifest.write_text(second.tool("list", "--json", old))
    assert markpatch.diff(manifest, build(tmp_path / "new", *SOURCES, "-O2", "-g")) == []
    store = build(tmp_path / "store.o", SOURCES[1], "-c", "-O2", "-g", include=second.include)
    (tmp_path / "store.json").write_text(second.tool("list", "--json", store))
    then = json.loads(second.tool("diff", "--json", tmp_path / "store.json", old))
    assert then["changes"] and keeps(then, json.loads(cli("diff", "--json", tmp_path / "store.json", old).out))


def test_its_baseline(second, tmp_path):
    text = '#include <markpatch.h>\nint main(int n, char **words) { MARK(rx, "%d", n); MARK(rx, "%p", *words); }'
    program = build_text(tmp_path, text, "-O2", "-g", include=second.include)
    baseline = tmp_path / "known.json"
    command = sys.executable, "-m", "markpatch", "audit", "--json", program
    baseline.write_text(capture(*command, cwd=second.directory).stdout)  # its status is 1
    assert cli("audit", program, "--strict").status == 1
    assert cli("audit", program, "--strict", "--baseline", baseline).status == 0
    findings = json.loads(cli("audit", program, "--json", "--baseline", baseline).out)["findings"]
    assert {finding["in_baseline"] for finding in findings} == {True}


def lasting_figures(document):
    """Return the rows of `stat --json`, without what that release lacks and without its totals for a recursion."""
    rows = json.loads(document)["rows"]
    for row in rows:
        for name in "self_ns", "sum", *["total_ns"] * (row["name"] == "recurses"):
            row.pop(name, None)
    return sorted(rows, key=repr)


@pytest.mark.parametrize("options", [[], ["--stack", "--where", "arg0 != 1"]], ids=["plain", "stacks"])
def test_its_recording(second, options, tmp_path):
    program = build_text(tmp_path, RECORDED, "-O2", "-g", *with_sdt(tmp_path), include=second.include)
    recording = tmp_path / "run.rec"
    second.tool("record", *PROBES, *options, "-o", recording, "--", program)
    program.unlink()
    for question in QUESTIONS:
        then = second.tool(*question, "-i", recording)
        status = cli(*question, "-i", recording, "-o", tmp_path / "now").status
        assert len(then.splitlines()) > 1, question
        now = (tmp_path / "now").read_text().replace(',"file":null,"line":null', "")  # Its frames have no lines.
        if question[0] == "stat":
            now, then = lasting_figures(now), lasting_figures(then)
        assert (status, now) == (0, then), question


def test_a_process_whose_usdt_probe_it_switched_on(second, tmp_path):
    program = build_text(tmp_path, ANSWERING, "-O2", *with_sdt(tmp_path))
    with Target(program, user=None) as target:
        second.tool("enable", "--pid", target.pid, "app:step")
        assert target.ask() == ("ok", ["app:step: 1"])
        markers = [marker for listing in markpatch.list_process(target.pid) for marker in listing.markers]
        switched = [(marker.name, marker.state) for marker in markers if marker.state != "off"]
        assert switched == [("app:step", "call")]  # a recent glibc has probes of its own
        markpatch.disable_process(target.pid, "app:step")
        assert target.ask() == ("ok", [])
        markpatch.enable_process(target.pid, "app:step")
        assert target.ask() == ("ok", ["app:step: 3"])
