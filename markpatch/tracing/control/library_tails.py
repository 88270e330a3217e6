"""Follows tail calls from one module into another. probes/tail_calls.py has how a tail call is followed.

Which definition of a name the dynamic linker chooses is not worked out. Every one is patched, or else none.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from markpatch.classes import NamedTuple, replace
from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import STT_FUNC
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import ProbeKind, UnpatchableError
from markpatch.probes.tail_calls import import_mark, tail_target_keys, target_keys
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import Module
from markpatch.tracing.control.matcher import FileMatches, ProbeMatcher

# A patched library function slows all its callers. So if more of a file's functions match, only those that are named
# in full are followed.
MOST_FOLLOWED = 100
_CALLED_BY_HITS = "__errno_location"


class _ExportedTarget(NamedTuple):
    """A function that a PLT entry may lead to."""

    file: ElfFile
    address: int


class LibraryTails:
    """Finds the probes for the tail calls that leave a module, for one trace."""

    def __init__(self, matcher: ProbeMatcher, module_cache: ModuleCache) -> None:
        self._matcher, self._module_cache = matcher, module_cache
        self._definitions = functools.cache(_definitions)
        self._import_at = functools.cache(module_cache.import_at)

    def added_to(
        self,
        found: Mapping[Module, FileMatches],
        modules: Sequence[Module],
        file_of: Mapping[Module, ElfFile],
        refused: Collection[str],
    ) -> Iterator[tuple[Module, FileMatches]]:
        """Yield the modules of a process that have something to patch, with their `tail_probes`.

        Plan each before taking the next, and keep `refused` up to date: targets come first, and a jump is followed
        only if they have been planned. `file_of` has each module's file, as it is patched.
        """
        files = {file_of[it] for it in modules if it in file_of and it.architecture is modules[0].architecture}
        targets: dict[ElfFile | None, list[ProbeKey]] = defaultdict(list)
        jumps: dict[ElfFile | None, dict[int, list[_ExportedTarget] | None]] = defaultdict(dict)  # by PLT entry
        work = [(file_of[it], keys) for it in found if (keys := self._chosen(found[it])) and it in file_of]
        for file, keys in work:  # the list grows as it is walked
            for address, name in self._imports(file, keys):
                if address not in jumps[file]:
                    jumps[file][address] = self._targets_named(name, files)
                    for target in jumps[file][address] or ():
                        targets[target.file] += target_keys(target.address)
                        work.append((target.file, [*target_keys(target.address)]))
        if not jumps:
            yield from found.items()
            return

        def is_planned(target: _ExportedTarget) -> bool:
            return hex(target.address) not in refused and self._can_be_patched(target)

        places = {(module.version, module.bias) for module in found}
        others = [it for it in modules if file_of.get(it) in targets and (it.version, it.bias) not in places]
        for module in sorted([*others, *found], key=lambda module: file_of.get(module) not in targets):
            leaving = jumps[file_of.get(module)].items()
            marks = [import_mark(address) for address, its in leaving if its and all(map(is_planned, its))]
            awaited = [import_mark(address) for address, its in leaving if its == []]
            probes = [*sorted(set(targets.get(file_of.get(module), ()))), *marks]
            yield module, replace(found.get(module, FileMatches()), tail_probes=probes, awaited_marks=awaited)

    def _chosen(self, matches: FileMatches) -> list[ProbeKey]:
        """Return the return probes of the functions whose tail calls are to be followed."""
        kind = ProbeKind.FUNCTION_RETURN
        returns = [key for key in matches.probes if key.kind is kind]
        if len(returns) <= MOST_FOLLOWED:
            return returns
        named = self._matcher.functions_named_in_full
        return [key for key in returns if key.place in named] if named else []

    def _imports(self, file: ElfFile, keys: Sequence[ProbeKey]) -> Iterator[tuple[int, str]]:
        """Yield the address and the name of each PLT entry that some functions can reach by tail jumps."""
        for key in tail_target_keys(keys, functools.partial(self._module_cache.describe, file)):
            is_entry = key.kind is ProbeKind.TAIL_TARGET_ENTRY
            if is_entry and isinstance(key.place, int) and (name := self._import_at(file, key.place)):
                yield key.place, name

    def _targets_named(self, name: str, files: Collection[ElfFile]) -> list[_ExportedTarget] | None:
        """Return all the definitions of a function, or None unless all can be patched."""
        targets = []
        for file in files:
            if (addresses := self._definitions(file, name)) is None:
                return None
            targets += [_ExportedTarget(file, address) for address in addresses]
        return targets if name != _CALLED_BY_HITS and all(map(self._can_be_patched, targets)) else None

    def _can_be_patched(self, target: _ExportedTarget) -> bool:
        try:
            for key in target_keys(target.address):
                self._module_cache.describe(target.file, key)
        except UnpatchableError:
            return False
        return True


def _definitions(file: ElfFile, name: str) -> list[int] | None:
    """Return the address of each version of a function that a file exports, or None if one is no plain function."""
    symbols = [symbol for symbol in file.dynamic_symbols.named(name) if symbol.is_defined and not symbol.is_local]
    if any(symbol.type != STT_FUNC for symbol in symbols):
        return None
    return sorted({file.code_address(symbol.value) for symbol in symbols})
