"""Holds the wrappers of one patch for one linked file, and takes them from their names to their code."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from markpatch.analysis.program import Function
from markpatch.arch.code import WRAPPER_CODE
from markpatch.arch.wrapping import Thunk
from markpatch.classes import NamedTuple
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile
from markpatch.elf.patch_records import REAL_PREFIX, WRAP_PREFIX
from markpatch.errors import RefusedError
from markpatch.model import Branch, Marker
from markpatch.patching.code_buffer import CodeBuffer
from markpatch.patching.fixes.linker import FixLinker
from markpatch.patching.fixes.reading import Fixes
from markpatch.patching.insertions import Insertion, Payload
from markpatch.patching.instructions import CannotPatchError, CodeMap
from markpatch.patching.steps import AddedCode, Disassembly, Step
from markpatch.patching.target import CodeSpace
from markpatch.patching.wrappers.assumptions import CallerAssumptions, returns_unlike_import
from markpatch.patching.wrappers.entries import FunctionEntry
from markpatch.patching.wrappers.imports import ImportUses
from markpatch.patching.wrappers.pairs import WrapperPair
from markpatch.patching.wrappers.routes import Route, plan_route
from markpatch.patching.wrappers.targets import WrappedFunction, WrappedImport, find_wrapped, other_spellings, refusal

THUNK_PREFIX = "markpatch_thunk_"  # of the symbol of each thunk
_MOST_STUB_BYTES = 64  # for each jump that is written outside a trampoline, with the test before it
_MOST_ALIASES_SHOWN = 4


class WrapperHome(Protocol):
    """Where the fixes are: in a linked file's `PlacedFixes`, or behind the jumps that an object file has to them."""

    @property
    def space(self) -> CodeSpace:
        """The space for the code that leads to the wrappers."""

    def pointer_to(self, name: str) -> int:
        """Return the address, with its mode bit, by which a function of the fixes is reached."""

    def import_stub(self, name: str) -> int:
        """Return the same for a wrapped import."""


class PlacedWrapper(NamedTuple):
    """A wrapper that a patch puts in. The pointers have their mode bits."""

    name: str  # the F of `__wrap_F`
    function: Function | None  # F, or None if the file only imports it
    wrapper: int
    original: int  # where `__real_F` leads
    destinations: Sequence[int]  # F's entry leads to one of these: the wrapper, or a thunk that calls it


class _Diverted(NamedTuple):
    """A function of the file, and the way from its entry to its wrapper."""

    wrapped: WrappedFunction
    entry: FunctionEntry
    route: Route


class Wrappers:
    """The wrappers of some fixes. Call `prepare`, then `add_entries` before the plan is applied, and then `finish`."""

    def __init__(
        self,
        code_map: CodeMap,
        markers: Sequence[Marker],
        fixes: Fixes,
        defines: Mapping[str, str | int],
        check: Callable[[WrappedFunction | WrappedImport], None],
    ) -> None:
        """Find each wrapped function. Raises RefusedError, which names every one that cannot be wrapped.

        `check` gets each before its wrapper is planned, and may refuse it too.
        """
        self._code_map, self._elf, self._fixes, self._defines = code_map, code_map.elf, fixes, defines
        switches = (site.switch for marker in markers for site in marker.sites)
        self._switches = {switch.address: switch for switch in switches if isinstance(switch, Branch)}
        self._diverted: list[_Diverted] = []
        self._imports: dict[str, ImportUses] = {}
        self._destinations: dict[str, list[int]] = {}  # by the name of each function of the file
        self._shown: list[Step] = []
        self.notices: list[str] = []
        self.broken_assumptions: dict[str, list[str]] = {}  # of the callers of each function, by its name
        refusals = []
        for name in fixes.wrapped:
            try:
                check(wrapped := find_wrapped(code_map, name, defines))
                self._add(wrapped)
            except RefusedError as error:
                refusals += error.lines()
        if refusals:
            raise RefusedError(*refusals)

    @property
    def functions(self) -> list[WrappedFunction]:
        """The wrapped functions that the file defines."""
        return [each.wrapped for each in self._diverted]

    @property
    def insertions(self) -> list[Insertion]:
        """What the planner has to place. These must come before any other insertion at the same instruction."""
        return [insertion for each in self._diverted for insertion in each.entry.insertions]

    @property
    def code_size(self) -> int:
        """The most bytes of code that the wrappers add, other than trampolines."""
        size = _MOST_STUB_BYTES * len(self._imports)
        for wrapped, entry, route in self._diverted:
            code = WRAPPER_CODE[wrapped.function.isa]
            thunks = {route.default, route.to_original, *route.by_return_address.values()}
            callee = self._elf.architecture.mode_mask  # A call of the other mode is the longer.
            size += sum(len(code.thunk(thunk, 0, callee).code) + _MOST_STUB_BYTES for thunk in thunks if thunk)
            size += _MOST_STUB_BYTES * len(entry.insertions) * (len(route.by_return_address) + 3)
        return size

    def _add(self, wrapped: WrappedFunction | WrappedImport) -> None:
        wrapper = self._fixes.function(WRAP_PREFIX + wrapped.name)
        assert wrapper
        if isinstance(wrapped, WrappedImport):
            if returns_unlike_import(wrapped.name, wrapper):
                why = "it never returns, and its wrapper may; its callers have no code for that"
                raise refusal(self._elf, wrapped.name, why)
            self._imports[wrapped.name] = ImportUses(self._code_map, wrapped)
            if others := other_spellings(self._elf, wrapped.name):
                self.notices.append(
                    f"{self._elf.path}: also imports {', '.join(others)}, whose calls the wrapper of "
                    f"'{wrapped.name}' does not take"
                )
            return
        name, elf, function = wrapped
        if twin := next((each for each in self.functions if each.function.entry == function.entry), None):
            raise refusal(elf, name, f"it is the same function as '{twin.name}', which has a wrapper too")
        try:
            entry = FunctionEntry(self._code_map, function, self._switches, name)
        except CannotPatchError as why:
            raise refusal(elf, name, str(why)) from None
        pair = WrapperPair(wrapped, self._code_map.analysis, *wrapper)
        route = plan_route(pair)
        assumptions = CallerAssumptions(pair, self._fixes, self._defines)
        self.broken_assumptions[name] = assumptions.faults()
        self.notices += (f"{elf.path}: '{name}' {doubt}" for doubt in assumptions.doubts())
        if route.by_return_address and isinstance(elf, ObjectFile):
            cause = (
                "only some of its callers keep registers across it, and their addresses are not known before the link"
            )
            raise refusal(elf, name, f"{cause}; compile the FIX with -g, or patch the linked file")
        self._diverted.append(_Diverted(wrapped, entry, route))
        self._note_aliases(wrapped)

    def _note_aliases(self, wrapped: WrappedFunction) -> None:
        """Tell of a function's other names, apart from those that only add to its own."""
        name, elf, function = wrapped
        names = {symbol.name.partition("@")[0] for symbol in elf.symbols.functions_starting_at(function.entry)}
        own = name if name in names else function.name or name
        if others := sorted(other for other in names if own.strip("_") not in other):
            shown = ", ".join(others[:_MOST_ALIASES_SHOWN])
            self.notices.append(f"{elf.path}: '{name}' is also named {shown}, whose calls its wrapper takes too")

    def prepare(self, linker: FixLinker) -> None:
        """Ask the linker for what the wrappers need, before it lays the fixes out. Raises RefusedError."""
        for name in self._imports:
            linker.need_import(name)

    def add_entries(self, placed: WrapperHome) -> None:
        """Add the code between each entry and its wrapper. Raises CannotEncodeError."""
        for wrapped, entry, route in self._diverted:
            wrapper = placed.pointer_to(WRAP_PREFIX + wrapped.name)
            add_thunk = functools.cache(functools.partial(self._add_thunk, placed, wrapped, wrapper))
            callees = {address: add_thunk(thunk) for address, thunk in route.by_return_address.items()}
            default = add_thunk(route.default) if route.default else wrapper
            buffer = self._buffer(placed, wrapped)
            entry.lead_to(buffer, default, callees)
            self._destinations[wrapped.name] = list(dict.fromkeys([default, *callees.values()]))
            self._flush(buffer, wrapped, f"markpatch_enter_{wrapped.name}")

    def finish(self, placed: WrapperHome, resumes: Mapping[Payload, int]) -> list[PlacedWrapper]:
        """Find or add the way to each original, given the trampolines' `resumes`. Raises CannotEncodeError."""
        originals: dict[str, tuple[Function | None, int]] = {
            name: (None, placed.import_stub(name)) for name in self._imports
        }
        for wrapped, entry, route in self._diverted:
            buffer = self._buffer(placed, wrapped)
            original = entry.original(buffer, resumes)
            self._flush(buffer, wrapped, REAL_PREFIX + wrapped.name)
            if route.to_original:
                original = self._add_thunk(placed, wrapped, original, route.to_original, entry.landing_pad)
            originals[wrapped.name] = wrapped.function, original
        return [
            PlacedWrapper(name, function, placed.pointer_to(WRAP_PREFIX + name), real, self._destinations.get(name, ()))
            for name in self._fixes.wrapped
            for function, real in [originals[name]]
        ]

    def steps(self, placed: WrapperHome, image: Image) -> list[Step]:
        """Return the changes for the imports, and the added code to show. Raises CannotEncodeError or RefusedError."""
        steps = list(self._shown)
        for name, uses in self._imports.items():
            steps += uses.steps(image, placed.space, placed.pointer_to(WRAP_PREFIX + name))
        return steps

    def _add_thunk(
        self, placed: WrapperHome, wrapped: WrappedFunction, callee: int, thunk: Thunk, landing_pad: bytes = b""
    ) -> int:
        """Add a thunk with its unwind rules and its symbol, and return a pointer to it."""
        code, space = WRAPPER_CODE[wrapped.function.isa], placed.space
        start = space.next_address()
        written = code.thunk(thunk, start + len(landing_pad), callee)
        data, pointer = landing_pad + written.code, start | code.thunk_isa.mode_bit
        space.add_code(data)
        space.add_frame(written.frame)
        space.add_symbol(THUNK_PREFIX + wrapped.name, pointer, len(data))
        text = Disassembly(code.thunk_isa.name, data, start)
        self._shown.append(AddedCode(f"{wrapped.name} (thunk)", start, data, text, wrapped.function.entry))
        return pointer

    def _buffer(self, placed: WrapperHome, wrapped: WrappedFunction) -> CodeBuffer:
        return CodeBuffer(placed.space, wrapped.function.isa, placed.space.load_bias(self._elf))

    def _flush(self, buffer: CodeBuffer, wrapped: WrappedFunction, symbol: str) -> None:
        """Add the code in a buffer, if there is any, under a name."""
        start, size, isa = buffer.base, buffer.end - buffer.base, buffer.encoder.isa
        if size:
            buffer.flush()
            buffer.space.add_symbol(symbol, start | isa.mode_bit, size)
            code = buffer.space.code_at(start, size)
            text = Disassembly(isa.name, code, start)
            self._shown.append(AddedCode(f"{wrapped.name} (added code)", start, code, text, wrapped.function.entry))
