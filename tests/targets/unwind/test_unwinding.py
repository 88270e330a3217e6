"""Debuggers unwind from every instruction of added code, and have names for it."""

import contextlib
import re
import struct
import subprocess
import time
from pathlib import Path

import pytest
from support.processes import native
from support.tools import (
    ISAS,
    binutil,
    build_text,
    capture,
    check,
    launcher,
    markers,
    need,
    overwrite,
    run,
    switched_on,
    with_sdt,
)

import markpatch
from markpatch.elf.opening import open_linked

PROGRAM = """#include <stdio.h>
#include <sys/sdt.h>
volatile int sink;
__attribute__((used)) void blocked(const char *, ...) { sink = getchar(); }
__attribute__((noipa)) int leaf(int n) { STAP_PROBE1(app, leaf, n); sink = n * 1234567; return sink + 3; }
__attribute__((noipa)) int inner(int n) {
    char text[100];
    snprintf(text, sizeof text, "%d", n);
    STAP_PROBE2(app, ev, n, text);
    return leaf(n) + puts(text);
}
__attribute__((noipa)) int outer(int n) { return inner(n + 1) + 2; }
int main(int n, char **) { return !outer(n); }"""

# From the start of `inner` to its return, prints the callers at each instruction of added code, once.
STEPPING = """
import gdb
gdb.execute("set trust-readonly-sections on")  # it reads code from the file, which is quicker than asking qemu
seen = set()
while (frame := gdb.newest_frame()).name() != "outer":
    name = frame.name() or ""  # a jump that is kept in padding has none
    # The thunk is stepped through, since an emulated call of it does not return to the instruction after the jump.
    if name and not name.startswith(("markpatch_", "inner", "leaf", "__x86.get_pc_thunk")):
        gdb.execute("tbreak *%d" % returning, to_string=True)
        gdb.execute("continue", to_string=True)
        gdb.execute("delete")  # a trap flag that was saved and restored stops it early, at each instruction
        continue
    if name.startswith("markpatch_") and frame.pc() not in seen:
        seen.add(frame.pc())
        names = []
        while frame and len(names) < 20:
            names.append(frame.name() or "??")
            frame = frame.older()
        print("@", *names)
    frame = gdb.newest_frame()
    returning = frame.pc() + frame.architecture().disassemble(frame.pc())[0]["length"]
    gdb.execute("stepi", to_string=True)
"""


def program(directory, *flags, isa="x86_64"):
    return build_text(directory, PROGRAM, "-O2", "-Wl,-z,now", *with_sdt(directory), *native(isa), *flags, isa=isa)


@contextlib.contextmanager
def debugging(path, isa):
    """The gdb commands that start a program and stop in `inner`."""
    if isa in ("x86_64", "i386"):
        yield ["break inner", "run"]
        return
    qemu, *options = launcher(isa)
    command = ["prlimit", "--core=unlimited", qemu, "-g", "socket", *options, path]
    with subprocess.Popen(command, cwd=path.parent, stderr=subprocess.DEVNULL) as stub:
        try:
            while not (path.parent / "socket").exists():
                assert stub.poll() is None
                time.sleep(0.01)
            yield [f"set sysroot {options[1]}", "target remote socket", "break inner", "continue"]
            stub.wait(30)
        finally:
            stub.kill()


def callers_at_each_step(path, isa):
    need("gdb-multiarch")
    (path.parent / "stepping.py").write_text(STEPPING)
    with debugging(path, isa) as commands:
        words = [f"-ex={command}" for command in [*commands, "delete", "source stepping.py"]]
        result = capture("gdb-multiarch", "-nx", "-batch", *words, path, cwd=path.parent)
    assert "Error" not in result.stderr
    return [line.split()[1:] for line in result.stdout.splitlines() if line.startswith("@")]


def assert_all_reach_main(stacks):
    for names in stacks:
        own = [name for name in names if not name.startswith("markpatch_")]
        # At a moved `ret` on x86-64, gdb goes straight to the caller.
        own = [names[0].removeprefix("markpatch_moved_"), *own] if len(own) == 2 else own
        assert own in (["inner", "outer", "main"], ["leaf", "inner", "outer", "main"]), names


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("isa", "mode"), [*((isa, "-pie") for isa in ISAS), ("x86_64", "-static"), ("aarch64", "-static")]
)
def test_gdb_unwinds_from_each_instruction_of_a_patched_probe(isa, mode, tmp_path):
    patched = switched_on(program(tmp_path, mode, "-g", isa=isa), "app:ev=%d %s")
    markpatch.enable(patched, "app:leaf", in_place=True)
    stacks = callers_at_each_step(patched, isa)
    assert_all_reach_main(stacks)
    parts = {"moved_inner", "probe_app_ev", "probe_app_leaf", "enter", "print", "system_call"}
    assert {names[0].removeprefix("markpatch_") for names in stacks} >= parts


@pytest.mark.parametrize("mode", ["-pie", "-no-pie"])
@pytest.mark.parametrize("isa", ISAS)
def test_gdb_unwinds_from_each_instruction_of_a_fence(isa, mode, tmp_path):
    path = program(tmp_path, mode, "-g", isa=isa)
    listing = "".join(check(binutil("objdump", isa), f"--disassemble={name}", path) for name in ("inner", "leaf"))
    fenced = []
    for address in [int(digits, 16) for digits in re.findall(r"^ +([0-9a-f]+):\t(?!.*\.word)", listing, re.MULTILINE)]:
        with contextlib.suppress(markpatch.RefusedError):
            markpatch.fence(path, before=[*fenced, address], dry_run=True)
            fenced.append(address)
    markpatch.fence(path, before=fenced, in_place=True)
    stacks = callers_at_each_step(path, isa)
    assert len(stacks) > 25
    assert_all_reach_main(stacks)


@pytest.mark.parametrize("stripping", ["before", "after", None])
def test_eu_stack_unwinds_a_probe_that_is_blocked(stripping, tmp_path):
    need("eu-stack")
    path = program(tmp_path, "-rdynamic", *["-s"] * (stripping == "before"))
    markpatch.enable(path, "app:ev", probe="blocked", in_place=True)
    if stripping == "after":
        check("strip", path)
    with subprocess.Popen([path], stdin=subprocess.PIPE) as process:
        try:
            while not Path(f"/proc/{process.pid}/syscall").read_text().startswith("0 0x0 "):
                assert process.poll() is None
            names = re.findall(r"^#\d+ +0x\w+ ?(\S*)", check("eu-stack", "-p", process.pid), re.MULTILINE)
        finally:
            process.kill()
    at = names.index("inner")
    assert names[at : at + 3] == ["inner", "outer", "main"]
    assert stripping == "after" or names[at - 2 : at] == ["markpatch_enter", "markpatch_probe_app_ev"]


def test_eu_stack_unwinds_an_aarch64_core(tmp_path):
    need("eu-stack", "gdb-multiarch")
    path = switched_on(program(tmp_path, "-static", isa="aarch64"), "app:leaf")
    with debugging(path, "aarch64") as commands:
        words = [f"-ex={command}" for command in [*commands, "break -probe-stap app:leaf", "continue", "delete"]]
        capture("gdb-multiarch", "-nx", "-batch", *words, "-ex=signal SIGABRT", path, cwd=tmp_path)
    (core,) = tmp_path.glob("qemu_*.core")
    # eu-stack knows a program by its first page. A kernel puts that in a core, but qemu leaves the segment empty.
    first_load, size = 64 + 56, core.stat().st_size
    overwrite(core, size, path.read_bytes()[:4096])
    overwrite(core, first_load + 8, struct.pack("<Q", size))
    overwrite(core, first_load + 32, struct.pack("<Q", 4096))
    out = capture("eu-stack", "--core", core, "-e", path).stdout
    names = re.findall(r"^#[0-4] +0x\w+ ?(\S*)", out, re.MULTILINE)
    assert names == ["markpatch_probe_app_leaf", "leaf", "inner", "outer", "main"]


def test_a_stripped_file_is_still_known_to_be_stripped(tmp_path):
    path = switched_on(program(tmp_path, "-s"), "app:ev")
    assert "markpatch_probe_app_ev" in check("nm", path)
    assert (open_linked(str(path))[0].has_symbol_table, markpatch.list_markers(path)[0].functions) == (False, None)
    assert run(switched_on(path, "app:leaf")).stderr.splitlines()[1] == "app:leaf: 2"


def test_each_extension_replaces_the_last_ones_copies(tmp_path):
    need("/usr/bin/python3.11")
    path, sizes = tmp_path / "python", []
    for source, name in zip(["/usr/bin/python3.11", path, path], markers("/usr/bin/python3.11"), strict=False):
        markpatch.enable(source, name, output=path)
        sizes.append(path.stat().st_size)
    frames = open_linked(str(path))[0].section_named(".eh_frame")
    assert sizes[2] - sizes[1] < frames.size / 8
    assert check(path, "-c", "print(6 * 7)") == "42\n"
