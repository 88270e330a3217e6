"""Decides which calls never return.

Compilers put unrelated code after such a call, and the analysis must not treat that code as reached from it.
"""

import re

from markpatch.analysis.plt import import_behind
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.elf.objects import ObjectFile
from markpatch.model import IsaName
from markpatch.regexes import regex

_PLAIN_NAMES = """
    abort exit _exit _Exit quick_exit pthread_exit thrd_exit err errx verr verrx longjmp _longjmp siglongjmp _siglongjmp
    __longjmp_chk __assert_fail __assert_perror_fail __stack_chk_fail __stack_chk_fail_local __chk_fail __chk_fail_local
    __fortify_fail __fortify_fail_local _Unwind_Resume __cxa_throw __cxa_rethrow __cxa_end_cleanup __cxa_bad_cast
    __cxa_bad_typeid __cxa_call_unexpected __cxa_throw_bad_array_new_length
"""
_NAMES = frozenset(_PLAIN_NAMES.split())
_FAMILY_PREFIXES = "_ZSt", "__asan", "__msan", "__ubsan"  # Few files have these, and so need the pattern compiled.
_FAMILIES = regex(
    r"""_ZSt9terminatev | _ZSt\d+__throw_\w+ | _ZSt21__glibcxx_assert_fail\w+
    | __asan_report_(exp_)?(load|store)(\d+|_n) | __msan_warning\w*_noreturn
    | __ubsan_handle_(\w+_abort | builtin_unreachable | missing_return)""",
    re.VERBOSE,
)
# Only as a module's imports: a program's own function of such a name may return.
_KERNEL_NAMES = ("panic", "fortify_panic", "do_exit", "kthread_exit", "__module_put_and_kthread_exit")
_DEEPEST = 4  # of calls within calls
_LONGEST_STUB = 64  # bytes


def is_known_not_to_return(name: str) -> bool:
    """Return whether a function of the standard libraries, by its name, never returns."""
    return name in _NAMES or (name.startswith(_FAMILY_PREFIXES) and bool(_FAMILIES.fullmatch(name)))


class NoReturnAnalysis:
    """Decides from a callee's name or its code whether it can return. Each callee is judged once."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        self._analysis = analysis
        self._program = analysis.program
        self._verdicts = analysis.never_returning

    def never_returns(self, call: Instruction, depth: int = 0) -> bool:
        """Return whether the target of a direct call or jump is certain not to return."""
        target = call.target
        if not isinstance(target, int) or depth > _DEEPEST:
            return False
        elf = self._program.elf
        if not elf.is_code(target):
            name, is_module = elf.import_at(target) or "", isinstance(elf, ObjectFile) and elf.is_kernel_module
            return is_known_not_to_return(name) or (is_module and name in _KERNEL_NAMES)
        if target not in self._verdicts:
            self._verdicts[target] = False  # for a function that calls itself
            isa = ISAS[call.isa].other_mode if call.traits & Trait.CHANGES_MODE else call.isa
            self._verdicts[target] = self.function_never_returns(isa, target, depth)
        return self._verdicts[target]

    def function_never_returns(self, isa: IsaName, address: int, depth: int = 0) -> bool:
        """Return whether the function at an address never returns."""
        elf = self._program.elf
        if elf.is_in_plt(address) and (name := import_behind(self._analysis, isa, address)):
            return is_known_not_to_return(name)
        function = self._program.function_containing(address, isa)
        name = function.name if function and function.entry == address else None
        # Without sections, a long function may be the whole PLT.
        is_long = function and function.entry == address and function.part_at(address)[1] > address + _LONGEST_STUB
        if not name and not (is_long and elf.sections):
            name = import_behind(self._analysis, isa, address)
        if is_known_not_to_return(name or ""):
            return True
        if function is None or function.entry != address or not self._program.can_sweep(isa):
            return False
        return not self._may_return(function, depth)

    def _may_return(self, function: Function, depth: int) -> bool:
        """Return whether any path from a function's entry comes to a return, or to code that cannot be followed."""
        waiting, seen = [function.entry], set()
        listing = self._program.listing(function.isa, *function.part_at(function.entry))
        while waiting:
            if (address := waiting.pop()) in seen:
                continue
            seen.add(address)
            if targets := self._analysis.switches.get(address) or self._analysis.slot_sites.get(address):
                waiting += targets
                continue
            instruction = listing.instruction_at(address) or self._program.instruction(function.isa, address)
            if instruction is None or instruction.transfer is Transfer.RETURN:
                return True
            goes_on = instruction.falls_through
            if instruction.transfer is Transfer.JUMP and instruction.target in function:
                assert isinstance(instruction.target, int)
                waiting.append(instruction.target)
            elif instruction.transfer is Transfer.JUMP and not self.never_returns(instruction, depth + 1):
                return True
            elif instruction.transfer is Transfer.CALL and instruction.condition is None:
                # A function that ends in a call was compiled in the knowledge that it does not return.
                is_last = instruction.end not in function or self._program.is_data(instruction.end)
                goes_on = not is_last and not self.never_returns(instruction, depth + 1)
            if goes_on and instruction.end not in function:
                return True
            if goes_on:
                waiting.append(instruction.end)
        return False
