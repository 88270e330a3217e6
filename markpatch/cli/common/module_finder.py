"""Finds the bytecode of our own modules directly. A trace imports over 200, and this saves a seventh of that time.

Python's finder lists each folder, tries several suffixes and goes through many layers for every file. This one answers
only for a module whose bytecode is in its usual place and up to date, and leaves all else to Python.
"""

import marshal
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import MAGIC_NUMBER
from types import CodeType

_HEADER_SIZE = 16


class _BytecodeLoader(SourceFileLoader):
    """Runs code that has been read already. For tracebacks and the like, it is the usual loader of the source."""

    code: CodeType | None = None

    def get_code(self, fullname: str) -> CodeType | None:
        code, self.code = self.code, None
        return code or super().get_code(fullname)


class _OwnModuleFinder:
    """An entry of `sys.meta_path`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not path or not name.startswith("markpatch."):
            return None
        stem = name.rpartition(".")[2]
        return _spec(name, path[0], stem) or _spec(name, f"{path[0]}/{stem}", "__init__")


def _spec(name: str, folder: str, stem: str) -> ModuleSpec | None:
    """Describe the module in a source file, or return None unless that exists and has current bytecode."""
    source, cached = f"{folder}/{stem}.py", f"{folder}/__pycache__/{stem}.{sys.implementation.cache_tag}.pyc"
    try:
        status = os.stat(source)
        descriptor = os.open(cached, os.O_RDONLY)
        try:
            data = os.read(descriptor, os.fstat(descriptor).st_size)
        finally:
            os.close(descriptor)
        # The header has no flags, and then the source's time and size (PEP 552).
        stamp = int(status.st_mtime).to_bytes(4, "little") + status.st_size.to_bytes(4, "little")
        code = marshal.loads(data[_HEADER_SIZE:]) if data.startswith(MAGIC_NUMBER + bytes(4) + stamp) else None
    except (OSError, OverflowError, EOFError):
        return None
    if code is None or code.co_filename != source:  # Python corrects the file names in code that has been moved.
        return None
    loader = _BytecodeLoader(name, source)
    loader.code = code
    spec = ModuleSpec(name, loader, origin=source)
    spec.has_location, spec.cached = True, cached
    spec.submodule_search_locations = [folder] if stem == "__init__" else None
    return spec


def find_own_modules_directly() -> None:
    """Have later imports use this finder, unless Python has been told to use other bytecode."""
    if not sys.flags.optimize and sys.pycache_prefix is None:
        sys.meta_path.insert(0, _OwnModuleFinder())
