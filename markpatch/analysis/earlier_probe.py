"""Finds the calls with which an earlier release's built-in probe writes a line, in a file that may be stripped.

That probe is a function which the call path of every site leads to. It formats a line in a buffer of 512 bytes or in an
anonymous mapping, ends it with a newline, and calls `syscall(SYS_write, 2, line, size)`.
"""

import collections
import itertools
from collections.abc import Iterator

from markpatch.analysis.program import Program
from markpatch.analysis.reachable import reachable
from markpatch.arch import ISAS
from markpatch.arch.code import CALL_SITES
from markpatch.arch.neutral import SP, Expr, Instruction, Load, Op, Trait, Transfer, bytes_pushed, without_extension
from markpatch.classes import NamedTuple
from markpatch.model import IsaName, Site

_MOST_INSTRUCTIONS = 1500  # This many are read of each function.
_DEEPEST_CALL = 4  # The probe is at most this many calls below a site.
_NEARBY = 4096  # The probe is at most this far from the other functions that the header defines.
_BUFFER_SIZES = {511, 512, 513}  # A compiler may turn a comparison with the size into one with its neighbour.
_PRIVATE_ANONYMOUS, _NEWLINE, _STANDARD_ERROR = 0x22, 10, 2


class EarlierProbe(NamedTuple):
    """What has been found of the probe."""

    writes: list[Instruction]  # the calls that may write a line; one that does something else does no harm here
    is_patched: bool  # whether it leads into code that markpatch has added to the file


class _Callee(NamedTuple):
    """A place that is called, and how many calls lead to it from the site."""

    isa: IsaName
    address: int
    depth: int


def find_earlier_probe(program: Program, site: Site) -> EarlierProbe | None:
    """Search the functions that a site's call path leads to, nearest first."""
    if site.call_path is None:
        return None
    waiting, seen = collections.deque([_Callee(site.isa, site.call_path, 0)]), set()
    while waiting:
        isa, address, depth = waiting.popleft()
        code = _reached_from(program, isa, address)
        if depth and (probe := _as_probe(program, code)):
            return probe
        for call in code:
            if depth < _DEEPEST_CALL and call.transfer is Transfer.CALL and isinstance(call.target, int):
                if call.target not in seen:
                    waiting.append(_Callee(_isa_after(program, call), call.target, depth + 1))
                seen.add(call.target)
    return None


def find_earlier_probe_near(program: Program, pointer: int) -> EarlierProbe | None:
    """Search the functions around another of the header's, for code whose calls are indirect, as in a large model."""
    isa, middle = program.elf.architecture.isa_of_pointer(pointer), program.elf.code_address(pointer)
    for address in range(middle - _NEARBY, middle + _NEARBY, isa.alignment):
        if not _may_start_function(program, isa.name, address):
            continue
        if probe := _as_probe(program, _reached_from(program, isa.name, address)):
            return probe
    return None


def _may_start_function(program: Program, isa: IsaName, address: int) -> bool:
    """Return whether a function starts at an address. Where none is known, an aligned push counts as a start."""
    if not program.elf.is_code(address):
        return False
    if (function := program.function_containing(address, isa)) and (function.name or ISAS[isa].alignment == 1):
        return function.entry == address
    instruction = program.instruction(isa, address) if ISAS[isa].alignment > 1 else None
    return instruction is not None and bytes_pushed(instruction) > 0


def _isa_after(program: Program, branch: Instruction) -> IsaName:
    """Return the instruction set at the target of a direct branch."""
    if not branch.traits & Trait.CHANGES_MODE:
        return branch.isa
    return next(isa.name for isa in program.elf.architecture.instruction_sets if isa.name != branch.isa)


def _reached_from(program: Program, isa: IsaName, start: int) -> list[Instruction]:
    """Return the instructions that direct jumps reach from an address, short of any added code."""
    code = reachable(
        program, isa, start, lambda address: program.elf.is_code(address) and not program.is_added(address)
    )
    return list(itertools.islice(code, _MOST_INSTRUCTIONS))


def _as_probe(program: Program, code: list[Instruction]) -> EarlierProbe | None:
    """Return what some code's constants and calls say of it, or None if it is not the probe."""
    constants = {constant for instruction in code for value in _values(instruction) for constant in _constants(value)}
    if not (constants >= {_PRIVATE_ANONYMOUS, _NEWLINE} and constants & _BUFFER_SIZES):
        return None
    is_patched = any(isinstance(jump.target, int) and program.is_added(jump.target) for jump in code)
    by_end = {instruction.end: instruction for instruction in code}
    writes = [call for call in code if call.transfer is Transfer.CALL and _is_given_standard_error(call, by_end)]
    return EarlierProbe(writes, is_patched) if writes or is_patched else None


def _values(instruction: Instruction) -> list[Expr]:
    return [*(value for _, value in instruction.sets), *(store.value for store in instruction.stores)]


def _constants(value: Expr) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, Op):
        for argument in value.arguments:
            yield from _constants(argument)


def _is_given_standard_error(call: Instruction, by_end: dict[int, Instruction]) -> bool:
    """Return whether the instructions before a call make 2 its second argument, or put 2 among those on the stack."""
    register, address = CALL_SITES[call.isa].arguments[1], call.address
    while (earlier := by_end.get(address)) and earlier.transfer is not Transfer.CALL:
        if ISAS[call.isa].stack_arguments:
            if _stores_standard_error(earlier):
                return True
        elif (value := dict(earlier.sets).get(register)) is not None:
            value = without_extension(value)
            if isinstance(value, Load) and value.address == SP:  # A push and a pop are shorter than a move.
                return earlier.address in by_end and _stores_standard_error(by_end[earlier.address])
            return value == _STANDARD_ERROR
        address = earlier.address
    return False


def _stores_standard_error(instruction: Instruction) -> bool:
    return any(without_extension(store.value) == _STANDARD_ERROR for store in instruction.stores)
