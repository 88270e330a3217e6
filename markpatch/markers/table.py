"""Reads the markers and the flags that markpatch.h describes in its table."""

import bisect
from collections import defaultdict
from collections.abc import Iterator

from markpatch.arch import ISAS
from markpatch.c_literals import literal_value
from markpatch.classes import NamedTuple, replace
from markpatch.elf.headers import PF_W, TextBudget
from markpatch.elf.image import Image
from markpatch.errors import BadFileError
from markpatch.markers import records
from markpatch.markers.slots import slot_state
from markpatch.markers.table_bounds import table_bounds
from markpatch.model import Branch, IsaName, Layout, Marker, Semaphore, Site, Slots, State

MOST_RECORDS = 2_000_000


class Record(NamedTuple):
    """A struct markpatch_record, with its real kind, and its relative offsets turned into addresses."""

    address: int
    kind: int
    flags: int
    width: int
    line: int
    marker: int
    code: int
    target: int
    detail: int


class MarkerTable(NamedTuple):
    """The contents of an image's marker tables."""

    markers: list[Marker]
    discarded: list[tuple[str, Record]]  # (marker name, record) for the sites whose code the linker dropped
    unreadable: list[Record]  # the records that are too damaged to name their marker
    places: set[int]  # the addresses of all that the records name: sites, slots and probe pointers


def read_table(image: Image) -> MarkerTable:
    """Read every marker table of an image."""
    return _TableReader(image).read()


def read_flags(image: Image) -> list[Marker]:
    """Return an image's flags. This is quick if it has none."""
    if not any(record.flags & records.OF_FLAG for record in _records(image)):
        return []
    return [marker for marker in read_table(image).markers if marker.is_flag]


def _records(image: Image) -> Iterator[Record]:
    """Yield the records of every table, after checking the table's bounds."""
    count = 0
    for start, end in table_bounds(image):
        if start == end:
            continue
        if end < start or (end - start) % records.RECORD.size or not image.holds(start, end - start):
            raise image.corrupt(f"the bounds of its marker table, {start:#x} to {end:#x}, are invalid")
        count += (end - start) // records.RECORD.size
        if count > MOST_RECORDS:
            raise BadFileError(f"{image.path}: its marker table is over the limit of {MOST_RECORDS} records")
        rows = records.RECORD.iter_unpack(image.read(start, end - start))
        for at, row in zip(range(start, end, records.RECORD.size), rows, strict=True):
            kind, flags, width, _, line, marker, code, target, detail = row
            if kind == records.USE and flags & records.OF_FLAG:
                kind += flags // records.KIND_UNIT
            yield Record(
                at, kind, flags, width, line, at + 8 + marker, at + 12 + code, at + 16 + target, at + 20 + detail
            )


def _layout(record: Record) -> Layout:
    if record.flags & records.OF_FLAG:
        return "flag"
    return "slot" if record.kind == records.SLOT else "usdt" if record.flags & records.WAS_USDT else "nop"


class _TableReader:
    """Groups the records of an image into markers and sites."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self._uses: dict[tuple[int, int], list[Record]] = defaultdict(list)
        self._wrongly_folded: set[int] = set()  # the addresses of flags' sites that have several targets
        self._budget = TextBudget(image.path, "the strings of its marker table", sum(s.file_size for s in image.loads))
        self._names: dict[int, str | None] = {}
        self._texts: dict[int, str | None] = {}

    def read(self) -> MarkerTable:
        """Read all the records, and return the markers that they describe."""
        table = MarkerTable([], [], [], set())
        found: dict[tuple[str, Layout], dict[int, Record]] = defaultdict(dict)
        semaphores: dict[int, list[Semaphore]] = defaultdict(list)
        pointer_size = self._image.pointer_size
        for record in _records(self._image):
            if record.kind == records.USE:
                self._uses[record.marker, record.line].append(record)
                continue
            if record.kind == records.SEMAPHORE:
                if self._image.holds(record.code, 2, PF_W) and self._image.holds(record.target, 1, PF_W):
                    semaphores[record.marker].append(Semaphore(record.code, record.target))
                else:
                    table.unreadable.append(record)
                continue
            table.places.update((record.code, record.marker))
            if record.kind == records.SLOT:
                table.places.update(range(record.detail, record.detail + 3 * pointer_size, pointer_size))
            if (name := self._name(record.marker)) is None:
                table.unreadable.append(record)
            elif not self._image.is_code(record.code):
                table.discarded.append((name, record))
            else:  # identical code folding can leave several records for one site
                first = found[name, _layout(record)].setdefault(record.code, record)
                if record.flags & records.OF_FLAG and first.target != record.target:
                    self._wrongly_folded.add(record.code)
        for uses in self._uses.values():
            uses.sort(key=lambda use: use.code)
        for (name, layout), by_address in found.items():
            controls = tuple(sorted({record.marker for record in by_address.values()}))
            in_order = [by_address[address] for address in sorted(by_address)]
            if layout == "flag":
                table.markers.append(self._flag(name, controls, in_order))
                continue
            sites = tuple(map(self._site, in_order))
            raised = tuple(semaphore for control in controls for semaphore in semaphores.get(control, ()))
            table.markers.append(Marker(name, layout, sites, controls, controls, raised))
        return table

    def _flag(self, name: str, structs: tuple[int, ...], site_records: list[Record]) -> Marker:
        """Return a flag, whose sites are read as a marker's are. Raises BadFileError if its format is not known."""
        image = self._image
        field = records.flag_field("format", image.pointer_size)
        for address in structs:
            version = int.from_bytes(image.read(address, field.stop)[field], "little")
            if version != records.FLAG_FORMAT:
                raise BadFileError(
                    f"{image.path}: its flag '{name}' has format {version}, and this markpatch reads "
                    f"format {records.FLAG_FORMAT}; upgrade markpatch"
                )
        sites = (
            replace(site, format=None, state="on" if site.state == "call" else site.state)
            for site in map(self._site, site_records)
        )
        return Marker(name, "flag", tuple(sites), flag_structs=structs)

    def _name(self, marker: int) -> str | None:
        if marker not in self._names:
            self._names[marker] = self._read_name(marker)
        return self._names[marker]

    def _text(self, address: int) -> str | None:
        if address not in self._texts:
            self._texts[address] = self._read_text(address)
        return self._texts[address]

    def _read_name(self, marker: int) -> str | None:
        """Return the name in the struct markpatch_marker at an address, or None if it cannot be read."""
        field = marker + records.marker_field("name", self._image.pointer_size)
        if not self._image.holds(marker, field + 8 - marker, PF_W):
            return None
        try:
            name = self._image.string(field + int.from_bytes(self._image.read(field, 4), "little", signed=True))
        except BadFileError:
            return None
        self._budget.spend(len(name))
        return name.decode(errors="replace") or None

    def _read_text(self, address: int) -> str | None:
        """Return the value of the string literal that is spelled at an address, or None if it cannot be read."""
        try:
            spelling = self._image.string(address)
        except BadFileError:
            return None
        self._budget.spend(len(spelling))
        return literal_value(spelling)

    def _use_of(self, site: Record) -> Record | None:
        """Return the USE record that gives a site's format and file.

        Several uses of one name on lines of the same number are told apart by the call path that they are on.
        """
        uses = self._uses.get((site.marker, site.line))
        if not uses:
            return None
        return uses[min(bisect.bisect_left(uses, site.target, key=lambda use: use.code), len(uses) - 1)]

    def _site(self, record: Record) -> Site:
        image = self._image
        isa = image.architecture.isa_of_width(record.width).name
        switch = self._slots(record) if record.kind == records.SLOT else self._branch(record, isa)
        state, damage = self._state(record, switch)
        use = self._use_of(record)
        address = record.detail if _layout(record) == "usdt" else record.code
        function = image.symbols.function_at(address)
        return Site(
            address=address,
            isa=isa,
            state=state,
            symbol=function.name if function else None,
            file=self._text(use.detail) or None if use else None,
            line=record.line or None,
            format=self._text(use.target) if use else None,
            switch=switch,
            call_path=record.target,
            has_inline=bool(record.flags & records.HAS_INLINE),
            has_operands=bool(record.flags & records.HAS_USDT),
            damage=damage,
            image_address=record.code,
            can_print=not record.flags & records.NO_PRINT,
            prints_unchecked=not record.flags & (records.NO_PRINT | records.CAREFUL_PRINT),
        )

    def _branch(self, record: Record, name: IsaName) -> Branch | None:
        """Return the off and on forms of a site that is one instruction, or None if its record is invalid."""
        isa, at = ISAS[name], record.code
        if at % isa.alignment:
            return None
        if record.kind == records.NOP:
            return Branch(at, isa.idle(at, record.target), isa.branch(at, record.target), None, record.target)
        over = isa.branch(at, record.detail) if record.kind == records.SKIP else None
        return Branch(at, over, isa.nop, record.detail, None) if over and len(over) == len(isa.nop) else None

    def _slots(self, record: Record) -> Slots | None:
        """Return the slots of a site that jumps through a pointer, or None if its record is invalid."""
        pointer_size = self._image.pointer_size
        if not self._image.holds(record.detail, 4 * pointer_size):
            return None
        call, inline, off = (
            record.detail + records.slots_field(name, pointer_size) for name in ("jump_call", "jump_inline", "jump_off")
        )
        has_inline = record.flags & records.HAS_INLINE
        return Slots(record.detail, call, inline if has_inline else None, self._image.pointer(off))

    def _state(self, record: Record, switch: Branch | Slots | None) -> tuple[State | None, str | None]:
        """Return (state, None) for a sound site, and (None, what is wrong) for a damaged one."""
        image = self._image
        if switch is None:
            return None, f"its table record at {record.address:#x} is invalid"
        if record.code in self._wrongly_folded:
            return None, "the linker has folded it with a site that leads elsewhere; link without --icf"
        if not image.is_code(record.target):
            what = "target" if record.flags & records.OF_FLAG else "call path"
            return None, f"its {what}, {record.target:#x}, is not code"
        if isinstance(switch, Slots):
            state = slot_state(image, switch)
            return state, None if state else "its jump slot holds none of the site's targets"
        code = image.read_up_to(record.code, len(switch.off))
        if code == switch.off:
            return "off", None
        if code != switch.on:
            return None, f"its bytes ({code.hex(' ')}) are neither off nor on"
        inline = image.read(record.marker + records.marker_field("run_inline", image.pointer_size), 1)[0]
        return "inline" if inline and record.flags & records.HAS_INLINE else "call", None
