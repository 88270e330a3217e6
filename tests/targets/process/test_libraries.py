"""A program's libraries are found as its dynamic linker finds them, and none of their code is run for that."""

import os
import re
import shutil
import sys

import pytest
from support.tools import ARM_ISAS, TRIPLES, build_text, capture, check, cli, need
from support.tracing import program

import markpatch
from markpatch.elf.link_map import LinkMap
from markpatch.elf.opening import open_linked

SHARED = "-shared", "-fPIC", "-Wl,--no-as-needed"
MAIN = "int main(void) {}"
MARKED = '#include <markpatch.h>\nvoid marked(void) { MARK(inner, "x"); }'


def library(directory, name, *flags, text=MARKED, **options):
    directory.mkdir(parents=True, exist_ok=True)
    return build_text(directory, text, *SHARED, f"-Wl,-soname,{name}", *flags, name=name, **options)


def assert_as_the_linker_finds(path, **environment):
    elf, _ = open_linked(str(path))
    listing = capture(elf.interpreter, "--list", os.path.realpath(path), env=environment)
    link_map = LinkMap(elf, environment)
    assert bool(link_map.missing) == bool(listing.returncode)
    if not link_map.missing:
        theirs = re.findall(r"^\t(?:.* => )?(.*/.*) \(0x", listing.stdout, re.MULTILINE)
        ours = [file.path for file in link_map.libraries]
        assert set(map(os.path.realpath, ours)) == set(map(os.path.realpath, theirs))
    return link_map


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
def test_search_paths(tags, tmp_path):
    inner = library(tmp_path / "lib", "libinner.so")
    outer = library(tmp_path / "lib", "libouter.so", str(inner))
    for folder in ("other", "foreign"):
        (tmp_path / folder).mkdir()
    shutil.copy(outer, tmp_path / "other")
    library(tmp_path / "foreign", "libinner.so", isa="i386")
    flags = "-Wl,--no-as-needed", str(outer), f"-Wl,{tags},-rpath,${{ORIGIN}}/lib,-rpath-link,{tmp_path}/lib"
    (tmp_path / "other/link").symlink_to(build_text(tmp_path, MAIN, *flags))
    path = tmp_path / "other/link"
    # A library inherits the program's DT_RPATH, but not its DT_RUNPATH.
    assert bool(assert_as_the_linker_finds(path).missing) == (tags == "--enable-new-dtags")
    assert_as_the_linker_finds(path, LD_LIBRARY_PATH=f"{tmp_path}/foreign:{tmp_path}/other;$ORIGIN/lib")
    assert_as_the_linker_finds(path, LD_PRELOAD=f"libm.so.6 {inner}")


def test_tokens_processor_levels_and_filters(tmp_path):
    for folder in ("lib/x86_64-linux-gnu", "x86_64", "haswell", "opt", "opt/glibc-hwcaps/x86-64-v2"):
        (tmp_path / folder).mkdir(parents=True)
    filtered = library(tmp_path / "opt", "libfiltered.so")
    first = library(tmp_path / "lib/x86_64-linux-gnu", "libfirst.so", "-Wl,--auxiliary=libabsent.so")
    second = library(tmp_path / "x86_64", "libsecond.so", "-Wl,--filter=libfiltered.so")
    shutil.copy(second, tmp_path / "haswell")
    shutil.copy(filtered, tmp_path / "opt/glibc-hwcaps/x86-64-v2")
    rpath = "-Wl,--disable-new-dtags,-rpath,$ORIGIN/$LIB:$ORIGIN/$PLATFORM:$ORIGIN/opt"
    path = build_text(tmp_path, MAIN, "-Wl,--no-as-needed", str(first), str(second), rpath)
    assert len(assert_as_the_linker_finds(path).libraries) == 5


@pytest.mark.parametrize("kind", ["musl", "i386"])
def test_other_linkers(kind, tmp_path):
    inner = program(tmp_path, "int inner;", *SHARED, "-Wl,-soname,libinner.so", kind=kind, name="libinner.so")
    path = program(tmp_path, MAIN, "-Wl,--no-as-needed", str(inner), "-Wl,-rpath,$ORIGIN", kind=kind)
    assert not assert_as_the_linker_finds(path).missing


@pytest.mark.parametrize("name", ["gdb", "git", "make"])
def test_the_systems_programs(name):
    need(name)
    assert assert_as_the_linker_finds(shutil.which(name)).libraries


@pytest.mark.parametrize("isa", ARM_ISAS)
def test_a_program_for_another_machine(isa, tmp_path):
    inner, root = library(tmp_path, "libinner.so", isa=isa), f"/usr/{TRIPLES[isa]}/lib"
    linker = check("sh", "-c", f"ls {root}/ld-linux*").split()[0]
    flags = "-Wl,--no-as-needed", str(inner), f"-Wl,--dynamic-linker={linker},-rpath,$ORIGIN:{root}"
    (listing,) = markpatch.list_markers(build_text(tmp_path, MAIN, *flags, isa=isa), libs=True)
    assert (listing.path, listing.markers[0].name) == (str(inner), "inner")


def test_a_missing_library_is_named(tmp_path):
    path = build_text(tmp_path, MAIN, "-Wl,--no-as-needed", str(library(tmp_path / "lib", "libinner.so")))
    result = cli("list", "--libs", path)
    assert (result.status, "needs libinner.so, which cannot be found" in result.err) == (2, True)


@pytest.mark.parametrize("verb", [["run"], ["run", "-e", "inner"], ["trace", "-e", "inner"]])
def test_a_command_that_lacks_a_library_is_refused(verb, tmp_path):
    path = build_text(tmp_path, MAIN, "-Wl,--no-as-needed", str(library(tmp_path / "lib", "libinner.so")))
    result = capture(sys.executable, "-m", "markpatch", *verb, "--", path)
    assert (result.returncode, "needs libinner.so, which cannot be found" in result.stderr) == (2, True)


@pytest.mark.parametrize("verb", ["run", "trace"])
def test_a_library_that_only_the_dynamic_linker_finds_is_no_reason_to_refuse(verb, tmp_path):
    inner = library(tmp_path / "lib", "libinner.so")
    text = f"""#include <string.h>
    unsigned la_version(unsigned version) {{ return version; }}
    char *la_objsearch(char *name) {{ return strcmp(name, "libinner.so") ? name : "{inner}"; }}"""
    finder = library(tmp_path, "libfinder.so", text=text)
    main = "void marked(void); int main(void) { marked(); return 7; }"
    path = build_text(tmp_path, main, "-Wl,--no-as-needed", str(inner), f"-Wl,--audit={finder}")
    assert LinkMap(open_linked(str(path))[0], {}).missing
    assert capture(sys.executable, "-m", "markpatch", verb, "-e", "inner", "--", path).returncode == 7


@pytest.mark.parametrize("way", ["--audit={}", "--depaudit={}", "LD_AUDIT"])
def test_no_verb_runs_code_to_find_the_libraries(way, tmp_path, monkeypatch):
    text = f"""#include <fcntl.h>
    #include <markpatch.h>
    __attribute__((constructor)) static void ran(void) {{ creat("{tmp_path}/ran", 0600); MARK(inner, "x"); }}
    unsigned la_version(unsigned version) {{ ran(); return version; }}
    static void (*choose(void))(void) {{ ran(); return ran; }}
    void chosen(void) __attribute__((ifunc("choose")));"""
    code = library(tmp_path, "libcode.so", text=text)
    outer = library(tmp_path, "libouter.so", f"-Wl,--audit={code},--filter={code}", text="int outer;")
    flags = ["-Wl,--no-as-needed", str(outer), f"-Wl,-z,now,-rpath,{tmp_path}"]
    flags += [f"-Wl,{way.format(code)}"] if way.startswith("-") else []
    path = build_text(tmp_path, MAIN, *flags)
    markpatch.prepare_run([path])  # This compiles the runtime, before LD_AUDIT could reach the compiler.
    if way == "LD_AUDIT":
        monkeypatch.setenv(way, str(code))
    for listed in (path, outer):
        assert "inner" in cli("list", "--libs", listed).out
    assert [marker.name for marker in markpatch.prepare_run([path], enable=["inner"]).markers] == ["inner"]
    assert cli("trace", "-e", "absent", "--", path).status == 2
    assert not (tmp_path / "ran").exists()
