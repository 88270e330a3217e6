"""Says which of the functions that -f asks for were inlined, since a trace does not see those calls."""

import itertools
from collections.abc import Collection, Iterator

from markpatch.dwarf.debug_info import debug_info_of
from markpatch.dwarf.inlined_calls import InlinedCalls, Inlining
from markpatch.dwarf.inlines import bare_name_of
from markpatch.dwarf.libdw import DebugInfoError
from markpatch.dwarf.lines import declared_at
from markpatch.elf.file import ElfFile
from markpatch.names import bare_name
from markpatch.probes.function_names import FunctionNames
from markpatch.probes.name_patterns import NamePattern

_MOST_CHECKED, _MOST_NAMED = 100, 3  # of the functions that globs match in a file


def inlining_notices(
    elf: ElfFile, functions: FunctionNames, names: Collection[str], named_in_full: Collection[str]
) -> list[str]:
    """Return a notice for each function that is named in full and was inlined, and one for all that globs match."""
    try:
        calls = InlinedCalls(debug_info_of(elf))
        notices = list(_about_named(calls, functions, filter(named_in_full.__contains__, names)))
        about_rest = _about_many(calls, functions, itertools.filterfalse(named_in_full.__contains__, names))
    except DebugInfoError:
        return []  # The functions' probes report that.
    return [*notices, about_rest] if about_rest else notices


def _answers(calls: InlinedCalls, functions: FunctionNames, name: str) -> set[Inlining]:
    return {calls.of_function(symbol.start, symbol.name) for symbol in functions.named(name)}


def _about_named(calls: InlinedCalls, functions: FunctionNames, names: Iterator[str]) -> Iterator[str]:
    doubtful = []
    for name in names:
        answers = _answers(calls, functions, name)
        if "yes" in answers:
            yield f"'{name}' is also inlined in places, and those calls are missed"
        elif "maybe" in answers:
            doubtful.append(name)
    if doubtful:
        others = f" and {len(doubtful) - 1} more" if len(doubtful) > 1 else ""
        yield f"'{doubtful[0]}'{others} may be inlined into other source files, and any such calls are missed"


def _about_many(calls: InlinedCalls, functions: FunctionNames, names: Iterator[str]) -> str | None:
    inlined, is_in_doubt = list[str](), False
    for name in itertools.islice(names, _MOST_CHECKED):
        answers = _answers(calls, functions, name)
        is_in_doubt |= "maybe" in answers
        if "yes" in answers:
            inlined.append(f"'{name}'")
        if len(inlined) == _MOST_NAMED:
            break
    if inlined:
        return f"inlined calls are missed, such as some of {', '.join(inlined)}"
    unchecked = (symbol for name in itertools.islice(names, _MOST_CHECKED) for symbol in functions.named(name))
    if is_in_doubt or any(calls.may_be_optimized(symbol.start) for symbol in unchecked):
        return "inlined calls are missed, if the functions that match have any"
    return None


def why_only_inlined(elf: ElfFile, text: str) -> str | None:
    """Return the explanation for a pattern that matches no symbol, if it names a function that was always inlined."""
    pattern = NamePattern(text)
    bare = bare_name(pattern.name)
    try:
        info, own_name = debug_info_of(elf), bare.rpartition("::")[2]
        calls = InlinedCalls(info)
        for function in calls.named(own_name) if info.mentions(own_name) else ():
            declared = declared_at(function)
            paths = [*([declared.file] if declared else []), function.unit.name or ""]
            if bare_name_of(function) == bare and pattern.takes_source(paths) and calls.is_inlined(function):
                place = f" ({declared.file}:{declared.line})" if declared else ""
                return f"'{text}'{place} is inlined wherever it is called, so it has no entry to trace"
    except DebugInfoError:
        pass
    return None
