"""Real servers under load are attached to, traced with default options and left, again and again, and never notice."""

import contextlib
import re
import subprocess

import pytest
from support.debian import POSTGRES, postgres
from support.tools import check, need
from support.tracing import code_of, eventually, has_buffers

import markpatch
from markpatch.targets.process.procfs.family import descendants

pytestmark = pytest.mark.exhaustive

ROUNDS = 20


class Load:
    """Runs a benchmark over and over while the traces come and go, so that each run's own verdict can be read."""

    def __init__(self, command, options):
        self._command, self._options = command, options
        self.outputs = []
        self._start()

    def _start(self):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self._client = subprocess.Popen(self._command, **pipes, **self._options)

    def keep_going(self):
        if self._client.poll() is not None:
            self.finish()
            self._start()

    def finish(self):
        self.outputs.append(self._client.communicate(timeout=120)[0])
        assert self._client.returncode == 0, self.outputs[-1]


def trace_under(load, *patterns, **options):
    """Returns the names of the events. A benchmark that has just ended is started again for as long as none comes."""
    names = set()
    while not names:
        load.keep_going()
        with markpatch.trace(*patterns, duration=0.2, **options) as trace:
            names = {event.marker for event in trace}
        assert trace.notices == []
    return names


def test_postgres_under_pgbench(ordinary):
    data = ordinary.home / "cluster"
    pgbench = POSTGRES / "pgbench", "-h", data, "-n", "-c", "2", "-R", "200", "-T", "3", "postgres"
    with postgres(ordinary) as postmaster:
        code, load = code_of(postmaster), Load(pgbench, ordinary.options)
        for round in range(ROUNDS):
            patterns, functions = (["postgresql:query__*"], []) if round % 4 else ([], ["ExecutorRun"])
            names = trace_under(load, *patterns, functions=functions, pid=postmaster, children=True)
            assert all(name.startswith(("postgresql:query__", "ExecutorRun:")) for name in names)
            for pid in postmaster, *descendants([postmaster]):
                with contextlib.suppress(markpatch.RefusedError, FileNotFoundError, ProcessLookupError):
                    now, is_attached = code_of(pid), has_buffers(pid)  # a backend may end at any moment
                    assert ([at for at in code if now.get(at) not in (code[at], None, b"")], is_attached) == ([], False)
        load.finish()
        assert code_of(postmaster) == code
        log = (data / "log").read_text()
    assert all("number of failed transactions: 0 " in output and "error" not in output for output in load.outputs)
    assert re.findall(r"(?:ERROR|FATAL|PANIC|WARNING):.*|.*terminated by.*", log) == []


def test_redis_under_redis_benchmark(tmp_path):
    need("redis-server", "redis-benchmark", "redis-cli")
    socket = str(tmp_path / "socket")
    command = "redis-server", "--port", "0", "--unixsocket", socket, "--save", ""
    benchmark = "redis-benchmark", "-s", socket, "-c", "4", "-n", "20000", "-t", "incr", "--csv"
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        try:
            eventually((tmp_path / "socket").exists)
            assert check("redis-cli", "-s", socket, "ping") == "PONG\n"
            code, load = code_of(server.pid), Load(["nice", *benchmark], {})
            for _ in range(ROUNDS):
                names = trace_under(load, functions=["processCommand", "incrCommand"], pid=server.pid)
                assert {name.partition(":")[0] for name in names} <= {"processCommand", "incrCommand"}
                assert (code_of(server.pid) == code, has_buffers(server.pid)) == (True, False)
            load.finish()
            assert [output for output in load.outputs if '"INCR"' not in output or "rror" in output] == []
            assert int(check("redis-cli", "-s", socket, "get", "counter:__rand_int__")) == 20000 * len(load.outputs)
            assert "total_error_replies:0" in check("redis-cli", "-s", socket, "info", "stats")
        finally:
            server.kill()
