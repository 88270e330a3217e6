"""Long work shows progress on a terminal, and nowhere else."""

import io
import time

import pytest
from support.tools import build

from markpatch import progress
from markpatch.cli import main
from markpatch.cli.common.terminal import say

ERASED = "\r\x1b[K"


@pytest.fixture
def stderr(monkeypatch):
    """Return a function that replaces standard error with a stream. Any work then counts as long."""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_terminal", [])
    monkeypatch.setenv("TERM", "xterm")

    def replace(is_terminal=True):
        stream = io.StringIO()
        stream.isatty = lambda: is_terminal
        monkeypatch.setattr("sys.stderr", stream)
        progress.show_on(stream)
        return stream

    return replace


def await_text(stream, text):
    deadline = time.monotonic() + 30
    while text not in stream.getvalue():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_count(stderr, is_terminal):
    stream = stderr(is_terminal)
    assert list(progress.tracked("abc", "reading")) == ["a", "b", "c"]
    assert stream.getvalue().startswith("\rreading: 0 of 3") == is_terminal
    assert stream.getvalue().endswith(ERASED) == is_terminal


def test_the_innermost_work_is_shown_though_it_has_no_loop(stderr):
    stream = stderr()
    with progress.working("outer"), progress.working("inner"):
        await_text(stream, "\rinner (")
        say("a notice")
    assert f"{ERASED}markpatch: a notice\n" in stream.getvalue()


def test_quick_work_and_a_dumb_terminal_show_nothing(stderr, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600)
    quick = stderr()
    list(progress.tracked("abc", "reading"))
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "dumb")
    dumb = stderr()
    list(progress.tracked("abc", "reading"))
    assert quick.getvalue() == dumb.getvalue() == ""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    source = tmp_path_factory.mktemp("progress") / "marked.c"
    source.write_text('#include <markpatch.h>\nint main(void) { MARK(start, "%d", 1); return 0; }')
    return build(source.with_suffix(""), source, "-O0")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_each_verb(stderr, is_terminal, program, tmp_path):
    for words, doing in [
        ("list {0}", "listing"),
        ("show {0} start", "reading markers"),
        ("audit {0}", "auditing"),
        ("diff {0} {0}", "comparing"),
        ("enable {0} start -o {1}", "enabling"),
        ("disable {0} start -o {1}", "disabling"),
        ("record -f main -o {1}.rec -- {0}", "attaching"),
        ("stat -i {1}.rec -o {1}.txt", "reading the recording"),
        ("trace -i {1}.rec -o {1}.events", "reading the recording"),
    ]:
        stream = stderr(is_terminal)
        assert main(words.format(program, tmp_path / "out").split()) == 0, stream.getvalue()
        assert (f"\r{doing}" in stream.getvalue(), "\r" in stream.getvalue()) == (is_terminal, is_terminal), words
        assert not stream.getvalue().endswith(")\x1b[K")
