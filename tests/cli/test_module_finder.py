"""The command line's own finder uses bytecode only while that is what Python's finder would use."""

import os
import py_compile
import types

import pytest

from markpatch.cli.common.module_finder import _OwnModuleFinder


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "first/part.py"
    path.parent.mkdir()
    path.write_text("VALUE = 1\n")
    py_compile.compile(str(path), invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    return path


def spec_in(folder, name="markpatch.part"):
    return _OwnModuleFinder().find_spec(name, [str(folder)])


def test_current_bytecode_is_run_and_its_source_can_be_shown(source):
    spec, module = spec_in(source.parent), types.ModuleType("markpatch.part")
    spec.loader.exec_module(module)
    assert (module.VALUE, spec.origin, spec.loader.get_source(spec.name)) == (1, str(source), "VALUE = 1\n")
    assert spec_in(source.parent, "other.part") is None


@pytest.mark.parametrize("change", ["size", "time", "moved", "no source", "no bytecode", "cut short"])
def test_any_other_case_is_left_to_python(source, change):
    folder, status, cached = source.parent, source.stat(), next(source.parent.glob("__pycache__/*"))
    if change == "size":
        source.write_text("VALUE = 22\n")
        os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "time":
        os.utime(source, (status.st_atime, status.st_mtime + 2))
    elif change == "moved":
        folder = folder.rename(folder.with_name("second"))
    elif change == "cut short":
        cached.write_bytes(cached.read_bytes()[:20])
    else:
        (source if change == "no source" else cached).unlink()
    assert spec_in(folder) is None
