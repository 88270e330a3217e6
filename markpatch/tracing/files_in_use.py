"""Finds out whether the file that a trace is to write is one that the traced program needs.

Files are compared by device and inode, so that no other name or link hides one.
"""

import contextlib
import fcntl
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from markpatch.errors import MarkpatchError
from markpatch.targets.process.family import descendants
from markpatch.targets.process.maps import directory_of, read_mappings

_SEPARATORS = re.compile(r"""[\s=,:;<>|&()`'"@]+""")
_CODE = {b"\x7fELF": "a program or a library", b"!<arch>\n": "a library", b"#!": "a script"}


class TraceSources(NamedTuple):
    """Where the events of a trace come from: a command, running processes or a recording."""

    command: Sequence[str]
    pids: Sequence[int]
    recording: str | None


def is_same_file(status: os.stat_result, other: str | int) -> bool:
    """Return whether a path or a descriptor leads to the file that has this status."""
    try:
        return os.path.samestat(status, os.stat(other))
    except (OSError, ValueError):
        return False


def inherited_descriptors(status: os.stat_result) -> Iterator[tuple[int, bool]]:
    """Yield each descriptor for a file that a command would inherit from us, and whether it is open for writing."""
    try:
        descriptors = sorted(map(int, os.listdir("/proc/self/fd")))
    except OSError:
        descriptors = [0, 1, 2]
    for descriptor in descriptors:
        if is_same_file(status, descriptor) and os.get_inheritable(descriptor):
            yield descriptor, fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY


def why_needed(path: str, status: os.stat_result, sources: TraceSources) -> str | None:
    """Say what would be lost if this regular file were emptied, as the end of a sentence about it; or return None."""
    if _is_named(status, sources.command, "."):
        return "is named in the command, which may read or write it"
    for pid in _with_descendants(sources.pids):
        with contextlib.suppress(OSError, MarkpatchError):
            if use := _use_by_process(directory_of(pid), status):
                return f"is {use} process {pid}"
    # Which programs a command will start, and which libraries it will open, cannot be known. So none is overwritten.
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start = file.read(max(map(len, _CODE)))
        for magic, kind in _CODE.items():
            if start.startswith(magic):
                return f"is {kind}"
    return None


def process_printing_to(status: os.stat_result, pids: Sequence[int]) -> int | None:
    """Return one of these processes, or of their descendants, whose standard output or error is this file."""
    for pid in _with_descendants(pids):
        if any(is_same_file(status, f"/proc/{pid}/fd/{descriptor}") for descriptor in (1, 2)):
            return pid
    return None


def _with_descendants(pids: Sequence[int]) -> list[int]:
    return [*pids, *descendants(pids)] if pids else []


def _use_by_process(directory: str, status: os.stat_result) -> str | None:
    if any(is_same_file(status, f"{directory}/fd/{name}") for name in os.listdir(f"{directory}/fd")):
        return "open in"
    # On overlayfs and btrfs a mapping shows another device than stat does, so its path is tried too.
    device = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}"
    for file, path in {(mapping.file, mapping.path) for mapping in read_mappings(directory) if mapping.inode}:
        if file == (device, status.st_ino) or is_same_file(status, f"{directory}/root{path}"):
            return "mapped by"
    words = os.fsdecode(Path(directory, "cmdline").read_bytes()).split("\0")
    return "named in the command line of" if _is_named(status, words, f"{directory}/cwd") else None


def _is_named(status: os.stat_result, words: Iterable[str], directory: str) -> bool:
    """Return whether a command line names the file. `directory` is where its relative paths start."""
    for name in {name for word in words for name in _possible_names(word)}:
        # An empty file has nothing to lose, and a plain word such as `log` in `git log` is seldom a file's name.
        is_likely = status.st_size > 0 or "." in name or "/" in name
        if is_likely and is_same_file(status, os.path.join(directory, os.path.expanduser(name))):
            return True
    return False


def _possible_names(word: str) -> Iterator[str]:
    """Yield the parts of an argument that may name a file, as in FILE, --in=FILE, -fFILE, @FILE or a shell command."""
    words = [word]
    with contextlib.suppress(ValueError):
        words += shlex.split(word)
    for whole in words:
        for part in (whole, whole.partition("=")[2], whole.lstrip("@<"), *_SEPARATORS.split(whole)):
            yield part
            if part.startswith("-") and not part.startswith("--"):
                yield part[2:]
