"""Patched copies of Debian's own binaries do real work, and their probes give what gdb reads from the originals."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support.debian import JDK, PHP, POSTGRES, PYTHON, by_gdb
from support.processes import NOBODY, open_directory
from support.tools import ROOT, build_text, capture, check, launcher, markers, need

import markpatch

LIBSTDCXX = {
    "x86_64": Path("/usr/lib/x86_64-linux-gnu/libstdc++.so.6"),
    "aarch64": ROOT / "build/arm64/usr/lib/aarch64-linux-gnu/libstdc++.so.6",  # from tests/packages.sh
    "i386": ROOT / "build/i386/usr/lib/i386-linux-gnu/libstdc++.so.6",
    "thumb": ROOT / "build/armhf/usr/lib/arm-linux-gnueabihf/libstdc++.so.6",
}


def sites_on(path):
    states = [site.state for marker in markers(path).values() for site in marker.sites]
    return states.count("call"), len(states)


def test_python_runs_its_tests_with_every_probe_on(tmp_path):
    need(str(PYTHON), "/usr/lib/python3.11/test/test_generators.py")
    markpatch.enable(PYTHON, "*", output=tmp_path / "python")
    assert sites_on(tmp_path / "python") == (8, 8)
    suite = "-m", "test", "test_generators", "test_class", "test_with", "test_scope", "test_bool"
    with open(tmp_path / "hits", "w") as hits:
        # test_generators sends itself SIGINT, which a shell ignores in what it starts in the background.
        command = "env", "--default-signal=INT", tmp_path / "python", *suite
        out = subprocess.run(command, stdout=subprocess.PIPE, stderr=hits, text=True, cwd=tmp_path).stdout
    assert "All 5 tests OK." in out
    with open(tmp_path / "hits") as hits:
        assert {line.partition(": ")[0] for line in hits} == markers(PYTHON).keys()


def test_pythons_probes_equal_gdbs(tmp_path):
    need(str(PYTHON))
    formats = {
        "python:import__find__load__done": ("%s found=%d", ["char *", "int"]),
        "python:gc__start": ("%d", ["int"]),
    }
    shutil.copy(PYTHON, tmp_path / "python")
    for probe, (format, _) in formats.items():
        markpatch.enable(tmp_path / "python", probe, format=format, in_place=True)
    arguments = (
        "-IS",
        "-c",
        "import gc; gc.disable(); import json; gc.collect(1)\ntry: import absent\nexcept ImportError: pass",
    )
    lines = capture(tmp_path / "python", *arguments).stderr.splitlines()
    assert "python:import__find__load__done: json found=1" in lines
    assert lines == by_gdb(tmp_path, formats, PYTHON, *arguments)


def test_the_patched_python_can_be_traced(tmp_path):
    need(str(PYTHON))
    python, probe = tmp_path / "python", "python:import__find__load__done"
    markpatch.enable(PYTHON, probe, format="%s found=%d", output=python)
    command = python, "-IS", "-c", "import json"
    printed = capture(*command).stderr.splitlines()
    markpatch.disable(python, probe, in_place=True)
    result = capture(sys.executable, "-m", "markpatch", "trace", "-e", "python:import*done", "--json", "--", *command)
    events = [json.loads(line) for line in result.stdout.splitlines()]
    assert (result.returncode, events[-1]["args"]) == (0, ["json", 1])
    assert [f"{event['marker']}: {event['text']}" for event in events] == printed


WORK = """import gc, json, sys
gc.disable()
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
try: import absent
except ImportError: pass
sys.audit("own.event")
print(json.dumps([fibonacci(10), gc.collect(1), sum(n * n for n in range(99)), "%.3f" % 2 ** 0.5]))"""


@pytest.mark.parametrize(("isa", "debian"), [("i386", "i386"), ("thumb", "armhf")])
def test_a_32_bit_python_works_with_every_probe_on(isa, debian, tmp_path):
    root = ROOT / "build" / debian  # from tests/packages.sh
    need(str(root / "usr/bin/python3.11"))
    formats = "python:import*done=%s found=%d", "python:function*=%2$s", "python:line=%2$s %3$d", "python:audit=%1$s"
    assert markpatch.enable(root / "usr/bin/python3.11", "*", *formats, output=tmp_path / "python").notices == ()
    assert sites_on(tmp_path / "python") == (8, 8)
    *qemu, libraries = launcher(isa)
    libraries += "".join(f":{directory}" for directory in root.glob("lib/*-linux-*"))
    qemu += [libraries, "-E", f"PYTHONHOME={root}/usr"]
    original, result = (
        capture(*qemu, it, "-BS", "-c", WORK) for it in (root / "usr/bin/python3.11", tmp_path / "python")
    )
    assert (result.returncode, result.stdout) == (0, original.stdout)
    hits = Counter(line.removeprefix("python:") for line in result.stderr.splitlines())
    assert {line.partition(": ")[0] for line in hits} == {name.removeprefix("python:") for name in markers(PYTHON)}
    assert hits["function__entry: fibonacci"] == hits["function__return: fibonacci"] == 177
    once = "import__find__load__done: json found=1", "import__find__load__done: absent found=0", "audit: own.event"
    assert [hits[line] for line in once] == [1, 1, 1]
    assert hits["line: <module> 7"] > 0
    assert hits[f"gc__done: {json.loads(result.stdout)[1]}"] > 0


THROWER = """#include <cstdio>
#include <stdexcept>
#include <typeinfo>
static void again() { try { throw std::out_of_range("far"); } catch (...) { throw; } }
int main() {
    try { throw 7; } catch (int n) { std::printf("%d %lu\\n", n, (unsigned long)&typeid(int)); }
    try { again(); } catch (const std::exception &e) { std::printf("%s %lu\\n", e.what(), (unsigned long)&typeid(e)); }
}"""


@pytest.mark.parametrize("isa", LIBSTDCXX)
def test_libstdcxx_throws_with_every_probe_on(isa, tmp_path):
    need(str(LIBSTDCXX[isa]))
    markpatch.enable(LIBSTDCXX[isa], "*", output=tmp_path / "libstdc++.so.6")
    assert sites_on(tmp_path / "libstdc++.so.6") == (3, 3)
    program = build_text(tmp_path, THROWER, f"-Wl,--disable-new-dtags,-rpath={tmp_path}", suffix=".cpp", isa=isa)
    result = capture(*launcher(isa), program)
    (seven, int_type), (far, range_type) = (line.split() for line in result.stdout.splitlines())
    hits = [line.split() for line in result.stderr.splitlines()]
    assert (seven, far) == ("7", "far")
    assert [(name.split(":")[1], kind) for name, _, kind in hits] == [
        *(("throw", int_type), ("catch", int_type)),
        *((name, range_type) for name in ("throw", "catch", "rethrow", "catch")),
    ]
    if isa == "x86_64":
        (tmp_path / "libstdc++.so.6").unlink()
        formats = {f"libstdcxx:{name}": ("%lu %lu", ["long", "long"]) for name in ("throw", "catch", "rethrow")}
        original = [line.split() for line in by_gdb(tmp_path, formats, program)]
        # Addresses differ between runs, but not within their pages.
        assert [(name, int(kind) % 4096) for name, _, kind in original] == [
            (name, int(kind) % 4096) for name, _, kind in hits
        ]


SQL = """create table t as select n, md5(n::text) as digest from generate_series(1, 2000) n
create index on t (digest)
update t set n = -n where n % 7 = 0
select sum(n), min(digest) from (select * from t order by digest limit 500) s
checkpoint
select 1 / 0
"""


def test_postgres_runs_sql_with_its_probes_on():
    need(str(POSTGRES / "postgres"))
    with open_directory() as directory:
        directory.chmod(0o777)
        options = {
            "user": NOBODY,
            "group": NOBODY,
            "cwd": directory,
            "env": {"PATH": os.defpath, "HOME": str(directory)},
        }
        # postgres finds its other files from where its executable is.
        binary = directory / "usr/lib/postgresql/15/bin/postgres"
        binary.parent.mkdir(parents=True)
        (binary.parent.parent / "lib").symlink_to(POSTGRES.parent / "lib")
        (directory / "usr/share").symlink_to("/usr/share")
        markpatch.enable(POSTGRES / "postgres", "postgresql:query__start", format="%s", output=binary)
        markpatch.enable(binary, "*", in_place=True)
        assert sites_on(binary) == (71, 71)
        check(POSTGRES / "initdb", "--no-sync", "-D", "cluster0", **options)
        results = []
        for index in (1, 2):
            check("cp", "-a", "cluster0", f"cluster{index}", **options)
        for index, program in enumerate([POSTGRES / "postgres", binary]):
            results.append(
                capture(program, "--single", "-F", "-D", f"cluster{index}", "postgres", input=SQL, **options)
            )
        assert (results[1].returncode, results[1].stdout) == (0, results[0].stdout)
        assert 'sum = "' in results[1].stdout
        hits = [line for line in results[1].stderr.splitlines() if line.startswith("postgresql:")]
        assert len({line.partition(": ")[0] for line in hits}) > 25
        formats = {
            "postgresql:query__start": ("%s", ["char *"]),
            "postgresql:transaction__commit": ("%u", ["unsigned"]),
            "postgresql:query__plan__done": ("", []),
            "postgresql:sort__done": ("%u %ld", ["unsigned", "long"]),
        }
        command = POSTGRES / "postgres", "--single", "-F", "-D", "cluster2", "postgres"
        expected = by_gdb(directory, formats, *command, input=SQL, setup=["handle all nostop noprint pass"], **options)
        assert len(expected) > 10
        # A query ends in a newline, which gdb prints as it is, and the built-in probe as an escape.
        assert [line.removesuffix("\\n") for line in hits if line.partition(": ")[0] in formats] == expected


def test_php_runs_with_every_site_patched(tmp_path):
    need(str(PHP))
    markpatch.enable(PHP, "*", output=tmp_path / "php")
    on, total = sites_on(tmp_path / "php")
    assert on == total > 10
    script = """function fib($n) { return $n < 2 ? $n : fib($n - 1) + fib($n - 2); }
    try { throw new Exception("thrown"); } catch (Exception $e) { echo fib(10), $e->getMessage(); }"""
    result = capture(tmp_path / "php", "-n", "-r", script, env=os.environ | {"USE_ZEND_DTRACE": "1"})
    hits = Counter(line.partition(": ")[0] for line in result.stderr.splitlines())
    assert (result.returncode, result.stdout) == (0, "55thrown")
    assert hits["php:execute__entry"] == hits["php:execute__return"] > 177  # the calls of fib, and the script


def test_java_runs_with_every_site_patched(tmp_path):
    need(str(JDK / "bin/java"))
    # The launcher finds libjvm.so from where it is itself.
    check("cp", "-rs", JDK, tmp_path / "jdk")
    for name in ("bin/java", "lib/libjli.so", "lib/server/libjvm.so"):
        (tmp_path / "jdk" / name).unlink()
        shutil.copy(JDK / name, tmp_path / "jdk" / name)
    library = tmp_path / "jdk/lib/server/libjvm.so"
    markpatch.enable(library, "*", "hotspot:class__loaded=%1$.*2$s", in_place=True)
    on, total = sites_on(library)
    assert on == total > 500
    result, original = (capture(home / "bin/java", "--list-modules") for home in (tmp_path / "jdk", JDK))
    assert (result.returncode, result.stdout) == (0, original.stdout)
    assert "hotspot:class__loaded: java/lang/Object" in result.stderr.splitlines()
