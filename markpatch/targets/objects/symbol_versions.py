"""Gives a kernel module the version of each symbol that a patch makes it import.

A kernel that is built with CONFIG_MODVERSIONS looks for each import's checksum in the module's section __versions, and
may refuse to load the module without it. The checksums come from the Module.symvers of the kernel's build.
"""

import contextlib
import os
from collections.abc import Iterator

from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.objects import ObjectFile
from markpatch.errors import RefusedError
from markpatch.names import printable
from markpatch.targets.objects.changes import ObjectChanges
from markpatch.targets.objects.merging import with_sections_appended
from markpatch.targets.objects.tables import new_sections

_SECTION, _LONG_NAMES_SECTION = "__versions", "__version_ext_names"
_ENTRY_SIZE = 64  # a checksum in a word, and then the name
_MORE_FILES = "KBUILD_EXTRA_SYMBOLS"  # the variable in which the kernel's own build takes more such files


class _KernelExport(NamedTuple):
    """A line of Module.symvers."""

    checksum: int
    namespace: str


def with_symbol_versions(before: ObjectFile, data: bytes) -> bytes:
    """Return a changed module with a version for each import that it did not have before. Raises RefusedError."""
    if not before.is_kernel_module or not (listed := _listed_versions(before)):
        return data
    elf = ObjectFile(before.path, data)
    known = {*listed, *(symbol.name for symbol in before.own_symbols.in_section(headers.SHN_UNDEF))}
    new = [symbol for symbol in elf.own_symbols.in_section(headers.SHN_UNDEF) if symbol.name not in known]
    if not new:
        return data
    paths, exports = _symvers_paths(elf), dict[str, _KernelExport]()
    for path in paths:
        exports |= _read_exports(elf, path, listed)
    if missing := [symbol.name for symbol in new if symbol.name not in exports and not symbol.is_weak]:
        raise RefusedError(
            f"{elf.path}: needs a version for each symbol that it imports, and there is none for "
            f"{printable(', '.join(missing))} in {' or '.join(paths)}; name the kernel's Module.symvers in "
            f"${_MORE_FILES}"
        )
    changes, index = ObjectChanges(elf), [section.name for section in elf.sections].index(_SECTION)
    for name in (symbol.name for symbol in new if symbol.name in exports):
        changes.append(index, _entry(elf, name, exports[name]))
    return with_sections_appended(elf, new_sections(changes, elf))


def _listed_versions(elf: ObjectFile) -> dict[str, int]:
    table, size = elf.contents_named(_SECTION), elf.pointer_size
    entries = (table[at : at + _ENTRY_SIZE] for at in range(0, len(table), _ENTRY_SIZE))
    return {headers.text_at(entry, size): int.from_bytes(entry[:size], "little") for entry in entries}


def _module_information(elf: ObjectFile, key: str) -> Iterator[str]:
    """Yield each value that a module's .modinfo has for a key."""
    for item in os.fsdecode(elf.contents_named(".modinfo")).split("\0"):
        if item.startswith(f"{key}="):
            yield item.removeprefix(f"{key}=")


def _symvers_paths(elf: ObjectFile) -> list[str]:
    """Return where to look: among the installed headers of the module's kernel, and in what the user names."""
    release = os.path.basename(next(_module_information(elf, "vermagic"), "").partition(" ")[0])
    return [f"/lib/modules/{release}/build/Module.symvers", *os.environ.get(_MORE_FILES, "").split()]


def _read_exports(elf: ObjectFile, path: str, listed: dict[str, int]) -> dict[str, _KernelExport]:
    """Return the symbols in a Module.symvers, if that can be read. Raises RefusedError if it is another kernel's."""
    exports = {}
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                checksum, name, _module, _kind, *namespace = line.rstrip("\n").split("\t")
                exports[name] = _KernelExport(int(checksum, 16) & 0xFFFFFFFF, "".join(namespace[:1]))
    if other := next((name for name in listed if name in exports and exports[name].checksum != listed[name]), None):
        raise RefusedError(f"{elf.path}: was built for another kernel than {path}: their versions of {other} differ")
    return exports


def _entry(elf: ObjectFile, name: str, export: _KernelExport) -> bytes:
    """Return a symbol's entry for __versions. Raises RefusedError if the module could not import the symbol."""
    entry = export.checksum.to_bytes(elf.pointer_size, "little") + name.encode()
    if len(entry) >= _ENTRY_SIZE or elf.section_named(_LONG_NAMES_SECTION):
        raise RefusedError(f"{elf.path}: cannot import {name}: markpatch does not write the versions of long names")
    if export.namespace and export.namespace not in _module_information(elf, "import_ns"):
        raise RefusedError(f"{elf.path}: cannot import {name} without MODULE_IMPORT_NS({export.namespace}) in the fix")
    return entry.ljust(_ENTRY_SIZE, b"\0")
