"""A cache of compiled fixtures under build/, shared by all workers and kept from one run to the next.

An entry's key covers the command, the installed packages, and the contents of every source, header and library that
the command reads. A worker that needs an entry which another is building waits for it.
`make clean` empties the cache.

Each test builds in a temporary directory of its own, whose path can end up in the output: as `__FILE__`, in debug
information, or as a library's location. So the key holds only the length of that path, and a copy that is taken from
the cache has the path replaced.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import shutil
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = (ROOT / "build").resolve() / "test-cache"

_TEMPORARY_DIRECTORY = re.compile(
    re.escape(os.path.realpath(tempfile.gettempdir()))
    + r"/(?:markpatch-[\w-]+|build-via-sdist-\w+|tmp\w{8}|pytest-of-[^/]+/pytest-\d+/(?:popen-gw\d+/)?[\w.-]+)"
)
_INCLUDE = re.compile(rb'(?:#\s*include|\.include|\.incbin)\s*\\?["<]([^">\\\n]+)')
_SOURCE_SUFFIXES = ".c", ".cpp", ".h", ".S", ".s"
# These write a second file, or compress the paths in the output.
_UNCACHEABLE = re.compile(r"-gz|compress-debug|split-dwarf|-Map|^-M|coverage|save-temps|stack-usage|^@")


def cached_build(command, directory, build):
    """Write the output of a compiler command that runs in `directory`: from the cache, or else by calling `build`."""
    words = [str(word) for word in command]
    is_lto_object = "-c" in words and any(word.startswith("-flto") for word in words)
    if is_lto_object or any(map(_UNCACHEABLE.search, words)):
        build()
        return
    directory = Path(directory or os.getcwd())
    output = directory / words.pop(words.index("-o") + 1)
    description = repr([str(directory), str(output), _describe(words, directory)])
    paths = [*dict.fromkeys(_TEMPORARY_DIRECTORY.findall(description)), str(ROOT)]
    placeholders = {path: f"<path {index}>".ljust(len(path), "~")[: len(path)] for index, path in enumerate(paths)}
    key = _digest(_replace(description.encode(), placeholders))
    entry = CACHE / "fixtures" / key
    if not entry.exists():
        with _locked(key):
            if not entry.exists():
                build()
                _store(entry, output, placeholders)
                return
    output.unlink(missing_ok=True)
    output.write_bytes(_replace(entry.read_bytes(), {new: old for old, new in placeholders.items()}))
    shutil.copymode(entry, output)


def cached_directory(name, fill):
    """Return the cache's directory of this name. On first use, `fill` is given an empty directory to put it in."""
    directory = CACHE / name
    with _locked(name):
        if not directory.exists():
            unfinished = Path(tempfile.mkdtemp(dir=CACHE))
            fill(unfinished)
            unfinished.rename(directory)
    return directory


def build_key(words):
    """Return a name for the output of a compiler command that names no temporary file."""
    return _digest(repr(_describe(words, ROOT)).encode())


def input_files(words, directory=ROOT):
    """Return the digest of each file that the arguments name, include or link, apart from the system's own."""
    parts = [re.sub(r"^-[ILBT]", "", part) for word in words[1:] for part in re.split("[,=]", word)]
    named = [os.path.join(directory, part) for part in parts if part and not part.startswith(("-", "/usr/", "/dev/"))]
    folders = [path for path in named if os.path.isdir(path)]
    libraries = [f"lib{word[2:]}{suffix}" for word in words if word.startswith("-l") for suffix in (".so", ".a")]
    pending = named + [os.path.join(folder, library) for folder in folders for library in libraries]
    digests = {}
    while pending:
        path = os.path.normpath(pending.pop())
        if path in digests or not os.path.isfile(path):
            continue
        with open(path, "rb") as file:
            contents = file.read()
        digests[path] = _digest(contents)
        if path.endswith(_SOURCE_SUFFIXES):
            for name in _included_names(contents):
                pending += [os.path.join(folder, name) for folder in (os.path.dirname(path), directory, *folders)]
    return digests


@contextlib.contextmanager
def _locked(name):
    """Keep other workers from building the entry of this name."""
    (CACHE / "locks").mkdir(parents=True, exist_ok=True)
    with open(CACHE / "locks" / name, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _store(entry, output, placeholders):
    """Copy a compiler's output into the cache, where it appears whole."""
    entry.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=entry.parent, delete=False) as file:
        file.write(_replace(output.read_bytes(), placeholders))
    shutil.copymode(output, file.name)
    os.rename(file.name, entry)


def _replace(data, replacements):
    for old, new in replacements.items():
        data = data.replace(old.encode(), new.encode())
    return data


def _toolchain(program):
    """Return what changes when the compiler is replaced, or a Debian package such as a linker or a C library."""
    files = [shutil.which(program) or program, "/var/lib/dpkg/status"]
    return [(os.stat(file).st_size, os.stat(file).st_mtime_ns) for file in files if os.path.exists(file)]


def _describe(words, directory):
    """Return all that decides the output of a compiler command."""
    return [words, _toolchain(words[0]), input_files(words, directory)]


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:32]


@functools.cache
def _included_names(source):
    return [os.fsdecode(name) for name in _INCLUDE.findall(source)]
