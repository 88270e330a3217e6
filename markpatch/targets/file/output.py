"""Writes a changed copy of a file atomically."""

import contextlib
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator

from markpatch.classes import dataclass
from markpatch.elf.file import Contents, map_file
from markpatch.errors import WriteError
from markpatch.kernel import change_owner, start_writeback
from markpatch.model import Edit
from markpatch.progress import tracked

_CHUNK = 1 << 22
_BLOCK = 1 << 14  # the edits within so many bytes are made with one write
_WORTH_A_THREAD = 1 << 21  # the size of a file from which it is copied ahead
_SYNCHRONOUS = getattr(os, "RWF_SYNC", 0)  # Without it, the last fsync has more to do.
_SET_ID = stat.S_ISUID | stat.S_ISGID


@dataclass(frozen=True)
class Original:
    """A file's bytes and status at the time when it was read."""

    path: str
    data: Contents
    status: os.stat_result


class EarlyCopy:
    """A temporary file that a thread fills with a file's bytes, and syncs, while the edits are still worked out."""

    def __init__(self, data: Contents, descriptor: int, path: str) -> None:
        self.data, self.descriptor, self.path = data, descriptor, path
        self._is_whole = False
        self._thread = threading.Thread(target=self._fill)
        self._thread.start()

    def wait(self) -> bool:
        """Wait for the thread, and return whether it has succeeded."""
        self._thread.join()
        return self._is_whole

    def _fill(self) -> None:
        with contextlib.suppress(OSError):  # `write_copy` then tries again, and reports it.
            # One call both writes and syncs, since this thread may not get the GIL again until it is waited for.
            count = os.pwritev(self.descriptor, [self.data], 0, _SYNCHRONOUS)
            _write_all(self.descriptor, memoryview(self.data)[count:], count)
            self._is_whole = True


@contextlib.contextmanager
def copying_ahead(data: Contents, destination: str | None) -> Iterator[EarlyCopy | None]:
    """Start to copy a large file for `write_copy`. The copy is removed at the end unless that has used it."""
    with contextlib.ExitStack() as cleanup:
        early = None
        if destination is not None and len(data) >= _WORTH_A_THREAD:
            with contextlib.suppress(OSError, RuntimeError, WriteError):  # `write_copy` reports what is wrong.
                final = os.path.realpath(destination)
                _existing(destination, final)
                early = EarlyCopy(data, *cleanup.enter_context(_temporary(final)))
                cleanup.callback(early.wait)
        yield early


def write_copy(
    source: Original,
    edits: Iterable[Edit],
    destination: str,
    check: Callable[[str], None] | None = None,
    trailer: Callable[[Contents], bytes] | None = None,
    early: EarlyCopy | None = None,
) -> list[str]:
    """Write `source` with `edits` to a temporary file, let `check` test it, and rename it to `destination`.

    Renaming leaves a running program its old file. An edit with no old bytes appends. `trailer` is given the edited
    file, and returns bytes to end it with. Returns notices for the user.
    """
    final = os.path.realpath(destination)
    try:
        existing = _existing(destination, final)
        in_place = existing is not None and os.path.samestat(existing, source.status)
        with _copy_of(source.data, final, early) as (descriptor, temporary):
            _write_edits(source.path, descriptor, edits)
            start_writeback(descriptor)  # The disk then works while the copy is read back.
            if trailer:
                result = map_file(temporary)[0]  # A mapping from our own descriptor would keep it from being run.
                _write_all(descriptor, trailer(result), len(result))
            if check:
                check(temporary)
            notices = _copy_permissions(source, descriptor, in_place)
            os.fsync(descriptor)
            if _identity(os.stat(source.path)) != _identity(source.status):
                raise WriteError(f"{source.path}: changed while it was being patched; try again")
            os.replace(temporary, final)
    except OSError as error:
        raise WriteError(f"{destination}: cannot be written: {error.strerror}") from error
    if in_place and source.status.st_nlink > 1:
        notices.append(f"{destination}: its other hard links keep the old contents")
    return notices


@contextlib.contextmanager
def _copy_of(data: Contents, final: str, early: EarlyCopy | None) -> Iterator[tuple[int, str]]:
    """Give the descriptor and the path of a temporary file with some bytes."""
    if early and early.data is data and early.wait():
        yield early.descriptor, early.path
        return
    with _temporary(final) as (descriptor, temporary):
        for start in tracked(range(0, len(data), _CHUNK), "writing"):
            _write_all(descriptor, memoryview(data)[start : start + _CHUNK], start)
        yield descriptor, temporary


def _write_edits(path: str, descriptor: int, edits: Iterable[Edit]) -> None:
    """Make some edits in order. Raises WriteError if one does not find its old bytes, and OSError."""
    blocks: dict[int, bytearray] = {}  # by offset; these have edits that are still to be written

    def flush() -> None:
        for start, block in blocks.items():
            _write_all(descriptor, memoryview(block), start)
        blocks.clear()

    for edit in edits:
        at, old, new = edit.offset % _BLOCK, edit.old, edit.new
        start = edit.offset - at
        if old and len(old) == len(new) and at + len(new) <= _BLOCK:
            if (block := blocks.get(start)) is None:
                block = blocks[start] = bytearray(os.pread(descriptor, _BLOCK, start))
            is_expected = block.startswith(old, at)
            block[at : at + len(new)] = new
        else:
            flush()
            is_expected = os.pread(descriptor, len(old), edit.offset) == old
            _write_all(descriptor, new, edit.offset)
        if not is_expected:
            raise WriteError(f"{path}: the bytes at offset {edit.offset:#x} are not those expected")
    flush()


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _existing(destination: str, final: str) -> os.stat_result | None:
    """Return the status of the file that is about to be replaced, or None if there is none."""
    try:
        status = os.stat(final)
    except FileNotFoundError:
        if destination.endswith(os.sep):
            raise
        return None
    if not stat.S_ISREG(status.st_mode):
        raise WriteError(f"{destination}: exists and is not a regular file; name a file to write")
    return status


@contextlib.contextmanager
def _temporary(final: str) -> Iterator[tuple[int, str]]:
    """Create a temporary file next to `final`, and remove it at the end unless it has been renamed."""
    # This is all that tempfile.mkstemp does, and importing that would take a fortieth of the time of a small patch.
    path = os.path.join(os.path.dirname(final), f".markpatch-{os.urandom(8).hex()}")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        yield descriptor, path
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
        os.close(descriptor)


def _write_all(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        count = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[count:], offset + count


def _copy_permissions(source: Original, descriptor: int, in_place: bool) -> list[str]:
    """Give the copy the original's mode, and in place its owner and attributes too. Returns notices."""
    notices = []
    owner = source.status.st_uid, source.status.st_gid
    if in_place:
        with contextlib.suppress(PermissionError):
            change_owner(descriptor, *owner)
    status = os.fstat(descriptor)
    mode = stat.S_IMODE(source.status.st_mode)
    if mode & _SET_ID and (status.st_uid, status.st_gid) != owner:
        mode &= ~_SET_ID  # it would grant our identity, not the owner's
        notices.append(f"{source.path}: the copy has another owner, so it is not set-user-ID or set-group-ID")
    os.fchmod(descriptor, mode)
    return notices + (_copy_attributes(source.path, descriptor) if in_place else [])


def _copy_attributes(path: str, descriptor: int) -> list[str]:
    """Copy the extended attributes: capabilities, ACLs and security labels. Returns notices of any that fail."""
    try:
        names = os.listxattr(path) if hasattr(os, "listxattr") else []
    except OSError:
        return []
    notices = []
    for name in names:
        try:
            os.setxattr(descriptor, name, os.getxattr(path, name))
        except OSError as error:
            notices.append(f"{path}: its attribute {name} could not be kept: {error.strerror}")
    return notices
