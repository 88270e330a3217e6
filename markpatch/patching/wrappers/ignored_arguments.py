"""Finds the arguments that a function ignores and its wrapper uses, where callers show nothing of what they pass.

clang passes any value for an argument that it has seen to be unused. A register that no caller sets gives that away,
which conventions.py looks for. But a narrow integer is passed as 0, and the stack always holds something.
"""

from markpatch.analysis.clobbers import CodeEntry
from markpatch.analysis.memory_accesses import Base, FileAccesses, MemorySpan
from markpatch.analysis.opaque_calls import OpaqueCalls
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.register_arguments import RegisterArguments
from markpatch.analysis.register_flow import RegisterFlow
from markpatch.arch.code import STUBS
from markpatch.model import Memory, Register
from markpatch.patching.wrappers.pairs import WrapperPair

_NARROWEST_UNEXTENDED = 4  # bytes


def ignored_argument(pair: WrapperPair) -> int | None:
    """Return the position of the first such argument, counted from 1, if there is one."""
    prototype = pair.prototype
    if prototype is None or prototype.arguments is None:
        return None
    places = STUBS[pair.original.isa].convention.places(prototype.arguments, 0)
    for position, (kind, own) in enumerate(zip(prototype.arguments, places, strict=True), 1):
        first = own[0] if own else None
        if isinstance(first, Memory):
            is_ignored = _is_ignored_on_stack(pair, MemorySpan(Base.FRAME, first.displacement, kind.size))
        elif isinstance(first, Register) and kind.size < _NARROWEST_UNEXTENDED:
            is_ignored = _is_ignored_in_register(pair, first.name)
        else:
            is_ignored = False
        if is_ignored:
            return position - prototype.has_hidden_pointer
    return None


def _is_ignored_in_register(pair: WrapperPair, name: str) -> bool:
    results = pair.prototype.result_registers if pair.prototype else None

    def is_used(flow: RegisterFlow, function: CodeEntry) -> bool:
        uses = flow.uses_from(*function, pair.scratch.named_in(name), are_arguments=True)
        return bool(uses.inputs or uses.returned & (pair.scratch.results if results is None else results))

    return not is_used(pair.reliance.flow, pair.original) and is_used(pair.wrapper_flow, pair.wrapper)


def _is_ignored_on_stack(pair: WrapperPair, argument: MemorySpan) -> bool:
    used = pair.stack_used_by_original
    if used is None or not _loads(pair.fix_analysis, pair.wrapper, argument):
        return False
    if pair.is_local and RegisterArguments(pair.reliance, pair.original).may_take_any:
        return False  # Its arguments are elsewhere.
    if argument.start >= STUBS[pair.original.isa].convention.first_on_stack + used:
        return True
    exits = OpaqueCalls(pair.analysis, pair.clobbers).exits_of(pair.original)
    return all(each.falls_through for each in exits) and not _loads(pair.analysis, pair.original, argument, True)


def _loads(analysis: ProgramAnalysis, entry: CodeEntry, argument: MemorySpan, if_unknown: bool = False) -> bool:
    """Return whether a function's own instructions load any of an argument."""
    function = analysis.program.function_containing(entry.address, entry.isa)
    if function is None:
        return if_unknown
    return any(map(argument.overlaps, FileAccesses(analysis).of(function).all(are_stores=False)))
