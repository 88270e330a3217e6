"""Asks a file's debug information about the copies of its functions. Every method raises DebugInfoError."""

from collections.abc import Collection

from markpatch.dwarf.debug_info import debug_info_of
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.function_copies import FunctionCopies, InlinedCopy, is_same_function, merged_names, says_inlined
from markpatch.dwarf.functions import has_types, is_in_assembly, original_of
from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import Symbol
from markpatch.names import base_symbol
from markpatch.patching.copies.symbols import plain_name
from markpatch.probes.values.signatures import is_unoptimized


class DescribedCopies:
    """What one file's debug information knows. An answer of None means that it does not describe the function."""

    def __init__(self, elf: ElfFile) -> None:
        self._elf, self._info = elf, debug_info_of(elf)
        self._copies = FunctionCopies(self._info)

    def _entry(self, symbol: Symbol) -> Entry | None:
        return self._copies.definition_at(self._elf.code_address(symbol.value), base_symbol(plain_name(symbol)))

    def describes(self, function: Symbol) -> bool:
        """Return whether a function's unit has debug information."""
        return self._info.unit_at(self._elf.code_address(function.value)) is not None

    def inlined(self, function: Symbol, global_names: Collection[str]) -> list[InlinedCopy]:
        """Return a function's inlined copies. `global_names` are the symbols by which other source files call it."""
        return self._copies.of_function(self._entry(function), global_names)

    def inlined_by_name(self, name: str) -> list[InlinedCopy]:
        """Return the inlined copies of a function that has no symbol."""
        return self._copies.of_name(name)

    def was_inlined(self, function: Symbol) -> bool | None:
        """Return whether a function was inlined in its own source file, even if no code is left of that."""
        if (entry := self._entry(function)) is None:
            return None
        said = False if is_in_assembly(entry) else says_inlined(entry)
        return False if said is None and has_types(entry) and is_unoptimized(entry) else said

    def merged_beside(self, function: Symbol) -> set[str]:
        """Return the functions of one's source file that gcc has replaced with others that have the same code."""
        entry = self._entry(function)
        return merged_names(entry) if entry else set()

    def is_clone_of(self, clone: Symbol, function: Symbol) -> bool | None:
        """Return whether a clone comes from a function, and not from another of the same name."""
        first, second = self._entry(clone), self._entry(function)
        if first is None or second is None:
            return None
        if is_same_function(first, second):
            return True
        return None if original_of(first).unit == original_of(second).unit else False

    def are_two_functions(self, first: Symbol, second: Symbol) -> bool | None:
        """Return whether the source defines both of two functions that have one address. An alias has no definition."""
        if (entry := self._entry(first)) and is_in_assembly(entry):
            return False
        defined = [self._copies.has_definition(base_symbol(plain_name(each))) for each in (first, second)]
        if all(defined):
            return True
        is_mangled = first.name.startswith("_Z") and second.name.startswith("_Z")  # A static's entry has no symbol.
        return False if any(defined) and not is_mangled else None
