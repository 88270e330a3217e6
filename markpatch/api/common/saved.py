"""Reads the JSON documents that users save: manifests and baselines."""

import json
import os
from collections.abc import Callable

from markpatch.errors import BadFileError

_LARGEST = 1 << 28
_START = 8  # This many bytes tell a binary file from a document.


def read_saved(path: str, is_binary: Callable[[bytes], bool] = lambda _: False) -> bytes | None:
    """Return a document's bytes, or None if it starts like a binary. It may come through a pipe, as from `git show`."""
    try:
        # A FIFO that nobody writes to must not block us.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            start = file.read(_START)
            data = None if is_binary(start) else start + file.read(_LARGEST)
    except OSError as error:
        raise BadFileError(f"{path}: cannot be read: {error.strerror}") from error
    if data is not None and len(data) > _LARGEST:
        raise BadFileError(f"{path}: not an ELF file, and over the limit of {_LARGEST >> 20} MB for a JSON document")
    return data


def parse_saved(path: str, data: bytes, is_not: str) -> object:
    """Parse a JSON document. `is_not` is the error's text for any other file, such as "not a baseline"."""
    try:
        return json.loads(data)  # This detects UTF-8, UTF-16 and UTF-32, with or without a BOM.
    except json.JSONDecodeError as error:
        why = f"{error.msg}: line {error.lineno}, column {error.colno}" if data.strip() else "it is empty"
    except UnicodeDecodeError:
        why = "it is not UTF-8 or UTF-16 text"
    except (ValueError, RecursionError):
        why = "a number is too long, or the nesting too deep"
    raise BadFileError(f"{path}: {is_not} ({why})")
