"""Finds whether a function has signed its return address, by pointer authentication, when it reaches an instruction."""

from markpatch.analysis.program import Function, Program
from markpatch.arch.code import SEQUENCES
from markpatch.arch.neutral import Transfer


def authentication_at(program: Program, function: Function, address: int) -> str | None:
    """Return the instruction that a return from an address must come after, or None if it needs none."""
    sequences = SEQUENCES[function.isa]
    if not sequences.authentication:
        return None
    texts = (instruction.text for listing in program.listings(function) for instruction in listing)
    needed = next((sequences.authentication[text] for text in texts if text in sequences.authentication), None)
    if needed is None:
        return None
    pending, seen = [(function.entry, False)], set()
    while pending:
        at, is_signed = pending.pop()
        if at == address:
            return needed if is_signed else None
        instruction = program.instruction(function.isa, at) if at in function or program.is_added(at) else None
        if instruction is None or at in seen:
            continue
        seen.add(at)
        is_signed &= not sequences.authenticates(instruction)
        is_signed |= instruction.text in sequences.authentication
        pending += [(way, is_signed) for way in program.flag_ways.get(at, ())]
        if instruction.transfer is Transfer.JUMP and isinstance(instruction.target, int):
            pending.append((instruction.target, is_signed))
        # What follows a call that never returns is reached in another way, so the jumps are followed first.
        if instruction.falls_through:
            pending.insert(0 if instruction.transfer is Transfer.CALL else len(pending), (instruction.end, is_signed))
    return needed  # Only a jump table or an exception leads there, and both do so in the function's body.
