"""Finds loaders: the functions, anywhere in a file, that switch markers by storing to their slots."""

import re
from collections.abc import Collection, Iterator

from markpatch.analysis.constant_scan import formed_addresses
from markpatch.analysis.dataflow import analyse
from markpatch.analysis.graph import Graph
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.decoder import Block
from markpatch.classes import dataclass, field
from markpatch.elf.file import ElfFile
from markpatch.elf.pointers import data_ranges, pointers_between
from markpatch.elf.symbols import STT_OBJECT
from markpatch.progress import tracked
from markpatch.regexes import regex

_NAME = regex(rb"__mark_[\w$%\x80-\xff]{1,400}_jump_over(?=\0)")
_OTHER_NAME = regex(rb"__mark_[\w$\x80-\xff]{1,400}_call(?=\0)")
_MOST_ROUNDS = 5


@dataclass
class Loaders:
    """What the search for loaders has found."""

    graphs: dict[Function, Graph] = field(default_factory=dict)  # the functions that do something with a slot
    # the addresses that each scanned function may form
    formed: dict[Function, set[int] | None] = field(default_factory=dict)
    outside_functions: set[int] = field(default_factory=set)  # code that may name a slot, but is in no known function


def slot_names(elf: ElfFile, pattern: re.Pattern[bytes] = _NAME) -> dict[int, str]:
    """Return, by address, the strings with which a loader could look up a _jump_over slot."""
    return {
        start + match.start(): match[0].decode(errors="replace")
        for start, end in data_ranges(elf)
        for match in pattern.finditer(elf.read(start, end - start))
    }


def touches_slots(graph: Graph) -> bool:
    """Return whether a function does anything with a slot but load it."""
    return any(f.stores or f.escapes or f.is_blind or f.looks_up or f.hands_slot for f in graph.effects.values())


def find_loaders(analysis: ProgramAnalysis, innocent: Collection[Function]) -> Loaders:
    """Find and analyse the functions that may store to a slot.

    `innocent` functions are known to use slot addresses only for their own sites, and are skipped.
    """
    elf, loaders = analysis.elf, Loaders()
    jumped = {slot.marker for slot in analysis.slots.values() if slot.role == "jump_over"}
    wanted = {address for address, slot in analysis.slots.items() if slot.marker in jumped}
    wanted |= slot_names(elf).keys() | slot_names(elf, _OTHER_NAME).keys()
    functions = set(_mentioning(analysis, wanted, loaders, set(innocent)))
    functions |= set(_mentioning(analysis, _holders(analysis, wanted), loaders))
    seen: dict[int, int] = {}
    for _ in range(_MOST_ROUNDS):  # a pointer that one function keeps in a global leads to the functions that use it
        for function in sorted(functions, key=lambda function: function.entry):
            graph = analyse(analysis, function, follow_helpers=True)
            if touches_slots(graph):
                loaders.graphs[function] = graph
        changed = {
            address for address, candidates in analysis.variables.items() if seen.get(address) != len(candidates)
        }
        seen = {address: len(candidates) for address, candidates in analysis.variables.items()}
        if not changed:
            break
        # A variable may be a field of a structure whose address is in the GOT.
        objects = (symbol for symbol in elf.symbols.starting_with(b"") if symbol.type == STT_OBJECT)
        starts = {s.value for s in objects if any(0 <= address - s.value < s.size for address in changed)}
        functions = set(_mentioning(analysis, changed | _holders(analysis, changed | starts, got_only=True), loaders))
    return loaders


def _holders(analysis: ProgramAnalysis, addresses: set[int], got_only: bool = False) -> set[int]:
    """Return the variables and GOT entries that point at these addresses, or at another module's slots."""
    found = set()
    for where, value in pointers_between(analysis.elf, min(addresses, default=0), max(addresses, default=0) + 1):
        named = None if isinstance(value, int) or got_only else analysis.named(value.name)
        matches = value in addresses or (named and analysis.slot_of(named))
        if matches and not analysis.elf.is_code(where) and (analysis.in_got(where) or not got_only):
            found.add(where)
    return found


def _mentioning(
    analysis: ProgramAnalysis, addresses: set[int], loaders: Loaders, skip: Collection[Function] = ()
) -> Iterator[Function]:
    """Yield the functions that may form any of these addresses, and record in `loaders` what was scanned."""
    if not addresses:
        return
    elf, program = analysis.elf, analysis.program
    origins = [] if elf.is_position_independent else [0]
    origins += [analysis.got] if analysis.got and elf.architecture.has_got_offsets else []
    function = None
    for start, end in elf.code_ranges:
        if program.is_added(start):
            continue
        block = Block(start, elf.read_up_to(start, end - start))
        places = sorted(program.index.mentions(elf.isa_at(start), block, addresses, origins))
        for at in tracked(places, "looking for loaders"):
            if function is not None and at in function:
                continue
            function = program.function_containing(at)
            if function is None or not (function.name or program.can_sweep(function.isa)):
                loaders.outside_functions.add(at)
                continue
            if function not in skip and function not in loaders.formed:
                loaders.formed[function] = formed_addresses(analysis, function)
            formed = loaders.formed.get(function, set())
            if formed is None or formed & addresses:
                yield function
