"""Tells a C++ thunk that only leads to its method from one into which the compiler has copied the method."""

from collections.abc import Collection

from markpatch.arch.code import lift
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import FunctionSymbol

_LONGEST = 256  # bytes; one that only adjusts `this` and the result is far shorter


def leads_to(elf: ElfFile, thunk: FunctionSymbol, starts: Collection[int]) -> bool:
    """Return whether a thunk jumps to or calls one of some addresses."""
    if thunk.end - thunk.start > _LONGEST or not elf.is_code(thunk.start):
        return False
    isa, address = elf.architecture.isa_of_pointer(thunk.mode_bit).name, thunk.start
    while address < thunk.end and (decoded := lift(isa, elf.read_up_to(address, LOOKAHEAD), address)):
        for instruction in decoded:
            if isinstance(instruction.target, int) and elf.code_address(instruction.target) in starts:
                return True
            address += len(instruction.code)
    return False
