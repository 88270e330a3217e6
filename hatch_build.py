"""Compiles what a wheel carries: the `markpatch` command, and the components in C.

By default that is for the machine that builds it, as far as there is a compiler. `make dist` sets
MARKPATCH_DIST to what `uname -m` prints where the wheel is to be installed. The wheel then has the
compiled code of every architecture, and a compiler that is missing is an error.
"""

import compileall
import functools
import os
import platform
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).parent))

from markpatch.arch import ARCHITECTURES, architecture_of_host
from markpatch.arch.interface import Architecture
from markpatch.elf.headers import read_header
from markpatch.errors import MarkpatchError
from markpatch.native.blocks import BLOCKS, LINKED_GUARD, compile_block
from markpatch.native.code_index import INDEX, compile_index
from markpatch.native.compiler import Compiler, CompilerError, compilers_for, run_tool
from markpatch.native.drain import DRAIN, compile_drain
from markpatch.native.runtime import SHARED, compile_shared
from markpatch.resources import BUILT, PACKAGE, STAMP, c_source_dir, packaged_file, source_stamp

_PLAIN_COMMAND = """#!python
from markpatch.cli import run_and_exit

run_and_exit()
"""


class CompilingHook(BuildHookInterface):
    """Compiles into the wheel, or for an editable install into the checkout."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        command, built = Path(self._scratch.name, "markpatch"), Path(self._scratch.name, "built")
        built.mkdir()
        is_editable = version == "editable"
        if machine := os.environ.get("MARKPATCH_DIST"):
            self._build_for_release(machine, command, built)
            build_data["tag"] = f"py3-none-linux_{machine}"
        elif self._build_for_here(command, built, is_editable):
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
        if not machine and _keystone_has_a_wheel():
            build_data["dependencies"] += self.metadata.core.optional_dependencies["patch"]
        build_data["shared_scripts"][str(command)] = "markpatch"
        if is_editable:
            self._install_in_checkout(built)
        elif any(built.iterdir()):
            build_data["force_include"][str(built)] = "markpatch/built"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _install_in_checkout(self, built: Path) -> None:
        """Keep the compiled C, which is used until a source changes, and compile the bytecode as pip would."""
        try:
            shutil.rmtree(BUILT, ignore_errors=True)
            shutil.copytree(built, BUILT)
            Path(STAMP).write_text(source_stamp())
        except OSError as error:
            self.app.display_warning(f"{error}; the C will be compiled when it is first needed")
        compileall.compile_dir(PACKAGE, quiet=2)

    def _build_for_release(self, machine: str, command: Path, built: Path) -> None:
        host = architecture_of_host(machine)
        if host is None:
            raise CompilerError(f"{machine} is not a machine that markpatch supports")
        # Static, so that it runs with any libc.
        _with_a_compiler(host, lambda compiler: _compile_command(compiler, command, "-static"))
        for architecture in ARCHITECTURES:
            _compile_payload(architecture, built)

    def _build_for_here(self, command: Path, built: Path, is_editable: bool) -> bool:
        """Whether anything was compiled. Without a compiler, the command is a Python script."""
        try:
            _compile_command(Compiler(("cc",)), command)
        except CompilerError as error:
            self.app.display_warning(f"{error}; `run` may not keep SIGPIPE ignored, and nothing is compiled ahead")
            command.write_text(_PLAIN_COMMAND)
            command.chmod(0o755)
            return False
        try:
            # A checkout builds the runtime on demand, with its debug information.
            host = read_header(str(command), command.read_bytes()).architecture
            if is_editable and packaged_file(host.name, INDEX):  # That is compiled last, and no source has changed.
                shutil.copytree(BUILT, built, dirs_exist_ok=True)
            else:
                _compile_payload(host, built, with_runtime=not is_editable)
        except MarkpatchError as error:
            self.app.display_warning(f"{error}; it will be compiled when it is first needed")
        return True


def _keystone_has_a_wheel() -> bool:
    """No marker of a requirement can tell glibc from musl, where it has none and fails to build."""
    return platform.machine() in ("x86_64", "i686") and platform.libc_ver()[0] == "glibc"


def _compile_command(compiler: Compiler, output: Path, *flags: str) -> None:
    source = c_source_dir() / "launcher/markpatch.c"
    run_tool("the command", *compiler.program, *compiler.flags, *flags, "-O2", "-s", source, "-o", output)


def _compile_payload(architecture: Architecture, built: Path, with_runtime: bool = True) -> None:
    directory = built / architecture.name
    directory.mkdir()
    _with_a_compiler(architecture, functools.partial(_compile_all, architecture, directory, with_runtime))


def _compile_all(architecture: Architecture, directory: Path, with_runtime: bool, compiler: Compiler) -> None:
    for name in (*BLOCKS, LINKED_GUARD):
        try:
            compile_block(name, architecture, compiler, directory / name)
        except CompilerError:
            (directory / name).unlink(missing_ok=True)  # it may be for another architecture
            raise
    compile_drain(compiler, directory / DRAIN)
    compile_index(compiler, directory / INDEX)
    if with_runtime:
        compile_shared(compiler._replace(flags=(*compiler.flags, "-g0")), directory / SHARED)


def _with_a_compiler(architecture: Architecture, job: Callable[[Compiler], None]) -> None:
    failure = CompilerError(
        f"there is no C compiler for {architecture.name}; install {architecture.toolchain.triple}-gcc"
    )
    for compiler in compilers_for(architecture):
        try:
            return job(compiler)
        except CompilerError as error:
            failure = error
    raise failure
