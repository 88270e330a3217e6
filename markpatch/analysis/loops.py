"""Tells whether an instruction may run more than once in one call of its function."""

from markpatch.analysis.program import Program
from markpatch.arch.neutral import Transfer


def may_repeat(program: Program, address: int) -> bool:
    """Return whether the instruction that holds an address may be in a loop. That is so wherever it is not known."""
    function = program.function_containing(address)
    if function is None or not program.can_sweep(function.isa):
        return True
    code = {instruction.address: instruction for listing in program.listings(function) for instruction in listing}
    first = next((each for each in code.values() if each.address <= address < each.end), None)
    if first is None:
        return True
    reached, waiting = set[int](), [first]
    while waiting:
        instruction = waiting.pop()
        following = [instruction.end] if instruction.falls_through else []
        following += program.flag_ways.get(instruction.address, ())
        if instruction.transfer is Transfer.JUMP:
            if not isinstance(instruction.target, int):
                return True
            following.append(instruction.target)
        waiting += [code[at] for at in following if at in code and at not in reached]
        reached.update(following)
    return first.address in reached
