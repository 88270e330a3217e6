"""The output of trace, stat and record replaces nothing that is needed, mixes with nothing, and is private."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import Target, open_directory, unprivileged_cli
from support.tools import build_text, capture, cli, need_root
from support.tracing import program, texts

import markpatch

TOOL = f"{sys.executable} -m markpatch"
VERBS = ["trace", "stat", "record"]
PRINTER = """int main(void) {
    for (int n = 0; n < 3; n++) { MARK(ev, "%d", n); fputs("hello ", stdout); fflush(stdout); usleep(20000); }
}"""
HOLDER = """int main(int count, char **words) {
    int mapped = open("mapped", O_RDONLY);
    if (mmap(0, 1, PROT_READ, MAP_SHARED, mapped, 0) == MAP_FAILED || close(mapped) || open("log", O_WRONLY) < 0)
        return 1;
    ANSWER(MARK(ev, "%d", n))
}"""


@pytest.fixture(scope="module")
def printer(tmp_path_factory):
    return program(tmp_path_factory.mktemp("printer"), PRINTER)


@pytest.fixture(autouse=True)
def _in_own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def shell(script):
    return capture("sh", "-c", script)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def replayed(path):
    with markpatch.trace(input=path) as trace:
        return texts(trace), trace.notices


def assert_refused_and_kept(path, why, *words):
    before = Path(path).read_bytes(), mode_of(path)
    result = cli(*words)
    assert (result.status, why in result.err) == (2, True), result
    assert (Path(path).read_bytes(), mode_of(path)) == before


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize(
    "word", ["data", "./link", "hard", "--in=data", "if=data", "-fdata", "@data", "a,data", "sort <'data'|wc"]
)
def test_a_file_that_the_command_names_is_kept(verb, word, printer):
    Path("data").write_text("precious")
    os.symlink("data", "link")
    os.link("data", "hard")
    assert_refused_and_kept("data", "is named in the command", verb, "-e", "ev", "-o", "link", "--", printer, word)


def test_a_file_that_a_script_names_or_that_is_in_another_directory_is_kept(printer):
    os.mkdir("jobs")
    for name in ("data", "settings.conf", "jobs/job.sh"):
        Path(name).write_text("true")
    Path("main.sh").write_text(f". ./settings.conf; {printer} <data; echo log")
    for name in ("data", "settings.conf"):
        assert_refused_and_kept(name, "is named in main.sh", "trace", "-e", "ev", "-o", name, "--", "sh", "main.sh")
    words = "trace", "-e", "ev", "-o", "jobs/job.sh", "--", "sh", "-c", "cd jobs && sh job.sh"
    assert_refused_and_kept("jobs/job.sh", "is named in the command", *words)
    for _ in range(2):
        assert cli("trace", "-e", "ev", "-o", "log", "--", "sh", "main.sh").status == 0


def test_the_shell_that_names_the_output_can_be_traced():
    result = shell(f"{TOOL} trace -f 'waitpid@libc' -o out.txt --duration 1ms --pid $$; echo $?")
    assert result.stdout == "0\n", result.stderr


def test_a_descriptor_of_the_callers_gets_the_recording(printer):
    with open(os.memfd_create("recording"), "rb") as file:
        markpatch.record("ev", command=[printer], output=f"/dev/fd/{file.fileno()}")
        assert replayed(f"/dev/fd/{file.fileno()}") == (["0", "1", "2"], [])


def test_programs_libraries_and_scripts_are_kept_though_no_argument_names_them(printer, tmp_path):
    build_text(tmp_path, "int plugin;", "-shared", name="plugin.so")
    shutil.copy(printer, "program")
    Path("job").write_text("#!/bin/sh\n")
    for name, why in {"plugin.so": "or a library", "program": "is a program", "job": "is a script"}.items():
        assert_refused_and_kept(name, why, "trace", "-e", "ev", "-o", name, "--", printer)
    with pytest.raises(markpatch.WriteError, match="is a script"):
        markpatch.record("ev", command=[printer], output="job")


def test_a_new_file_is_refused_only_if_an_argument_looks_like_its_path(printer):
    assert cli("trace", "-e", "ev", "-o", "out.txt", "--", printer, "-o", "out.txt").status == 2
    assert not os.path.exists("out.txt")
    assert cli("trace", "-e", "ev", "-o", "log", "--", printer, "log").status == 0


@pytest.mark.parametrize(
    "words", ["-o data -- {} <data", "-o /dev/stdin -- {} <>data", "-o data -- {} 7<data", "-o data -- {} 7<>data"]
)
def test_redirected_input_is_kept(words, printer):
    Path("data").write_text("precious")
    result = shell(f"{TOOL} trace -e ev {words.format(printer)}")
    assert (result.returncode, "input" in result.stderr, Path("data").read_text()) == (2, True, "precious")


def test_the_recording_that_is_read_is_kept(printer):
    markpatch.record("ev", command=[printer], output="run.rec")
    os.link("run.rec", "other")
    assert_refused_and_kept("run.rec", "is the recording itself", "stat", "-i", "run.rec", "-o", "other")
    for words in ("-i - -o other <run.rec", "-i run.rec >>other"):
        assert shell(f"{TOOL} trace {words}").returncode == 2
    assert replayed("run.rec") == (["0", "1", "2"], [])


def test_the_files_of_a_running_process_are_kept(tmp_path):
    uses = {"log": "is open in process", "mapped": "is mapped by process", "job.conf": "command line of process"}
    for name in uses:
        Path(name).write_text("precious")
    with Target(program(tmp_path, HOLDER), "--config=job.conf", user=None) as target:
        os.chdir("/")
        for verb, (name, why) in zip(VERBS, uses.items(), strict=True):
            path = tmp_path / name
            assert_refused_and_kept(path, why, verb, "-e", "ev", "-o", path, "--pid", target.pid, "--duration", "1")
        result = cli("record", "-e", "ev", "-o", f"/proc/{target.pid}/fd/1", "--pid", target.pid, "--duration", "1")
        assert (result.status, "is also the output of process" in result.err) == (2, True)


def test_a_descriptor_that_appends_loses_nothing(printer):
    Path("log").write_text("earlier\n")
    assert shell(f"{TOOL} trace -e ev -o /dev/stdout -- {printer} >>log").returncode == 0
    text = Path("log").read_text()
    assert (text.startswith("earlier\n"), text.count("ev: "), text.count("hello")) == (True, 3, 3)


@pytest.mark.parametrize("output", ["-o - -- {} >run.rec", "-o /dev/stdout -- {} | cat >run.rec"])
def test_a_command_prints_to_standard_error_beside_a_recording(output, printer):
    assert shell(f"{TOOL} record -e ev {output.format(printer)}").stderr == 3 * "hello "
    assert replayed("run.rec") == (["0", "1", "2"], [])
    assert "|" in output or mode_of("run.rec") == 0o600


@pytest.mark.parametrize("words", ["trace --perfetto -o /dev/fd/1", "stat --json"])
def test_a_command_prints_to_standard_error_beside_a_json_document(words, printer):
    result = shell(f"{TOOL} {words} -e ev -- {printer}")
    assert (result.returncode, result.stderr) == (0, 3 * "hello ")
    assert json.loads(result.stdout) and result.stdout.count('"ev"') in (1, 3)


@pytest.mark.parametrize("words", ["record -o - {} 2>&1", "record -o - {} 2>&-", "trace --perfetto {} 2>&1"])
def test_with_no_other_place_for_the_command_to_print_it_is_not_started(words, printer):
    result = shell(f"{TOOL} {words.format(f'-e ev -- {printer}')}")
    assert (result.returncode, "hello" in result.stdout) == (2, False)


@pytest.mark.parametrize("verb", VERBS)
def test_an_output_is_private_whether_it_is_new_or_not(verb, printer):
    Path("old").write_text(100_000 * "x")
    os.symlink("old", "link")
    for name in ("new", "link"):
        assert cli(verb, "-e", "ev", "-o", name, "--", printer).status == 0
        assert (mode_of(name), b"xxxx" in Path(name).read_bytes()) == (0o600, False)
    assert os.path.islink("link")


def test_who_had_the_old_file_open_cannot_read_a_new_recording(printer):
    Path("run.rec").write_text("old")
    with open("run.rec") as reader:
        markpatch.record("ev", command=[printer], output="run.rec")
        assert (reader.read(), replayed("run.rec"), os.listdir()) == ("old", (["0", "1", "2"], []), ["run.rec"])


def test_another_users_file_gets_no_events(printer):
    need_root("for changing user")
    with open_directory() as directory:
        path = directory / "events"
        path.write_text("old")
        path.chmod(0o666)
        os.chown(path, 4242, 4242)
        cli("trace", "--help")  # This imports what an unprivileged child may not be able to read.
        status, _, err = unprivileged_cli("trace", "-e", "ev", "-o", path, "--", "true")
        assert (status, "belongs to another user" in err, path.read_text()) == (2, True, "old")
        assert cli("trace", "-e", "ev", "-o", path, "--", printer).status == 0
        assert (path.stat().st_uid, mode_of(path), path.read_text().count("ev: ")) == (0, 0o600, 3)


def test_a_named_pipe_is_written_as_it_is(printer):
    os.mkfifo("pipe")
    with subprocess.Popen(["timeout", "60", "cat", "pipe"], stdout=subprocess.PIPE) as reader:
        assert cli("trace", "-e", "ev", "-o", "pipe", "--", printer).status == 0
        assert (reader.stdout.read().count(b"ev: "), mode_of("pipe")) == (3, 0o644)
