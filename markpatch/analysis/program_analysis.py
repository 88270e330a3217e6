"""What the analysis knows of a whole program: its marker slots, its sites and its constants."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable

from markpatch.analysis.program import Program
from markpatch.analysis.values import Kind, PossibleValue, Slot
from markpatch.arch import ISAS
from markpatch.elf.headers import PF_W, PT_GNU_RELRO
from markpatch.elf.objects import ObjectFile
from markpatch.elf.relocations import DT_PLTGOT
from markpatch.markers.convention import split_slot_name
from markpatch.markers.saved_slots import EMPTY_FUNCTION
from markpatch.markers.slots import slot_targets
from markpatch.model import Branch, Import, IsaName, Marker, Slots
from markpatch.regexes import regex

_SMALLEST_ADDRESS = 0x100  # in a PIE, smaller numbers point into the ELF header
_SYMBOL = regex(rb"__mark_[\w$\x80-\xff]+(?=\0)")


class ProgramAnalysis:
    """The facts that the analyses of one file's functions share, including what each learns for the next."""

    def __init__(self, program: Program, markers: Iterable[Marker] = ()) -> None:
        self.program = program
        self.elf = program.elf
        self.slots: dict[int, Slot] = {}  # by address
        self.slot_targets: dict[int, set[int]] = defaultdict(set)  # where a jump through a slot may go
        self.switches: dict[int, tuple[int, ...]] = {}  # where a nop site may go, off or on
        self.slot_sites: dict[int, set[int]] = {}  # where a site of our own slot layout may go
        self.switch_owners: dict[int, str] = {}  # the marker of each nop site
        self.target_states: dict[tuple[int, int], str] = {}  # the state that a (_jump_over, target) stands for
        # What code stores in each global variable, if it concerns a slot.
        self.variables: dict[int, set[PossibleValue]] = defaultdict(set)
        self.never_returning: dict[int, bool] = {}  # what has been found of each callee so far
        self.imports_behind: dict[tuple[IsaName, int], str | None] = {}  # and of each possible PLT entry
        self.names: set[str] = set()  # of all markers
        for marker in markers:
            self._learn(marker)
        if isinstance(self.elf, ObjectFile):  # its code may take the address of another file's slot directly
            for symbol in self.elf.symbols.starting_with(b"__mark_"):
                address = None if symbol.is_defined else self.named(symbol.name)
                if address and (slot := self.slot_of(address)):
                    self.slots[symbol.value] = slot

    def _learn(self, marker: Marker) -> None:
        """Record one marker's slots, and where its sites can lead."""
        self.names.add(marker.name)
        self.slots |= {address: Slot(marker.name, "call", address) for address in marker.call_slots}
        for switch in {site.switch for site in marker.sites}:
            if isinstance(switch, Branch):
                self.switch_owners[switch.address] = marker.name
                following = switch.address + len(switch.off)
                self.switches[switch.address] = (switch.off_target or following, switch.on_target or following)
            elif isinstance(switch, Slots):
                self.slots |= {address: Slot(marker.name, role, address) for role, address in switch.by_role().items()}
                for state, pointer in slot_targets(self.elf, switch).items():
                    if isinstance(pointer, int):
                        self.slot_targets[switch.jump_over].add(self.elf.code_address(pointer))
                        self.target_states[switch.jump_over, self.elf.code_address(pointer)] = state
        for site in marker.sites:
            if marker.is_in_table and isinstance(site.switch, Slots):
                self.slot_sites[site.address] = self.slot_targets[site.switch.jump_over]

    @functools.cached_property
    def labels(self) -> set[int]:
        """The addresses of the __mark_kprobe_ symbols."""
        return {self.elf.code_address(symbol.value) for symbol in self.elf.symbols.starting_with(b"__mark_kprobe_")}

    def is_address(self, number: int) -> bool:
        """Return whether a constant may be an address in the file."""
        if number < _SMALLEST_ADDRESS:
            return False
        return self.elf.segment_at(number) is not None or number == self.got or self.elf.import_at(number) is not None

    @functools.cached_property
    def got(self) -> int | None:
        """The GOT address that position-independent 32-bit code counts from.

        The code is searched before the symbols, since mold's code can count from another address than the symbol gives.
        """
        if isinstance(self.elf, ObjectFile):
            return self.elf.got
        isa, program = self.elf.isa_at(0), self.program
        if ISAS[isa].got_register:
            own = (block for block in program.blocks if not program.is_added(block.start))  # A fix has its own GOT.
            guesses = Counter(guess for block in own for guess in program.index.got_guesses(isa, block))
            for guess, _ in guesses.most_common():
                if (segment := self.elf.segment_at(guess)) and segment.flags & PF_W:
                    return guess
        named = [symbol.value for symbol in self.elf.symbols.named("_GLOBAL_OFFSET_TABLE_") if symbol.is_defined]
        return named[0] if named else self.elf.dynamic.get(DT_PLTGOT)

    def slot_of(self, candidate: PossibleValue) -> Slot | None:
        """Return the slot whose address a value is, if any."""
        if isinstance(candidate.value, Slot):
            return candidate.value
        if candidate.kind is Kind.NUMBER and isinstance(candidate.value, int):
            return self.slots.get(candidate.value)
        return None

    def concerns_slot(self, candidate: PossibleValue) -> bool:
        """Return whether a value is a slot's address, comes from a slot, or is the empty probe function."""
        return bool(candidate.depends) or self.slot_of(candidate) is not None or candidate.value == EMPTY_FUNCTION

    def is_read_only(self, address: int) -> bool:
        """Return whether an address is read-only at run time, which includes RELRO."""
        segment = self.elf.segment_at(address)
        if segment is None:
            return False
        return not segment.flags & PF_W or any(
            relro.type == PT_GNU_RELRO and relro.address <= address < relro.end for relro in self.elf.segments
        )

    def initial(self, address: int, size: int, signed: bool) -> tuple[PossibleValue | None, bool]:
        """Return the value that the file has at an address, if any, and whether that value can never change."""
        elf = self.elf
        if not elf.holds(address, size) or size > elf.pointer_size:
            return None, False
        fixed = self.is_read_only(address) or self.in_got(address)
        if size < elf.pointer_size:
            value = int.from_bytes(elf.read(address, size), "little", signed=signed)
            return PossibleValue(Kind.NUMBER, value % (1 << 8 * elf.pointer_size)), fixed
        pointer = elf.pointer(address)
        if isinstance(pointer, Import):
            return PossibleValue(Kind.IMPORT, pointer.name), fixed
        return PossibleValue(Kind.NUMBER, pointer), fixed

    def in_got(self, address: int) -> bool:
        """Return whether an address is in an entry of the GOT."""
        if (got := self._got_range) and got[0] <= address < got[1]:
            return True
        relocation = self.elf.relocations.at(address)
        return relocation is not None and relocation.type == self.elf.architecture.relocations.got

    @functools.cached_property
    def _got_range(self) -> tuple[int, int] | None:
        section = self.elf.section_named(".got")
        return (section.address, section.address + section.size) if section else None

    def named(self, name: str) -> PossibleValue | None:
        """Return the abstract address of a slot, or of the empty function, that is known only by its name."""
        if name == EMPTY_FUNCTION:
            return PossibleValue(Kind.IMPORT, name)
        if (parts := split_slot_name(name)) is None:
            return None
        marker, role = parts
        if role == "jump_call" and f"{marker}_jump" in self.names and marker not in self.names:
            marker, role = f"{marker}_jump", "call"
        return PossibleValue(Kind.NAMED_SLOT, Slot(marker, role, None))

    def looked_up(self, address: int) -> PossibleValue | None:
        """Return what dlsym would give for the string at an address, if that names a symbol of the 2006 convention."""
        match = _SYMBOL.match(self.elf.read_up_to(address, 512)) if self.is_address(address) else None
        return self.named(match[0].decode(errors="replace")) if match else None
