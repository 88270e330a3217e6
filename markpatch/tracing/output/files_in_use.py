"""Finds out whether the file that a trace is to write is one that the traced program needs.

Files are compared by device and inode, so that no other name or link hides one.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from markpatch.classes import NamedTuple
from markpatch.errors import MarkpatchError
from markpatch.regexes import regex
from markpatch.targets.process.procfs.family import descendants
from markpatch.targets.process.procfs.maps import directory_of, read_mappings, status_of

_SEPARATORS = regex(r"""[\s=,:;<>|&()`'"@]+""")
_CODE = {b"\x7fELF": "a program or a library", b"!<arch>\n": "a library", b"#!": "a script"}
_SCRIPT_SUFFIXES = (".sh", ".bash", ".py", ".rb", ".pl", ".php", ".js", ".lua")
_LONGEST_SCRIPT = 64 << 10  # bytes that are searched for paths


class TraceSources(NamedTuple):
    """Where the events of a trace come from: a command, running processes or a recording."""

    command: Sequence[str]
    pids: Sequence[int]
    recording: str | None


class _OutputFile(NamedTuple):
    """The file that is to be written."""

    status: os.stat_result
    real_path: str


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
    output = _OutputFile(status, os.path.realpath(path))
    if _is_named(output, sources.command, "."):
        return "is named in the command, which may read or write it"
    for script in _scripts_among(sources.command):
        if status.st_size and _is_named(output, _paths_in(script), "."):
            return f"is named in {script}, which may read or write it"
    callers = _own_ancestors()
    for pid in _with_descendants(sources.pids):
        with contextlib.suppress(OSError, MarkpatchError):
            directory = directory_of(pid)
            if use := _use_by_process(directory, status):
                return f"is {use} process {pid}"
            # An interpreter closes its script once it has read it. Our own callers name the output, of course.
            with open(f"{directory}/cmdline", "rb") as command_line:
                words = os.fsdecode(command_line.read()).split("\0")
            if pid in sources.pids and pid not in callers and _is_named(output, words, f"{directory}/cwd"):
                return f"is named in the command line of process {pid}"
    # Which programs a command will start, and which libraries it will open, cannot be known. So none is overwritten.
    start = _start_of(path)
    return next((f"is {kind}" for magic, kind in _CODE.items() if start.startswith(magic)), None)


def process_printing_to(status: os.stat_result, pids: Sequence[int]) -> int | None:
    """Return one of these processes, or of their descendants, whose standard output or error is this file."""
    callers = _own_ancestors()
    for pid in _with_descendants(pids):
        if pid not in callers and any(is_same_file(status, f"/proc/{pid}/fd/{descriptor}") for descriptor in (1, 2)):
            return pid
    return None


def _with_descendants(pids: Sequence[int]) -> list[int]:
    return [*pids, *descendants(pids)] if pids else []


def _use_by_process(directory: str, status: os.stat_result) -> str | None:
    """Return "open in" or "mapped by" if the process with this /proc directory uses the file, or else None."""
    if any(is_same_file(status, f"{directory}/fd/{name}") for name in os.listdir(f"{directory}/fd")):
        return "open in"
    # On overlayfs and btrfs a mapping shows another device than stat does, so its path is tried too.
    device = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}"
    for file, path in {(mapping.file, mapping.path) for mapping in read_mappings(directory) if mapping.inode}:
        if file == (device, status.st_ino) or is_same_file(status, f"{directory}/root{path}"):
            return "mapped by"
    return None


def _own_ancestors() -> set[int]:
    ancestors, pid = set(), os.getppid()
    while pid and pid not in ancestors:
        ancestors.add(pid)
        pid = int(status_of(pid).get("PPid", 0))
    return ancestors


def _is_named(output: _OutputFile, words: Iterable[str], directory: str) -> bool:
    """Return whether a command line names the file. `directory` is where its relative paths start."""
    is_empty = output.status.st_size == 0
    for name in {name for word in words for name in _possible_names(word)}:
        path = os.path.join(directory, os.path.expanduser(name))
        # An empty file has nothing to lose, and a plain word such as `log` in `git log` is seldom a file's name.
        if is_same_file(output.status, path) and (_looks_like_path(name) or not is_empty):
            return True
        # The command may change its directory first, as in `cd jobs && sh job.sh`.
        is_elsewhere = _looks_like_path(name) and not os.path.exists(path)
        if is_elsewhere and not is_empty and output.real_path.endswith("/" + name.removeprefix("./")):
            return True
    return False


def _looks_like_path(name: str) -> bool:
    return "." in name or "/" in name


def _scripts_among(words: Sequence[str]) -> Iterator[str]:
    """Yield the scripts that a command line names."""
    for name in dict.fromkeys(name for word in words for name in _possible_names(word)):
        if os.path.isfile(name) and (name.endswith(_SCRIPT_SUFFIXES) or _start_of(name).startswith(b"#!")):
            yield name


def _paths_in(script: str) -> list[str]:
    """Return the words of a script that look like paths, and those that follow a redirection of input."""
    text = os.fsdecode(_start_of(script, _LONGEST_SCRIPT))
    return [*filter(_looks_like_path, _SEPARATORS.split(text)), *re.findall(r"<\s*([\w-]+)", text)]


def _start_of(path: str, size: int = 8) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except OSError:
        return b""


def _possible_names(word: str) -> Iterator[str]:
    """Yield the parts of an argument that may name a file, as in FILE, --in=FILE, -fFILE, @FILE or a shell command."""
    import shlex

    words = [word]
    with contextlib.suppress(ValueError):
        words += shlex.split(word)
    for whole in words:
        for part in (whole, whole.partition("=")[2], whole.lstrip("@<"), *_SEPARATORS.split(whole)):
            yield part
            if part.startswith("-") and not part.startswith("--"):
                yield part[2:]
