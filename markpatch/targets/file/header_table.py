"""Makes space in the program header table for the added segment's entry (docs/segments.md).

The table grows where it is. It cannot move: qemu 7.2 and Linux before 5.18 take its address from its file offset, which
strip changes, and a core dump holds only a file's first page. For that last reason the notes stay behind the table if
they can, and what else is in the way goes to the added segment.
"""

from collections.abc import Sequence

from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PT_GNU_PROPERTY, PT_INTERP, PT_NOTE, PT_NULL, Segment
from markpatch.elf.image import NT_GNU_PROPERTY, Note
from markpatch.errors import RefusedError
from markpatch.targets.file.movable_sections import (
    MovableRun,
    MovableSection,
    SectionRole,
    find_movable_sections,
    has_build_id,
    moved_bytes,
    notes_in,
)

_ALIGNMENT = 8  # A section that moves keeps its address modulo this.


class Move(NamedTuple):
    """The new address of a movable section."""

    movable: MovableSection
    address: int


class HeaderSpace(NamedTuple):
    """A way to fit one more program header into a file, and what has to move for it."""

    segments: list[Segment]  # the other entries. Those in the added segment have no offset yet
    moves: Sequence[Move] = ()
    shifted: bytes = b""  # the new bytes from the end of the grown table on
    evicted: bytes = b""  # the bytes that move to the added segment
    unlisted: Sequence[Note] = ()  # the notes that no PT_NOTE covers any more
    notices: Sequence[str] = ()

    def moved(self, address: int) -> int:
        """Return the new address of a section, which is the old one unless it has moved."""
        return next((move.address for move in self.moves if move.movable.address == address), address)


def make_header_space(elf: ElfFile, spill_address: int) -> HeaderSpace:
    """Find the least harmful way to add a program header, or raise RefusedError.

    Sections that must leave the first page go to `spill_address`, in the added segment.
    """
    segments = list(elf.segments)
    if unused := [segment for segment in segments if segment.type == PT_NULL]:
        segments.remove(unused[0])
        return HeaderSpace(segments)
    notes = [segment for segment in segments if segment.type == PT_NOTE]
    plain_notes = [segment for segment in notes if not has_build_id(_notes_of(elf, segment))]
    space = (
        _by_growing(elf, SectionRole.LOADER_DATA, spill_address)
        or _by_growing(elf, SectionRole.NOTE, spill_address)
        or _by_dropping_note(elf, plain_notes)
        or _by_growing(elf, SectionRole.BUILD_ID, spill_address)
        or _by_dropping_note(elf, notes)
    )
    if space is None:
        raise RefusedError(
            f"{elf.path}: has no room for a program header for added code; link it with -Wl,--build-id to give it some"
        )
    return space._replace(notices=_notices(elf, space, spill_address))


def _notes_of(elf: ElfFile, segment: Segment) -> list[Note]:
    return [note for note in notes_in(elf, segment.address, segment.file_size) if note.owner]


def _by_dropping_note(elf: ElfFile, candidates: list[Segment]) -> HeaderSpace | None:
    """Make space by giving up the last of some PT_NOTE entries, if there are any."""
    if not candidates:
        return None
    segments = list(elf.segments)
    segments.remove(candidates[-1])
    return HeaderSpace(segments, unlisted=_notes_of(elf, candidates[-1]))


def _by_growing(elf: ElfFile, last_to_leave: SectionRole, spill_address: int) -> HeaderSpace | None:
    """Make space by growing the table over as few sections as possible, or return None if that cannot be done.

    Sections with a role up to `last_to_leave` go to the added segment. The others shift up together.
    """
    header = elf.header
    load = next((load for load in elf.loads if load.offset <= header.phoff < load.offset + load.file_size), None)
    if load is None or header.phnum >= headers.MOST_SEGMENTS:
        return None
    old_end = load.address + header.phoff - load.offset + header.phnum * header.phentsize
    new_end = old_end + header.phentsize
    run = find_movable_sections(elf, old_end, load.address + load.file_size)
    notes = [segment for segment in elf.segments if segment.type == PT_NOTE]
    for count in range(len(run.movables) + 1):
        displaced, limit = run.movables[:count], _limit(run, count)
        if displaced and any(segment.address < limit < segment.end for segment in notes):
            continue  # the notes of one entry must stay together
        staying = [movable for movable in displaced if movable.role > last_to_leave]
        distance = -(-(new_end - staying[0].address) // _ALIGNMENT) * _ALIGNMENT if staying else 0
        if (staying[-1].end + distance if staying else new_end) <= limit:
            moves = [Move(movable, movable.address + distance) for movable in staying]
            leaving = _placed([movable for movable in displaced if movable not in staying], spill_address)
            shifted = _laid_out(elf, moves, new_end).ljust(displaced[-1].end - new_end if displaced else 0, b"\0")
            segments, unlisted = _segments_after(elf, moves, leaving)
            return HeaderSpace(segments, moves + leaving, shifted, _laid_out(elf, leaving, spill_address), unlisted)
    return None


def _limit(run: MovableRun, count: int) -> int:
    """Return the first address that stays in use if `count` sections are displaced."""
    return run.movables[count].address if count < len(run.movables) else run.limit


def _placed(movables: list[MovableSection], address: int) -> list[Move]:
    """Place sections one after another from an address on."""
    moves = []
    for movable in movables:
        address += (movable.address - address) % _ALIGNMENT
        moves.append(Move(movable, address))
        address += movable.size
    return moves


def _laid_out(elf: ElfFile, moves: list[Move], start: int) -> bytes:
    """Return the bytes of moved sections, as they lie from `start` on."""
    data = b""
    for move in moves:
        data = data.ljust(move.address - start, b"\0") + moved_bytes(elf, move.movable, move.address)
    return data


def _segments_after(elf: ElfFile, staying: list[Move], leaving: list[Move]) -> tuple[list[Segment], list[Note]]:
    """Return the program headers after some moves, and the notes that they no longer cover.

    If only some of an entry's notes leave the first page, the entry keeps those that stay.
    """
    segments, unlisted = [], []
    for segment in elf.segments:
        stays = [move for move in staying if segment.address <= move.movable.address < segment.end]
        leaves = [move for move in leaving if segment.address <= move.movable.address < segment.end]
        if segment.type == headers.PT_PHDR:
            size = segment.size + elf.header.phentsize
            segment = segment._replace(file_size=size, size=size)
        elif segment.type in (PT_INTERP, PT_NOTE, PT_GNU_PROPERTY) and (own := stays or leaves):
            start, size = own[0].address, own[-1].address + own[-1].movable.size - own[0].address
            offset = segment.offset + start - segment.address if stays else 0
            segment = segment._replace(offset=offset, address=start, physical=start, file_size=size, size=size)
            if stays and leaves:
                segment = segment._replace(align=4)
                for move in leaves:
                    unlisted += notes_in(elf, move.movable.address, move.movable.size)
        segments.append(segment)
    return segments, [note for note in unlisted if note.owner]


def _notices(elf: ElfFile, space: HeaderSpace, spill_address: int) -> list[str]:
    """Return notices about what the file loses by the moves."""
    notices, pads = [], elf.architecture.landing_pads
    has_left = any(move.movable.role is SectionRole.BUILD_ID and move.address >= spill_address for move in space.moves)
    if has_left or has_build_id(space.unlisted):
        notices.append(
            f"{elf.path}: its first page has no room left for its build ID, so a core dump will not show that"
        )
    if pads and elf.needs_landing_pads and any(note.type == NT_GNU_PROPERTY for note in space.unlisted):
        notices.append(f"{elf.path}: a loader that reads the {pads.name} marking from PT_NOTE alone may not turn it on")
    return notices
