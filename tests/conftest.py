import os

import pytest

pytest.register_assert_rewrite("support")

from support.lief_check import assert_lief_agrees  # noqa: E402
from support.ordinary import ordinary_user  # noqa: E402
from support.processes import open_directory  # noqa: E402
from support.release import unpack_release  # noqa: E402
from support.tools import fixture_build  # noqa: E402

from markpatch.targets.file import verification  # noqa: E402


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps compiled code in one place for all the workers, and out of the user's own cache."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"))
        patch.delenv("CC", raising=False)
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
