"""Finds out whether a system call instruction gets its number from a constant or from a computation."""

from collections.abc import Collection, Iterator, Sequence

from markpatch.analysis.program import Program
from markpatch.arch.call_sites import CallForm, CallSites
from markpatch.arch.code import disassemble
from markpatch.arch.neutral import Expr, Instruction, Load, Op, Transfer, without_extension
from markpatch.elf.file import ElfFile
from markpatch.model import IsaName

# Wherever decoding starts, it falls into step with the real instructions within a few of them.
_TRIAL_DISTANCES = (32, 36, 44)
_LONGEST_INTERRUPTIBLE = 24  # Such a function has at most this many instructions before its system call.
_FLAG_TEST_LENGTH = 3  # It loads its flag at most this many instructions before it branches on that.


def may_make(program: Program, sites: CallSites, form: CallForm, address: int, numbers: Collection[int]) -> bool:
    """Return whether the bytes at an address are a system call that may have one of some numbers, and can be hooked.

    A number that comes from an argument, from memory or from arithmetic may be any. This needs the bounds of the
    function, from a symbol or an unwind table.
    """
    isa = sites.isa.name
    trials = (_instruction_starts(program.elf, isa, address - distance, address) for distance in _TRIAL_DISTANCES)
    nearby = next(filter(None, trials), None)
    if nearby is None:
        return False  # The bytes are part of some other instruction, as most are.
    source = _source_of_number(program, sites, form, nearby)
    if isinstance(source, int) and source not in numbers:
        return False  # This settles most real calls, without a search for their function.
    call = program.instruction(isa, address)
    if call is None or isinstance(call.target, int):
        return False  # A call of the C library's helper is known only by the constant before it.
    function = program.function_containing(address, isa) if program.can_sweep(isa) else None
    if function is None or function.isa != isa or address not in function or program.is_data(address):
        return False
    start = next(start for start, end in function.ranges if start <= address < end)
    earlier = _instruction_starts(program.elf, isa, start, address)
    if not earlier:
        return False
    source = _source_of_number(program, sites, form, earlier)
    if isinstance(source, int):
        return source in numbers
    if any(source == other.neutral_number for other in sites.forms):
        return False  # This is a C library's helper for the instruction. Its callers count as the system calls.
    return not _is_interruptible(program, isa, earlier)


def _instruction_starts(elf: ElfFile, isa: IsaName, start: int, end: int) -> list[int]:
    """Return the addresses of the instructions from `start` on, or none unless one of them ends exactly at `end`."""
    starts, address = [], start
    if elf.is_code(start):
        for line in disassemble(isa, elf.read_up_to(start, end - start), start):
            starts.append(address)
            address += line.size
    return starts if address == end else []


def _source_of_number(program: Program, sites: CallSites, form: CallForm, earlier: Sequence[int]) -> Expr | None:
    """Follow a call's number backwards through copies, in the order of addresses.

    The result is a constant, the register that has the number as the function begins, or None if it is computed.
    """
    register = form.neutral_number
    for instruction in _backwards(program, sites.isa.name, earlier):
        may_be_result = instruction.transfer is Transfer.CALL and register in (form.neutral_number, sites.arguments[0])
        if may_be_result and not _calls_thunk(program, instruction, register):
            return None
        value = dict(instruction.sets).get(register)
        if value is None:
            continue
        if instruction.condition is not None:
            return None
        value = without_extension(value)
        if not isinstance(value, str):
            return _constant(program.elf, value)
        register = value
    return register


def _calls_thunk(program: Program, call: Instruction, register: str) -> bool:
    """Return whether a call is to one instruction that leaves a register alone, such as a program counter thunk."""
    first = program.instruction(call.isa, call.target) if isinstance(call.target, int) else None
    second = program.instruction(call.isa, first.end) if first else None
    return bool(first and second and second.transfer is Transfer.RETURN and register not in dict(first.sets))


def _backwards(program: Program, isa: IsaName, addresses: Sequence[int]) -> Iterator[Instruction]:
    """Yield instructions from the last to the first, without the epilogues among them, which restore registers."""
    is_in_epilogue = False
    for address in reversed(addresses):
        instruction = program.instruction(isa, address)
        if instruction is None:
            continue
        if instruction.transfer is not Transfer.NEXT:
            is_in_epilogue = instruction.transfer is Transfer.RETURN and instruction.condition is None
        if not is_in_epilogue:
            yield instruction


def _constant(elf: ElfFile, value: Expr) -> int | None:
    """Return the value of an immediate, of a register's xor with itself, or of a constant that lies among the code."""
    if isinstance(value, Op) and value.name == "xor" and value.arguments[0] == value.arguments[1]:
        return 0
    if isinstance(value, Load) and isinstance(value.address, int) and elf.is_code(value.address):
        return int.from_bytes(elf.read_up_to(value.address, value.size), "little")
    return value if isinstance(value, int) else None


def _is_interruptible(program: Program, isa: IsaName, earlier: Sequence[int]) -> bool:
    """Return whether a short function tests a flag in memory, and then makes its system call.

    That is how a C library writes a cancellation point. Its signal handler checks whether the program counter lies
    between the test and the call, so the call must not be moved into a trampoline.
    """
    if len(earlier) > _LONGEST_INTERRUPTIBLE:
        return False
    code = [instruction for address in earlier if (instruction := program.instruction(isa, address))]
    for index, instruction in enumerate(code):
        if instruction.transfer is Transfer.JUMP and instruction.condition is not None:
            test = code[max(index - _FLAG_TEST_LENGTH, 0) : index]
            if any(_loads_through_pointer(value) for each in test for _, value in each.sets):
                return True
    return False


def _loads_through_pointer(value: Expr) -> bool:
    """Return whether a value depends on the memory that a register points to, with no offset."""
    if isinstance(value, Op):
        return any(map(_loads_through_pointer, value.arguments))
    return isinstance(value, Load) and isinstance(value.address, str)
