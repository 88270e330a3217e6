"""diff"""

import json
import os

from markpatch.api import PathLike
from markpatch.api.documents import SCHEMA, manifest
from markpatch.api.listing import list_markers
from markpatch.compare import compare
from markpatch.compare.release import Release, read_release
from markpatch.elf.file import DEBUG_FILE
from markpatch.elf.opening import open_all
from markpatch.elf.packing import compression_of
from markpatch.errors import BadFileError
from markpatch.model import Change

_BINARIES = (b"\x7fELF", b"!<ar", b"!<th", b"BC\xc0\xde")
_LARGEST_MANIFEST = 1 << 28


def diff(old: PathLike, new: PathLike) -> list[Change]:
    """How the markers changed, by name. Each side is a binary, or a manifest saved from `list --json`."""
    return list(compare(_release(os.fspath(old)), _release(os.fspath(new))))


def _release(path: str) -> Release:
    data = _read_unless_binary(path)
    if data is None and any(elf.is_debug_file for elf in open_all(path)):
        raise BadFileError(f"{path}: {DEBUG_FILE}")
    return read_release(path, manifest(list_markers(path)) if data is None else _parse(path, data), SCHEMA)


def _read_unless_binary(path: str) -> bytes | None:
    """A manifest may come through a pipe, as from `git show`."""
    try:
        # A FIFO that nobody writes to must not block us.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            start = file.read(8)
            is_binary = start.startswith(_BINARIES) or compression_of(start)
            data = None if is_binary else start + file.read(_LARGEST_MANIFEST)
    except OSError as error:
        raise BadFileError(f"{path}: cannot be read: {error.strerror}") from error
    if data is not None and len(data) > _LARGEST_MANIFEST:
        raise BadFileError(
            f"{path}: not an ELF file, and over the limit of {_LARGEST_MANIFEST >> 20} MB for a manifest"
        )
    return data


def _parse(path: str, data: bytes) -> object:
    try:
        return json.loads(data)  # which detects UTF-8, UTF-16 and UTF-32, with or without a BOM
    except json.JSONDecodeError as error:
        why = f"{error.msg}: line {error.lineno}, column {error.colno}" if data.strip() else "it is empty"
    except UnicodeDecodeError:
        why = "it is not UTF-8 or UTF-16 text"
    except (ValueError, RecursionError):
        why = "a number is too long, or the nesting too deep"
    raise BadFileError(f"{path}: neither an ELF file nor a JSON manifest from `list --json` ({why})")
