"""Finds the helpers that compilers call and no shared library exports, in the archives that come with the compiler."""

import functools
import os

from markpatch.elf.archives import Member, is_archive, members
from markpatch.elf.file import ElfFile, map_file
from markpatch.elf.objects import ObjectFile
from markpatch.native.compiler import CompilerError, run_tool
from markpatch.patching.fixes.compiling import compiler_for

_ARCHIVES = ("libgcc.a", "libc_nonshared.a")


class HelperArchives:
    """The archives that a compiler for the target would link with. There are none if there is no such compiler."""

    def __init__(self, target: ElfFile) -> None:
        self._target = target

    def member_defining(self, name: str) -> ObjectFile | None:
        """Return the object file that defines a name, if there is one."""
        text = os.fsencode(name) + b"\0"
        for path, member in self._members:
            if member.contents[:4] == b"\x7fELF" and member.contents.find(text) >= 0:
                elf = ObjectFile(f"{path}({member.name})", member.contents)
                is_defined = any(symbol.is_defined and not symbol.is_local for symbol in elf.own_symbols.named(name))
                if is_defined and elf.architecture is self._target.architecture:
                    return elf
        return None

    @functools.cached_property
    def _members(self) -> list[tuple[str, Member]]:
        """Each member with its archive's path."""
        try:
            compiler = compiler_for(self._target)
            command = [*compiler.program, *compiler.flags] if compiler else []
            paths = [run_tool("a fix", *command, f"-print-file-name={name}").strip() for name in _ARCHIVES if command]
        except CompilerError:
            return []
        files = [(os.path.normpath(path), map_file(path)[0]) for path in paths if os.path.isabs(path)]
        return [(path, member) for path, data in files if is_archive(data) for member in members(path, data)]
