"""Says which of the functions that -f asks for were inlined, since a trace does not see those calls."""

from collections.abc import Collection, Mapping

from markpatch.dwarf.debug_info import debug_info_of
from markpatch.dwarf.inlined_calls import InlinedCalls
from markpatch.dwarf.inlines import bare_name_of
from markpatch.dwarf.libdw import DebugInfoError
from markpatch.dwarf.lines import declared_at
from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import FunctionSymbol
from markpatch.names import bare_name
from markpatch.probes.name_patterns import NamePattern

_MOST_NAMED = 3  # of the inlined functions that globs match


def inlining_notices(
    elf: ElfFile, functions: Mapping[str, list[FunctionSymbol]], named_in_full: Collection[str]
) -> list[str]:
    """Return a notice for each function that is named in full and was inlined, and one for all that globs match."""
    notices, others = [], list[str]()
    try:
        calls = InlinedCalls(debug_info_of(elf))
        for name, symbols in functions.items():
            if name not in named_in_full and len(others) == _MOST_NAMED:
                continue
            answers = {calls.of_function(symbol.start, symbol.name) for symbol in symbols}
            if name not in named_in_full:
                others += [f"'{name}'"] * ("yes" in answers)
            elif "yes" in answers:
                notices.append(f"'{name}' is also inlined in places, and those calls are missed")
            elif "maybe" in answers:
                notices.append(f"'{name}' may be inlined into other source files, and any such calls are missed")
    except DebugInfoError:
        return []  # The functions' probes report that.
    if others:
        notices.append(f"inlined calls are missed, such as some of {', '.join(others)}")
    return notices


def why_only_inlined(elf: ElfFile, text: str) -> str | None:
    """Return the explanation for a pattern that matches no symbol, if it names a function that was always inlined."""
    pattern = NamePattern(text)
    bare = bare_name(pattern.name)
    try:
        calls = InlinedCalls(debug_info_of(elf))
        for function in calls.named(bare.rpartition("::")[2]):
            declared = declared_at(function)
            paths = [*([declared.file] if declared else []), function.unit.name or ""]
            if bare_name_of(function) == bare and pattern.takes_source(paths) and calls.is_inlined(function):
                place = f" ({declared.file}:{declared.line})" if declared else ""
                return f"'{text}'{place} is inlined wherever it is called, so it has no entry to trace"
    except DebugInfoError:
        pass
    return None
