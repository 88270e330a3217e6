"""Finds a copy of the runtime (libmarkpatch) in an executable or library, by the note that it carries."""

import ctypes
from collections.abc import Iterable

from markpatch.elf.image import Image
from markpatch.errors import RefusedError
from markpatch.layouts.abi import MarkpatchRuntimeStruct
from markpatch.markers import records

_NOTE_SIZE = ctypes.sizeof(MarkpatchRuntimeStruct)  # the first release wrote a shorter note


def _note_sizes(image: Image) -> list[int]:
    wanted = records.NOTE_OWNER, records.NOTE_RUNTIME
    return [len(note.contents) for note in image.loaded_notes() if (note.owner, note.type) == wanted]


def has_runtime(image: Image) -> bool:
    """Return whether the image contains the runtime of any release."""
    return bool(_note_sizes(image))


def why_runtime_is_outdated(image: Image) -> str | None:
    """Return the refusal to trace markers beside this image, if it contains the runtime of the first release.

    That runtime cannot share a marker with a trace, so the program's own `mark_attach` would fail.
    """
    if all(size >= _NOTE_SIZE for size in _note_sizes(image)):
        return None
    return (
        f"{image.path}: it has the runtime of markpatch's first release, beside which markers cannot be traced; "
        "build a new one with `markpatch runtime`, and link or start the program with that"
    )


def refuse_outdated_runtime(images: Iterable[Image]) -> None:
    """Raise RefusedError if any of the images contains the runtime of the first release."""
    for image in images:
        if why := why_runtime_is_outdated(image):
            raise RefusedError(why)
