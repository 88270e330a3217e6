"""`show --at` gives the code around a place, with its source lines and with what markpatch has changed there."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from markpatch.analysis.object_text import instruction_text, with_places
from markpatch.analysis.plt import import_behind
from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.api import PathLike
from markpatch.api.common.source_text import SourceText
from markpatch.api.common.sources import Sources
from markpatch.arch import ISAS
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.classes import NamedTuple, dataclass
from markpatch.dwarf.debug_info import debug_info_of
from markpatch.dwarf.libdw import DebugInfoError
from markpatch.dwarf.line_names import source_line
from markpatch.dwarf.line_places import NoSuchLineError, copies_of_line
from markpatch.dwarf.lines import LineTable
from markpatch.elf.file import DEBUG_FILE, ElfFile
from markpatch.elf.objects import ObjectFile
from markpatch.elf.opening import open_all
from markpatch.elf.patch_records import patch_records
from markpatch.errors import BadFileError, MarkpatchError, RefusedError
from markpatch.markers import find_markers
from markpatch.model import IsaName, Marker
from markpatch.names import traced_name
from markpatch.patching.places import find_place, line_beginnings, stated_isa
from markpatch.progress import working

_USUAL_CONTEXT = 12  # instructions on each side of a place
_LONGEST_INSTRUCTION = 16
_LONGEST_ADDED_RUN = 200  # instructions
_MOST_RELAYS = 4


@dataclass(frozen=True, slots=True)
class PlaceLine:
    """An instruction, or a few bytes that are none."""

    address: int
    code: bytes
    text: str
    notes: tuple[str, ...]  # what is there: a marker's site, a probe, a patch, or a jump to added code
    is_place: bool  # whether the place that was asked for is in it
    file: str | None
    line: int | None
    source: str | None  # the text of that line, if its file can be read


@dataclass(frozen=True, slots=True)
class PlaceView:
    """All that `show --at` prints."""

    path: str
    address: int
    name: str | None  # the place as FUNCTION or FUNCTION+OFFSET
    isa: IsaName
    code: tuple[PlaceLine, ...]
    added: tuple[tuple[PlaceLine, ...], ...]  # the runs of markpatch's own code that `code` leads to
    notices: tuple[str, ...]


class _Row(NamedTuple):
    """Some bytes, with their instruction unless they are data or cannot be decoded."""

    address: int
    end: int
    instruction: Instruction | None


@working("reading code")
def show_place(path: PathLike, place: str | int, context: int | None = None) -> list[PlaceView]:
    """Return `context` instructions on each side of a PLACE, within its function.

    By default that is a dozen, or all of the function if the place is its start. A source line has a view for each of
    its copies, and any other place has one.
    """
    if context is not None and context < 0:
        raise MarkpatchError(f"the number of instructions must be at least 0, not {context}")
    where = os.fspath(path)
    files = list(open_all(where))
    if any(elf.is_debug_file for elf in files):
        raise BadFileError(f"{where}: {DEBUG_FILE}")
    is_linked = len(files) == 1 and not isinstance(files[0], ObjectFile)
    if is_linked and isinstance(place, str) and source_line(place) and not place.startswith("bytes:"):
        viewer = _Viewer(files[0])
        return [viewer.view(address, None, context) for address in sorted(_line_starts(files[0], place))]
    elf, address = find_place(where, files, place)
    if not elf.is_code(address):
        raise RefusedError(with_places(elf, f"{elf.path}: it has no code at {address:#x}"))
    return [_Viewer(elf).view(address, stated_isa(elf, place), context)]


def _line_starts(elf: ElfFile, place: str) -> set[int]:
    """Return where each copy of a source line begins. Raises RefusedError.

    That is where a trace or a patch would go. If those are refused, as in a function that has been patched, it is at
    the copy's first statement.
    """
    try:
        return set(line_beginnings(elf, place))
    except RefusedError as refusal:
        line = source_line(place)
        if line is None or not elf.dwarf_file.has_debug_information:
            raise
        try:
            return {copy.statements[0].address for copy in copies_of_line(LineTable(debug_info_of(elf)), *line)}
        except (DebugInfoError, NoSuchLineError):
            raise refusal from None


class _Viewer:
    """Disassembles and annotates the code of one file."""

    def __init__(self, elf: ElfFile) -> None:
        markers = find_markers(elf)
        self._elf, self._program = elf, Program(elf)
        self._analysis = ProgramAnalysis(self._program, markers)
        self._marker_notes = _marker_notes(markers)
        self._sources, self._source_text = Sources(elf, "source lines"), SourceText(elf.path)
        self._notices: list[str] = []
        self._patch_names: dict[int, str] = {}  # of the patch that has written each byte
        try:
            for record in patch_records(elf):
                self._patch_names |= {address: record.name for write in record.writes for address in write.span}
        except BadFileError as error:
            self._notices += error.lines()

    def view(self, address: int, stated: IsaName | None, context: int | None) -> PlaceView:
        """Return the view of an address. `stated` is the instruction set that the user has given, if any."""
        isa = stated or self._elf.isa_at(address)
        rows = self._rows_around(address, isa, context)
        added = self._added_runs(rows)
        code, *added_code = (tuple(self._line(row, address) for row in run) for run in (rows, *added))
        notices = (*self._notices, *self._sources.notices, *self._source_text.notices)
        public = self._elf.public_address(address)
        return PlaceView(self._elf.path, public, self._name_of(address), isa, code, tuple(added_code), notices)

    def _rows_around(self, address: int, isa: IsaName, context: int | None) -> list[_Row]:
        """Return the rows near an address. Only from the start of a function is it sure where instructions begin."""
        program, count = self._program, _USUAL_CONTEXT if context is None else context
        function = program.function_containing(address, isa) if program.can_sweep(isa) else None
        if function is None or address not in function:
            if not program.is_added(address):
                self._notices.append(
                    f"{self._elf.path}: no symbol says where its instructions start, so the place is taken for a start"
                )
            reach = len(self._elf.read_up_to(address, (count + 1) * _LONGEST_INSTRUCTION))
            return self._rows(isa, address, address + reach)[: count + 1]
        rows = self._rows(function.isa, *function.part_at(address))
        position = next(index for index, row in enumerate(rows) if address < row.end)
        if inside := address - rows[position].address:
            self._notices.append(f"{self._elf.path}: no instruction starts at the place, which is at +{inside} in one")
        if context is None and address == function.entry:
            return rows
        return rows[max(position - count, 0) : position + count + 1]

    def _rows(self, isa: IsaName, start: int, end: int) -> list[_Row]:
        """Decode a range, and go on after whatever is no instruction."""
        program, rows = self._program, list[_Row]()
        if program.can_sweep(isa):
            program.listing(isa, start, end)  # This finds the filler that a patch has left between instructions.
        is_mapped = bool(self._elf.symbols.mappings)
        while start < end:
            own_isa = self._elf.isa_at(start) if is_mapped and not program.is_added(start) else isa
            if instruction := program.instruction(own_isa, start):
                rows.append(_Row(start, instruction.end, instruction))
            else:
                rows.append(_Row(start, min(start + self._data_size(own_isa, start), end), None))
            start = rows[-1].end
        return rows

    def _data_size(self, isa: IsaName, address: int) -> int:
        """Return how many of the bytes at an address, which are no instruction, go on one line."""
        step = size = ISAS[isa].alignment
        while (address + size) % 4 and self._program.is_data(address + size):
            size += step
        return size

    def _added_runs(self, rows: Sequence[_Row]) -> list[list[_Row]]:
        """Return the added code that some rows branch to, and the added code that this jumps to."""
        runs = [list(rows)]
        shown = {row.address for row in rows}
        for run in runs:  # The list grows as it is walked.
            for instruction in filter(None, (row.instruction for row in run)):
                route = self._route_to_added_code(instruction)
                calls_dispatcher = run is not runs[0] and instruction.transfer is Transfer.CALL
                if route and route[-1] not in shown and not calls_dispatcher:
                    runs.append(list(self._straight_run(instruction.isa, route[-1], shown)))
        return [run for run in runs[1:] if run]

    def _straight_run(self, isa: IsaName, address: int, shown: set[int]) -> Iterator[_Row]:
        """Yield added code as far as it runs on, and add it to `shown`."""
        for _ in range(_LONGEST_ADDED_RUN):
            is_new = address not in shown and self._program.is_added(address)
            if not is_new or (instruction := self._program.instruction(isa, address)) is None:
                return
            shown.add(address)
            yield _Row(address, instruction.end, instruction)
            if not instruction.falls_through:
                return
            address = instruction.end

    def _route_to_added_code(self, instruction: Instruction) -> list[int]:
        """Return the relays by which a branch comes to added code, and then that code. It is empty if it does not."""
        route: list[int] = []
        while isinstance(instruction.target, int) and len(route) <= _MOST_RELAYS and self._program.has_added_code:
            route.append(target := self._elf.code_address(instruction.target))
            if self._program.is_added(target):
                return route
            relay = self._program.instruction(instruction.isa, target) if self._elf.is_code(target) else None
            if relay is None or not _always_jumps(relay) or not _always_jumps(instruction):
                break
            if self._program.is_added(instruction.address):  # It goes back, to what is the next patch.
                break
            instruction = relay
        return []

    def _line(self, row: _Row, place: int) -> PlaceLine:
        elf, (address, end, instruction) = self._elf, row
        code = (
            elf.read_stored(address, end - address) if isinstance(elf, ObjectFile) else elf.read(address, end - address)
        )
        notes = [*self._marker_notes.get(address, ()), *self._patch_notes(row)]
        source = None if self._program.is_added(address) else self._sources.line_at(address)
        return PlaceLine(
            elf.public_address(address),
            code,
            self._text(instruction) if instruction else "(data)" if self._program.is_data(address) else "(bad)",
            tuple(notes),
            address <= place < end,
            source.file if source else None,
            source.line if source else None,
            self._source_text.line(self._sources.full_path(address, source.file), source.line) if source else None,
        )

    def _text(self, instruction: Instruction) -> str:
        """Return an instruction's text, with the name of the place to which it branches."""
        elf = self._elf
        if isinstance(elf, ObjectFile):
            return instruction_text(elf, instruction.isa, instruction.address, len(instruction.code))
        if not isinstance(instruction.target, int) or not elf.is_code(target := elf.code_address(instruction.target)):
            return instruction.text
        name = self._name_of(target) or self._import_at(target)
        return f"{instruction.text} <{name}>" if name else instruction.text

    def _name_of(self, address: int) -> str | None:
        symbol = self._elf.symbols.function_at(address)
        if symbol is None or not symbol.name:
            return None
        name = symbol.name if "." in symbol.name and not symbol.name.startswith("_Z") else traced_name(symbol.name)
        return name if address == symbol.start else f"{name}+{address - symbol.start:#x}"

    def _import_at(self, address: int) -> str | None:
        """Return `NAME@plt` for the address of a PLT entry."""
        if not self._elf.is_in_plt(address):
            return None
        name = import_behind(self._analysis, self._elf.architecture.instruction_sets[0].name, address)
        return name and f"{name}@plt"

    def _patch_notes(self, row: _Row) -> Iterator[str]:
        """Yield a note if a named patch has written a row, or one of the program's instructions leads to added code.

        A short jump to a relay looks just like the program's own jump to an instruction that has been patched.
        """
        if self._program.is_added(row.address):
            return
        if name := next(filter(None, map(self._patch_names.get, range(row.address, row.end))), None):
            yield f"patch '{name}'"
        if row.instruction and (route := self._route_to_added_code(row.instruction)):
            how = f"leads through the patch at {route[0]:#x}" if len(route) > 1 else "patched: leads"
            yield with_places(self._elf, f"{how} to added code at {route[-1]:#x}")


def _always_jumps(instruction: Instruction) -> bool:
    return instruction.transfer is Transfer.JUMP and instruction.condition is None


def _marker_notes(markers: Sequence[Marker]) -> dict[int, list[str]]:
    """Return the notes for the sites and the call paths of a file's markers and USDT probes, by address."""
    notes: dict[int, list[str]] = defaultdict(list)
    for marker in markers:
        kind = "USDT probe" if marker.layout == "usdt" else "flag" if marker.is_flag else "marker"
        subject = f"{kind} {marker.name}"
        path = f"path when {subject} is on" if marker.is_flag else f"call path of {marker.name}"
        for site in marker.sites:
            for address in {site.address, site.address if site.image_address is None else site.image_address}:
                notes[address].append(f"{subject} ({site.state or 'damaged'})")
            if site.call_path is not None:
                notes[site.call_path].append(path)
    return notes
