"""Every command in the documentation runs."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.debian import POSTGRES, postgres
from support.docs import BLOCK, missing_output
from support.tools import FIXTURES, ROOT, capture, check, cli, need, run_compiler

import markpatch
from markpatch import cli as command_line
from markpatch.checks.findings import RULES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# test_install.py installs the package and .ci/run makes demo and runs pytest. Benchmarks are not tests.
RUN_ELSEWHERE = re.compile(
    r"^(pip install \.|make (demo|test|dist|bench|fuzz)|\S*python -m benchmarks|\S*bin/pytest).*$", re.MULTILINE
)

SERVER = "-O2 fixtures/server.c fixtures/store.c -o server"
RUNNING = """cc $(markpatch config --cflags) fixtures/live/server.c -o waiting
coproc ./waiting; PID=$COPROC_PID; trap 'kill $PID' EXIT
echo hello >&${COPROC[1]}; read -r <&${COPROC[0]}
"""
PRELUDES = {
    "enable.md": RUNNING,
    "live-patches.md": RUNNING + "echo 'int __wrap_fflush(void *file) { return 0; }' > fix.c\n",
    "trace.md": RUNNING + "pid=$PID\n",
    "runtime.md": "echo '#include <markpatch/runtime.h>\nint main(void) { mark_detach(0, 0, 0); }' > program.c\n",
}


RECIPES = ROOT / "docs/recipes.md"
WITH_COMMANDS = [page for page in PAGES if BLOCK.search(page.read_text()) and page != RECIPES]


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_commands(page, tmp_path):
    need("cc", "bash", "pkg-config", "/usr/bin/python3.11")
    shutil.copytree(FIXTURES, tmp_path / "fixtures", ignore=shutil.ignore_patterns("build"))
    run_compiler("cc", *markpatch.cflags(), *SERVER.split(), cwd=tmp_path)
    script = PRELUDES.get(page.name, "")
    for number, (kind, text) in enumerate(BLOCK.findall(page.read_text())):
        (tmp_path / f"block{number}").write_text(text)
        runners = {"python": f"python block{number}\n", "make": f"make -B -f block{number} server server.traced\n"}
        script += runners.get(kind) or RUN_ELSEWHERE.sub("", text)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    result = capture("bash", "-eo", "pipefail", "-c", script, cwd=tmp_path, env=environment, timeout=120)
    assert result.returncode == 0, result.stderr
    assert missing_output(script, result) == []


@pytest.mark.exhaustive
def test_recipes(ordinary):
    data, options, tool = ordinary.home / "cluster", ordinary.options, shlex.join(ordinary.command)
    (ordinary.home / "slow.sql").write_text("select pg_sleep(0.02);")
    answers = [
        r" postgresql:query  select pg_sleep\(0.02\);\n.* #+\n",
        r"ExecutorRun:entry: \n    ExecutorRun \(postgres\+0x\w+\)\n(    .*\n)+?    PostgresMain ",
        r"(?m)\A.*\n +1 .* python:import__find__load  asyncio$",
        r"python:gc  2\n(.*\n)*.* #+\n",
        r"getenv  getenv < .* < Py_BytesMain < ",
        r"PyDict_SetItem  str\n",
        r" PyImport_ImportModuleLevelObject\n",
        r'(?s)PyDict_SetItemString\(PyObject \*.*PyImport_ImportModule.*name="\w+"',
        r"(?m)^.*;Py_BytesMain;.*;PyBytes_FromStringAndSize [1-9]\d*$",
    ]
    with postgres(ordinary) as postmaster:
        load = POSTGRES / "pgbench", "-h", data, "-n", "-T", "600", "-f", "slow.sql", "postgres"
        with subprocess.Popen(load, stdout=subprocess.DEVNULL, **options) as pgbench:
            try:
                for (_, text), answer in zip(BLOCK.findall(RECIPES.read_text()), answers, strict=True):
                    script = f'POSTMASTER={postmaster}; markpatch() {{ {tool} "$@"; }}\n{text}'
                    printed = check("bash", "-ec", script, **options)
                    assert re.search(answer, printed), printed
            finally:
                pgbench.kill()
    assert json.loads((ordinary.home / "run.json").read_text())["traceEvents"]


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / name if name else page).read_text()
            assert not anchor or anchor in [
                re.sub(r"\W+", "-", title.lower()) for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
            ]
    assert {page.name for page in PAGES[1:]} == set(re.findall(r"\(docs/([\w.-]+)\)", PAGES[0].read_text()))


def test_every_rule_and_verb_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    usage = check(sys.executable, "-m", "markpatch", "--help")
    verbs = re.findall(r"^    (\w+) +\w", usage, re.MULTILINE)
    assert (verbs, "None" in usage) == (list(command_line._VERBS), False)
    assert [rule for rule in RULES if f"| `{rule}` |" not in text] == []
    assert [verb for verb in verbs if f"markpatch {verb} " not in text] == []


def test_each_verbs_help_has_an_example_that_parses():
    for verb in command_line._VERBS:
        example = cli(verb, "--help").out.partition("example:")[2]
        program, *words = shlex.split(example)
        assert (program, words[0], callable(command_line._parse(words).run)) == ("markpatch", verb, True)


def test_the_whole_api_imports_and_is_documented():
    functions = [name for name in markpatch.__all__ if not isinstance(getattr(markpatch, name), type)]
    assert [name for name in functions if f"`{name}(" not in (ROOT / "docs/api.md").read_text()] == []
