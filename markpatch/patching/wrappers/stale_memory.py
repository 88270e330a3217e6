"""Finds the callers that count on a function leaving some memory alone, where its wrapper uses that memory.

Having seen which memory a function reads and writes, a compiler keeps values in registers across its calls, and delays
or drops stores before them. Its callers' callers do the same.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from markpatch.analysis.callers import DirectCall
from markpatch.analysis.clobbers import CodeEntry
from markpatch.analysis.held_values import BUILT_IN, SPILLED, HeldValue
from markpatch.analysis.memory_accesses import Accesses, Base, FileAccesses, MemorySpan
from markpatch.analysis.opaque_calls import OpaqueCalls
from markpatch.analysis.plain_imports import arguments_of
from markpatch.analysis.program import Function
from markpatch.arch import ISAS
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.arch.scratch import Registers
from markpatch.classes import NamedTuple
from markpatch.elf.objects import ObjectFile
from markpatch.names import printable
from markpatch.patching.fixes.reading import Fixes
from markpatch.patching.wrappers.memory_uses import MemoryUse, WrapperMemory
from markpatch.patching.wrappers.pairs import WrapperPair

_DEEPEST = 8  # of calls within calls, both upwards and downwards
_FEW_CALLS = 4  # With more, a scan of the whole file picks the callers that may use a variable.
_SOURCE_FILE_REACH = 32 << 10  # bytes of code
_LARGEST_OBJECT = 1 << 16  # bytes past a pointer that a callee may reach through it
_LEAVING_ERRNO = ("__errno_location", "memchr", "memcmp", "strchr", "strcmp", "strlen", "strncmp")  # declared pure


class StaleUse(NamedTuple):
    """Some memory that a wrapper uses and its function does not, and what callers have made of that."""

    subject: str  # as a message names it
    is_store: bool  # whether the wrapper writes it


class StaleMemory:
    """Checks one wrapper. `informed_calls` gives the calls of a function that were optimized with its code in sight."""

    def __init__(
        self, pair: WrapperPair, opaque: OpaqueCalls, informed_calls: Callable[[CodeEntry], Sequence[DirectCall]]
    ) -> None:
        self._pair, self._opaque, self._informed_calls = pair, opaque, functools.cache(informed_calls)
        self._accesses = FileAccesses(pair.analysis)
        self._possible_users = functools.cache(self._accesses.possible_users)
        self._function_touches = functools.cache(self._search_function)

    def find(self, fixes: Fixes, defines: Mapping[str, str | int]) -> dict[StaleUse, list[DirectCall]]:
        """Return the calls that would miss each use by the wrapper. Raises UnknownCallersError."""
        found: dict[StaleUse, list[DirectCall]] = {}
        uses = WrapperMemory(self._pair, self._accesses, fixes, defines).uses()
        for use in sorted(uses, key=lambda use: (not use.is_store, str(use.location.base), use.location.start)):
            subject = self._describe(use.location)
            if use.follows_original and self._is_always_stored(use.location):
                continue
            calls = [] if StaleUse(subject, True) in found else list(self._missing(use))
            if calls and not self._is_volatile(use.location):
                found.setdefault(StaleUse(subject, use.is_store), []).extend(calls)
        return found

    def _is_always_stored(self, location: MemorySpan) -> bool:
        """Return whether the original fills some memory on every path, so that its old contents do not matter."""
        return HeldValue(self._accesses.of(self._pair.function), location, lambda *_: False).is_always_stored()

    def _missing(self, use: MemoryUse) -> Iterator[DirectCall]:
        """Yield the calls, of the original or of what leads to it, that were compiled not to expect a use."""
        reached = {(self._pair.original, use.location): 0}
        waiting = list(reached)
        for callee, location in waiting:  # The list grows as it is walked.
            if self._function_touches(callee, location, use.is_store, 0):
                continue
            calls = self._calls_to_read(callee)
            for call in calls:
                assert call.caller
                may_use = len(calls) <= _FEW_CALLS or self._may_use(call.caller, location)
                for own in self._in_callers_terms(location, call) if may_use else [location]:
                    if may_use and self._is_missed(call, own, use):
                        yield call
                    outer = CodeEntry(call.caller.isa, call.caller.entry), own
                    if own.base is not Base.FRAME and outer not in reached and reached[callee, location] < _DEEPEST:
                        reached[outer] = reached[callee, location] + 1
                        waiting.append(outer)

    def _calls_to_read(self, callee: CodeEntry) -> list[DirectCall]:
        """Return the informed calls. Where source files are not known, those near the callee stand for its own."""
        calls = [call for call in self._informed_calls(callee) if call.caller]
        if self._pair.original_prototype is not None:
            return calls
        return [
            call
            for call in calls
            if abs(call.instruction.address - callee.address) < _SOURCE_FILE_REACH
            or (call.caller and call.caller.name == "main")  # gcc gives that a section of its own.
        ]

    def _may_use(self, function: Function, location: MemorySpan) -> bool:
        """Return whether a function is worth a full analysis for some memory."""
        if location.base is not Base.FILE or isinstance(self._pair.elf, ObjectFile):
            return True
        return function in self._possible_users(location)

    def _in_callers_terms(self, location: MemorySpan, call: DirectCall) -> list[MemorySpan]:
        """Return where a caller has some memory, which its callee knows by an address or by an argument."""
        assert call.caller
        if (own := self._accesses.of(call.caller).at.get(call.instruction.address)) is None:
            return []
        if not isinstance(location.base, int):
            return [location]
        pointers = own.arguments[location.base] if location.base < len(own.arguments) else []
        return [MemorySpan(pointer.base, pointer.start + location.start, location.size) for pointer in pointers]

    def _is_missed(self, call: DirectCall, location: MemorySpan, use: MemoryUse) -> bool:
        """Return whether one caller's code may count on a call not using some memory, which is in the caller's terms.

        Mostly a possibility is enough. But wrappers commonly change what an argument points to for the original to
        read, and look at other members than it does, so there the code has to show it.
        """
        assert call.caller
        function, is_variable = self._accesses.of(call.caller), use.location.base is Base.FILE

        def touches(branch: Instruction, is_store: bool) -> bool:
            return self._call_touches(branch, function.at[branch.address], location, is_store, 0)

        def is_handed_to(branch: Instruction) -> bool:
            passed = (pointer for pointers in function.at[branch.address].arguments for pointer in pointers)
            return any(self._may_lead_to(pointer, location) for pointer in passed) and touches(branch, False)

        def is_handed_again() -> bool:
            # gcc leaves the pointer in its register for the next call, where the accesses do not follow it.
            given = function.at[call.instruction.address].arguments
            placed = zip(ISAS[call.instruction.isa].argument_registers, given, strict=False)
            leading = [name for name, pointers in placed if any(self._may_lead_to(it, location) for it in pointers)]
            left = Registers(leading) - self._pair.clobbers.written(call.callee)
            uses = self._pair.reliance.uses_after(call, left) if left else None
            return bool(uses and uses.inputs) and touches(call.instruction, True)

        value = HeldValue(function, location, touches)
        for node in function.graph.nodes_at[call.instruction.address]:
            if use.follows_original and (value.is_wanted_after(node, is_handed_to) or is_handed_again()):
                continue  # Any store that the original may leave standing has been made.
            if location.base is Base.ERRNO and value.is_wanted_after(node, lambda _: False):
                continue
            if not use.is_store and location.base is Base.FRAME and value.is_unset_at(node):
                return True
            if call.instruction.transfer is not Transfer.CALL:
                continue
            holders = value.holders_at(node) if use.is_store else Registers()
            is_read = touches(call.instruction, False)
            may_be_built_in = holders & {BUILT_IN, SPILLED} and (is_variable or not is_read)
            if (may_be_built_in or self._is_any_kept(call, holders)) and not value.is_reloaded_after(node):
                return True
            if self._is_any_passed_on(call, holders) and not value.is_wanted_after(node, lambda _: False):
                return True
            # A late store would have overwritten the wrapper's anyway, unless a loop has gone on from the old value.
            matters = not use.is_store or node in function.graph.reach(node, lambda _: False)
            if is_variable and matters and not is_read and value.may_be_stored_late(node):
                return True
        return False

    def _is_any_kept(self, call: DirectCall, registers: Registers) -> bool:
        """Return whether a caller may use any of some registers once a call has returned."""
        pair = self._pair
        if registers & ISAS[call.instruction.isa].preserved_registers:
            return True
        left = (registers & pair.scratch.all) - pair.clobbers.written(call.callee)
        return bool(left and pair.reliance.uses_after(call, left).read)

    def _is_any_passed_on(self, call: DirectCall, registers: Registers) -> bool:
        """Return whether any of some registers that a call neither takes nor changes may go to a later call."""
        pair = self._pair
        left = (registers & pair.scratch.arguments) - pair.clobbers.written(call.callee)
        if left:
            left -= pair.reliance.flow.uses_from(*call.callee, left, are_arguments=True).read
        return bool(left and pair.reliance.uses_after(call, left).passed)

    def _search_function(self, entry: CodeEntry, location: MemorySpan, is_store: bool, depth: int) -> bool:
        """Return whether a compiler knows that a function may store to some memory, or else load from it."""
        function = self._pair.clobbers.function_of(entry)
        if self._opaque.makes_any(entry) or function is None:
            return self._opaque.makes_any(entry)
        own = self._accesses.of(function)
        if any(map(location.overlaps, own.all(is_store))):
            return True
        if is_store and location.base is not Base.FILE and any(each.has_unknown_store for each in own.at.values()):
            return True  # That may be through the same pointer.
        branches = (branch for branch in self._opaque.exits_of(entry) if branch.address in own.at)
        return any(self._call_touches(each, own.at[each.address], location, is_store, depth) for each in branches)

    def _call_touches(self, call: Instruction, own: Accesses, location: MemorySpan, is_store: bool, depth: int) -> bool:
        """Return the same for one call, with the memory in the caller's terms."""
        if self._opaque.is_opaque(call):
            return True
        offsets = [
            (place, location.start - pointer.start)
            for place, pointers in enumerate(own.arguments)
            for pointer in pointers
            if self._may_lead_to(pointer, location)
        ]
        if (callee := self._opaque.own_callee(call)) is None:
            if location.base is Base.ERRNO:
                return self._pair.clobbers.import_of(call) not in _LEAVING_ERRNO
            taken = len(arguments_of(call.isa, self._pair.clobbers.import_of(call))) or len(own.arguments)
            return any(place < taken for place, _ in offsets)
        theirs = [MemorySpan(place, offset, location.size) for place, offset in offsets]
        theirs += [location] if location.base in (Base.FILE, Base.ERRNO) else []
        return depth < _DEEPEST and any(self._function_touches(callee, each, is_store, depth + 1) for each in theirs)

    def _may_lead_to(self, pointer: MemorySpan, location: MemorySpan) -> bool:
        """Return whether a pointer may be to an object that has some bytes in it."""
        if pointer.base != location.base or not -location.size < location.start - pointer.start < _LARGEST_OBJECT:
            return False
        variable_at = self._accesses.variable_at
        return location.base is not Base.FILE or variable_at(pointer.start) == variable_at(location.start)

    def _describe(self, location: MemorySpan) -> str:
        if isinstance(location.base, int):
            return f"the memory at offset {location.start} from a pointer that it is given"
        if location.base is Base.ERRNO:
            return "errno"
        symbol = self._accesses.variable_at(location.start)
        if symbol is None:
            return f"the variable at {self._pair.elf.public_address(location.start):#x}"
        name = f"'{printable(symbol.name)}'"
        return name if location.size >= symbol.size else f"that part of {name}"

    def _is_volatile(self, location: MemorySpan) -> bool:
        """Return whether debug information says that a variable is volatile or atomic, so that no caller holds it."""
        symbol = self._accesses.variable_at(location.start) if location.base is Base.FILE else None
        if symbol is None or not self._pair.elf.dwarf_file.has_debug_information:
            return False
        from markpatch.patching.signatures.statics import is_volatile

        return is_volatile(self._pair.elf, symbol.name)
