"""Finds the code that stores to slots, anywhere in a file."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from markpatch.arch.code import DECODERS
from markpatch.arch.decoder import Block
from markpatch.elf.file import ElfFile
from markpatch.elf.pointers import data_ranges, pointers_between
from markpatch.elf.symbols import STT_OBJECT
from markpatch.flow.analysis import analyse
from markpatch.flow.graph import Graph
from markpatch.flow.knowledge import Knowledge
from markpatch.flow.program import Routine
from markpatch.flow.skim import formed_addresses
from markpatch.progress import tracked

_NAME = re.compile(rb"__mark_[\w$%\x80-\xff]{1,400}_jump_over(?=\0)")
_OTHER_NAME = re.compile(rb"__mark_[\w$\x80-\xff]{1,400}_call(?=\0)")
_MOST_ROUNDS = 5


@dataclass
class Loaders:
    """What the search for loaders has found."""

    graphs: dict[Routine, Graph] = field(default_factory=dict)  # of the functions that do something with a slot
    formed: dict[Routine, set[int] | None] = field(default_factory=dict)  # of those that were skimmed
    strays: set[int] = field(default_factory=set)  # code that may name a slot, but is in no known function


def slot_names(elf: ElfFile, pattern: re.Pattern[bytes] = _NAME) -> dict[int, str]:
    """The strings that a loader could look a _jump_over slot up by."""
    return {
        start + match.start(): match[0].decode(errors="replace")
        for start, end in data_ranges(elf)
        for match in pattern.finditer(elf.read(start, end - start))
    }


def touches_slots(graph: Graph) -> bool:
    """Whether a function does anything with a slot but load it."""
    return any(f.stores or f.escapes or f.is_blind or f.looks_up or f.hands_slot for f in graph.facts.values())


def find_loaders(knowledge: Knowledge, innocent: Collection[Routine]) -> Loaders:
    """`innocent` functions are known to use no slot's address for anything but their own sites."""
    elf, loaders = knowledge.elf, Loaders()
    jumped = {slot.marker for slot in knowledge.slots.values() if slot.role == "jump_over"}
    wanted = {address for address, slot in knowledge.slots.items() if slot.marker in jumped}
    wanted |= slot_names(elf).keys() | slot_names(elf, _OTHER_NAME).keys()
    routines = set(_mentioning(knowledge, wanted, loaders, set(innocent)))
    routines |= set(_mentioning(knowledge, _holders(knowledge, wanted), loaders))
    seen: dict[int, int] = {}
    for _ in range(_MOST_ROUNDS):  # a pointer that one function keeps in a global leads to the functions that use it
        for routine in sorted(routines, key=lambda routine: routine.entry):
            graph = analyse(knowledge, routine, follow_helpers=True)
            if touches_slots(graph):
                loaders.graphs[routine] = graph
        changed = {address for address, atoms in knowledge.variables.items() if seen.get(address) != len(atoms)}
        seen = {address: len(atoms) for address, atoms in knowledge.variables.items()}
        if not changed:
            break
        # A variable may be a field of a structure whose address is in the GOT.
        objects = (symbol for symbol in elf.symbols.starting_with(b"") if symbol.type == STT_OBJECT)
        starts = {s.value for s in objects if any(0 <= address - s.value < s.size for address in changed)}
        routines = set(_mentioning(knowledge, changed | _holders(knowledge, changed | starts, got_only=True), loaders))
    return loaders


def _holders(knowledge: Knowledge, addresses: set[int], got_only: bool = False) -> set[int]:
    """The variables and GOT entries that point at these addresses, or at another module's slots."""
    found = set()
    for where, value in pointers_between(knowledge.elf, min(addresses, default=0), max(addresses, default=0) + 1):
        named = None if isinstance(value, int) or got_only else knowledge.named(value.name)
        matches = value in addresses or (named and knowledge.slot_of(named))
        if matches and not knowledge.elf.is_code(where) and (knowledge.in_got(where) or not got_only):
            found.add(where)
    return found


def _mentioning(
    knowledge: Knowledge, addresses: set[int], loaders: Loaders, skip: Collection[Routine] = ()
) -> Iterator[Routine]:
    if not addresses:
        return
    elf, program = knowledge.elf, knowledge.program
    origins = [] if elf.is_position_independent else [0]
    origins += [knowledge.got] if knowledge.got and elf.architecture.has_got_offsets else []
    routine = None
    for start, end in elf.code_ranges:
        if program.is_added(start):
            continue
        block = Block(start, elf.read_up_to(start, end - start))
        places = sorted(DECODERS[elf.isa_at(start)].mentions(block, addresses, origins))
        for at in tracked(places, "looking for loaders"):
            if routine is None or at not in routine:
                routine = program.routine_at(at)
                if routine and (routine.name or program.can_sweep(routine.isa)):
                    if routine not in skip and routine not in loaders.formed:
                        loaders.formed[routine] = formed_addresses(knowledge, routine)
                    formed = loaders.formed.get(routine, set())
                    if formed is None or formed & addresses:
                        yield routine
                else:
                    loaders.strays.add(at)
