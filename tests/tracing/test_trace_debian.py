"""An ordinary user traces Debian's own programs. Counts are held to the programs' own, and values to gdb's."""

import contextlib
import os
import re
import subprocess
from collections import Counter

from support.debian import JDK, PHP, POSTGRES, PYTHON, by_gdb, postgres
from support.tools import ROOT, check, cli, need
from support.tracing import code_of, eventually, has_buffers, parsed, program, run_traced, texts

import markpatch
from markpatch.probes.known_formats import known_format, known_formats
from markpatch.targets.process.procfs.family import descendants

SCRIPT = """#!/usr/bin/env python3
import json, decimal
try: import absent
except ImportError: pass
"""


def lines_of(events):
    return [f"{event['marker']}: {event['text']}" for event in events]


def test_python_imports_through_a_shebang_and_a_virtual_environment(ordinary):
    need(str(PYTHON))
    script, options = ordinary.home / "script.py", ordinary.options
    script.write_text(SCRIPT)
    script.chmod(0o755)
    check(PYTHON, "-m", "venv", "--without-pip", "venv", **options)
    environment = options["env"] | {"PATH": f"{ordinary.home}/venv/bin:{os.defpath}"}
    result = ordinary.tool("trace", "-e", "python:import__*", "--json", "--", "./script.py", env=environment)
    events = parsed(result.stdout)
    assert (result.returncode, result.stderr) == (0, "")
    timed = subprocess.run(
        ["venv/bin/python", "-X", "importtime", "script.py"], capture_output=True, text=True, **options
    )
    own = re.findall(r"\d+ \| +(\S+)$", timed.stderr, re.MULTILINE)
    assert [event["args"][0] for event in events if event["marker"].endswith("done")] == own
    formats = {
        "python:import__find__load__start": ("%s", ["char *"]),
        "python:import__find__load__done": ("%s found=%d", ["char *", "int"]),
    }
    assert lines_of(events) == by_gdb(ordinary.home, formats, "venv/bin/python", "script.py", **options)
    assert "python:import__find__load__done: absent found=0" in lines_of(events)


def test_rubys_collections_and_exceptions(ordinary):
    need("ruby")
    text = '3.times { GC.start }; puts "count #{GC.count}"; raise "x" rescue 0'
    (ordinary.home / "app.rb").write_text(text)
    command = "ruby", "--disable-gems", "app.rb"
    result = ordinary.tool("trace", "-e", "ruby:gc__*", "ruby:raise", "--json", "--", *command)
    events = parsed(result.stdout)
    counts = Counter(event["marker"] for event in events)
    assert (result.returncode, result.stderr) == (0, "")
    assert (
        counts["ruby:gc__mark__begin"]
        == counts["ruby:gc__mark__end"]
        == int(re.search(r"count (\d+)", result.stdout)[1])
    )
    formats = dict.fromkeys(counts, ("", [])) | {"ruby:raise": ("%s %s:%d", ["char *", "char *", "int"])}
    assert lines_of(events) == by_gdb(ordinary.home, formats, *command, **ordinary.options)
    assert "ruby:raise: RuntimeError app.rb:1" in lines_of(events)


JAVA = """public class App {
    public static void main(String[] words) {
        for (int n = 0; n < 3; n++) System.gc();
        long count = 0;
        for (var bean : java.lang.management.ManagementFactory.getGarbageCollectorMXBeans())
            count += bean.getCollectionCount();
        System.out.println("count " + count);
    }
}"""


def test_hotspots_collections_and_classes(ordinary):
    need(str(JDK / "bin/javac"))
    (ordinary.home / "App.java").write_text(JAVA)
    check(JDK / "bin/javac", "App.java", **ordinary.options)
    command = JDK / "bin/java", "-XX:+UseSerialGC", "-Xmn64m", "App"
    result = ordinary.tool("trace", "-e", "hotspot:gc__*", "hotspot:class__loaded", "--json", "--", *command)
    lines = lines_of(parsed(result.stdout))
    collections = [line for line in lines if line.startswith("hotspot:gc")]
    assert (result.returncode, result.stderr, "count 3\n" in result.stdout) == (0, "", True)
    assert collections == 3 * ["hotspot:gc__begin: full=1", "hotspot:gc__end: "]
    assert any(re.fullmatch(r"hotspot:class__loaded: App loader=0x\w+ shared=0", line) for line in lines)
    formats = {"hotspot:gc__begin": ("full=%d", ["int"]), "hotspot:gc__end": ("", [])}
    assert collections == by_gdb(
        ordinary.home, formats, *command, setup=["handle SIGSEGV nostop noprint pass"], **ordinary.options
    )


def test_a_running_postgres_under_pgbench(ordinary):
    data, options, out = ordinary.home / "cluster", ordinary.options, ordinary.home / "events"
    pgbench = POSTGRES / "pgbench", "-h", data, "-n", "-c", "3"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def statements_since(marker):
        """Those that the server has logged, by backend."""
        logged = (data / "log").read_text().partition(marker)[2]
        return Counter(
            (int(pid), text) for pid, text in re.findall(r"^(\d+):LOG:  statement: (.*)", logged, re.MULTILINE)
        )

    def ask(sql):
        print(sql, file=early.stdin, flush=True)
        return early.stdout.readline().strip()

    with postgres(ordinary) as postmaster, contextlib.ExitStack() as stack:
        early = stack.enter_context(
            subprocess.Popen([POSTGRES / "psql", "-h", data, "-XAt", "postgres"], **pipes, **options)
        )
        busy = stack.enter_context(
            subprocess.Popen([*pgbench, "-R", "100", "-T", "600", "postgres"], **pipes, **options)
        )
        stack.callback(busy.kill)
        backend, code = int(ask("select pg_backend_pid();")), code_of(postmaster)
        eventually(
            lambda: ask("select count(distinct pid) from pg_stat_activity where application_name = 'pgbench';") == "3"
        )
        words = "trace", "-e", "postgresql:query__*", "--json", "-o", out, "--pid", postmaster, "--children"
        tool = stack.enter_context(ordinary.start_tool(*words))
        stack.callback(tool.kill)
        eventually(lambda: out.exists() and out.stat().st_size)
        ask("select 'from here';")
        check(*pgbench, "-t", "50", "postgres", **options)
        check(*pgbench, "-t", "5", "--connect", "postgres", **options)
        gdb = stack.enter_context(subprocess.Popen(["gdb", "-nx", "-q", "-p", str(backend)], **pipes, **options))
        gdb.stdin.write("break -probe-stap postgresql:query__start\nhandle all nostop noprint pass\necho ready\\n\n")
        print('continue\nprintf "@%s\\n", $_probe_arg0\ndetach', file=gdb.stdin, flush=True)
        assert any("ready" in line for line in gdb.stdout)
        assert ask("select 42;") == "42"
        assert "@select 42;" in gdb.communicate()[0]
        assert busy.poll() is None
        busy.kill()
        eventually(lambda: ask("select count(*) from pg_stat_activity where application_name = 'pgbench';") == "0")
        tool.terminate()
        assert (tool.wait(), tool.stderr.read()) == (0, "")
        family = [postmaster, *descendants([postmaster])]
        assert [pid for pid in family if has_buffers(pid) or not code.items() <= code_of(pid).items()] == []
        logged = statements_since("select 'from here';")
    events = parsed(out.read_text())
    first = next(index for index, event in enumerate(events) if event["text"] == "select 'from here';")
    started = Counter((it["pid"], it["text"]) for it in events if it["marker"] == "postgresql:query__start")
    before = {event["pid"] for event in events[:first]}
    assert logged <= started  # which also has what came before that line
    assert {key: count for key, count in started.items() if key[0] not in before | {backend}} == {
        key: count for key, count in logged.items() if key[0] not in before | {backend}
    }
    assert sum(count for (pid, text), count in started.items() if text == "END;" and pid not in before) >= 3 * 55
    assert (len(before) > 0, started[backend, "select 42;"], len({event["marker"] for event in events})) == (
        True,
        1,
        10,
    )


def test_phps_and_libstdcxxs_values_are_readable(tmp_path):
    need(str(PHP))
    environment = os.environ | {"USE_ZEND_DTRACE": "1"}
    script = "try { throw new LogicException; } catch (Exception) {}"
    assert texts(run_traced("php:exception__thrown", PHP, "-n", "-r", script, env=environment)[0]) == ["LogicException"]
    (tmp_path / "thrower.cpp").write_text(
        "#include <cstdio>\nint main() { try { throw 1; } catch (int &e) { return 0; } }"
    )
    check("g++", tmp_path / "thrower.cpp", "-o", tmp_path / "thrower")
    thrown, caught = run_traced("libstdcxx:*", tmp_path / "thrower")[0]
    assert (thrown.args == caught.args, thrown.text.startswith("object=0x")) == (True, True)


def test_every_shipped_format_fits_a_probe_of_debians():
    need("ruby")
    files = [PYTHON, PHP, POSTGRES / "postgres", JDK / "lib/server/libjvm.so", "ruby"]
    files += [ROOT / f"build/{name}/usr/bin/python3.11" for name in ("i386", "armhf")]
    listings = [it for file in files for it in markpatch.list_markers(file, origins=False, libs=file in files[3:5])]
    fitted = set()
    for listing in listings:
        for marker in listing.markers:
            word = 8 if "64" in marker.sites[0].isa else 4
            if known_format(marker.name, [site.usdt.operands for site in marker.sites], word):
                fitted.add(marker.name)
    assert fitted == known_formats().keys()


def test_a_format_that_does_not_fit_is_not_used_and_the_users_own_comes_first(tmp_path):
    text = "int main(void) { STAP_PROBE2(python, audit, 1, 2); STAP_PROBE1(python, gc__start, 26); return hit(0) - 7; }"
    events, trace = run_traced("python:* python:gc__start=%x", program(tmp_path, text))
    assert (texts(events), ["'python:audit' is shown as numbers" in notice for notice in trace.notices]) == (
        ["1 2", "1a"],
        [True],
    )


def test_the_libraries_of_a_command_are_listed():
    need("ruby")
    result = cli("list", "--libs", "ruby")
    assert (result.status, "ruby:gc__mark__begin" in result.out) == (0, True)


def test_a_program_whose_libraries_have_no_probes(tmp_path):
    result = cli("list", "--libs", program(tmp_path, "/* musl has none. */ int main(void) {}", kind="musl"))
    assert (result.status, "neither it nor its libraries" in result.err) == (0, True)


def test_listing_libraries_does_not_run_a_files_own_choice_of_linker(tmp_path):
    linker = program(
        tmp_path, f'int main(void) {{ return creat("{tmp_path}/ran", 0600); }}', kind="static", name="ld.so"
    )
    result = cli("list", "--libs", program(tmp_path, "int main(void) {}", f"-Wl,--dynamic-linker={linker}"))
    assert (result.status, "not one of the system's" in result.err, (tmp_path / "ran").exists()) == (2, True, False)
