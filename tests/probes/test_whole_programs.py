"""Debian's SQLite, PostgreSQL and Python give the same results with every function traced as without."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.debian import POSTGRES, PYTHON, postgres
from support.tools import FIXTURES, capture, check, need
from support.tracing import rows_of

import markpatch
from markpatch.api.stat import start_stat
from markpatch.elf.opening import open_linked
from markpatch.probes.function_names import FunctionNames

pytestmark = pytest.mark.exhaustive

SQLITE_LIBRARY = "/usr/lib/x86_64-linux-gnu/libsqlite3.so.0"


def check_nearly_all_are_traced(path, notices):
    everything = FunctionNames(open_linked(str(path))[0]).all()
    refused = [notice for notice in notices if "cannot trace the function" in notice]
    print(f"{len(refused)} of {len(everything)} are refused", *refused, sep="\n")
    assert len(everything) > 1000
    assert len(refused) <= 5


def test_sqlites_shell_runs_queries_through_its_library(capfd):
    need("sqlite3", SQLITE_LIBRARY)
    command = ["sqlite3", "-bail", ":memory:", f".read {FIXTURES / 'tracing/queries.sql'}"]
    statistics = markpatch.stat(functions=["*@libsqlite3"], command=command)
    assert (statistics.status, statistics.dropped, capfd.readouterr().out) == (0, 0, check(*command))
    check_nearly_all_are_traced(SQLITE_LIBRARY, statistics.notices)
    rows = rows_of(statistics)
    assert len(rows) > 700 and rows["sqlite3RunVacuum"].count == 1
    assert [name for name, row in rows.items() if row.unfinished] == []


# This takes a digest of what pgbench has done, and undoes it. The division fails, which PostgreSQL handles by longjmp.
AFTER_PGBENCH = """
    select count(*), md5(string_agg(concat_ws(' ', tid, aid, delta), ',' order by aid, delta)) from pgbench_history;
    select aid, abalance from pgbench_accounts where aid in (select aid from pgbench_history) order by aid;
    select sum(tbalance), stddev(tbalance), jsonb_agg(tbalance order by tid) from pgbench_tellers;
    do $$ begin perform 1 / 0; exception when division_by_zero then update pgbench_tellers set tbalance = 0; end $$;
    update pgbench_accounts set abalance = 0 where aid in (select aid from pgbench_history);
    delete from pgbench_history;
"""


def test_postgres_runs_pgbench(ordinary):
    data, options = ordinary.home / "cluster", ordinary.options

    def work():
        seeded = "-n", "-c", "2", "-t", "25", "--random-seed=1"
        assert "processed: 50/50" in check(POSTGRES / "pgbench", "-h", data, *seeded, "postgres", **options)
        psql = POSTGRES / "psql", "-h", data, "-XAt", "-v", "ON_ERROR_STOP=1", "postgres"
        return check(*psql, input=AFTER_PGBENCH, **options)

    with postgres(ordinary) as postmaster, ThreadPoolExecutor(1) as executor:
        untraced = work()
        summary = start_stat([], [], None, {"functions": ["*"], "pid": postmaster, "buffer_size": 64 << 20})
        with summary.trace as trace:
            traced = executor.submit(work)
            for events in trace.packed_batches():
                summary.add(events)
                if traced.done():
                    trace.stop()
        assert untraced.startswith("50|")
        assert traced.result() == untraced == work()
    statistics = summary.finish()
    check_nearly_all_are_traced(POSTGRES / "postgres", statistics.notices)
    rows = rows_of(statistics)
    assert (rows["heap_insert"].count, rows["int4div"].unfinished, statistics.dropped) == (50, 1, 0)


def test_python_passes_its_tests(tmp_path):
    need(str(PYTHON), "/usr/lib/python3.11/test/test_dict.py")
    suite = "test_dict", "test_generators", "test_string", "test_struct", "test_with"
    # test_generators interrupts itself, and a background job inherits an ignored SIGINT.
    with_sigint = "env", "--default-signal=INT"
    python = (PYTHON, "-m", "unittest", "-v", *(f"test.{it}" for it in suite))
    tool = sys.executable, "-m", "markpatch", "stat", "-f", "*", "--where", "duration > 20ms", "--json", "-o", "out"
    traced, untraced = (capture(*with_sigint, *before, *python, cwd=tmp_path) for before in ((*tool, "--"), ()))
    assert (traced.returncode, traced.stdout) == (0, untraced.stdout), traced.stderr
    outcomes = [re.findall(r"^.* \.\.\. (?:ok|skipped).*", run.stderr, re.MULTILINE) for run in (traced, untraced)]
    assert outcomes[0] == outcomes[1] and len(outcomes[0]) > 200
    check_nearly_all_are_traced(PYTHON, traced.stderr.splitlines())
    assert "Py_BytesMain" in [row["name"] for row in json.loads((tmp_path / "out").read_text())["rows"]]
