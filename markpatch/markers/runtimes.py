"""Whether an image has a copy of the runtime in it."""

from markpatch.elf.image import Image
from markpatch.markers import records

_FIRST_NOTE_SIZE = 8


def _note_sizes(image: Image) -> list[int]:
    wanted = records.NOTE_OWNER, records.NOTE_RUNTIME
    return [len(note.contents) for note in image.loaded_notes() if (note.owner, note.type) == wanted]


def has_runtime(image: Image) -> bool:
    """Of any release."""
    return bool(_note_sizes(image))


def has_first_runtime(image: Image) -> bool:
    """That of the first release, which cannot share a marker's hook with the resident."""
    return _FIRST_NOTE_SIZE in _note_sizes(image)
