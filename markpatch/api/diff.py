"""`diff` compares the markers of two releases."""

import os
from collections.abc import Iterable

from markpatch.api import PathLike
from markpatch.api.common.documents import SCHEMA, manifest
from markpatch.api.common.saved import parse_saved, read_saved
from markpatch.api.list import list_markers
from markpatch.classes import replace
from markpatch.compare import compare
from markpatch.compare.release import Release, read_release
from markpatch.elf.compression import compression_of
from markpatch.elf.file import DEBUG_FILE
from markpatch.elf.opening import open_all
from markpatch.errors import BadFileError
from markpatch.globs import matching
from markpatch.model import Change
from markpatch.progress import working

_BINARIES = (b"\x7fELF", b"!<ar", b"!<th", b"BC\xc0\xde")


@working("comparing")
def diff(old: PathLike, new: PathLike, *, allow: Iterable[str] = ()) -> list[Change]:
    """Return how the markers changed, by name. Each side is a binary, or a manifest saved from `list --json`.

    The changes of markers that match a pattern of `allow` are marked as `allowed`.
    """
    changes = list(compare(_release(os.fspath(old)), _release(os.fspath(new))))
    names, patterns = {change.marker for change in changes}, [allow] if isinstance(allow, str) else allow
    allowed = {name for pattern in patterns for name in matching(names, pattern)}
    return [replace(change, allowed=change.marker in allowed) for change in changes]


def _is_binary(start: bytes) -> bool:
    return start.startswith(_BINARIES) or compression_of(start) is not None


def _release(path: str) -> Release:
    """Read one side of the comparison, from a manifest or from a binary."""
    data = read_saved(path, _is_binary)
    if data is not None:
        document = parse_saved(path, data, "neither an ELF file nor a JSON manifest from `list --json`")
        return read_release(path, document, SCHEMA)
    if any(elf.is_debug_file for elf in open_all(path)):
        raise BadFileError(f"{path}: {DEBUG_FILE}")
    return read_release(path, manifest(list_markers(path)), SCHEMA)
