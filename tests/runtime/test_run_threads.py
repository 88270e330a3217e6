"""`run` starts a thread in a program only on request."""

import os

import pytest
from support.processes import Target
from support.tools import FIXTURES, capture, cli, overwrite
from support.tracing import finish, program, texts

import markpatch

COUNTER = """static long threads(void) { struct stat it; stat("/proc/self/task", &it); return it.st_nlink - 2; }
int main(void) {
    MARK(req_start, "%d %s", 1, "x");
    if (fork()) wait(0);
    printf("%ld ", threads());
}"""
SERVER = 'int main(void) { ANSWER(MARK(req_start, "%d %s", n, "x")) }'


def logger(directory, kind="dynamic"):
    return program(directory, (FIXTURES / "live/log.c").read_text(), "-shared", "-fPIC", kind=kind, name="log.so")


def thread_count(pid):
    return len(os.listdir(f"/proc/{pid}/task"))


def test_who_asks_for_the_thread(tmp_path):
    path, library = program(tmp_path, COUNTER), logger(tmp_path)

    def counts(**options):
        return capture(path, env=markpatch.prepare_run([path], **options).environment).stdout

    assert counts(enable=["req_start"]) == counts(load=[library]) == counts(control=False) == "1 1 "
    assert counts() == counts(enable=["req_start"], control=True) == "2 2 "
    assert counts(enable=["req_start"], env=os.environ | {"MARKPATCH_CONTROL": "1"}) == "2 2 "


@pytest.mark.parametrize("kind", ["dynamic", "i386", "musl"])
def test_the_channel_is_opened_when_it_is_needed(kind, tmp_path):
    path, library = program(tmp_path, SERVER, kind=kind), logger(tmp_path, kind)
    with Target(path, user=None, env=markpatch.prepare_run([path], load=[library]).environment) as target:
        with markpatch.trace("req_start", pid=target.pid) as trace:
            assert target.ask()[1] == ["log: request 1 is x"]
            assert texts(finish(trace)) == ["1 x"]
        assert "is not loaded" in cli("unload", "--pid", target.pid, "absent.so").err
        assert thread_count(target.pid) == 1
        markpatch.unload(target.pid, library)
        assert (target.ask()[1], thread_count(target.pid)) == ([], 2)
    with Target(path, user=None, env=markpatch.prepare_run([path], enable=["req_*"]).environment) as target:
        markpatch.load(target.pid, library)
        assert sorted(target.ask()[1]) == ["log: request 1 is x", "req_start: 1 x"]


def test_a_child_gets_no_thread_for_a_channel_that_load_has_opened(tmp_path):
    text = """int main(void) {
        ANSWER(if (n == 1 && fork()) return wait(0), 0; MARK(req_start, "%d %s", getpid(), "x"))
    }"""
    library = logger(tmp_path)
    with Target(program(tmp_path, text), user=None) as target:
        markpatch.load(target.pid, library)
        child = int(target.ask()[1][0].split()[2])
        assert (thread_count(target.pid), thread_count(child)) == (2, 1)
        assert (markpatch.unload(child, library), target.ask()[1]) == ((), [])


def test_a_late_message_stays_out_of_a_data_file(tmp_path):
    """The site is damaged before the runtime sees it, so that switching it on fails."""
    plugin = program(tmp_path, 'void work(void) { MARK(late, "x"); }', "-shared", "-fPIC", name="plugin.so")
    overwrite(plugin, markpatch.enable(plugin, "late", dry_run=True).edits[0].offset, b"\xcc")
    text = """int main(int count, char **words) {
        if (count > 2 && (close(2) || creat(words[2], 0600) != 2)) return 1;
        return !dlopen(words[1], RTLD_NOW);
    }"""
    path, data = program(tmp_path, text), tmp_path / "data"
    environment = markpatch.prepare_run([path], enable=["late"]).environment
    assert "cannot switch on 'late'" in capture(path, plugin, env=environment).stderr
    assert (capture(path, plugin, data, env=environment).returncode, data.read_text()) == (0, "")
