"""Finds where a recording stub need not keep the processor's flags, because the code after it sets them all anew."""

from markpatch.arch.code import FIELD_CODE, lift
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.elf.file import ElfFile
from markpatch.model import IsaName
from markpatch.patching.target import CodeSpace

_MOST_INSTRUCTIONS = 8


class FlagLiveness:
    """Follows the code from a place in a trampoline, and on into the file's own.

    It trusts no calling convention, since assembly can pass a flag to a function or return one.
    """

    def __init__(self, elf: ElfFile, trampolines: CodeSpace, isa: IsaName) -> None:
        self._elf, self._trampolines, self._isa = elf, trampolines, isa

    def may_be_live(self, address: int) -> bool:
        """Return False only if each flag is sure to be set before anything reads it."""
        field_code = FIELD_CODE[self._isa]
        unset = field_code.flags
        for _ in range(_MOST_INSTRUCTIONS):
            if (instruction := self._instruction_at(address)) is None:
                return True
            use = field_code.flag_use(instruction)
            if use.reads & unset:
                return True
            if not (unset := unset - use.sets):
                return False
            if instruction.transfer is Transfer.NEXT:
                address = instruction.end
            elif (target := self._way_into_file(instruction)) is not None:
                address = target
            else:
                return True
        return True

    def _instruction_at(self, address: int) -> Instruction | None:
        if self._elf.is_code(address):
            code = self._elf.read_up_to(address, LOOKAHEAD)
        else:
            code = self._trampolines.code_at(address, LOOKAHEAD)
        return next(iter(lift(self._isa, code, address)), None)

    def _way_into_file(self, instruction: Instruction) -> int | None:
        """Return the target of a plain jump, if that is in the file. Another stub may not have been written yet."""
        target = instruction.target
        is_plain = instruction.transfer is Transfer.JUMP and instruction.condition is None
        return target if is_plain and isinstance(target, int) and self._elf.is_code(target) else None
