"""Finds the callers that a compiler has built on what a function does, where its wrapper does something else.

No thunk can help those. A compiler knows what a function does only in that function's own source file.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

from markpatch.analysis.callers import DirectCall, UnknownCallersError
from markpatch.analysis.clobbers import Clobbers, CodeEntry
from markpatch.analysis.no_return import is_known_not_to_return
from markpatch.analysis.opaque_calls import OpaqueCalls
from markpatch.analysis.plain_imports import is_plain_import
from markpatch.analysis.plt import entry_for
from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.returned_values import AfterCall, EntryValue, KnownValues, states_at_returns
from markpatch.arch import ISAS
from markpatch.arch.neutral import Transfer
from markpatch.arch.scratch import Registers
from markpatch.elf.exception_tables import read_call_sites
from markpatch.elf.objects import ObjectFile
from markpatch.elf.patch_records import REAL_PREFIX
from markpatch.names import function_name, printable
from markpatch.patching.fixes.reading import Fixes, FixFunction
from markpatch.patching.wrappers.pairs import WrapperPair
from markpatch.regexes import regex

_RECENT_GCC = regex(rb"GCC: \([^\0]*\) (1[4-9]|[2-9][0-9])\.")  # Since 14, it tells callers of a constant result.
_MOST_SHOWN = 4
_MOST_OUTER_CALLS = 100  # that are searched for a handler


class CallerAssumptions:
    """Checks one wrapper. The cheap questions come first, since few wrappers need a search for callers."""

    def __init__(self, pair: WrapperPair, fixes: Fixes, defines: Mapping[str, str | int]) -> None:
        self._pair, self._elf, self._fixes, self._defines = pair, pair.elf, fixes, defines
        self._result = ISAS[pair.original.isa].result_register

    def faults(self) -> list[str]:
        """Return each reason why the wrapper would not work as written. Each is a clause of a message."""
        found: list[str] = []
        for check in (
            self._about_result,
            self._about_float_result,
            self._about_returning,
            self._about_exceptions,
            self._about_dropped_calls,
            self._about_arguments,
            self._about_memory,
        ):
            with contextlib.suppress(UnknownCallersError):
                found += check()
        return found

    def doubts(self) -> list[str]:
        """Return what may keep the wrapper from working as written, and leaves no trace in the code."""
        if self._is_pure and any(end.has_effects for end in self._pair.wrapper_ends or ()):
            with contextlib.suppress(UnknownCallersError):
                if calls := self._informed_calls():
                    return [
                        "has no side effects, and its wrapper has; the compiler may have merged or dropped calls in "
                        f"{_callers(calls)}"
                    ]
        return []

    def _about_result(self) -> Iterator[str]:
        """Find callers that use a constant, or their own argument, in place of the result."""
        pair, result = self._pair, self._result
        is_clang = pair.may_be_by_clang
        if not is_clang and not _RECENT_GCC.search(pair.compilers):
            return
        values = {end.at(result) for end in self._ends or ()}
        value = values.pop() if len(values) == 1 else None
        if not (isinstance(value, int) or (is_clang and isinstance(value, EntryValue))) or not self._has_result():
            return
        ends = pair.wrapper_ends
        if ends is not None and all(end.at(result) in (value, AfterCall.HARMLESS) for end in ends):
            return
        calls = self._informed_calls()
        ignoring = [call for call in calls if not self._takes_result(call, Registers([result]))]
        # If the compiler had made use of the result's value, it would have done so for the whole source file.
        if ignoring and (len(ignoring) == len(calls) or not self._knows_source_files):
            what = "one constant" if isinstance(value, int) else "its argument"
            yield (
                f"it always returns {what}, and the compiler may have built that into {_callers(ignoring)}, where "
                "the wrapper's result would be ignored"
            )

    def _about_float_result(self) -> Iterator[str]:
        """Find that no caller takes a result in vector registers. Their values are not followed, so it may be fixed."""
        pair = self._pair
        results = pair.prototype.result_registers if pair.prototype and pair.may_be_by_clang else None
        if not results or not results <= pair.scratch.vectors or not results & pair.touched_by_wrapper:
            return
        calls = self._informed_calls()
        if calls and not any(self._takes_result(call, results) for call in calls):
            yield (
                f"its result is not taken in {_callers(calls)}, where the compiler may have built in a constant, and "
                "the wrapper's result would be ignored"
            )

    def _has_result(self) -> bool:
        pair = self._pair
        if pair.prototype:
            return self._result in (pair.prototype.result_registers or ())
        return self._result in pair.reliance.flow.left_for_caller(pair.original)[1]

    def _takes_result(self, call: DirectCall, registers: Registers) -> bool:
        if call.instruction.transfer is Transfer.JUMP:
            return True
        uses = self._pair.reliance.uses_after(call, registers)
        return bool(uses.read or uses.passed or uses.returned or (uses.pushed and self._elf.pointer_size == 4))

    def _about_returning(self) -> Iterator[str]:
        """Find callers that have no code after the call."""
        pair = self._pair
        if not pair.never_returns or all(end.has_called_harmless for end in pair.wrapper_ends or ()):
            return
        is_declared = pair.prototype is not None and (pair.original_prototype or pair.prototype).never_returns
        calls = self._calls() if is_declared else self._informed_calls()
        if calls := [call for call in calls if call.instruction.transfer is Transfer.CALL]:
            yield f"it never returns, and its wrapper may; the compiler has left no code for that in {_callers(calls)}"

    def _about_exceptions(self) -> Iterator[str]:
        """Find callers whose handlers the compiler has left out."""
        pair = self._pair
        is_cxx = (pair.function.name or "").startswith("_Z") and not isinstance(self._elf, ObjectFile)
        if not is_cxx or not pair.wrapper_may_throw or not pair.clobbers.tree(pair.original).is_whole:
            return
        if calls := [call for call in self._informed_calls() if not self._may_be_handled(call)]:
            yield (
                f"it throws nothing, so the compiler has left no handler for a call from {_callers(calls)}, and an "
                "exception from the wrapper would end the program"
            )

    def _may_be_handled(self, call: DirectCall) -> bool:
        """Return whether a call has a landing pad, or one of the calls that lead to it has."""
        calls, clobbers = [call], self._pair.clobbers
        for each in calls:  # The list grows as it is walked.
            address = each.instruction.address
            frame = clobbers.program.frame_at(address)
            sites = read_call_sites(self._elf, frame).sites if frame and frame.handlers is not None else []
            if any(site.start <= address < site.end and site.landing_pad for site in sites):
                return True
            if each.caller is None or len(calls) > _MOST_OUTER_CALLS:
                return True
            outer = self._pair.reliance.callers.calls_of(CodeEntry(each.caller.isa, each.caller.entry))
            calls += [other for other in outer if other not in calls]
        return False

    def _about_dropped_calls(self) -> Iterator[str]:
        """Find that a function does nothing, and that no call of it is left."""
        if not isinstance(self._elf, ObjectFile) and self._is_pure and self._pair.is_unused:
            yield "nothing in the file calls it or refers to it; it has no side effects, so any calls were dropped"

    def _about_arguments(self) -> Iterator[str]:
        """Find callers that may pass anything for an argument which only the wrapper uses."""
        if not self._pair.may_be_by_clang or self._is_replaceable or not self._is_optimized:
            return
        from markpatch.patching.wrappers.ignored_arguments import IgnoredArguments

        if (position := IgnoredArguments(self._pair, self._informed_calls).first()) and (
            calls := self._informed_calls()
        ):
            harm = f"clang may pass anything in {_callers(calls)}"
            yield f"it ignores argument {position}, and its wrapper does not; {harm}"

    def _about_memory(self) -> Iterator[str]:
        """Find callers that hold a value, or have put off a store, in memory that only the wrapper uses."""
        pair = self._pair
        opaque = OpaqueCalls(pair.analysis, pair.clobbers)
        if opaque.makes_any(pair.original) or self._is_replaceable or not self._is_optimized:
            return
        from markpatch.patching.wrappers.stale_memory import StaleMemory

        for use, calls in StaleMemory(pair, opaque, self._informed_calls).find(self._fixes, self._defines).items():
            if use.is_store:
                verb, harm = "write", f"the compiler may have kept the old value across a call in {_callers(calls)}"
            else:
                verb, harm = "read", f"the compiler may have put off or dropped a store in {_callers(calls)}"
            yield f"it does not {verb} {use.subject}, and its wrapper does; {harm}"

    @property
    def _is_replaceable(self) -> bool:
        """Whether the original is a weak function of C, of which a compiler assumes nothing."""
        symbols = self._elf.symbols.functions_starting_at(self._pair.original.address)
        return bool(symbols) and all(symbol.is_weak and not symbol.name.startswith("_Z") for symbol in symbols)

    @functools.cached_property
    def _is_pure(self) -> bool:
        """Whether the original is optimized, and has no side effects. Without debug information, it is not asked."""
        pair = self._pair
        if not pair.original_prototype or pair.original_prototype.is_unoptimized:
            return False
        ends = self._ends if pair.clobbers.tree(pair.original).is_whole else None
        return bool(ends) and not any(end.has_effects for end in ends or ())

    @functools.cached_property
    def _ends(self) -> list[KnownValues] | None:
        return states_at_returns(self._pair.analysis, self._pair.clobbers, self._pair.original)

    def _calls(self, callee: CodeEntry | None = None) -> list[DirectCall]:
        """Return the direct calls of a function, or of the original, from others. A library's own PLT counts."""
        pair, elf, callee = self._pair, self._elf, callee or self._pair.original
        function = pair.function if callee == pair.original else pair.clobbers.function_of(callee) or pair.function
        entries = [callee]
        is_exported = not isinstance(elf, ObjectFile) and elf.dynamic_symbols.named(function.name or "")
        if is_exported and pair.may_be_by_clang and (stub := entry_for(pair.analysis, function.name or "")):
            entries.append(CodeEntry(elf.architecture.instruction_sets[0].name, stub))  # gcc expects interposers.
        branches = (branch for entry in entries for branch in pair.reliance.callers.branches_to(entry))
        return [DirectCall(*branch, callee) for branch in branches if branch[0].address not in function]

    def _informed_calls(self, callee: CodeEntry | None = None) -> list[DirectCall]:
        """Return the calls of a function, or of the original, that were optimized with the original's code in sight.

        That may be any call, without debug information or after link-time optimization.
        """
        described, calls = self._pair.original_prototype, self._calls(callee) if self._is_optimized else []
        if described is None or self._is_optimized_at_link_time:
            return calls
        return [call for call in calls if any(call.instruction.address in span for span in described.unit_ranges)]

    @property
    def _is_optimized(self) -> bool:
        described = self._pair.original_prototype
        return not (described.is_unoptimized if described else self._seems_unoptimized())

    @property
    def _is_optimized_at_link_time(self) -> bool:
        """Whether callers in other source files may have seen the original."""
        pair, described = self._pair, self._pair.original_prototype
        if described is None or described.is_by_gcc:
            return described is not None and described.is_from_lto
        # clang records nothing of it, but makes local whatever is not exported.
        return pair.is_local and not any(each.is_hidden for each in self._elf.symbols.named(pair.function.name or ""))

    @property
    def _knows_source_files(self) -> bool:
        return self._pair.original_prototype is not None

    def _seems_unoptimized(self) -> bool:
        """Return whether the original keeps its first argument in its frame, as unoptimized code does."""
        isa = ISAS[self._pair.original.isa]
        first = EntryValue(isa.argument_registers[0])
        return any(
            isinstance(place, int) and value == first for end in self._ends or () for place, value in end.held.items()
        )


def returns_unlike_import(name: str, wrapper: FixFunction) -> bool:
    """Return whether the wrapper of an import that never returns, such as `exit`, may do so."""
    if not is_known_not_to_return(name):
        return False
    fix, pointer = wrapper.elf, wrapper.symbol.value
    analysis = ProgramAnalysis(Program(fix))
    entry = CodeEntry(fix.architecture.isa_of_pointer(pointer).name, fix.code_address(pointer))
    ends = states_at_returns(analysis, Clobbers(analysis, [REAL_PREFIX + name]), entry)
    # A call that ends the wrapper may be of one that does not return, such as `__real_abort` or the target's own.
    return any(not end.has_called_harmless and not _may_end_there(analysis, end) for end in ends or ())


def _may_end_there(analysis: ProgramAnalysis, end: KnownValues) -> bool:
    """Return whether a path's last call is of a function that is not known to return."""
    target = end.last_call.target if end.last_call else None
    name = analysis.elf.import_at(target) if isinstance(target, int) else None
    return end.last_call is not None and not is_plain_import(name)


def _callers(calls: Sequence[DirectCall]) -> str:
    names = (
        printable(function_name(call.caller.name) or call.caller.name)
        if call.caller and call.caller.name
        else f"the code at {call.instruction.address:#x}"
        for call in calls
    )
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:_MOST_SHOWN]) + (f" and {len(unique) - _MOST_SHOWN} more" if unique[_MOST_SHOWN:] else "")
