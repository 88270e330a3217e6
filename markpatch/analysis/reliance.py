"""Works out what a function's callers rely on that the calling convention does not promise.

Having seen a function, gcc keeps values in the scratch registers that it leaves alone (-fipa-ra), and aligns the stack
no more than it needs (-fipa-stack-alignment). So do the callers of those callers, and they rely on it too.
"""

from collections.abc import Iterator

from markpatch.analysis.callers import Callers, DirectCall
from markpatch.analysis.clobbers import Clobbers, CodeEntry
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.register_flow import RegisterFlow, Uses
from markpatch.arch import ISAS
from markpatch.arch.code import SCRATCH
from markpatch.arch.scratch import NO_REGISTERS, Registers

RegisterSizes = dict[str, int | None]  # None for a register whose size varies


class Reliance:
    """Answers for the calls in one file. Anything here raises UnknownCallersError."""

    def __init__(self, analysis: ProgramAnalysis, clobbers: Clobbers) -> None:
        self.clobbers = clobbers
        self.callers, self.flow = Callers(analysis, self.clobbers), RegisterFlow(analysis, self.clobbers)
        self._uses: dict[tuple[int, Registers], Uses] = {}

    def uses_after(self, call: DirectCall, registers: Registers) -> Uses:
        """Return what a caller does with some registers once a call has returned."""
        key = call.instruction.address, registers
        if key not in self._uses:
            self._uses[key] = self.flow.uses_from(call.instruction.isa, call.instruction.end, registers)
        return self._uses[key]

    def kept_across(self, call: DirectCall, candidates: Registers) -> RegisterSizes:
        """Return those of some registers whose values may be used after a call, with how many bytes of each."""
        kept: RegisterSizes = {}
        waiting, followed = [(call, candidates)], dict[int, Registers]()
        while waiting:
            call, registers = waiting.pop()
            address, scratch = call.instruction.address, SCRATCH[call.instruction.isa]
            registers = registers - self.clobbers.written(call.callee) - followed.get(address, NO_REGISTERS)
            if not registers:
                continue
            followed[address] = followed.get(address, NO_REGISTERS) | registers
            uses = self.uses_after(call, registers)
            possible = uses.inputs | uses.returned & (scratch.results if call.caller else scratch.basic)
            origins = self.flow.origins
            for name in uses.read | {name for name in possible if origins(call.caller, call.instruction, name)}:
                kept[name] = wider(kept.get(name, 0), scratch.size_of(name, self._operands(call)))
            if uses.returned:
                waiting += [(outer, uses.returned) for outer in self._outer_calls(call, uses.returned)]
        return kept

    def _operands(self, call: DirectCall) -> Iterator[str]:
        """Yield the operands of all of a caller's instructions, or of those after the call if it has no bounds."""
        start = CodeEntry(call.instruction.isa, call.caller.entry if call.caller else call.instruction.end)
        return (instruction.operands for instruction in self.clobbers.instructions(start))

    def _outer_calls(self, call: DirectCall, registers: Registers) -> list[DirectCall]:
        """Return the calls of a caller, unless it overwrites all of some registers."""
        caller = CodeEntry(call.caller.isa, call.caller.entry) if call.caller else None
        return self.callers.calls_of(caller) if caller and registers - self.clobbers.written(caller) else []

    def may_misalign(self, call: DirectCall, alignment: int) -> bool:
        """Return whether the stack may be less aligned at a call than the convention asks."""
        isa, waiting, seen = ISAS[call.instruction.isa], [call], {call.instruction.address}
        for call in waiting:  # The list grows as it is walked.
            use = self.callers.stack_use(call)
            if call.caller is None or use is None or not use.is_exact:
                return True
            if (use.size + isa.pointer_size * isa.pushes_return_address) % alignment:
                return True
            caller = CodeEntry(call.caller.isa, call.caller.entry)
            for outer in [] if self.clobbers.tree(caller).is_opaque else self.callers.calls_of(caller):
                if outer.instruction.address not in seen:
                    seen.add(outer.instruction.address)
                    waiting.append(outer)
        return False


def wider(first: int | None, second: int | None) -> int | None:
    """Return the greater of two sizes of a register, or None if either varies."""
    return None if first is None or second is None else max(first, second)
