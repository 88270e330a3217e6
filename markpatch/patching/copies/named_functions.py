"""Checks the functions that one patch names in one file, and refuses the patch if it would miss their copies."""

from collections.abc import Mapping, Sequence

from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.classes import NamedTuple
from markpatch.dwarf.line_names import source_line
from markpatch.errors import RefusedError
from markpatch.patching.copies.checker import CopyChecker
from markpatch.patching.copies.symbols import names_one_copy
from markpatch.patching.places import name_in, place_text
from markpatch.probes.name_patterns import split_name


class _NamedFunction(NamedTuple):
    """A function that a patch names."""

    action: str  # such as "wrap 'parse'"
    name: str
    function: Function
    is_whole: bool  # whether the name stands for the function of the source, and not for one copy or one line
    is_assembly: bool  # Its author has read the machine code, and is told less.


class NamedFunctions:
    """Collects the functions of a patch. A place that is an address or some bytes stands for just that code."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        self._analysis, self._elf = analysis, analysis.elf
        self._named: list[_NamedFunction] = []
        self._patched: set[int] = set()  # the entry of each function that the patch changes
        self._assumptions: dict[str, list[str]] = {}

    def add_place(self, place: str | int, addresses: Sequence[int], is_assembly: bool) -> None:
        """Add the functions at the addresses of a PLACE."""
        name = name_in(place)
        for address in filter(self._elf.is_code, addresses):
            if (function := self._analysis.program.function_containing(address)) is None:
                continue
            self._patched.add(function.entry)
            if name is not None and not self._elf.section_named(name.rpartition(":")[2]):
                is_whole = not source_line(name) and not names_one_copy(name.rpartition(":")[2])
                self._named.append(_NamedFunction(f"patch {place_text(place)}", name, function, is_whole, is_assembly))

    def add_wrapped(self, name: str, function: Function, place: str | int | None) -> None:
        """Add a wrapped function. `place` is what --define gives for it."""
        self._patched.add(function.entry)
        symbol = (name if place is None else name_in(place)) or ""
        self._named.append(
            _NamedFunction(
                f"wrap '{name}'", symbol, function, not names_one_copy(symbol.rpartition(":")[2]), is_assembly=False
            )
        )

    def add_assumptions(self, broken: Mapping[str, list[str]]) -> None:
        """Add what the callers of each wrapped function count on in vain. That is treated as a missed copy is."""
        self._assumptions.update((f"wrap '{name}'", texts) for name, texts in broken.items())

    def check(self, ignores_copies: bool) -> list[str]:
        """Return what to tell the user. Raises RefusedError for any copy that is missed, unless those are ignored."""
        if not self._named:
            return []
        # Many places may be in one function. Only the first is named in the messages.
        distinct: dict[_NamedFunction, _NamedFunction] = {}
        for each in self._named:
            distinct.setdefault(each._replace(action=""), each)
        checker, path = CopyChecker(self._analysis), self._elf.path
        refusals, notices = list[str](), list[str]()
        for action, name, function, is_whole, is_assembly in distinct.values():
            faults, is_unused, doubt = checker.check(function, split_name(name).plain, self._patched, is_whole)
            subject = action.partition(" ")[2]
            if is_unused:
                why = "nothing in the file calls the function or refers to it, so any calls of it were inlined"
                if is_assembly or ignores_copies:
                    notices.append(f"{path}: {subject}: {why}")
                else:
                    refusals.append(f"{path}: cannot {action}: {why}")
            elif doubt and not faults and not is_assembly and not ignores_copies:
                notices.append(f"{path}: {subject}: any inlined copies are missed, since {doubt}")
            texts = [f"the patch {fault}" for fault in faults]
            texts += [] if is_unused or faults else self._assumptions.get(action, [])
            if ignores_copies:
                notices += (f"{path}: {subject}: {text}" for text in texts)
            else:
                refusals += (f"{path}: cannot {action}: {text}" for text in texts)
        if refusals:
            raise RefusedError(*dict.fromkeys(refusals), f"{path}: --ignore-copies goes on all the same")
        return list(dict.fromkeys(notices))
