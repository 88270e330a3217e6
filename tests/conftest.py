"""Fixtures and hooks for all the tests. docs/testing.md describes the suite."""

import gc
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest

# The tests start markpatch hundreds of times. Without bytecode, each start would compile it again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
pytest.register_assert_rewrite("support")

from support.build_cache import CACHE  # noqa: E402
from support.lief_check import assert_lief_agrees  # noqa: E402
from support.memory import release_garbage  # noqa: E402
from support.ordinary import ordinary_user  # noqa: E402
from support.processes import open_directory  # noqa: E402
from support.release import unpack_release  # noqa: E402
from support.selection import select  # noqa: E402
from support.tools import fixture_build, run_tool_with_cache  # noqa: E402

from markpatch.native import blocks, runtime  # noqa: E402
from markpatch.targets.file import verification  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--all-combinations", action="store_true", help="also run the cases that CI has no time for")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Apply support/selection.py before `-m` reads the marks. Cases that are named by their id always run."""
    names_cases = any("[" in argument for argument in config.args)
    kept = select(items, all_combinations=config.option.all_combinations or names_cases)
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def pytest_collection_finish():
    """Collect garbage as rarely as the command line does, in tests of the API too."""
    gc.set_threshold(100_000)
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    """Let LIEF's objects be collected at exit, or it lists them as leaks."""
    gc.unfreeze()


def pytest_runtest_logfinish():
    """Keep this process small. Each change to a process forks it, which takes time in proportion to its size."""
    release_garbage()


@pytest.fixture(scope="session")
def release():
    """The first release of markpatch."""
    return unpack_release()


@pytest.fixture
def tmp_path(request, tmp_path_factory):
    """A new directory for the test. Every test's has a path of the same length, so that they can share builds."""
    base = tmp_path_factory.getbasetemp()
    width = max(64 - len(str(base)), 0)
    return Path(tempfile.mkdtemp(prefix=re.sub(r"\W", "_", request.node.name).ljust(width, "_")[:width], dir=base))


@pytest.fixture(scope="session", autouse=True)
def _own_cache():
    """Keep markpatch's own compiled C in the build cache, and out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(CACHE))
        patch.delenv("CC", raising=False)
        patch.setattr(runtime, "run_tool", run_tool_with_cache)
        patch.setattr(blocks, "run_tool", run_tool_with_cache)
        yield


@pytest.fixture(autouse=True)
def _second_reader(monkeypatch):
    """Whenever markpatch reads back a file that it has extended, so does LIEF."""
    own_check = verification.check_extended

    def both(original, path):
        own_check(original, path)
        assert_lief_agrees(path)

    monkeypatch.setattr(verification, "check_extended", both)


@pytest.fixture
def server(tmp_path):
    """The example server, in the nop layout."""
    return fixture_build("x86_64-gcc-bfd-O2-pie-nop", tmp_path)[0]


@pytest.fixture
def classic(tmp_path):
    """The example server, in the 2006 convention."""
    (tmp_path / "classic").mkdir()
    return fixture_build("x86_64-gcc-bfd-O2-pie-classic-g", tmp_path / "classic")[0]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, only the processor may be the reason for a skip. `make test` lists those."""
    report = yield
    if report.skipped and os.environ.get("CI") and "this processor has no" not in str(report.longrepr):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def ordinary():
    """The tool as an ordinary user has it."""
    with open_directory() as directory:
        yield ordinary_user(directory)
