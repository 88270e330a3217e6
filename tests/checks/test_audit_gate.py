"""What lets a team keep the audit and diff switched on."""

import json
import shutil

import pytest
from support.assembly import assembled_site
from support.schemas import validated
from support.tools import FIXTURES, build, build_text, check, cli

import markpatch

CONFLICT = """#include <markpatch.h>
{padding}
void first(int n) {{ MARK(rx, "%d", n); }}
void second(long n) {{ MARK(rx, "%ld", n); {more} }}
int main(void) {{ return 0; }}
"""


def conflicting(directory, *flags, padding="", more="", name="program"):
    return build_text(directory, CONFLICT.format(padding=padding, more=more), *flags, name=name)


def test_a_clean_build_prints_nothing_unless_asked(server):
    assert cli("audit", server) == (0, "", "markpatch: 0 errors, 0 warnings, 0 notes\n")
    assert "[label-unbound]" in cli("audit", server, "--notes", "--strict").out
    assert cli("audit", server, "--strict").status == 0
    assert "label-unbound" in cli("audit", server, "--json").out


def test_required_markers(server, tmp_path):
    bare = build(tmp_path / "bare", FIXTURES / "server.c", FIXTURES / "store.c", "-DMARK_DISABLE")
    assert cli("audit", bare, server, "--require", "req_*", "--require", "boot").status == 0
    status, out, _ = cli("audit", server, "--require", "boot", "--require", "shutdown")
    assert (status, "no marker matches 'shutdown', which is required [marker-missing]" in out) == (1, True)
    status, out, _ = cli("audit", bare, "--require", "*", "--json")
    assert (status, [it["rule"] for it in validated("audit", out)["findings"]]) == (1, ["marker-missing"])


def test_strict_fails_what_could_not_be_decided(tmp_path):
    path = build(tmp_path / "store.o", FIXTURES / "store.c", "-c", "-flto")
    assert [cli("audit", path, *options).status for options in ([], ["--strict"])] == [0, 1]
    assert "[undecided]" in cli("audit", path).out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_holds_across_rebuilds_and_lets_nothing_new_through(encoding, tmp_path):
    baseline = tmp_path / "baseline.json"
    status, out, _ = cli("audit", conflicting(tmp_path, "-O0"), "--json")
    baseline.write_text(out.replace("\n", "\r\n"), encoding=encoding)
    moved = conflicting(tmp_path, "-O2", padding="\n\nint unrelated(int n) { return n * n; }", name="other")
    assert (status, cli("audit", moved, "--baseline", baseline)) == (
        1,
        (0, "", "markpatch: 0 errors, 0 warnings, 0 notes; 1 in the baseline\n"),
    )
    assert "It is in the baseline" in cli("audit", moved, "--baseline", baseline, "--sarif").out
    worse = conflicting(tmp_path, more='MARK(rx, "%f", 1.0);')
    status, out, _ = cli("audit", worse, "--baseline", baseline)
    assert (status, out.count("[format-conflict]"), "'%f' here" in out) == (1, 1, True)
    (sarif_run,) = json.loads(cli("audit", worse, "--baseline", baseline, "--sarif").out)["runs"]
    assert {len(result["suppressions"]) for result in sarif_run["results"]} == {0, 1}


def test_a_baseline_ignores_addresses_in_messages(tmp_path):
    baseline = tmp_path / "baseline.json"
    baseline.write_text(cli("audit", assembled_site(tmp_path, "x86_64", to_call="elsewhere"), "--json").out)
    moved = assembled_site(tmp_path, "x86_64", "-Wl,-Ttext-segment=0x800000", before="LONG", to_call="elsewhere")
    assert [cli("audit", moved, *options).status for options in ([], ["--baseline", baseline])] == [1, 0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("{", "line 1, column 2"),
        ('{"schema": 1, "files": []}', "no list of findings"),
        ('{"schema": 2, "findings": []}', "has schema 2"),
        ('{"schema": 1, "findings": [{"rule": "undecided", "message": "", "marker": []}]}', "finding 0 must have"),
    ],
)
def test_a_bad_baseline(text, cause, server, tmp_path):
    (tmp_path / "baseline").write_text(text)
    status, _, err = cli("audit", server, "--baseline", tmp_path / "baseline")
    assert (status, cause in err) == (2, True)


def test_allowed_changes(server, tmp_path):
    new = build_text(tmp_path, '#include <markpatch.h>\nint main(void) { MARK(boot, "ready"); }')
    assert cli("diff", server, new, "--allow", "req_*").status == 1
    status, out, err = cli("diff", server, new, "--allow", "req_*", "--allow", "store_scan", "--allow", "stale")
    assert (status, out.count("(allowed)"), "'stale' matches no marker" in err) == (0, 5, True)
    changes = validated("diff", cli("diff", server, new, "--allow", "req_*", "--json").out)["changes"]
    assert {(it["breaking"], it["allowed"]) for it in changes} == {(True, True), (True, False)}


def results(*arguments):
    (run,) = json.loads(cli("audit", "--sarif", "--ignore", "label-unbound", *arguments).out)["runs"]
    places = [result["locations"][0]["physicalLocation"] for result in run["results"]]
    fingerprints = [result["partialFingerprints"]["primaryLocationLineHash"] for result in run["results"]]
    return [(place["artifactLocation"]["uri"], place["region"]["startLine"]) for place in places], fingerprints


@pytest.mark.parametrize("is_absolute", [False, True])
@pytest.mark.parametrize("folder", ["repository/build/release", "elsewhere"])
def test_sarif_has_paths_in_the_repository_wherever_the_build_was(folder, is_absolute, tmp_path, monkeypatch):
    top, built = tmp_path / "repository", tmp_path / folder
    for directory in (top / ".git", top / "src dir", built / "bin"):
        directory.mkdir(parents=True)
    source = top / "src dir/rx.c"
    name = source if is_absolute else "../" * len(folder.split("/")) + "repository/src dir/rx.c"

    def compiled(padding):
        source.write_text(CONFLICT.format(padding=padding, more=""))
        check("cc", *markpatch.cflags(), name, "-o", "bin/app", cwd=built)
        return built / "bin/app"

    monkeypatch.chdir(tmp_path)
    places, fingerprints = results(compiled(""))
    assert places == [("src%20dir/rx.c", 4)]
    assert results(compiled("\nint other;")) == ([("src%20dir/rx.c", 5)], fingerprints)
    assert results(built / "bin/app", "--source-root", top / "src dir")[0] == [("rx.c", 5)]
    shutil.move(built / "bin/app", top / "app")  # as when another job has built it
    monkeypatch.chdir(top.rename(tmp_path / "checkout"))
    assert results("app", "--require", "absent")[0] == [("src%20dir/rx.c", 5), ("app", 1)]
