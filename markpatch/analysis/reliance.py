"""Works out what a function's callers rely on that the calling convention does not promise.

Having seen a function, gcc keeps values in the scratch registers that it leaves alone (-fipa-ra), and aligns the stack
no more than it needs (-fipa-stack-alignment). So do the callers of those callers, and they rely on it too.
"""

from markpatch.analysis.callers import Callers, DirectCall
from markpatch.analysis.clobbers import Clobbers, CodeEntry
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.register_flow import RegisterFlow, Uses
from markpatch.arch import ISAS
from markpatch.arch.code import SCRATCH
from markpatch.arch.scratch import NO_REGISTERS, Registers, RegisterSizes


class Reliance:
    """Answers for the calls in one file. Anything here raises UnknownCallersError."""

    def __init__(self, analysis: ProgramAnalysis, clobbers: Clobbers) -> None:
        self.clobbers = clobbers
        self.callers, self.flow = Callers(analysis, self.clobbers), RegisterFlow(analysis, self.clobbers)
        self._sizes: dict[CodeEntry, RegisterSizes] = {}
        self._uses: dict[tuple[int, Registers], Uses] = {}

    def uses_after(self, call: DirectCall, registers: Registers) -> Uses:
        """Return what a caller does with some registers once a call has returned."""
        key = call.instruction.address, registers
        if key not in self._uses:
            self._uses[key] = self.flow.uses_from(call.instruction.isa, call.instruction.end, registers)
        return self._uses[key]

    def kept_across(self, call: DirectCall, candidates: Registers, is_thorough: bool = True) -> RegisterSizes:
        """Return those of some registers whose values may be used after a call, with how many bytes of each.

        Unless `is_thorough`, the callers' code is not followed, and they are taken to use all that they can.
        """
        kept: RegisterSizes = {}
        waiting, followed = [(call, candidates)], dict[int, Registers]()
        while waiting:
            call, registers = waiting.pop()
            address, scratch = call.instruction.address, SCRATCH[call.instruction.isa]
            registers = registers - self.clobbers.written(call.callee) - followed.get(address, NO_REGISTERS)
            if not registers:
                continue
            followed[address] = followed.get(address, NO_REGISTERS) | registers
            if is_thorough:
                uses = self.uses_after(call, registers)
            else:
                uses = Uses(read=registers & scratch.basic.union(self._unusual_sizes(call)), returned=registers)
            outer_calls = self._outer_calls(call, uses.returned)
            possible = uses.inputs | uses.returned & self._unseen_results(call, has_outer_calls=bool(outer_calls))
            with_values = {
                name for name in possible - uses.read if self.flow.origins(call.caller, call.instruction, name)
            }
            for name in uses.read | with_values:
                sizes = self._unusual_sizes(call) if name in scratch.vectors or name not in scratch.basic else {}
                kept[name] = wider(kept.get(name, 0), sizes.get(name, scratch.size_of(name)))
            waiting += [(outer, uses.returned) for outer in outer_calls]
        return {name: size for name, size in kept.items() if size != 0}

    def _unseen_results(self, call: DirectCall, has_outer_calls: bool) -> Registers:
        """Return the registers that may be used after a caller returns, other than as its own callers show.

        Those show whether a register that the caller never writes holds a floating-point or a second result.
        """
        scratch, caller = SCRATCH[call.instruction.isa], call.caller
        if caller is None:
            return scratch.basic
        if not has_outer_calls:
            return scratch.results
        written = self.clobbers.written(CodeEntry(caller.isa, caller.entry))
        return scratch.results & written | {ISAS[caller.isa].result_register}

    def _unusual_sizes(self, call: DirectCall) -> RegisterSizes:
        """Return those of all of a caller's code, or of the code after the call if it has no bounds."""
        start = CodeEntry(call.instruction.isa, call.caller.entry if call.caller else call.instruction.end)
        if start not in self._sizes:
            self._sizes[start] = SCRATCH[start.isa].unusual_sizes(self.clobbers.instructions(start))
        return self._sizes[start]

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
