"""Lists where the dynamic linkers of glibc and musl look for a library, in their order (see ld.so(8)).

A linker that a file names is read for its built-in directories, and is never run.
"""

import abc
import contextlib
import functools
import os
import re
import struct
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from markpatch.arch import architecture_of_host
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.opening import open_linked
from markpatch.elf.relocations import DT_FLAGS_1, DT_RPATH, DT_RUNPATH
from markpatch.errors import MarkpatchError
from markpatch.regexes import regex

_TOKEN = regex(r"\$(?:\{(ORIGIN|LIB|PLATFORM)\}|(ORIGIN|LIB|PLATFORM)\b)")
_DF_1_NODEFLIB = 0x800
_HWCAPS = "glibc-hwcaps"
_CACHE_MAGIC = b"glibc-ld.so.cache1.1"
_CACHE_HEADER = struct.Struct("<20sI24x")  # the magic, and the number of entries
_CACHE_ENTRY = struct.Struct("<4xII4xQ")  # the offsets of a name and of a path, and the processor that it is for
_PART_OF_MUSL = regex(r"lib(c|pthread|rt|m|dl|util|xnet)\.")


class Requester(NamedTuple):
    """A file that needs a library."""

    file: ElfFile
    origin: str  # the directory that $ORIGIN stands for


class LibrarySearch(abc.ABC):
    """The rules by which one dynamic linker finds libraries."""

    def __init__(self, linker: ElfFile) -> None:
        self.linker = linker

    def expand(self, text: str, origin: str) -> str:
        """Replace the dynamic string tokens, such as $ORIGIN, in a search path."""
        return _TOKEN.sub(lambda token: self._value_of(token[1] or token[2], origin) or token[0], text)

    @abc.abstractmethod
    def candidates(self, name: str, chain: Sequence[Requester], environment: Mapping[str, str]) -> Iterator[str]:
        """Yield the paths to try. `chain` is the file that needs the library, the one that needs that, and so on."""

    def preloads(self, environment: Mapping[str, str]) -> list[str]:
        """Return the names of the libraries that are loaded before those that the program needs."""
        return re.findall(r"[^\s:]+", environment.get("LD_PRELOAD", ""))

    def _value_of(self, token: str, origin: str) -> str | None:
        return origin if token == "ORIGIN" else None

    def _directories(self, requester: Requester, tag: int) -> list[str]:
        lists = requester.file.dynamic_strings(tag)
        return [self.expand(directory, requester.origin) for text in lists for directory in text.split(":")]


class MuslSearch(LibrarySearch):
    """The rules of musl's linker, which is also its C library, and treats DT_RPATH and DT_RUNPATH alike."""

    def candidates(self, name: str, chain: Sequence[Requester], environment: Mapping[str, str]) -> Iterator[str]:
        if "/" in name:
            yield name
            return
        if _PART_OF_MUSL.match(name):
            yield self.linker.path
            return
        directories = environment.get("LD_LIBRARY_PATH", "").split(":")
        for requester in chain:
            directories += self._directories(requester, DT_RUNPATH) or self._directories(requester, DT_RPATH)
        for directory in filter(None, directories + self._system_directories):
            yield os.path.join(directory, name)

    @functools.cached_property
    def _system_directories(self) -> list[str]:
        folder, name = os.path.split(self.linker.path)
        listing = os.path.join(os.path.dirname(folder), "etc", f"{name.partition('.')[0]}.path")
        text = _read_if_there(listing) or b"/lib:/usr/local/lib:/usr/lib"
        return re.split("[:\n]", os.fsdecode(text))


class GlibcSearch(LibrarySearch):
    """The rules of glibc's linker, which has a cache, and prefers the builds of a library for newer processors."""

    def candidates(self, name: str, chain: Sequence[Requester], environment: Mapping[str, str]) -> Iterator[str]:
        requester, program = chain[0], chain[-1]
        name = self.expand(name, requester.origin)
        if "/" in name:
            yield name
            return
        directories = []
        if DT_RUNPATH not in requester.file.dynamic:
            for link in chain:
                if DT_RUNPATH not in link.file.dynamic:
                    directories += self._directories(link, DT_RPATH)
        if given := environment.get("LD_LIBRARY_PATH"):
            directories += re.split("[:;]", self.expand(given, program.origin))
        yield from self._within(directories + self._directories(requester, DT_RUNPATH), name)
        if not requester.file.dynamic.get(DT_FLAGS_1, 0) & _DF_1_NODEFLIB:
            yield from self._cached(name)
            yield from self._within(self._system_directories, name)

    def preloads(self, environment: Mapping[str, str]) -> list[str]:
        listed = os.fsdecode(_read_if_there("/etc/ld.so.preload"))
        return super().preloads(environment) + re.findall(r"[^\s:]+", re.sub("#.*", "", listed))

    def _value_of(self, token: str, origin: str) -> str | None:
        if token == "LIB" and self._system_directories:
            return self._system_directories[0].removeprefix("/usr").strip("/")
        if token == "PLATFORM":
            return self._processor.get("dl_platform") or os.uname().machine
        return super()._value_of(token, origin)

    def _within(self, directories: Sequence[str], name: str) -> Iterator[str]:
        for directory in directories:
            if os.path.isdir(os.path.join(directory, _HWCAPS)):
                yield from (os.path.join(directory, _HWCAPS, level, name) for level in self._processor_levels)
            yield os.path.join(directory or ".", name)

    def _cached(self, name: str) -> Iterator[str]:
        entries = [(os.fsdecode(path), is_special) for path, is_special in self._cache.get(os.fsencode(name), [])]
        if any(is_special for _, is_special in entries):
            for level in self._processor_levels:
                yield from (path for path, _ in entries if f"/{_HWCAPS}/{level}/" in path)
        yield from (path for path, is_special in entries if not is_special)

    @functools.cached_property
    def _system_directories(self) -> list[str]:
        found = re.findall(rb"\0(?=/)((?:/[\w.+-]+)*/lib[\w./+-]*/)(?=\0)", self.linker.data)
        return list(dict.fromkeys(map(os.fsdecode, found)))

    @functools.cached_property
    def _cache(self) -> dict[bytes, list[tuple[bytes, bool]]]:
        """The paths in ld.so.cache by library name, each with whether it is only for some processors."""
        named = re.search(rb"\0(/[\w./+-]*/ld\.so\.cache)\0", self.linker.data)
        data = _read_if_there(os.fsdecode(named[1])) if named else b""
        data = data[max(data.find(_CACHE_MAGIC), 0) :]  # Before glibc 2.32, a table in an older format came first.
        entries = defaultdict(list)
        with contextlib.suppress(struct.error, ValueError):
            magic, count = _CACHE_HEADER.unpack_from(data)
            table = data[_CACHE_HEADER.size :][: count * _CACHE_ENTRY.size] if magic == _CACHE_MAGIC else b""
            for name, path, processor in _CACHE_ENTRY.iter_unpack(table):
                entries[data[name : data.index(0, name)]].append((data[path : data.index(0, path)], processor != 0))
        return entries

    @property
    def _processor(self) -> dict[str, str]:
        return _own_linkers_diagnostics() if self.linker.architecture is architecture_of_host() else {}

    @property
    def _processor_levels(self) -> list[str]:
        """The subdirectories of glibc-hwcaps that suit this processor, best first."""
        levels = self._processor.get("dl_hwcaps_subdirs", "").split(":")
        active = int(self._processor.get("dl_hwcaps_subdirs_active", "0"), 16)
        return [level for bit, level in enumerate(levels) if active >> bit & 1]


def search_of(linker_path: str) -> LibrarySearch | None:
    """Return the rules of the dynamic linker at a path, or None if that is neither glibc's nor musl's."""
    if not os.path.isfile(linker_path):
        return None
    with contextlib.suppress(MarkpatchError):
        linker, _ = open_linked(linker_path)
        if linker.dynamic_symbols.named("_rtld_global"):
            return GlibcSearch(linker)
        if os.path.basename(linker_path).startswith("ld-musl") or linker.dynamic_symbols.named("__dls3"):
            return MuslSearch(linker)
    return None


def own_linker() -> str | None:
    """Return the path of the dynamic linker that runs Python."""
    return open_linked(sys.executable)[0].interpreter


@functools.cache
def _own_linkers_diagnostics() -> dict[str, str]:
    """Ask the system's linker about the processor. It is given no file, and no environment."""
    import subprocess

    try:
        command = [own_linker() or "", "--list-diagnostics"]
        printed = subprocess.run(command, env={}, stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError:
        return {}
    return dict(re.findall(r'^(dl_\w+)="?([^"\n]*)', os.fsdecode(printed), re.MULTILINE))


def _read_if_there(path: str) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read()
    return b""
