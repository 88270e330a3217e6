"""Finding an instruction that is to be patched, and its neighbours."""

from typing import NamedTuple

from markpatch.analysis.branch_targets import BranchTargetFinder
from markpatch.analysis.program import Function, Program
from markpatch.analysis.stripped_code import instructions_around, reached_instruction
from markpatch.arch.code import DECODERS
from markpatch.arch.neutral import Instruction, Trait
from markpatch.model import IsaName
from markpatch.patching.relocations import Pins

_UNCERTAIN = (
    "without symbols, it is not certain that an instruction starts there, or in which mode; use an unstripped file"
)


class SiteTooSmallError(Exception):
    """Code cannot be inserted at an instruction safely. The message says why."""


class Located(NamedTuple):
    """An instruction among others."""

    routine: Function
    code: list[Instruction]  # its part of the function, or in a stripped file as much of that as is certain
    position: int  # in `code`


def locate(program: Program, finder: BranchTargetFinder, address: int, known_mode: IsaName | None) -> Located:
    """`known_mode` is for an address that is sure to be an instruction's. Raises NoRoomError."""
    elf = program.elf
    if program.is_added(address):
        raise SiteTooSmallError("it is in code that markpatch has added")
    if elf.is_code(address) and not program.can_sweep(elf.isa_at(address)):
        return _without_symbols(program, finder, address, known_mode)
    routine = program.function_containing(address) if elf.is_code(address) else None
    if routine is None:
        raise SiteTooSmallError("it is in no function that symbols or unwind tables describe")
    start, end = next(span for span in routine.ranges if span[0] <= address < span[1])
    swept = program.sweep(routine.isa, start, end)
    if swept.get(address) is None:
        last = next(reversed(swept), address)
        stuck = last <= address and swept.get(last) is None and not program.is_data(address)
        raise SiteTooSmallError(
            f"the instruction at {last:#x} cannot be decoded" if stuck else "no instruction starts there"
        )
    if elf.isa_at(address) != routine.isa:
        raise SiteTooSmallError("its function has code in two modes")
    code = [instruction for instruction in swept.values() if instruction]
    while not code[-1].falls_through or code[-1].traits & Trait.PADDING:  # the padding after it can be used too
        following = program.instruction(routine.isa, code[-1].end) if elf.is_code(code[-1].end) else None
        if following is None or not following.traits & Trait.PADDING or program.function_containing(following.address):
            break
        code.append(following)
    return Located(routine, code, list(swept).index(address))


def _without_symbols(program: Program, finder: BranchTargetFinder, address: int, mode: IsaName | None) -> Located:
    if mode is None:
        reached = reached_instruction(program, address)
        if reached is None:
            raise SiteTooSmallError(_UNCERTAIN)
        mode = reached.isa
    code = instructions_around(program, finder, mode, address)
    addresses = [instruction.address for instruction in code]
    if address not in addresses:
        raise SiteTooSmallError(f"the instruction at {address:#x} cannot be decoded")
    function = program.elf.symbols.function_at(address)
    if function and function.end == code[-1].end and not code[-1].falls_through:
        filler = program.instruction(mode, function.end) if program.elf.is_code(function.end) else None
        code += (
            [filler] if filler and filler.traits & Trait.PADDING and filler.end % program.elf.pointer_size == 0 else []
        )
    # What lies before the last entrance may be data. It is kept in `code`, where it can only lead to a refusal.
    branch_targets = finder.guessed(mode, range(code[0].address, address + 1)) if DECODERS[mode].nearby else set()
    routine = Function(None, address, mode, ((max([code[0].address, *branch_targets]), code[-1].end),))
    return Located(routine, code, addresses.index(address))


def past_the_start(pins: Pins, code: list[Instruction], position: int) -> int:
    """Where to insert what is to run before an instruction.

    An indirect branch must land on its pad, and the kernel must find its tracer's hook. Neither touches the program's
    data, so the place after them is as good.
    """
    while position + 1 < len(code):
        if not code[position].traits & Trait.LANDING_PAD and not pins.is_entry_hook(code[position].address):
            break
        position += 1
    return position
