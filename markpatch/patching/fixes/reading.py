"""Reads the fixes of one command: object files, and source files that are compiled first."""

import os
from collections.abc import Sequence

from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.archives import is_archive
from markpatch.elf.crel import with_expanded_relocations
from markpatch.elf.file import Contents, ElfFile, map_file
from markpatch.elf.objects import ObjectFile
from markpatch.elf.patch_records import REAL_PREFIX, WRAP_PREFIX
from markpatch.elf.symbols import STT_FUNC, Symbol
from markpatch.errors import BadFileError, MarkpatchError, RefusedError
from markpatch.names import printable
from markpatch.regexes import regex

_C_SUFFIXES = (".c", ".i", ".s", ".S")
_CXX_SUFFIXES = (".cc", ".cpp", ".cxx", ".c++", ".cp", ".C", ".CPP", ".ii")
_CODE_MAGIC = (b"\x7fELF", b"BC\xc0\xde")
_MANGLED_START, _LENGTH = regex("_Z[LN]?"), regex("[0-9]{1,4}")


class FixFunction(NamedTuple):
    """A function that a fix defines."""

    elf: ObjectFile
    symbol: Symbol  # from `elf.symbols`


class Fixes(NamedTuple):
    """The object files of one command's fixes. Each has the path that the user gave, even if that is a source's."""

    objects: list[ObjectFile]
    wrapped: list[str]  # the F of each __wrap_F
    notices: list[str]  # the compilers' warnings

    def function(self, name: str) -> FixFunction | None:
        """Return the function of a name: the one that the linker would choose, or else the only static one."""
        found = [
            FixFunction(elf, symbol)
            for elf in self.objects
            for symbol in elf.symbols.named(name)
            if symbol.is_defined and symbol.type == STT_FUNC
        ]
        best = min(found, key=lambda function: (function.symbol.is_local, function.symbol.is_weak), default=None)
        return None if best and best.symbol.is_local and len(found) > 1 else best


def read_fixes(paths: Sequence[str], target: ElfFile) -> Fixes:
    """Read some fixes for a file, whose architecture and marking choose how a source is compiled.

    Raises MarkpatchError, which names every fix that cannot be read.
    """
    fixes = Fixes([], [], [])
    errors: list[MarkpatchError] = []
    for path in dict.fromkeys(paths):
        try:
            elf = _read_object(path, _object_bytes(path, target, fixes.notices), target)
            fixes.wrapped.extend(name for name in _wrapped_by(elf) if name not in fixes.wrapped)
            fixes.objects.append(elf)
        except MarkpatchError as error:
            errors.append(error)
    if errors:
        raise type(errors[0])(*(line for error in errors for line in error.lines()))
    return fixes


def _object_bytes(path: str, target: ElfFile, warnings: list[str]) -> Contents:
    """Return the bytes of the object file that a fix is, or is compiled to."""
    data, suffix = map_file(path)[0], os.path.splitext(path)[1]
    if data[:4] in _CODE_MAGIC:
        return data
    if is_archive(data):
        raise RefusedError(f"{path}: is an archive; give each of its object files as a fix")
    if suffix not in _C_SUFFIXES + _CXX_SUFFIXES:
        raise BadFileError(f"{path}: is not an object file, and its name does not end as a source's does: .c or .cpp")
    from markpatch.patching.fixes.compiling import compile_source

    compiled = compile_source(path, suffix in _CXX_SUFFIXES, target)
    warnings += compiled.warnings
    return compiled.data


def _read_object(path: str, data: Contents, target: ElfFile) -> ObjectFile:
    """Parse an object file, and refuse it unless it has machine code for the target."""
    only_bytecode = f"{path}: has only a compiler's intermediate code, for LTO; compile it with -fno-lto"
    if data[:4] == _CODE_MAGIC[1]:
        raise RefusedError(only_bytecode)
    header = headers.read_header(path, data[:64])
    if header.type != headers.ET_REL:
        raise RefusedError(f"{path}: is linked already; give its source, or an object file from `cc -c -fPIC`")
    if header.architecture is not target.architecture:
        raise RefusedError(
            f"{path}: is compiled for {header.architecture.title}, and {target.path} is for {target.architecture.title}"
        )
    elf = with_expanded_relocations(ObjectFile(path, data))
    if elf.section_count >= headers.SHN_LORESERVE:
        raise RefusedError(f"{path}: has {elf.section_count} sections; the limit is {headers.SHN_LORESERVE - 1}")
    if elf.own_symbols.named("__gnu_lto_slim"):
        raise RefusedError(only_bytecode)
    if not any(section.type == headers.SHT_SYMTAB for section in elf.sections):
        raise RefusedError(f"{path}: has no symbols, so it defines nothing; it may have been stripped")
    return elf


def _wrapped_by(elf: ObjectFile) -> list[str]:
    """Return the F of each __wrap_F of an object file. Refuses what is meant as a wrapper, and would be none."""
    wrapped = []
    for symbol in elf.own_symbols.starting_with(b""):
        name = printable(symbol.name)
        plain = _unqualified_name(symbol.name) if symbol.type == STT_FUNC or not symbol.is_defined else ""
        if plain.startswith((WRAP_PREFIX, REAL_PREFIX)):
            raise RefusedError(f"{elf.path}: '{printable(plain)}' has the C++ name {name}; declare it extern \"C\"")
        is_part = symbol.is_local and "." in symbol.name  # such as __wrap_F.cold
        if not symbol.name.startswith(WRAP_PREFIX) or not symbol.is_defined or is_part or symbol.name == WRAP_PREFIX:
            continue
        if symbol.is_local and symbol.type == STT_FUNC:
            raise RefusedError(f"{elf.path}: '{name}' is static, so it wraps nothing; make it global")
        if not symbol.is_local and symbol.type != STT_FUNC:
            raise RefusedError(f"{elf.path}: '{name}' is not a function")
        if not symbol.is_local:
            wrapped.append(symbol.name.removeprefix(WRAP_PREFIX))
    return wrapped


def _unqualified_name(symbol: str) -> str:
    """Return the own name of a C++ function that is at most in some namespaces, and else nothing."""
    start = _MANGLED_START.match(symbol)
    name, at = "", start.end() if start else len(symbol)
    while length := _LENGTH.match(symbol, at):
        at = length.end() + int(length[0])
        name = symbol[length.end() : at]
        if not symbol.startswith("_ZN"):
            return name
    return name if symbol.startswith("E", at) else ""
