"""Recognises a function whose compiler, knowing all of its callers, has changed how it is called.

gcc gives such a function a new name if it drops an argument or the result. clang does not. And where the standard
convention has all arguments on the stack, both pass the first ones in registers, which thunks can make up for.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from markpatch.analysis.clobbers import CodeEntry
from markpatch.analysis.register_arguments import RegisterArguments
from markpatch.analysis.register_flow import Provenance
from markpatch.analysis.reliance import Reliance
from markpatch.arch import ISAS
from markpatch.arch.calling_convention import ArgumentKind
from markpatch.arch.code import WRAPPER_CODE
from markpatch.arch.scratch import NO_REGISTERS, Registers
from markpatch.arch.wrapping import PrivateConvention, Thunk
from markpatch.classes import NamedTuple
from markpatch.patching.wrappers.pairs import WrapperPair

if TYPE_CHECKING:
    from markpatch.patching.wrappers.prototypes import Prototype

_PRIVATE = "its compiler passes its arguments in registers, as only this file calls it"


class Adaptation(NamedTuple):
    """The thunks between a private convention and the standard one, which the wrapper has."""

    to_wrapper: Thunk
    to_original: Thunk


def check_nothing_dropped(pair: WrapperPair) -> None:
    """Raise RefusedError if clang seems to have dropped one of the original's arguments, or its result."""
    if not pair.may_be_by_clang or not pair.prototype:
        return
    registers, checked = pair.prototype.argument_registers, None
    if not pair.is_local:  # Then its arguments keep their places, but callers in its own file need not set them.
        checked = pair.read_by_wrapper(registers) | pair.wrapper_flow.uses_from(*pair.wrapper, registers).passed
    if why := what_is_dropped(pair.reliance, pair.original, pair.prototype, checked):
        raise pair.refusal(why)


def what_is_dropped(
    reliance: Reliance, function: CodeEntry, prototype: Prototype, checked: Registers | None
) -> str | None:
    """Say what clang seems to have dropped of a function: any argument or its result, or else one of `checked`."""
    if not (calls := reliance.callers.known_calls_of(function)):
        return None
    if checked is None and (why := why_result_is_moved(reliance, function, prototype)):
        return why
    flow, registers, results = reliance.flow, prototype.argument_registers, prototype.result_registers
    uses = flow.uses_from(*function, registers)
    unused = registers - uses.read - uses.pushed - (uses.returned & (results or NO_REGISTERS))
    for name in sorted(unused if checked is None else unused & checked):
        # One that it may hand on to another function needs only to have a value.
        is_set = bool if name in uses.passed else lambda origins: Provenance.UNREAD_WRITE in origins
        if not all(is_set(flow.origins(call.caller, call.instruction, name)) for call in calls):
            return f"clang has dropped an argument that it does not need: not every caller sets {name}"
    if results and checked is None and not results & flow.left_for_caller(function)[1]:
        own_calls = [call for call in calls if call.instruction.falls_through]
        uses_after = [reliance.uses_after(call, results) for call in own_calls]
        if len(own_calls) == len(calls) and not any(each.inputs | each.returned for each in uses_after):
            return "clang may have dropped its result, which none of its callers takes"
    return None


def why_result_is_moved(reliance: Reliance, function: CodeEntry, prototype: Prototype) -> str | None:
    """Say so if clang has made the address for a static function's result an argument. No debug information tells."""
    for name in prototype.result_address:
        uses, calls = reliance.flow.uses_from(*function, Registers([name])), reliance.callers.known_calls_of(function)
        origins = (reliance.flow.origins(call.caller, call.instruction, name) for call in calls)
        is_handed_on = uses.passed and all(Provenance.UNREAD_WRITE in each for each in origins)
        if calls and not (uses.read or uses.pushed or is_handed_on):
            return f"clang has moved the address for its result from {name} to among its arguments"
    return None


def adaptation_for(pair: WrapperPair) -> Adaptation | None:
    """Return the thunks for an original with a private convention, if it has one. Raises RefusedError."""
    conventions = WRAPPER_CODE[pair.original.isa].private_conventions
    if not conventions or not pair.is_local or not (seen := RegisterArguments(pair.reliance, pair.original)).calls:
        return None
    _check_no_vector_arguments(pair)
    kinds = pair.prototype.arguments if pair.prototype else None
    if kinds is not None and all(kind.is_float for kind in kinds):  # None of them could be in those registers.
        return None
    taken = _taken_registers(pair, seen)
    if not taken or _is_declared_so(pair, seen.possible):
        return None
    fitting = [each for each in conventions if taken <= set(each.registers)]
    convention = next((each for each in fitting if (each.compiler == "clang") == pair.may_be_by_clang), None)
    if pair.prototype is None:
        if adaptation := convention and _adaptation_from_code(pair, convention, taken):
            return adaptation
        raise pair.refusal(f"{_PRIVATE}; compile the FIX with -g, so that they can be moved")
    adaptation = convention and _adaptation(pair, convention)
    moved = {name for name, _ in adaptation.to_original.loaded} if adaptation else set()
    if not taken <= moved or not all(all(seen.origins(name)) for name in moved):
        raise pair.refusal(f"{_PRIVATE}, and it is not known where it has those of the wrapper's types")
    return adaptation


def _check_no_vector_arguments(pair: WrapperPair) -> None:
    """Refuse an original that may take or return floating-point numbers in vector registers."""
    vectors, flow = pair.scratch.vectors & pair.scratch.inputs, pair.reliance.flow
    is_taken = flow.uses_from(*pair.original, vectors).read
    if is_taken or (pair.prototype and pair.prototype.has_floats and flow.left_for_caller(pair.original)[1] & vectors):
        raise pair.refusal("its compiler passes floating-point numbers in vector registers, as only this file calls it")


def _taken_registers(pair: WrapperPair, seen: RegisterArguments) -> Registers:
    """Return the registers in which the original surely takes arguments, by its code and by the prototypes.

    Raises RefusedError if that is in doubt.
    """
    uses, declared = seen.uses, pair.original_prototype
    results = pair.prototype.result_registers if pair.prototype else None
    unchanged = uses.returned if pair.clobbers.tree(pair.original).is_whole else NO_REGISTERS
    taken = uses.read | (unchanged & results if results else NO_REGISTERS)  # It may return an argument as it is.
    if taken := taken | (declared.located_in & seen.possible if declared else NO_REGISTERS):
        return taken
    if pair.prototype and pair.prototype.arguments is not None and _has_all_on_stack(pair):
        return NO_REGISTERS
    taken = seen.handed_on
    may_be_result = unchanged & {ISAS[pair.original.isa].result_register} if results is None else NO_REGISTERS
    for name in seen.possible - uses.pushed - taken:
        if all(seen.is_set_for_it(name)) and pair.stack_used_by_original == 0:  # It ignores the argument.
            taken |= {name}
        elif name in may_be_result and all(own == {Provenance.UNREAD_WRITE} for own in seen.origins(name)):
            raise pair.refusal(f"it may take an argument in {name} and return that; compile the FIX with -g")
    if not taken and not declared and seen.is_in_doubt:
        raise pair.refusal("without debug information, it is not known whether it takes arguments in registers")
    return taken


def _has_all_on_stack(pair: WrapperPair) -> bool:
    """Return whether the original reaches as far up the stack as the last of its standard arguments, if it has any."""
    used, size = pair.stack_used_by_original, pair.stack_size
    return size == 0 or (used is not None and size is not None and used > (size - 1) & -pair.elf.pointer_size)


def _is_declared_so(pair: WrapperPair, possible: Registers) -> bool:
    """Return whether the wrapper takes arguments in registers too, as an attribute can make it."""
    declared = pair.wrapper_prototype.located_in if pair.wrapper_prototype else NO_REGISTERS
    return bool(declared & possible or pair.read_by_wrapper(possible))


def _adaptation_from_code(pair: WrapperPair, convention: PrivateConvention, taken: Registers) -> Adaptation | None:
    """Return the thunks for a pair with no prototype, if its code shows that the first words are those in registers.

    That holds unless an argument has gone to the stack while a register was free, as a floating-point one does.
    """
    word, registers = pair.elf.pointer_size, convention.registers
    on_stack, in_wrapper, popped = pair.stack_used_by_original, pair.stack_used_by_wrapper, pair.popped_by_wrapper or 0
    if on_stack is None or in_wrapper is None or (popped and convention.splits_arguments):
        return None
    count = -(-max(on_stack, in_wrapper - word * len(registers), 0) // word)
    if count and registers[-1] not in taken:
        return None
    loaded = tuple((name, index) for index, name in enumerate(registers))
    to_original = Thunk((), range(len(registers), len(registers) + count), loaded, popped)
    return Adaptation(Thunk((), (*registers, *range(count))), to_original)


def _adaptation(pair: WrapperPair, convention: PrivateConvention) -> Adaptation | None:
    """Return the thunks for the prototype under a private convention, or None if its rules for that are not known."""
    assert pair.prototype
    word, kinds, is_hidden = pair.elf.pointer_size, pair.prototype.arguments, pair.prototype.has_hidden_pointer
    if kinds is None or pair.prototype.stack_size is None or (is_hidden and convention.splits_arguments):
        return None
    free, private_stack = list(convention.registers), list[int]()
    sources: list[int | str] = []  # where each word of the standard arguments is under the private convention
    for kind in kinds:
        count = -(-kind.size // word)
        if not _is_plain(kind, convention, offset=len(private_stack) * word):
            return None
        fits = not kind.is_float and (convention.splits_arguments or count <= len(free))
        registers = free[:count] if fits else []
        free = free if kind.is_float else free[count:]
        sources += registers
        for _ in range(count - len(registers)):
            sources.append(len(private_stack))
            private_stack.append(len(sources) - 1)
    loaded = tuple((source, index) for index, source in enumerate(sources) if isinstance(source, str))
    return Adaptation(Thunk((), tuple(sources)), Thunk((), tuple(private_stack), loaded, word * is_hidden))


def _is_plain(kind: ArgumentKind, convention: PrivateConvention, offset: int) -> bool:
    """Return whether an argument takes just its own words. clang takes records apart, and aligns a double."""
    return not convention.splits_arguments or (kind.parts is None and not (kind.is_float and offset % kind.size))
