"""Compilers, emulators and the command line, as the tests use them."""

import contextlib
import fcntl
import io
import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

import markpatch
from markpatch.cli import main
from markpatch.native import blocks as agent
from markpatch.native.compiler import Compiler, run_tool
from support.build_cache import CACHE, ROOT, cached_build
from support.caching_compiler import STRICT, compile_with_cache
from support.module_code import LEAVE_OUT, can_share_module_code, module_code_library, with_shared_module_code

FIXTURES = ROOT / "fixtures"
ISAS = ["x86_64", "i386", "aarch64", "arm", "thumb"]
ARM_ISAS = ISAS[2:]
TRIPLES = {
    "x86_64": "x86_64-linux-gnu",
    "i386": "i686-linux-gnu",
    "aarch64": "aarch64-linux-gnu",
    "arm": "arm-linux-gnueabihf",
    "thumb": "arm-linux-gnueabihf",
}
SDT_HEADERS = "/usr/include/x86_64-linux-gnu"
LINKERS = {"bfd": "ld.bfd", "gold": "ld.gold", "lld": "/usr/lib/llvm-19/bin/ld.lld", "mold": "ld.mold"}
LINKER_FLAGS = {
    "bfd": ["-fuse-ld=bfd"],
    "gold": ["-fuse-ld=gold"],
    "lld": ["-fuse-ld=lld", "-B/usr/lib/llvm-19/bin"],
    "mold": ["-fuse-ld=mold", "-B/usr/bin"],
}
_MAKE = "make", "--silent", "--no-builtin-rules", "--no-print-directory", "-C", FIXTURES


def lacking(what):
    """Skip the test because something is missing. In CI, fail it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not available")


def need_root(why):
    """Skip or fail the test unless it runs as root."""
    if os.geteuid():
        lacking(f"root, {why},")


def need(*tools):
    """Skip or fail the test unless these programs or absolute paths exist."""
    for tool in tools:
        if not (shutil.which(tool) or (os.path.isabs(tool) and os.path.exists(tool))):
            lacking(tool)
        triple, _, program = tool.rpartition("-")
        if program == "gcc" and triple in TRIPLES.values() and not triple.startswith(platform.machine()):
            need(f"/usr/{triple}/lib/libc.so")  # a cross compiler only recommends it


def isa_name(isa):
    """Return an instruction set's name as markpatch spells it."""
    return isa.replace("_", "-")


def compiler(isa="x86_64", cc="gcc", cxx=False):
    """Return the command that compiles for an instruction set. `cc` is gcc, clang or clang14."""
    need(f"{TRIPLES[isa]}-{'g++' if cxx else 'gcc'}")
    if cc == "gcc":
        command = [f"{TRIPLES[isa]}-{'g++' if cxx else 'gcc'}"]
    else:
        command = [f"clang{'++' * cxx}-{14 if cc == 'clang14' else 19}", f"--target={TRIPLES[isa]}"]
    need(command[0])
    return command + {"arm": ["-marm"], "thumb": ["-mthumb"]}.get(isa, [])


def release_compiler(isa="x86_64", cc="gcc", *flags):
    """Return a compiler for markpatch's own C, with warnings as errors. gcc's builds are shared with `make dist`."""
    program, *mode = compiler(isa, cc)
    is_default_mode = (isa, cc) == ("thumb", "gcc")
    return Compiler((program,), (*([] if is_default_mode else mode), *STRICT, *flags))


def build_runtime(directory, isa="x86_64", cc="gcc", *flags):
    """Build the runtime without debug information, as `make dist` does, and return the directory."""
    return markpatch.build_runtime(directory, str(release_compiler(isa, cc, "-g0", *flags))).parent


def compile_dispatcher_with_clang(isa, monkeypatch):
    """Make markpatch compile its added code with clang and lld."""
    program, *flags = compiler(isa, "clang")
    clang = Compiler((program,), (*flags, *LINKER_FLAGS["lld"]))
    monkeypatch.setattr(agent, "compilers_for", lambda _: [clang])


def binutil(name, isa="x86_64"):
    """Return the name of one of GNU's binutils for an instruction set."""
    need(f"{TRIPLES[isa]}-{name}")
    return f"{TRIPLES[isa]}-{name}"


def capture(*command, timeout=300, **options):
    """Run a command, and return the completed process with its output as text."""
    return subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, errors="replace", timeout=timeout, **options
    )


def check(*command, **options):
    """Run a command that must succeed, and return its standard output."""
    result = capture(*command, **options)
    assert result.returncode == 0, f"{' '.join(map(str, command))}\n{result.stdout}{result.stderr}"
    return result.stdout


def run_compiler(*command, cwd=None):
    """Run a compiler command that has `-o` and must succeed, unless the build cache has its output."""
    cached_build(command, cwd, lambda: check(*command, cwd=cwd))


def run_tool_with_cache(job, *command):
    """Stand in for markpatch's `run_tool`, so that the system's compilers build its C once for each set of flags."""
    is_system_tool = (shutil.which(command[0]) or "").startswith("/usr/bin/")
    if not (is_system_tool and "-o" in command):
        return run_tool(job, *command)
    compile_with_cache(command, lambda words: run_tool(job, *words))
    return ""


def build(output, *arguments, isa="x86_64", cc="gcc", ld=None, include=None, whole_header=False):
    """Compile with warnings as errors. A Path is a source file, and a str a flag. `include` holds another header.

    With `whole_header`, each file compiles all of markpatch.h, as a user's does. See module_code.py.
    """
    cxx = any(isinstance(argument, Path) and argument.suffix == ".cpp" for argument in arguments)
    if ld:
        need(LINKERS[ld])
    includes = f"-I{include or markpatch.include_dir()}", f"-I{FIXTURES}"
    command = [*compiler(isa, cc, cxx), *STRICT, *includes, *LINKER_FLAGS.get(ld, []), *arguments]
    run_compiler(*(command if whole_header else with_shared_module_code(command)), "-o", output)
    return output


def build_text(directory, text, *flags, name="program", suffix=".c", **options):
    """Write source text into a directory, and build it there as `build` does."""
    source = directory / (name + suffix)
    source.write_text(text)
    return build(directory / name, source, *flags, **options)


def go_build(*arguments, cwd, **settings):
    """Run `go build` with some environment variables. Go keeps its compiled packages in the build cache."""
    need("go")
    settings |= {"GOCACHE": str(CACHE / "go"), "GOPATH": f"{cwd}/go", "GOGC": "off"}  # The compiler is written in Go.
    check("go", "build", *arguments, cwd=cwd, env=os.environ | settings)


def with_sdt(directory):
    """Return the flags that find sys/sdt.h, which suits every machine but is among the host's own headers."""
    need(f"{SDT_HEADERS}/sys/sdt.h")
    (directory / "sys").mkdir(exist_ok=True)
    for name in ("sdt.h", "sdt-config.h"):
        shutil.copy(f"{SDT_HEADERS}/sys/{name}", directory / "sys")
    return "-isystem", str(directory)


def launcher(isa):
    """Return the emulator command that runs a program of this instruction set here, if one is needed."""
    if isa == platform.machine():
        return []
    qemu = "qemu-" + {"thumb": "arm"}.get(isa, isa)
    need(qemu)
    # The host's ld.so.cache may name another build of libc than the cross loader's own.
    return [qemu, "-L", f"/usr/{TRIPLES[isa]}", "-E", f"LD_LIBRARY_PATH=/usr/{TRIPLES[isa]}/lib"]


def run(program, *arguments, isa="x86_64", **options):
    """Run a program of an instruction set, as `capture` does."""
    return capture(*launcher(isa), program, *arguments, **options)


def matrix():
    """Return the names of the builds in the matrix of fixtures/Makefile."""
    return check(*_MAKE, "matrix").split()


def exhaustive(*values):
    """Return a case of a parametrized test that `make test` never takes for its sample."""
    return pytest.param(*values, marks=[pytest.mark.exhaustive])


def exhaustive_if(condition, *values):
    """Return a case of a parametrized test, which is marked `exhaustive` if the condition holds."""
    return exhaustive(*values) if condition else pytest.param(*values)


def fixture_build(name, directory):
    """Copy one build of fixtures/Makefile to a directory. Returns its server and any library."""
    isa, cc, ld = name.split("-")[:3]
    compiler(isa, cc)
    need(LINKERS[ld])
    built = FIXTURES / "build" / name
    built.mkdir(parents=True, exist_ok=True)
    with open(built / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if capture(*_MAKE, "--question", f"build/{name}/server").returncode:
            words, settings = check(*_MAKE, f"commands-{name}").split(), []
            if can_share_module_code(words):
                settings = f"CPPFLAGS={' '.join(LEAVE_OUT)}", f"LDLIBS={module_code_library(words)}"
            check(*_MAKE, *settings, f"build/{name}/server")
    return [Path(shutil.copy(built / file, directory)) for file in ("server", "libstore.so") if (built / file).exists()]


class Result(NamedTuple):
    """The exit status and the output of the command line."""

    status: int
    out: str
    err: str


def cli(*arguments):
    """Run the command line in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as leaving:
            status = leaving.code
    return Result(status, out.getvalue(), err.getvalue())


def markers(path):
    """Return a file's markers by name."""
    (listing,) = markpatch.list_markers(path)
    return {marker.name: marker for marker in listing.markers}


def switched_on(path, *patterns, **options):
    """Write a copy of a file with the matching markers on, by default all, and return its path."""
    output = path.with_name(path.name + ".on")
    markpatch.enable(path, *(patterns or ["*"]), output=output, **options)
    return output


def overwrite(path, offset, data):
    """Replace some bytes of a file."""
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
