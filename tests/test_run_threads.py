"""`run` starts a thread in a program only on request."""

import os

import pytest
from support.processes import Target
from support.tools import FIXTURES, capture, cli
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
