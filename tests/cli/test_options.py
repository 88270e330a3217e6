"""Options that are repeated, or that take a unit."""

import json

import pytest
from support.processes import Target
from support.tools import cli
from support.tracing import program

from markpatch import cli as command_line

SERVER = 'int main(void) { ANSWER(MARK(ev, "%d", n)) }'


def test_several_processes_are_listed_and_switched(tmp_path):
    path = program(tmp_path, SERVER)
    with Target(path, user=None) as first, Target(path, user=None) as second:
        both = "--pid", first.pid, "--pid", second.pid
        assert cli("enable", *both, "--pid", 1 << 30, "ev").status == 2
        assert (first.ask()[1], second.ask()[1]) == ([], [])
        assert cli("enable", *both, "ev").err.count("switched on 1 marker") == 2
        assert (first.ask()[1], second.ask()[1]) == (["ev: 2"], ["ev: 2"])
        assert cli("disable", "--pid", first.pid, "ev").status == 0
        files = json.loads(cli("list", "--json", *both).out)["files"]
        states = {it["path"]: marker["state"] for it in files for marker in it["markers"] if marker["name"] == "ev"}
        assert states == {f"{path} (process {first.pid})": "off", f"{path} (process {second.pid})": "call"}
        assert cli("disable", *both, "ev").status == 0
        assert (first.ask()[1], second.ask()[1]) == ([], [])


@pytest.mark.parametrize("words", ["load --pid 1 --pid 2 a.so", "unload --pid 1 --pid 2 a.so", "stat -i 1 -i 2"])
def test_where_only_one_can_be_acted_on_several_are_refused(words):
    result = cli(*words.split())
    assert (result.status, "takes one value here, and was given 1 and 2" in result.err) == (2, True)


def test_several_conditions_must_all_hold(tmp_path):
    path = program(tmp_path, 'int main(void) { for (int n = 0; n < 9; n++) MARK(ev, "%d", n); }')
    result = cli("trace", "-e", "ev", "--where", "arg0 < 2 or arg0 > 6", "--where", "arg0 != 8", "--", path)
    assert [line.split()[-1] for line in result.out.splitlines()] == ["0", "1", "7"]
    assert "at column 6" in cli("trace", "-e", "ev", "--where", "arg0 < 2", "--where", "arg0 = 1", "--", path).err


def test_a_duration_takes_a_unit():
    times = {"2": 2, "1e-3": 0.001, ".5s": 0.5, "500ms": 0.5, "250us": 250e-6, "9ns": 9e-9, "1.5m": 90, "2h": 7200}
    for verb in (["trace"], ["stat"], ["record", "-o", "run.rec"]):
        assert {text: command_line._parse([*verb, "--duration", text]).duration for text in times} == pytest.approx(
            times
        )
    for text in ("2x", "s", "", "nan", "1s2"):
        result = cli("trace", "--duration", text)
        assert (result.status, "is not a time such as 500ms" in result.err) == (2, True)
    assert "must be a positive" in cli("trace", "-e", "ev", "--duration", "0s", "--", "true").err
