"""Outlines of ordinary functions: the entry, the exits, and around each a run of instructions that a jump fits in.

The code index makes an outline in one call, and no instruction becomes an object. c_src/index/outline.c says which
functions are ordinary. For the others, `exits.py` finds the exits, and the planner searches for the runs.
"""

import functools
import struct
from collections.abc import Iterable, Iterator, Sequence

from markpatch.analysis.exits import MARKER_THUNKS
from markpatch.analysis.module_scan import scanned_index
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS
from markpatch.classes import dataclass
from markpatch.elf.objects import ObjectFile
from markpatch.elf.symbols import FunctionSymbol
from markpatch.errors import BadFileError
from markpatch.layouts.index import (
    LONGEST_RUN,
    POINT_COLD_PART,
    POINT_ENTRY,
    POINT_RETURN,
    POINT_TAIL_JUMP,
    OutlineTermsStruct,
)
from markpatch.model import IsaName

_POINT = struct.Struct(f"<QQQBBB?{LONGEST_RUN}s")  # struct outline_point
_POINT_WITHOUT_RUN = struct.Struct("<QQ8xBxB")  # its address, target, kind and listing_size
_POINT_SIZE = _POINT.size
_AT_ONCE = 1000  # functions
_WORTH_A_THREAD = 200  # functions


# Neighbouring instructions that can all be relocated, and that nothing branches between: their start, their bytes,
# their listing, and whether they move freely. If they do, the listing is the same wherever they are.
PlainRun = tuple[int, bytes, bytes, bool]


@dataclass(slots=True)
class Outline:
    """What patching an ordinary function has to know of its code."""

    function: Function
    entry: int  # the first instruction after any landing pad
    exits: dict[int, int | None]  # by address, the target of each tail jump, or None for a return
    answer: bytes  # the code index's

    def runs(self) -> Iterator[PlainRun]:
        """Yield the runs in order. Each is as long as a jump, and together they hold the entry and the exits.

        In an outline from `Outlines.around`, they hold the chosen instructions instead.
        """
        answer, at = self.answer, 0
        while at < len(answer):
            _, _, start, _, size, rows_size, moves_freely, code = _POINT.unpack_from(answer, at)
            at += _POINT_SIZE + rows_size
            if size:
                yield start, code[:size], answer[at - rows_size : at], moves_freely


class Outlines:
    """The outlines of one file's functions."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        self._analysis, self._elf = analysis, analysis.elf
        self._found: dict[int, Outline | None] = {}  # by the start of the function
        self._expected: Iterator[tuple[tuple[int, int], bytes]] | None = None  # ranges, and answers from a thread
        self._latest_taken = -1  # the start of the last of those ranges that has been read
        self._known_terms: dict[IsaName, bytes | None] = {}

    def of(self, function: Function) -> Outline | None:
        """Return a function's outline, or None if it is not ordinary."""
        entry = function.entry
        if entry not in self._found:
            self._take_expected(entry)
        if entry not in self._found:
            self._found[entry] = self._make(function) if self._may_be_ordinary(function) else None
        return self._found[entry]

    def around(self, addresses: Iterable[int]) -> dict[int, Outline]:
        """Return, by address, outlines whose runs hold some chosen instructions. Those without one are left out."""
        program, found = self._analysis.program, {}
        isa = self._elf.isa_at(self._elf.header.entry)
        if (terms := self._terms(isa)) is None:
            return {}
        chosen: dict[Function, list[int]] = {}
        for address in sorted(addresses):
            function = program.function_containing(address)
            if function and function.isa == isa and len(function.ranges) == 1 and self._may_be_ordinary(function):
                chosen.setdefault(function, []).append(address)
        functions: list[Function] = []
        for function in chosen:
            if not functions or function.entry >= functions[-1].ranges[0][1]:  # Symbols may overlap.
                functions.append(function)
        for first in range(0, len(functions), _AT_ONCE):
            batch = functions[first : first + _AT_ONCE]
            points = [address for function in batch for address in chosen[function]]
            answers = scanned_index(self._analysis).outlines_around(isa, terms, [it.ranges[0] for it in batch], points)
            for function, answer in zip(batch, answers, strict=True):
                if outline := self._read(function, answer):
                    found.update(dict.fromkeys(chosen[function], outline))
        return found

    def _may_be_ordinary(self, function: Function) -> bool:
        """Return whether nothing that the code index is unaware of keeps a function from having an outline."""
        return function.entry not in self._left_by_flags

    @functools.cached_property
    def _left_by_flags(self) -> set[int]:
        """The entries of the functions in which a flag leads to a cold part that no symbol names, and no jump shows."""
        program = self._analysis.program
        holders = ((program.function_containing(site), ways) for site, ways in program.flag_ways.items())
        return {function.entry for function, ways in holders if function and any(way not in function for way in ways)}

    def expect(self, symbols: Sequence[FunctionSymbol]) -> None:
        """Have another processor decode some functions whose outlines will be asked for, if they are many."""
        if len(symbols) < _WORTH_A_THREAD:
            return
        isa = self._elf.isa_at(symbols[0].start)
        if (terms := self._terms(isa)) is not None:
            ranges = sorted({(symbol.start, symbol.end) for symbol in symbols})
            try:
                self._expected = scanned_index(self._analysis).outline_in_background(isa, terms, ranges)
                self._latest_taken = -1
            except BadFileError:  # Whoever asks for an outline is to meet the error.
                self._analysis.program.release_index()

    def would_wait(self, start: int) -> bool:
        """Return whether work on a function would have to wait until the thread of `expect` has done all the others.

        That is so if it needs the code index, as one without an outline does.
        """
        self._take_expected(start)
        return self._expected is not None and self._found.get(start) is None

    def forget(self) -> None:
        """Drop the outlines that have been cached, to free memory."""
        self._found.clear()
        self._expected = None

    def _take_expected(self, last_start: int) -> None:
        """Read the thread's answers as they come, as far as the function that starts at an address."""
        while self._expected and self._latest_taken < last_start:
            if (taken := next(self._expected, None)) is None:
                self._expected = None
                return
            span, answer = taken
            self._latest_taken = start = span[0]
            function = self._analysis.program.function_containing(start)
            if function and function.ranges == (span,) and function.entry == start:
                self._found[start] = self._read(function, answer) if self._may_be_ordinary(function) else None

    def _terms(self, isa: IsaName) -> bytes | None:
        if isa not in self._known_terms:
            self._known_terms[isa] = self._terms_for(isa)
        return self._known_terms[isa]

    def _terms_for(self, isa: IsaName) -> bytes | None:
        """Return the struct outline_terms for the file, or None if none of its functions is ordinary."""
        elf, program, rules = self._elf, self._analysis.program, ISAS[isa]
        if isinstance(elf, ObjectFile) or elf.architecture.unwind_index:
            return None
        if program.has_added_code or not program.can_sweep(isa):
            return None
        terms = OutlineTermsStruct(jump_size=ENCODERS[isa].jump_size, stack_register=elf.architecture.columns.stack)
        terms.entry_depth = rules.pointer_size if rules.pushes_return_address else 0
        return bytes(terms)

    def _make(self, function: Function) -> Outline | None:
        isa, parts = function.isa, function.ranges
        if (terms := self._terms(isa)) is None or not parts:
            return None
        if parts[0][0] != function.entry:
            parts = tuple(sorted(parts, key=lambda part: part[0] != function.entry))
        return self._read(function, scanned_index(self._analysis).outline(isa, terms, parts))

    def _read(self, function: Function, answer: bytes) -> Outline | None:
        """Return the outline that the code index's answer gives for a function, if it gives one."""
        if not answer:
            return None
        exits: dict[int, int | None] = {}
        entry = at = 0
        while at < len(answer):
            address, target, kind, rows_size = _POINT_WITHOUT_RUN.unpack_from(answer, at)
            at += _POINT_SIZE + rows_size
            if kind == POINT_ENTRY:
                entry = address
            elif kind == POINT_RETURN:
                exits[address] = None
            elif kind == POINT_TAIL_JUMP:
                if self._is_thunk(function.isa, target):
                    return None
                exits[address] = target
            elif kind == POINT_COLD_PART and self._elf.symbols.function_at(address):  # It is another function.
                return None
        return Outline(function, entry, exits, answer)

    def _is_thunk(self, isa: IsaName, address: int) -> bool:
        """Return whether a jump to an address is no tail call of what is there, by the name of that."""
        symbol = self._elf.symbols.function_at(address)
        name = symbol and symbol.name
        return bool(name and (name.startswith(MARKER_THUNKS) or ISAS[isa].thunk_register(name)))
