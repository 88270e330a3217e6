"""Decides which calls of a wrapped function go straight to the wrapper, and which need a thunk.

A thunk is needed where a caller relies on more than the calling convention promises, and the wrapper may let it down.
The cheap questions come first, since for most functions one of them settles that there is none.
"""

from collections.abc import Iterable, Sequence

from markpatch.analysis.callers import DirectCall, UnknownCallersError
from markpatch.analysis.register_flow import Provenance
from markpatch.analysis.reliance import wider
from markpatch.analysis.returned_values import AfterCall
from markpatch.arch import ISAS
from markpatch.arch.code import WRAPPER_CODE
from markpatch.arch.scratch import NO_REGISTERS, Registers, RegisterSizes
from markpatch.arch.wrapping import MOST_STACK_BYTES, KeptRegister, Thunk
from markpatch.classes import NamedTuple
from markpatch.patching.wrappers.conventions import Adaptation, adaptation_for, check_nothing_dropped
from markpatch.patching.wrappers.pairs import WrapperPair

_MOST_FOLLOWED = 8  # calls after which the registers are followed, if one of them needs a thunk
_WIDEST_BASIC = 16  # bytes of a register that every processor has
_WITH_DEBUG_INFORMATION = "compile the FIX with -g"


class Route(NamedTuple):
    """How calls get from a function's entry to its wrapper, and from `__real_F` to the original."""

    default: Thunk | None  # None if they go straight there
    by_return_address: dict[int, Thunk]  # for the calls that differ
    to_original: Thunk | None = None


class _CallerNeeds(NamedTuple):
    """What one call relies on."""

    call: DirectCall | None  # None for any call, if the calls are not known
    kept: RegisterSizes
    may_misalign: bool


def plan_route(pair: WrapperPair) -> Route:
    """Return the route for a wrapper. Raises RefusedError if no thunk can keep its callers right."""
    check_nothing_dropped(pair)
    adaptation = adaptation_for(pair)
    needs = _needs_of_callers(pair, adaptation)
    if results := _kept_results(pair, needs):
        needs = [each._replace(kept=_without(each.kept, results)) for each in needs]
        needs = [each for each in needs if each.kept or each.may_misalign]
    all_kept = _kept_registers(pair, [each.kept for each in needs])
    if adaptation:
        return Route(adaptation.to_wrapper._replace(kept=all_kept), {}, adaptation.to_original)
    if not needs:
        return Route(None, {})
    popped, stack_size = _popped_bytes(pair), pair.stack_size
    # Wide registers may be those of a caller that runs only on a processor which has them.
    is_basic = all(each.name in pair.scratch.basic and each.size <= _WIDEST_BASIC for each in all_kept)
    if stack_size is not None and (is_basic or needs[0].call is None):
        return Route(Thunk(all_kept, range(_words(pair, stack_size)), popped=popped), {})
    thunks = {}
    for call, kept, _ in needs:
        size = _stack_of_caller(pair, call) if stack_size is None else stack_size
        assert call
        thunks[call.return_address] = Thunk(_kept_registers(pair, [kept]), range(_words(pair, size)), popped=popped)
    return Route(None, thunks)


def _stack_of_caller(pair: WrapperPair, call: DirectCall | None) -> int:
    """Return the size of a caller's frame, which holds any arguments that it passes on the stack."""
    use = pair.reliance.callers.stack_use(call) if call else None
    if use is None:
        raise pair.refusal(
            "its callers may keep values in registers, and it is not known how many arguments they pass on the stack"
            + ("" if pair.prototype else f"; {_WITH_DEBUG_INFORMATION}")
        )
    return use.size - use.size % pair.elf.pointer_size


def _needs_of_callers(pair: WrapperPair, adaptation: Adaptation | None) -> list[_CallerNeeds]:
    """Return the direct calls that rely on something which the wrapper may change."""
    scratch = pair.scratch
    if pair.clobbers.tree(pair.original).is_opaque:
        return []
    touched = scratch.all if adaptation else pair.touched_by_wrapper
    at_risk = touched - pair.clobbers.written(pair.original) if touched else NO_REGISTERS
    alignment = WRAPPER_CODE[pair.original.isa].relaxed_alignment if touched & scratch.vectors else None
    if not at_risk and not alignment:
        return []
    reliance, needs = pair.reliance, list[_CallerNeeds]()
    try:
        for count, call in enumerate(reliance.callers.calls_of(pair.original)):
            # Once there has to be a thunk, it costs little for it to save more than it must.
            is_thorough = count < _MOST_FOLLOWED or not needs
            kept = reliance.kept_across(call, at_risk, is_thorough)
            may_misalign = bool(alignment and (not is_thorough or reliance.may_misalign(call, alignment)))
            needs += [_CallerNeeds(call, kept, may_misalign)] if kept or may_misalign else []
    except UnknownCallersError:
        return [_CallerNeeds(None, {name: scratch.size_of(name) for name in at_risk & scratch.basic}, True)]
    return needs


def _kept_results(pair: WrapperPair, needs: Sequence[_CallerNeeds]) -> Registers:
    """Return the registers that seem to be kept, but hold the result. The original leaves an argument in those."""
    doubtful = pair.scratch.results & NO_REGISTERS.union(*(each.kept for each in needs))
    if not doubtful:
        return NO_REGISTERS
    if pair.prototype and pair.prototype.result_registers is not None:
        return doubtful & pair.prototype.result_registers
    if pair.clobbers.tree(pair.original).is_whole:
        doubtful &= pair.scratch.arguments & _possible_results(pair, needs)
    if doubtful and pair.prototype:
        raise pair.refusal(
            f"it leaves {min(doubtful)} alone, and it is not known whether a result of its type is returned there"
        )
    if doubtful:
        raise pair.refusal(
            f"it leaves {min(doubtful)} alone, and without debug information it is not known whether its callers "
            f"take that for its result or keep a value there; {_WITH_DEBUG_INFORMATION}"
        )
    return NO_REGISTERS


def _possible_results(pair: WrapperPair, needs: Sequence[_CallerNeeds]) -> Registers:
    """Return the registers in which the code shows that the wrapper may mean to return something."""
    scratch, reliance = pair.scratch, pair.reliance
    _, unread = pair.wrapper_flow.left_for_caller(pair.wrapper)
    # A compiler writes a register that it never reads only for a result. Assembly may write any.
    meant = unread if unread <= scratch.results else NO_REGISTERS
    calls = [each.call for each in needs if each.call]
    written = scratch.results & pair.clobbers.written(pair.original)
    has_other_result = any(reliance.uses_after(call, written).read for call in calls)
    changed = _changed_arguments(pair, has_other_result)
    meant |= {name for name in changed if _may_be_returned_argument(pair, calls, name)}
    if has_other_result:
        return meant
    # The original has no result, or else returns its first argument. If that is a float, the wrapper reads it.
    firsts = scratch.first_results
    firsts -= scratch.vectors - pair.wrapper_flow.uses_from(*pair.wrapper, firsts).read
    return meant | {name for name in firsts if _may_be_returned_argument(pair, calls, name)}


def _changed_arguments(pair: WrapperPair, has_other_result: bool) -> Registers:
    """Return the result registers in which the wrapper may return a new value where the original returns an argument.

    `has_other_result` tells whether the callers take a result from a register that the original writes.
    """
    scratch, first = pair.scratch, ISAS[pair.original.isa].result_register
    left, taken = pair.left_by(pair.wrapper) & scratch.results, pair.read_by_wrapper(scratch.results)
    changed = left & scratch.vectors & (taken if has_other_result else taken | scratch.first_results)
    for end in pair.wrapper_ends or ():
        changed |= {name for name in left & taken - scratch.vectors if end.at(name) is None}
        from_call = pair.results_of_last_call(end)
        if not has_other_result:
            changed |= from_call & scratch.vectors & scratch.first_results
        if end.at(first) is AfterCall.OTHER:  # It may hand on both halves of another function's result.
            changed |= {name for name in from_call & taken if end.at(name) is AfterCall.OTHER}
    return changed - {first}


def _may_be_returned_argument(pair: WrapperPair, calls: Sequence[DirectCall], register: str) -> bool:
    """Return whether some callers may pass an argument in a register, and take what is there for the result."""
    reliance = pair.reliance
    origins = [reliance.flow.origins(call.caller, call.instruction, register) for call in calls]
    is_set = any(each - {Provenance.ELSEWHERE} for each in origins)
    is_read = any(reliance.uses_after(call, Registers([register])).read for call in calls)
    return all(origins) and (is_set or is_read or not calls)


def _without(kept: RegisterSizes, names: Registers) -> RegisterSizes:
    return {name: size for name, size in kept.items() if name not in names}


def _kept_registers(pair: WrapperPair, kept_by_calls: Iterable[RegisterSizes]) -> tuple[KeptRegister, ...]:
    """Return all that some calls keep, each register with the widest size that any needs."""
    sizes: RegisterSizes = {}
    for kept in kept_by_calls:
        sizes |= {name: wider(size, sizes.get(name, 0)) for name, size in kept.items()}
    if None in sizes.values():
        raise pair.refusal("a caller may keep a value in a scalable register across it, which a thunk cannot save")
    return tuple(KeptRegister(name, size or 0) for name, size in sorted(sizes.items()))


def _words(pair: WrapperPair, stack_size: int) -> int:
    """Return how many words a thunk has to copy. Raises RefusedError if they are too many."""
    if stack_size > MOST_STACK_BYTES:
        raise pair.refusal(
            f"a caller keeps values in registers across it, and may pass it {stack_size} bytes on the stack, which a "
            "thunk cannot copy" + ("" if pair.prototype else f"; {_WITH_DEBUG_INFORMATION}")
        )
    return -(-stack_size // pair.elf.pointer_size)


def _popped_bytes(pair: WrapperPair) -> int:
    """Return how many bytes of arguments the original takes off the stack as it returns."""
    if not ISAS[pair.original.isa].stack_arguments:
        return 0
    for popped in (pair.popped_by_original, pair.popped_by_wrapper):
        if popped is not None:
            return popped
    if pair.prototype is None:
        raise pair.refusal(f"it is not known whether it pops an argument; {_WITH_DEBUG_INFORMATION}")
    return pair.elf.pointer_size * pair.prototype.has_hidden_pointer
