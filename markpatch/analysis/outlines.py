"""Outlines of ordinary functions: the entry, the exits, and around each a run of instructions that a jump fits in.

The code index makes an outline in one call, and no instruction becomes an object. c_src/index/outline.c says which
functions are ordinary. For the others, `exits.py` finds the exits, and the planner searches for the runs.
"""

import functools
import struct
from collections.abc import Iterator, Sequence

from markpatch.analysis.exits import MARKER_THUNKS
from markpatch.analysis.listing import CodeListing, without_values
from markpatch.analysis.module_scan import scanned_index
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Instruction
from markpatch.classes import NamedTuple, dataclass
from markpatch.elf.objects import ObjectFile
from markpatch.elf.symbols import FunctionSymbol
from markpatch.errors import BadFileError
from markpatch.layouts.index import LONGEST_RUN, POINT_COLD_PART, POINT_ENTRY, POINT_RETURN, OutlineTermsStruct
from markpatch.model import IsaName

_POINT = struct.Struct(f"<QQQBBB?{LONGEST_RUN}s")  # struct outline_point
_POINT_SIZE = _POINT.size
_WORTH_A_THREAD = 200  # functions


@dataclass(slots=True)
class PlainRun:
    """Neighbouring instructions that can all be relocated, and that nothing branches between."""

    start: int
    code: bytes
    rows: bytes  # their listing. If they move freely, it is the same wherever they are.
    moves_freely: bool
    function_name: str | None

    @property
    def shape(self) -> bytes:
        """What is the same for all runs whose instructions have the same sizes and roles, wherever they lead."""
        return self.rows if self.moves_freely else without_values(self.rows)

    def instructions(self, isa: IsaName) -> tuple[Instruction, ...]:
        """Return the instructions as objects."""
        return tuple(CodeListing(isa, self.start, self.code, self.rows, _no_unusual_rows))


class Outline(NamedTuple):
    """What tracing an ordinary function has to know of its code."""

    isa: IsaName
    entry: int  # the first instruction after any landing pad
    exits: dict[int, int | None]  # by address, the target of each tail jump, or None for a return
    runs: list[PlainRun]  # in order. Each is as long as a jump, and together they hold the entry and the exits.


class Outlines:
    """The outlines of one file's functions."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        self._analysis, self._elf = analysis, analysis.elf
        self._found: dict[int, Outline | None] = {}  # by the start of the function
        self._expected: Iterator[tuple[tuple[int, int], bytes]] | None = None  # ranges, and answers from a thread
        self._terms = functools.cache(self._terms_for)

    def of(self, function: Function) -> Outline | None:
        """Return a function's outline, or None if it is not ordinary."""
        if self._expected:
            self._take_expected(self._expected)
        if function.entry not in self._found:
            self._found[function.entry] = None if function.entry in self._left_by_flags else self._make(function)
        return self._found[function.entry]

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
            except BadFileError:  # Whoever asks for an outline is to meet the error.
                self._analysis.program.release_index()

    def forget(self) -> None:
        """Drop the outlines that have been cached, to free memory."""
        self._found.clear()
        self._expected = None

    def _take_expected(self, expected: Iterator[tuple[tuple[int, int], bytes]]) -> None:
        """Read the thread's answers as they come. Any other use of the index would wait for the last of them."""
        self._expected = None
        for span, answer in expected:
            function = self._analysis.program.function_containing(span[0])
            if function and function.ranges == (span,) and function.entry == span[0]:
                self._found[function.entry] = self._read(function, answer)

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
        isa = function.isa
        entry, exits, runs, at = 0, dict[int, int | None](), [], 0
        while at < len(answer):
            address, target, start, kind, size, rows_size, moves_freely, code = _POINT.unpack_from(answer, at)
            at += _POINT_SIZE + rows_size
            if size:
                runs.append(PlainRun(start, code[:size], answer[at - rows_size : at], moves_freely, function.name))
            if kind == POINT_ENTRY:
                entry = address
            elif kind == POINT_RETURN:
                exits[address] = None
            elif kind == POINT_COLD_PART:
                if self._elf.symbols.function_at(address):  # It is another function, after all.
                    return None
            elif self._is_thunk(isa, target):
                return None
            else:
                exits[address] = target
        return Outline(isa, entry, exits, runs) if runs else None

    def _is_thunk(self, isa: IsaName, address: int) -> bool:
        """Return whether a jump to an address is no tail call of what is there, by the name of that."""
        symbol = self._elf.symbols.function_at(address)
        name = symbol and symbol.name
        return bool(name and (name.startswith(MARKER_THUNKS) or ISAS[isa].thunk_register(name)))


def _no_unusual_rows(_isa: IsaName, _address: int) -> None:
    """Stand in for the lifter of a run's listing, which has no row that needs one."""
