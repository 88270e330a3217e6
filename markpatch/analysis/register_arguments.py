"""Finds the arguments that a static function takes in registers, where the ABI has them all on the stack.

Compilers pass them so when they see all of a function's callers, and keep its name.
"""

import functools

from markpatch.analysis.callers import DirectCall
from markpatch.analysis.clobbers import CodeEntry
from markpatch.analysis.register_flow import Provenance
from markpatch.analysis.reliance import Reliance
from markpatch.arch import ISAS
from markpatch.arch.code import SCRATCH, WRAPPER_CODE
from markpatch.arch.neutral import Transfer, bytes_pushed
from markpatch.arch.scratch import Registers


class RegisterArguments:
    """What one function's code, and that of its callers, shows of the registers in which it may take arguments."""

    def __init__(self, reliance: Reliance, function: CodeEntry) -> None:
        self._reliance, self._function = reliance, function
        conventions = WRAPPER_CODE[function.isa].private_conventions
        self.possible = Registers(name for convention in conventions for name in convention.registers)
        self.uses = reliance.flow.uses_from(*function, self.possible, are_arguments=True)

    @functools.cached_property
    def calls(self) -> list[DirectCall]:
        """The function's direct calls and tail calls."""
        return self._reliance.callers.known_calls_of(self._function)

    def origins(self, register: str) -> list[set[Provenance]]:
        """Return where a register's value may come from at each call."""
        return [self._reliance.flow.origins(call.caller, call.instruction, register) for call in self.calls]

    def is_set_for_it(self, register: str) -> list[bool]:
        """Return, for each call, whether the caller has set a register for nothing but that call."""
        return [
            own == {Provenance.UNREAD_WRITE} and not self._is_used_after(call, register)
            for call, own in zip(self.calls, self.origins(register), strict=True)
        ]

    @functools.cached_property
    def handed_on(self) -> Registers:
        """The registers that it pushes or leaves for a callee, and that its callers have set for that."""
        unread = self.uses.pushed | self.uses.passed
        return Registers(name for name in unread if all(self.origins(name)) and any(self.is_set_for_it(name)))

    @property
    def is_in_doubt(self) -> bool:
        """Whether it pushes a register that has a value at each call. That may only be to move the stack pointer."""
        return bool(self.calls) and any(all(self.origins(name)) for name in self.uses.pushed)

    @property
    def may_take_any(self) -> bool:
        """Whether a call by the standard convention could go wrong."""
        if self.uses.read or not self.calls:
            return bool(self.uses.read)
        # A push among those with which it starts is likely to make space, and any later one to pass an argument.
        isa, flow = self._function.isa, self._reliance.flow
        pushed = flow.uses_from(isa, self._after_first_pushes(), self.possible, are_arguments=True).pushed
        return bool(self.handed_on) or any(all(self.origins(name)) for name in pushed)

    def _after_first_pushes(self) -> int:
        """Return where the function goes on once it has made its first pushes, and has set any frame pointer."""
        isa, address = self._function
        while (instruction := self._reliance.clobbers.program.instruction(isa, address)) is not None:
            sets_frame = dict(instruction.sets).keys() <= set(ISAS[isa].frame_registers) and instruction.sets
            if instruction.transfer is not Transfer.NEXT or not (sets_frame or bytes_pushed(instruction) > 0):
                break
            address = instruction.end
        return address

    def _is_used_after(self, call: DirectCall, register: str) -> bool:
        """Return whether a caller may use a register that the function has left alone."""
        if register in self._reliance.clobbers.written(self._function) or not call.instruction.falls_through:
            return False
        uses = self._reliance.uses_after(call, Registers([register]))
        return bool(uses.inputs | uses.returned & SCRATCH[self._function.isa].results)
