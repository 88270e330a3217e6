"""What the command line says, and how it ends when its surroundings fail."""

import json
import os
import re
import sys

import pytest
from support.processes import Target
from support.schemas import validated
from support.tools import FIXTURES, build, build_text, capture, check, cli, fixture_build, need, run, with_sdt

import markpatch

TOOL = sys.executable, "-m", "markpatch"
PROBES = """#include <sys/sdt.h>
int main(int n, char **) { STAP_PROBE1(app, a, n); STAP_PROBE1(app, b, n + 1); }"""


@pytest.fixture
def probed(tmp_path):
    return build_text(tmp_path, PROBES, *with_sdt(tmp_path))


@pytest.mark.parametrize("flags", ["-g", "-s"])
def test_a_file_with_no_markers_says_so_plainly(flags, tmp_path):
    plain = build_text(tmp_path, "int main(void) {}", flags)
    for result in (cli("list", plain), cli("show", plain, "*"), cli("enable", plain, "*", "--dry-run")):
        assert ("no markers and no USDT probes" in result.err, "2006" in result.err) == (True, False)


def test_the_2006_convention_is_mentioned_where_there_is_a_sign_of_it(tmp_path):
    _, library = fixture_build("x86_64-gcc-gold-O2-shared-classic-strip", tmp_path)
    assert "2006 convention" in cli("list", library).err


def test_list_shows_which_probes_are_patched(probed):
    markpatch.enable(probed, "app:a=n=%d", in_place=True)
    markpatch.disable(probed, "*", in_place=True)
    _, patched, plain = cli("list", probed).out.splitlines()
    assert ('(-4) patched: "n=%d"' in patched, "patched" in plain) == (True, False)
    (file,) = validated("list", cli("list", "--json", probed).out)["files"]
    assert [(marker["state"], marker["patched"]) for marker in file["markers"]] == [("off", True), ("off", False)]


def test_only_what_changed_is_counted(server, probed):
    assert "switched on 1 marker with" in cli("enable", server, "req_done", "--in-place").err
    assert re.search("switched on 3 markers .*; 1 marker already on", cli("enable", server, "req_*", "--in-place").err)
    assert re.search("switched off 4 markers .*; 2 markers already off", cli("disable", server, "*", "--in-place").err)
    assert cli("disable", server, "*", "--in-place").err == f"markpatch: {server}: 6 markers already off\n"
    markpatch.enable(probed, "app:a", in_place=True)
    outcome = markpatch.disable(probed, "*", in_place=True)
    assert (outcome.markers, outcome.changed) == (("app:a", "app:b"), ("app:a",))


@pytest.mark.parametrize("layout", ["-DNOP", "-DMARK_SLOTS"])
def test_only_what_changed_is_counted_in_a_process(layout, tmp_path):
    with Target(build(tmp_path / "server", FIXTURES / "live/server.c", layout), user=None) as target:
        assert (
            cli("disable", "--pid", target.pid, "*").err == f"markpatch: process {target.pid}: 2 markers already off\n"
        )
        assert markpatch.enable_process(target.pid, "req_done").changed == ("req_done",)
        assert markpatch.enable_process(target.pid, "*").changed == ("req_start",)


def test_repeating_load_changes_nothing(server, tmp_path):
    text = '#include <stdio.h>\n__attribute__((constructor)) void hello(void) { fputs("hello", stderr); }'
    library = build_text(tmp_path, text, "-shared", "-fPIC", name="hello.so")
    assert "now loads" in cli("enable", server, "--load", library, "--load", library, "--in-place").err
    once = server.read_bytes()
    assert "already loads" in cli("enable", server, "--load", library, "--in-place").err
    assert (server.read_bytes() == once, run(server).stderr) == (True, "hello")


def test_a_repeated_option_gets_a_warning(probed, tmp_path):
    outputs = "-o", tmp_path / "first", "--output", tmp_path / "second"
    status, _, err = cli("enable", probed, "app:a", "--format", "a=%d", "app:b", "--format", "b=%d", *outputs)
    assert (status, (tmp_path / "first").exists(), run(tmp_path / "second").stderr) == (
        0,
        False,
        "app:a: b=1\napp:b: b=2\n",
    )
    assert "--format takes one value, so 'b=%d' replaces 'a=%d'; PATTERN=FORMAT" in err
    assert "--output takes one value" in err
    assert "--pid takes one value" in cli("load", "--pid", 1 << 30, "--pid", 1 << 29, "log.so").err


@pytest.mark.parametrize("splitter", ["objcopy", "eu-strip"])
@pytest.mark.parametrize("variant", ["nop-usdt", "classic"])
def test_a_separate_debug_file_is_called_that(variant, splitter, tmp_path):
    need(splitter)
    (program,), debug = fixture_build(f"x86_64-gcc-bfd-O2-pie-{variant}-g", tmp_path), tmp_path / "debug"
    check(
        *(
            ["objcopy", "--only-keep-debug", program, debug]
            if splitter == "objcopy"
            else [splitter, "-f", debug, program]
        )
    )
    for status, *words in [
        (0, "list", debug),
        (0, "audit", debug),
        (2, "show", debug, "*"),
        (2, "enable", debug, "*", "--dry-run"),
        (2, "fence", debug, "--dry-run"),
        (2, "diff", program, debug),
    ]:
        result = cli(*words)
        said = result.out + result.err
        assert (result.status, "separate debug file" in said, "corrupt" in said) == (status, True, False)


def in_shell(line, *words, **options):
    return capture("sh", "-c", line, "sh", *words, **options)


@pytest.mark.parametrize(("redirection", "cause"), [(">&-", "it is closed"), (">/dev/full", "No space left")])
def test_output_that_cannot_be_written(server, redirection, cause):
    for words in (["list", server], ["audit", "--json", server], ["trace", "-e", "boot", "--", server]):
        result = in_shell(f'"$@" {redirection}', *TOOL, *words)
        assert (result.returncode, f"standard output: {cause}" in result.stderr) == (2, True), result.stderr
    assert in_shell(f'"$@" {redirection}', *TOOL, "enable", server, "boot", "--in-place").returncode == 0
    assert run(server).stderr == "boot: ready\n"


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", "<&- 2>&-"])
def test_messages_that_cannot_be_written_change_nothing(server, redirection):
    line = f'"$@" {redirection}'
    result = in_shell(line, *TOOL, "enable", server, "boot", "--in-place")
    assert (result.returncode, result.stdout, run(server).stderr) == (0, "", "boot: ready\n")
    assert in_shell(line, *TOOL, "enable", server, "absent", "--in-place").returncode == 2
    assert json.loads(in_shell(line, *TOOL, "list", "--json", "/bin/sh").stdout)["files"][0]["markers"] == []


def test_lack_of_memory_gives_no_traceback(probed, tmp_path):
    (directory := tmp_path / "output").mkdir()
    started = check(sys.executable, "-c", "import markpatch.cli; print(open('/proc/self/statm').read().split()[0])")
    least, statuses = int(started) * os.sysconf("SC_PAGESIZE") >> 10, set()
    for limit in range(least + 2000, least + 100_000, 5000):
        words = "enable", probed, "app:a", "-o", directory / "out"
        result = in_shell(f'ulimit -v {limit}; exec "$@"', *TOOL, *words)
        assert (result.returncode in (0, 2), "Traceback" in result.stderr) == (True, False), result.stderr
        assert os.listdir(directory) == ["out"] * (result.returncode == 0)
        statuses.add(result.returncode)
        if result.returncode == 0:
            break
    assert 2 in statuses


def test_a_library_that_loads_in_part_logs_no_traceback(probed, tmp_path):
    """As when memory runs out between two of hashlib's own libraries."""
    script = "import sys, markpatch.cli; sys.modules.update(_hashlib=None, _sha1=None); sys.exit(markpatch.cli.main())"
    result = in_shell('exec "$@"', sys.executable, "-c", script, "enable", probed, "app:a", "-o", tmp_path / "out")
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
