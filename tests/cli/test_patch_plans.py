"""What `patch` and `revert` print: the plan of a dry run, and the JSON document."""

import re

import pytest
from support.fixes import fix_object
from support.schemas import validated
from support.tools import ISAS, build_text, cli

TEXT = """int limit = 3, last;
__attribute__((noipa)) int work(int n) { return last = n * limit + 1000; }
int main(void) { return work(1); }
"""
FIX = """int puts(const char *), __real_work(int);
static __attribute__((noinline)) int doubled(int n) { puts("called"); return 2 * n; }
int __wrap_work(int n) { return __real_work(doubled(n)) + 1; }
"""


def blocks_of(plan):
    """Return the lines of a plan, by the subject that they are under."""
    parts = re.split(r"^(\S.*?)(?: \((?:address|offset).*)?\n", plan, flags=re.MULTILINE)
    return {subject: lines.splitlines() for subject, lines in zip(parts[1::2], parts[2::2], strict=True)}


@pytest.mark.parametrize("isa", ISAS)
def test_a_dry_run_has_the_functions_of_a_fix_and_writes_nothing(isa, tmp_path):
    program, fix = build_text(tmp_path, TEXT, "-O2", "-g", isa=isa), fix_object(tmp_path, FIX, isa=isa)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, err = cli("patch", program, "--with", fix, "--dry-run")
    assert (status, err, {path: path.read_bytes() for path in tmp_path.iterdir()} == files) == (0, "", True)
    blocks = blocks_of(out)
    assert {line[2] for line in blocks["work"]} == {"-", "+"}
    assert any(line.endswith("<doubled>") for line in blocks["__wrap_work"])
    assert all(re.fullmatch(r"  \+ +\w+  (\w\w ?)+ +[^;]+", line) for line in blocks["doubled"])
    assert any(line.endswith("(data)") for line in blocks["doubled"]) == (isa in ("arm", "thumb"))


def test_the_plan_of_a_revert_is_the_other_way_round(tmp_path):
    program = build_text(tmp_path, TEXT, "-O2", "-g")
    words = "patch", program, "--name", "new", "--at", "work", "--insert", "inc edi", "--at", "limit", "--bytes", "04"
    planned = validated("patch", cli(*words, "--dry-run", "--json").out)
    assert (planned["name"], planned["places"], planned["dry_run"]) == ("new", ["work", "limit"], True)
    assert validated("patch", cli(*words, "--in-place", "--json").out) == planned | {"dry_run": False}
    (added,) = (edit for edit in planned["edits"] if edit["offset"] is None)
    assert (added["after"][0]["text"], "".join(line["bytes"] for line in added["after"])) == ("inc edi", added["new"])

    patched = program.read_bytes()
    undone = validated("patch", cli("revert", "new", program, "--dry-run", "--json").out)
    assert undone["places"] == ["work", "limit"]
    forward = [(edit["address"], edit["old"], edit["new"]) for edit in planned["edits"] if edit is not added]
    assert [(edit["address"], edit["new"], edit["old"]) for edit in undone["edits"]] == forward
    assert re.search(r"^  - +\w+  e9 .* jmp ", cli("revert", "new", program, "--dry-run").out, re.MULTILINE)
    assert program.read_bytes() == patched


def test_the_summary_gives_the_name(tmp_path):
    program, fix = build_text(tmp_path, TEXT, "-O2", "-g"), fix_object(tmp_path, FIX)
    assert cli("patch", program, "--with", fix, "--in-place").err.endswith(": patched in 1 place, as 'fix'\n")
    assert cli("revert", "fix", program, "--in-place").err.endswith(": reverted 'fix'\n")
