"""Names, lines and probes of a stripped file, from its separate debug file."""

import re
import shutil

import pytest
from support import server as expected
from support.auditing import findings
from support.tools import FIXTURES, binutil, build, check, cli, markers, run

import markpatch


def split(directory, *flags, isa="x86_64", link=True):
    """A stripped server, and its debug file beside it."""
    directory.mkdir(exist_ok=True)
    program = build(directory / "server", FIXTURES / "server.c", FIXTURES / "store.c", "-O1", "-g", *flags, isa=isa)
    objcopy, debug = binutil("objcopy", isa), directory / "server.debug"
    check(objcopy, "--only-keep-debug", "--compress-debug-sections", program, debug)
    check(objcopy, "--strip-all", *[f"--add-gnu-debuglink={debug}"] * link, program)
    return program, debug


def function_of(program, name="store_scan"):
    return markers(program)[name].sites[0].function


@pytest.mark.parametrize("flag", ["-Wl,--build-id", "-Wl,--build-id=none"])
@pytest.mark.parametrize("isa", ["x86_64", "thumb"])
def test_by_its_link(isa, flag, tmp_path):
    program, debug = split(tmp_path, "-DMARK_USDT", flag, isa=isa)
    (site,) = markers(program)["mark:store_scan"].sites
    assert (site.function, site.file.endswith("store.c"), site.line, site.inlined_from) == ("store_fetch", True, 23, ())
    (tmp_path / ".debug").mkdir()
    debug.rename(tmp_path / ".debug/server.debug")
    markpatch.enable(program, "boot", probe="log_probe", in_place=True)
    markpatch.enable(program, "mark:req_error=%d %s", in_place=True)
    markpatch.patch(program, [markpatch.Insert("store_fetch", "nop")], in_place=True)
    result = run(program, isa=isa)
    assert (result.stdout, result.stderr) == (expected.OUTPUT, "log_probe: ready\nmark:req_error: 9 /missing\n")
    assert function_of(program) == "store_fetch"


def test_by_build_id(tmp_path, monkeypatch):
    program, debug = split(tmp_path, "-Wl,--build-id", link=False)
    assert function_of(program) is None
    build_id = re.search(r"Build ID: (\w+)", check("readelf", "-n", program))[1]
    folder = tmp_path / "symbols/.build-id" / build_id[:2]
    folder.mkdir(parents=True)
    debug.rename(folder / f"{build_id[2:]}.debug")
    monkeypatch.setenv("MARKPATCH_DEBUG_PATH", f"/nonexistent:{tmp_path}/symbols")
    assert function_of(program) == "store_fetch"


@pytest.mark.parametrize("flag", ["-Wl,--build-id", "-Wl,--build-id=none"])
def test_that_of_another_build_is_named_and_not_used(flag, tmp_path):
    program, debug = split(tmp_path, flag)
    shutil.copy(split(tmp_path / "other", flag, "-O2")[1], debug)
    assert function_of(program) is None
    assert "server.debug: is from another build" in cli("list", program).err
    assert cli("enable", program, "boot", "--probe", "log_probe", "--dry-run").status == 2
    debug.write_text("not ELF")
    assert "its debug file is not used" in cli("list", program).err


def test_2006_markers_are_audited_but_not_switched(tmp_path):
    program, _ = split(tmp_path, "-DCLASSIC=2", "-Wno-maybe-uninitialized")
    assert ("slots-missing", "handle", 44) in [(it.rule, it.function, it.line) for it in findings(program)]
    program, debug = split(tmp_path / "sound", "-DCLASSIC=1", "-Wno-maybe-uninitialized")
    before = program.read_bytes(), debug.read_bytes()
    assert "the file is stripped" in cli("enable", program, "boot", "--in-place").err
    assert (program.read_bytes(), debug.read_bytes()) == before
