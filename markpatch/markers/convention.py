"""Reads the markers that only symbols describe, in the 2006 convention of Linux Markers 0.4."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from markpatch.classes import dataclass, field
from markpatch.elf.file import ElfFile
from markpatch.elf.image import Image
from markpatch.elf.symbols import STT_FUNC, STT_TLS, Symbol
from markpatch.markers.saved_slots import EMPTY_FUNCTION, first_pointer
from markpatch.markers.slots import slot_state
from markpatch.model import Import, Marker, Pointer, Site, Slots
from markpatch.names import base_symbol, whole_name
from markpatch.regexes import regex

_LABEL = regex(r"__mark_kprobe_(.+)", re.DOTALL)
_SLOT = regex(r"__mark_(.+?)_(jump_over|jump_inline|jump_call|call)", re.DOTALL)


@dataclass
class MarkerSymbols:
    """The symbols of one marker name. Each list has one entry per definition."""

    label: list[Symbol] = field(default_factory=list)
    jump_over: list[Symbol] = field(default_factory=list)
    jump_call: list[Symbol] = field(default_factory=list)
    jump_inline: list[Symbol] = field(default_factory=list)
    call: list[Symbol] = field(default_factory=list)


def split_slot_name(name: str) -> tuple[str, str] | None:
    """Split a slot's symbol name into (marker, role). `a_jump_call` is taken to belong to `a`, not to `a_jump`."""
    match = _SLOT.fullmatch(name)
    return (match[1], match[2]) if match else None


def is_empty_function(image: Image, pointer: Pointer) -> bool:
    """Return whether a probe pointer holds the convention's function that does nothing."""
    if isinstance(pointer, Import):
        return pointer.name == EMPTY_FUNCTION
    symbols = image.symbols.starting_with(EMPTY_FUNCTION.encode())
    return any(symbol.value == pointer and base_symbol(symbol.name) == EMPTY_FUNCTION for symbol in symbols)


def read_symbols(image: Image, described: Collection[int] = ()) -> dict[str, MarkerSymbols]:
    """Return the convention's symbols by marker name, leaving out those at the `described` addresses."""
    groups: dict[str, MarkerSymbols] = defaultdict(MarkerSymbols)
    ambiguous = []
    for symbol in image.symbols.starting_with_elsewhere(b"__mark_", described):
        address = symbol.value
        if not symbol.is_defined or symbol.type == STT_TLS:
            continue
        name = base_symbol(symbol.name)
        # Only its place tells the label of `x_call` from the probe pointer of `kprobe_x`.
        if image.is_code(image.code_address(address)) and (label := _LABEL.fullmatch(name)):
            if image.code_address(address) not in described:
                groups[label[1]].label.append(symbol._replace(value=image.code_address(address)))
        elif symbol.type != STT_FUNC and image.segment_at(address) and (slot := split_slot_name(name)):
            if slot[1] == "jump_call":
                ambiguous.append((slot[0], symbol))
            else:
                getattr(groups[slot[0]], slot[1]).append(symbol)
    for name, symbol in ambiguous:
        if f"{name}_jump" in groups and (name not in groups or _holds_function(image, symbol)):
            groups[f"{name}_jump"].call.append(symbol)
        else:
            groups[name].jump_call.append(symbol)
    return groups


def _holds_function(image: Image, symbol: Symbol) -> bool:
    """Return whether a slot points at the start of a function, as a probe pointer does."""
    value = image.pointer(symbol.value)
    if not isinstance(value, int):
        return True
    function = image.symbols.function_at(image.code_address(value))
    return function is not None and function.start == image.code_address(value)


def read_convention(image: Image, described: Collection[int]) -> list[Marker]:
    """Return the markers that symbols describe, leaving out the `described` addresses, which a table covers."""
    markers: list[Marker] = []
    if isinstance(image, ElfFile) and image.is_debug_file:
        return markers
    for name, symbols in read_symbols(image, described).items():
        if sites := _SiteBuilder(image, symbols).sites():
            call_slots = tuple(sorted({symbol.value for symbol in symbols.call}))
            markers.append(Marker(name, "slot" if symbols.jump_over else "label", sites, call_slots))
    return markers


class _SiteBuilder:
    """Builds one marker's sites, matching slots with labels where its name is defined more than once."""

    def __init__(self, image: Image, symbols: MarkerSymbols) -> None:
        self._image = image
        self._symbols = symbols
        self._by_function = all(self._function_of(image.pointer(over.value)) for over in symbols.jump_over)
        self._calls = self._by_definition(symbols.jump_call)
        self._inlines = self._by_definition(symbols.jump_inline)

    def sites(self) -> tuple[Site, ...]:
        """Return the marker's sites, sorted by address."""
        symbols = self._symbols
        overs = self._by_definition(symbols.jump_over)
        labels: dict[object, list[Symbol]] = defaultdict(list)
        for label in symbols.label:
            labels[self._definition_key(label, label.value)].append(label)
        if len(symbols.jump_over) == 1:  # no choice to make, even if the label has strayed
            (key,) = overs
            self._calls = self._calls if len(symbols.jump_call) != 1 else {key: symbols.jump_call}
            self._inlines = self._inlines if len(symbols.jump_inline) != 1 else {key: symbols.jump_inline}
            labels = labels if key in labels else {key: symbols.label}
        sites = []
        for key, group in overs.items():
            places = [label.value for label in labels.pop(key, [])]
            for over, own in zip(group, _share_labels(places, len(group)), strict=True):
                slots = self._slots(key, over, group)
                sites += [self._site(place, slots) for place in own or [self._place_of(slots)]]
        lone_labels = [label.value for group in labels.values() for label in group]
        # With no label, the slots that are left are all there is to point at.
        remains = symbols.jump_call + symbols.jump_inline
        if not sites and not lone_labels and remains:
            lone_labels = [self._place_of(Slots(remains[0].value, None, None, None))]
        return tuple(sorted(sites + [self._site(place, None) for place in lone_labels], key=lambda site: site.address))

    def _by_definition(self, slots: Iterable[Symbol]) -> dict[object, list[Symbol]]:
        groups: dict[object, list[Symbol]] = defaultdict(list)
        for symbol in sorted(slots, key=lambda symbol: symbol.value):
            groups[self._definition_key(symbol, self._image.pointer(symbol.value))].append(symbol)
        return groups

    def _function_of(self, code: Pointer) -> str | None:
        function = self._image.symbols.function_at(self._image.code_address(code)) if isinstance(code, int) else None
        return whole_name(function.name) if function and function.name else None

    def _definition_key(self, symbol: Symbol, code: Pointer) -> object:
        """Return a key that the symbols of one definition share: their source file, and their function if known."""
        return self._image.symbols.source_file_index(symbol), self._by_function and self._function_of(code)

    def _slots(self, key: object, over: Symbol, peers: list[Symbol]) -> Slots:
        """Return the slots of the site whose jump_over symbol is `over`."""
        call, inline = (_matching_slot(over, peers, found.get(key, [])) for found in (self._calls, self._inlines))
        image = self._image
        stored = first_pointer(image, over.value)
        is_on = any(slot is not None and image.stored_pointer(slot) == stored for slot in (call, inline))
        return Slots(over.value, call, inline, None if is_on else stored)

    def _place_of(self, slots: Slots) -> int:
        """Return an address for a site that has no label: the code that its slot leads to, or else the slot."""
        for value in (slots.off_value, self._image.pointer(slots.jump_over)):
            if isinstance(value, int) and self._image.is_code(self._image.code_address(value)):
                return self._image.code_address(value)
        return slots.jump_over

    def _site(self, address: int, slots: Slots | None) -> Site:
        image = self._image
        function = image.symbols.function_at(address)
        state = slot_state(image, slots) if slots else "off"
        path = image.pointer(slots.jump_call) if slots and slots.jump_call is not None else None
        return Site(
            address=address,
            isa=image.isa_at(address),
            state=state,
            symbol=function.name if function else None,
            switch=slots,
            call_path=image.code_address(path) if isinstance(path, int) else None,
            has_inline=slots is not None and slots.jump_inline is not None,
            damage=None if state else "its jump slot holds none of the site's targets",
            image_address=address,
        )


def _share_labels(places: list[int], count: int) -> list[list[int]]:
    """Divide a function's labels among its `count` definitions of one name. If they do not match up, none gets any."""
    if count == 1:
        return [places]
    return [[place] for place in sorted(places)] if len(places) == count else [[] for _ in range(count)]


def _matching_slot(over: Symbol, peers: list[Symbol], candidates: list[Symbol]) -> int | None:
    """Return the address of the slot that goes with a jump_over, or None if that is ambiguous.

    A wrong slot would jump to another site's code, so no guess is made.
    """
    if len(peers) > 1 or len(candidates) > 1:
        suffix = over.name.partition(".")[2]
        candidates = [symbol for symbol in candidates if symbol.name.partition(".")[2] == suffix]
        if sum(peer.name == over.name for peer in peers) > 1:
            return None
    return candidates[0].value if len(candidates) == 1 else None
