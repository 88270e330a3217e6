"""Finds where each patch at a PLACE goes, also if the compiler has left several copies of that place, or none."""

from collections.abc import Callable

from markpatch.classes import NamedTuple
from markpatch.dwarf.line_names import source_line
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.model import Bytes, Call, Insert, Replace
from markpatch.patching.places import SeveralPlacesError, Spot, UndefinedNameError, left_of

PatchAtPlace = Replace | Insert | Call | Bytes


class LocatedPatch(NamedTuple):
    """A patch with its addresses. Only a call at a source line has more than one."""

    patch: PatchAtPlace
    elf: ElfFile
    addresses: list[int]
    notice: str | None = None  # of the copies that it misses


def locate_patch(patch: PatchAtPlace, find: Callable[[str | int, bool], Spot], ignores_copies: bool) -> LocatedPatch:
    """Return where a patch goes. `find` is the target's way to find one address. Raises RefusedError."""
    try:
        elf, address = find(patch.place, isinstance(patch, Bytes))
    except UndefinedNameError as error:
        if copies := left_of(error.files[0], error.name):
            raise RefusedError(f"{error.files[0].path}: '{error.name}' has no code of its own{copies}") from None
        raise
    except SeveralPlacesError as error:
        line, elf = str(patch.place).strip(), error.spots[0].elf
        if not source_line(line) or any(spot.elf is not elf for spot in error.spots):
            raise
        addresses = [spot.address for spot in error.spots]
        if isinstance(patch, Call):
            return LocatedPatch(patch, elf, addresses)
        from markpatch.patching.copies.several_places import choose_copy_of_line

        address, notice = choose_copy_of_line(elf, line, addresses, ignores_copies)
        return LocatedPatch(patch, elf, [address], notice)
    return LocatedPatch(patch, elf, [address])
