"""Says what the patch of a function would miss, and what else it would change."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.neutral import Trait, Transfer
from markpatch.classes import NamedTuple
from markpatch.elf.debug_files import function_symbols
from markpatch.elf.objects import ObjectFile
from markpatch.elf.symbols import Symbol
from markpatch.names import base_symbol, function_name, printable
from markpatch.patching.copies import symbols as by_symbols
from markpatch.patching.copies.symbols import plain_name

if TYPE_CHECKING:
    from markpatch.analysis.function_uses import FunctionUses
    from markpatch.dwarf.function_copies import InlinedCopy
    from markpatch.patching.copies.described import DescribedCopies

_MOST_LISTED = 20
_SAME_CODE = "which the compiler has merged with it because its code is the same"


class Findings(NamedTuple):
    """What is known of the copies of one function. Each text is a clause of a message."""

    faults: list[str]  # each copy that the patch misses, and each other function that it changes too
    is_unused: bool  # whether nothing calls the function, which may then be inlined wherever it is used
    doubt: str | None  # why inlined copies cannot be found


class CopyChecker:
    """Checks the functions of one file."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        self._analysis, self._elf = analysis, analysis.elf
        self._symbols = function_symbols(self._elf)
        self._why_unread: str | None = None  # why the debug information cannot be read

    def check(self, function: Function, name: str | None, patched: Collection[int], is_whole: bool) -> Findings:
        """Check a function that a patch names. `patched` are the entries of all the functions that the patch changes.

        Without `is_whole`, the patch is for one copy on purpose, and only other functions with its code count.
        """
        if self._elf.dwarf_file.has_debug_information and self._why_unread is None:
            from markpatch.dwarf.libdw import DebugInfoError

            try:
                return self._findings(function, name, patched, is_whole, self._described)
            except DebugInfoError as why:
                self._why_unread = str(why)
        return self._findings(function, name, patched, is_whole, None)

    def copies_in_place_of(self, name: str) -> str | None:
        """Return what the compiler has left of a function that has no code of its own, if anything."""
        clones = [self._clone_text(clone) for clone in by_symbols.clones_of(self._symbols, name)]
        if self._elf.dwarf_file.has_debug_information:
            from markpatch.dwarf.libdw import DebugInfoError

            with contextlib.suppress(DebugInfoError):  # The caller says that there is no such function, which is so.
                clones += filter(None, [self._inlined_text(self._described.inlined_by_name(name), None)])
        return "; ".join(clones) or None

    @functools.cached_property
    def _described(self) -> DescribedCopies:
        from markpatch.patching.copies.described import DescribedCopies

        return DescribedCopies(self._elf)

    @functools.cached_property
    def _uses(self) -> FunctionUses:
        from markpatch.analysis.function_uses import FunctionUses

        return FunctionUses(self._analysis)

    def _findings(
        self,
        function: Function,
        name: str | None,
        patched: Collection[int],
        is_whole: bool,
        described: DescribedCopies | None,
    ) -> Findings:
        aliases = self._symbols.functions_starting_at(function.entry)
        if not aliases:
            return Findings([], False, "it has no symbol" if is_whole else None)
        own = next((each for each in aliases if name in (plain_name(each), function_name(each.name))), None)
        own = own or next((each for each in aliases if each.name == function.name), aliases[0])
        folded = [each for each in by_symbols.other_names(own, aliases) if self._is_folded(own, each, described)]
        faults = [self._folded_text(each, described) for each in folded]
        merged = described.merged_beside(own) if described else set()
        faults += (f"also changes {_name_of(each)}, {_SAME_CODE}" for each in self._merged_into(function, merged))
        if not is_whole:
            return Findings(faults, False, None)
        if described and (twin := self._twin_of(function, own, described)):
            faults.append(f"misses the calls that go straight to {_shown(twin.name)}, {_SAME_CODE}")
        aliases = [each for each in aliases if each not in folded]
        clones = self._clones(own, aliases, described)
        missed = (each for each in clones if self._is_missed(each, function, clones, patched))
        faults += (f"misses {self._clone_text(clone)}" for clone in missed)
        was_inlined = described.was_inlined(own) if described else None
        if described:
            inlined = described.inlined(own, {base_symbol(plain_name(each)) for each in aliases if not each.is_local})
            if text := self._inlined_text(inlined, function):
                faults.append(f"misses {text}")
            elif was_inlined and not inlined and not clones and not self._has_equal(own, merged):
                faults.append("misses calls that the compiler has inlined, and of which it has left no code")
        may_be_inlined = was_inlined is not False and not own.is_weak
        is_unused = not faults and may_be_inlined and self._has_all_uses(own) and self._uses.is_unused(function)
        return Findings(faults, is_unused, self._doubt(own, described) if may_be_inlined else None)

    def _has_all_uses(self, function: Symbol) -> bool:
        """Return whether no other file can use a function."""
        return not isinstance(self._elf, ObjectFile) and not self._elf.dynamic_symbols.named(plain_name(function))

    def _doubt(self, function: Symbol, described: DescribedCopies | None) -> str | None:
        if self._why_unread:
            return f"the debug information cannot be read ({self._why_unread})"
        return None if described and described.describes(function) else "it has no debug information"

    def _is_folded(self, own: Symbol, other: Symbol, described: DescribedCopies | None) -> bool:
        known = described.are_two_functions(own, other) if described else None
        return by_symbols.may_be_folded(self._elf, self._symbols, own, other) if known is None else known

    def _folded_text(self, other: Symbol, described: DescribedCopies | None) -> str:
        text = f"also changes {_shown(other.name)}, which has the same address"
        if described and described.describes(other):
            return f"{text} because its code is the same"
        return f"{text}: it is an alias, or a function with the same code"

    def _merged_into(self, function: Function, merged: set[str]) -> list[Function]:
        """Return those of some merged functions of which only a jump to a function is left."""
        callers = filter(None, self._uses.callers_of(function) or ()) if merged else ()
        return [each for each in callers if each.name in merged and self._only_jump_of(each) == function.entry]

    def _twin_of(self, function: Function, own: Symbol, described: DescribedCopies) -> Symbol | None:
        """Return the function into which one was merged, if only a jump to that is left of it."""
        target = self._only_jump_of(function)
        twins = self._symbols.functions_starting_at(target) if target else []
        return twins[0] if twins and own.name in described.merged_beside(twins[0]) else None

    def _only_jump_of(self, function: Function) -> int | None:
        """Return where a function jumps to, if that is all that it does."""
        program = self._analysis.program
        first = program.instruction(function.isa, function.entry)
        if first and first.traits & Trait.LANDING_PAD:
            first = program.instruction(function.isa, first.end)
        is_jump = first is not None and first.transfer is Transfer.JUMP and first.condition is None
        return first.target if first and is_jump and isinstance(first.target, int) else None

    def _has_equal(self, own: Symbol, merged: set[str]) -> bool:
        """Return whether a merged function has one's size. gcc makes a small one by inlining its twin."""
        return any(symbol.size == own.size for name in merged for symbol in self._symbols.named(name))

    def _clones(self, own: Symbol, aliases: list[Symbol], described: DescribedCopies | None) -> list[Symbol]:
        """Return a function's clones, one for each address. They may be named after any of its aliases."""
        found = {}
        for base in dict.fromkeys(base_symbol(plain_name(each)) for each in aliases):
            for clone in by_symbols.clones_of(self._symbols, base):
                known = described.is_clone_of(clone, own) if described else None
                if by_symbols.may_be_clone_of(self._symbols, clone, own) if known is None else known:
                    found[clone.value] = clone
        return [clone for value, clone in found.items() if value != own.value]

    def _callers_of(self, clone: Symbol) -> list[Function | None] | None:
        function = self._analysis.program.function_containing(self._elf.code_address(clone.value))
        return self._uses.callers_of(function) if function else None

    def _is_missed(self, clone: Symbol, function: Function, clones: list[Symbol], patched: Collection[int]) -> bool:
        """Return whether calls reach a clone without passing a patch. A part's may all come from its own function."""
        if self._elf.code_address(clone.value) in patched:
            return False
        if not by_symbols.is_part(clone.name) or not (callers := self._callers_of(clone)):
            return True
        own = {function.entry, *(self._elf.code_address(each.value) for each in clones)}
        return any(caller is None or caller.entry not in own for caller in callers)

    def _clone_text(self, clone: Symbol) -> str:
        callers = [
            _name_of(caller) for caller in self._callers_of(clone) or () if not caller or caller.name != clone.name
        ]
        return f"its clone {printable(clone.name)}" + (f", called by {_listed(callers)}" if callers else "")

    def _inlined_text(self, copies: Iterable[InlinedCopy], function: Function | None) -> str | None:
        """Return a list of the functions that hold inlined copies, each with its calls. None if there are none."""
        calls: dict[str, list[str]] = {}
        for holder, copy in self._with_holders(copies):
            if not copy.is_own_part or (holder != function and not by_symbols.is_clone(holder.name or "")):
                lines = calls.setdefault(_name_of(holder), [])
                lines += [printable(f"{copy.call.file}:{copy.call.line}")] if copy.call and not copy.is_own_part else []
        texts = [f"{name} ({_listed(sorted(lines))})" if lines else name for name, lines in sorted(calls.items())]
        return (
            f"its inlined {'copy' if sum(map(len, calls.values())) == 1 else 'copies'} in {_listed(texts)}"
            if texts
            else None
        )

    def _with_holders(self, copies: Iterable[InlinedCopy]) -> Iterator[tuple[Function, InlinedCopy]]:
        """Yield each copy that the linker has kept, after the function that it is in."""
        for copy in copies:
            if copy.address is not None and self._elf.is_code(copy.address):
                holder = self._analysis.program.function_containing(copy.address)
                yield holder or Function(None, copy.address, self._elf.isa_at(copy.address), ()), copy


def _name_of(function: Function | None) -> str:
    if function is None:
        return "code that has no symbol"
    return _shown(function.name) if function.name else f"the function at {function.entry:#x}"


def _shown(symbol: str) -> str:
    """Return a symbol as a message shows it: demangled, with any suffix of a clone."""
    return printable(f"{function_name(symbol)}{symbol[len(base_symbol(symbol)) :]}")


def _listed(texts: Iterable[str]) -> str:
    unique = list(dict.fromkeys(texts))
    more = len(unique) - _MOST_LISTED
    return ", ".join(unique[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
