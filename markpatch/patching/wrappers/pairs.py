"""A wrapped function and its wrapper, with what is known of each. It is worked out only when it is asked for."""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING

from markpatch.analysis.calls import pc_thunk_register
from markpatch.analysis.clobbers import Clobbers, CodeEntry, callee_of
from markpatch.analysis.listing import Role
from markpatch.analysis.no_return import NoReturnAnalysis
from markpatch.analysis.plain_imports import results_of
from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.reachable import reachable
from markpatch.analysis.register_flow import RegisterFlow
from markpatch.analysis.reliance import Reliance
from markpatch.analysis.returned_values import KnownValues, states_at_returns
from markpatch.analysis.stack_arguments import stack_argument_size
from markpatch.arch import ISAS
from markpatch.arch.code import SCRATCH, WRAPPER_CODE
from markpatch.arch.neutral import Transfer
from markpatch.arch.scratch import NO_REGISTERS, Registers
from markpatch.elf.file import ElfFile
from markpatch.elf.objects import ObjectFile
from markpatch.elf.patch_records import REAL_PREFIX
from markpatch.elf.symbols import Symbol
from markpatch.errors import RefusedError
from markpatch.patching.wrappers.targets import WrappedFunction, refusal

if TYPE_CHECKING:
    from markpatch.patching.wrappers.prototypes import Prototype

_MOST_DISPLACED = 9  # bytes from a function's start in which a call can begin under the jump, after a landing pad


class WrapperPair:
    """A function of the target, and the function of a FIX that is to take its calls."""

    def __init__(self, wrapped: WrappedFunction, analysis: ProgramAnalysis, fix: ObjectFile, symbol: Symbol) -> None:
        """`analysis` is that of the target, and `symbol` the wrapper's in `fix`."""
        self.name, self.elf, self.function = wrapped
        self.analysis, self.fix = analysis, fix
        self.fix_analysis = ProgramAnalysis(Program(fix))
        self.original = CodeEntry(self.function.isa, self.function.entry)
        self.wrapper = CodeEntry(fix.architecture.isa_of_pointer(symbol.value).name, fix.code_address(symbol.value))
        self.scratch = SCRATCH[self.function.isa]
        self.clobbers = Clobbers(analysis)

    def refusal(self, why: str) -> RefusedError:
        """Return the error for a pair that cannot be joined."""
        return refusal(self.elf, self.name, why)

    @functools.cached_property
    def reliance(self) -> Reliance:
        """The analysis of the target's callers."""
        return Reliance(self.analysis, self.clobbers)

    @functools.cached_property
    def _fix_clobbers(self) -> Clobbers:
        """The analysis of the FIX. The original overwrites nothing that its callers do not expect it to.

        But a callee may have a wrapper too, which knows those callers by the return address. A tail call of the
        original no longer has that address, and nor may a call among its displaced instructions.
        """
        branches = list(self.clobbers.instructions(self.original, Role.JUMP_OUT | Role.CALL))
        jumps = (each.target for each in branches if each.transfer is Transfer.JUMP and isinstance(each.target, int))
        calls = (each for each in branches if each.transfer is Transfer.CALL)
        displaced = (each for each in calls if 0 <= each.address - self.function.entry < _MOST_DISPLACED)
        is_hidden = any(target not in self.function for target in jumps) or any(
            ISAS[call.isa].pushes_return_address and not pc_thunk_register(self.clobbers.program, call)
            for call in displaced
        )
        return Clobbers(self.fix_analysis, () if is_hidden else [REAL_PREFIX + self.name])

    @functools.cached_property
    def touched_by_wrapper(self) -> Registers:
        """The scratch registers that the wrapper may change, other than by calling the original."""
        return self._fix_clobbers.touched(self.wrapper)

    @functools.cached_property
    def _fix_clobbers_alone(self) -> Clobbers:
        """The analysis of the FIX in which a call of the original always leaves every register as it is."""
        return Clobbers(self.fix_analysis, [REAL_PREFIX + self.name])

    @functools.cached_property
    def wrapper_flow(self) -> RegisterFlow:
        """The flow of registers through the FIX."""
        return RegisterFlow(self.fix_analysis, self._fix_clobbers_alone)

    @functools.cached_property
    def wrapper_ends(self) -> list[KnownValues] | None:
        """What is known at each of the wrapper's returns, if they can all be found. The original is harmless."""
        return states_at_returns(self.fix_analysis, self._fix_clobbers_alone, self.wrapper)

    def results_of_last_call(self, end: KnownValues) -> Registers:
        """Return the registers in which the wrapper's last call on some path, unless of the original, may return."""
        call, clobbers = end.last_call, self._fix_clobbers_alone
        if call is None or clobbers.is_harmless(call):
            return NO_REGISTERS
        if clobbers.leads_outside(call) or not isinstance(call.target, int):
            return results_of(call.isa, clobbers.import_of(call))
        return self.left_by(callee_of(call))

    def left_by(self, function: CodeEntry) -> Registers:
        """Return the registers that a function of the FIX writes and returns with. Those of assembly do not count."""
        left, unread = self.wrapper_flow.left_for_caller(function)
        return left if unread <= self.scratch.results else NO_REGISTERS

    @property
    def wrapper_may_throw(self) -> bool:
        """Whether the FIX throws an exception and catches none, and the wrapper may reach that."""
        throws = self.fix.symbols.named("__cxa_throw") and not self.fix.symbols.named("__cxa_begin_catch")
        return bool(throws) and not self._fix_clobbers_alone.tree(self.wrapper).is_whole

    @property
    def never_returns(self) -> bool:
        """Whether the original is certain not to return."""
        if any(each.transfer is Transfer.RETURN for each in self.clobbers.instructions(self.original, Role.RETURN)):
            return False  # That is the quick answer for most functions.
        if not NoReturnAnalysis(self.analysis).function_never_returns(*self.original):
            return False
        reached = reachable(self.clobbers.program, *self.original, self.clobbers.is_own_code)
        return not any(map(self.clobbers.forged_return, reached))  # A return thunk looks like an endless loop.

    @property
    def is_unused(self) -> bool:
        """Whether nothing calls the original, exports it or takes its address."""
        from markpatch.analysis.function_uses import FunctionUses

        is_exported = self.elf.dynamic_symbols.named(self.function.name or "")
        return not is_exported and FunctionUses(self.analysis).is_unused(self.function)

    def read_by_wrapper(self, registers: Registers) -> Registers:
        """Return those of some registers whose values at its entry the wrapper's own instructions use."""
        flow = RegisterFlow(self.fix_analysis, Clobbers(self.fix_analysis))
        return flow.uses_from(*self.wrapper, registers).read

    @functools.cached_property
    def wrapper_prototype(self) -> Prototype | None:
        """The wrapper's prototype, if the FIX has debug information."""
        return _prototype(self.fix, self.wrapper)

    @functools.cached_property
    def original_prototype(self) -> Prototype | None:
        """The original's prototype, if the target has debug information."""
        return _prototype(self.elf, self.original)

    @property
    def prototype(self) -> Prototype | None:
        """The prototype that the two share, if either has debug information."""
        return self.wrapper_prototype or self.original_prototype

    @functools.cached_property
    def stack_size(self) -> int | None:
        """At least as many bytes as the two use of the standard convention's stack arguments, if that is fixed."""
        if self.prototype:
            return self.prototype.stack_size
        sizes = self.stack_used_by_original, self.stack_used_by_wrapper
        return None if sizes[0] is None or sizes[1] is None else max(sizes[0], sizes[1])

    @property
    def stack_used_by_original(self) -> int | None:
        """How many bytes of stack arguments the original's code uses, if that can be told."""
        return stack_argument_size(self.clobbers, self.original, may_hand_on=False)

    @property
    def stack_used_by_wrapper(self) -> int | None:
        """The same for the wrapper, apart from those that it leaves in place for the original."""
        return stack_argument_size(self._fix_clobbers_alone, self.wrapper, may_hand_on=True)

    @property
    def popped_by_wrapper(self) -> int | None:
        """How many bytes of arguments the wrapper takes off the stack, or None if it has no return of its own."""
        return _popped_by(self._fix_clobbers_alone, self.wrapper)

    @property
    def popped_by_original(self) -> int | None:
        """The same for the original."""
        return _popped_by(self.clobbers, self.original)

    @property
    def is_local(self) -> bool:
        """Whether a compiler may have seen every call of the original, and so have changed how it is called."""
        symbol = self.elf.symbols.function_at(self.function.entry)
        return symbol is None or not self.elf.symbols.is_global(symbol)

    @property
    def compilers(self) -> bytes:
        """The text in which the target's compilers have left their names."""
        return compilers_of(self.elf)

    @property
    def may_be_by_clang(self) -> bool:
        """Whether clang may have compiled the original. Without debug information, only the file's notes tell."""
        if b"clang" not in self.compilers:
            return False
        return not (self.original_prototype and self.original_prototype.is_by_gcc)


def compilers_of(elf: ElfFile) -> bytes:
    """Return the text in which a file's compilers have left their names, unless that has been stripped."""
    return elf.contents_named(".comment") + elf.symbol_file.contents_named(".comment")


def _popped_by(clobbers: Clobbers, function: CodeEntry) -> int | None:
    """Return how many bytes a function's own return pops, or else that of a function which it jumps to."""
    reached = reachable(clobbers.program, *function, clobbers.is_own_code)
    returns = (each for each in reached if each.transfer is Transfer.RETURN)
    own = (each for each in clobbers.instructions(function, Role.RETURN) if each.transfer is Transfer.RETURN)
    return next(map(WRAPPER_CODE[function.isa].popped_by, itertools.chain(own, returns)), None)


def _prototype(elf: ElfFile, function: CodeEntry) -> Prototype | None:
    if not elf.dwarf_file.has_debug_information:
        return None
    from markpatch.patching.wrappers.prototypes import prototype_at

    return prototype_at(elf, *function)
