"""Tells from a linked file's code whether it installs a seccomp filter."""

import os
import re
from collections.abc import Iterator

from markpatch.analysis.go_code import PR_SET_SECCOMP, go_installs_filter, is_go
from markpatch.analysis.plt import import_behind
from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.call_sites import CallSites
from markpatch.arch.code import CALL_SITES
from markpatch.arch.neutral import SP, Expr, Instruction, Trait, Transfer, bytes_pushed, without_extension
from markpatch.elf.file import ElfFile

_LIBRARY_FUNCTIONS = ("seccomp_load", "minijail_enter")
_MOST_INSTRUCTIONS = 48  # from loading a call's first argument to the call; the filter may be built in between
_HELPER_LENGTH = 3  # instructions of a helper such as __libc_do_syscall, up to the one that takes the number
_WRAPPER_SIZE = 128  # bytes of prctl, in which it loads the number of its system call


def installs_filter_with_libraries(elf: ElfFile) -> bool:
    """Return whether a linked file installs a seccomp filter, or any library that it would load on this host."""
    from markpatch.elf.link_map import LinkMap

    return any(map(installs_filter, [elf, *LinkMap(elf, os.environ).libraries]))


def installs_filter(elf: ElfFile) -> bool:
    """Return whether a file calls libseccomp or minijail, prctl(PR_SET_SECCOMP), or the seccomp system call."""
    if elf.imports(*_LIBRARY_FUNCTIONS) or (is_go(elf) and go_installs_filter(elf)):
        return True
    if elf.needed and not elf.imports("prctl", "__prctl_time64", "syscall"):
        return False
    analysis = ProgramAnalysis(Program(elf))
    for isa in elf.architecture.instruction_sets:
        sites = CALL_SITES[isa.name]
        seccomp = sites.watched["seccomp"]
        for run in _runs_from(analysis, sites, sites.first_argument_regex(PR_SET_SECCOMP)):
            if _is_first_argument(sites, run) and _is_prctl(analysis, sites, run[-1]):
                return True
        loads = sites.first_argument_regex(seccomp) + b"|" + sites.number_load_regex(seccomp)
        if any(_selects_system_call(analysis, sites, run) for run in _runs_from(analysis, sites, loads)):
            return True
    return False


def _runs_from(analysis: ProgramAnalysis, sites: CallSites, pattern: bytes) -> Iterator[list[Instruction]]:
    """Yield the instructions from each match of a pattern up to the call, tail jump or system call that follows."""
    for block in analysis.program.blocks:
        for match in re.finditer(pattern, block.code, re.DOTALL):
            run: list[Instruction] = []
            address = block.start + match.start()
            for _ in range(_MOST_INSTRUCTIONS):
                instruction = analysis.program.instruction(sites.isa.name, address)
                if instruction is None:
                    break
                run.append(instruction)
                leaves = instruction.transfer is not Transfer.NEXT or instruction.traits & Trait.SYSTEM_CALL
                if leaves and instruction.condition is None:
                    yield run
                    break
                address = instruction.end


def _holders(run: list[Instruction]) -> set[str]:
    """Return the registers that may have the constant which a run's first instruction loads, as its last begins."""
    holders = {register for register, value in run[0].sets if isinstance(without_extension(value), int)}
    for instruction in run[1:-1]:
        copies = {register for register, value in instruction.sets if _is_among(value, holders)}
        if instruction.condition is None:
            holders -= dict(instruction.sets).keys()
        holders |= copies
    return holders


def _is_among(value: Expr, registers: set[str]) -> bool:
    """Return whether a value is a copy of one of some registers."""
    source = without_extension(value)
    return isinstance(source, str) and source in registers


def _is_first_argument(sites: CallSites, run: list[Instruction]) -> bool:
    """Return whether the constant that a run starts with is the first argument of the call that it ends with."""
    if not sites.isa.stack_arguments:
        return sites.arguments[0] in _holders(run)
    pushes = [index for index, instruction in enumerate(run[:-1]) if _writes_top_of_stack(instruction)]
    if not pushes:
        return False
    last = pushes[-1]
    return last == 0 or _is_among(run[last].stores[0].value, _holders(run[: last + 1]))


def _writes_top_of_stack(instruction: Instruction) -> bool:
    return any(bytes_pushed(instruction) > 0 or store.address == SP for store in instruction.stores)


def _selects_system_call(analysis: ProgramAnalysis, sites: CallSites, run: list[Instruction]) -> bool:
    """Return whether the constant that a run starts with is the number of a system call that it ends with.

    That may be an instruction, a call of `syscall`, or a call of a C library's helper, which has its own register.
    """
    call = run[-1]
    numbers = _holders(run) & {form.neutral_number for form in sites.forms}
    if call.traits & Trait.SYSTEM_CALL:
        return bool(numbers)
    if _is_first_argument(sites, run) and _callee(analysis, call) in ("syscall", None):
        return True
    return bool(numbers) and _is_helper(analysis, sites, call, numbers)


def _is_helper(analysis: ProgramAnalysis, sites: CallSites, call: Instruction, numbers: set[str]) -> bool:
    """Return whether a call is to code that at once makes the system call whose number is in one of some registers."""
    if any(re.fullmatch(form.pattern, call.code, re.DOTALL) for form in sites.forms):
        return True
    address = call.target
    for _ in range(_HELPER_LENGTH):
        instruction = analysis.program.instruction(call.isa, address) if isinstance(address, int) else None
        if instruction is None or instruction.transfer is not Transfer.NEXT:
            break
        if any(_is_among(value, numbers) for _, value in instruction.sets):
            following = analysis.program.instruction(call.isa, instruction.end)
            return bool(following and following.traits & Trait.SYSTEM_CALL)
        address = instruction.end
    return False


def _callee(analysis: ProgramAnalysis, call: Instruction) -> str | None:
    """Return the name of the function that a call leads to.

    The result is None for an unnamed function of a static program, which could be any, and "" for any other unknown
    target.
    """
    elf, target = analysis.elf, call.target
    if call.transfer not in (Transfer.CALL, Transfer.JUMP):
        return ""
    if not isinstance(target, int):  # as with -fno-plt
        return import_behind(analysis, call.isa, call.address) or ""
    names = (import_behind(analysis, isa.name, target) for isa in elf.architecture.instruction_sets)
    function = elf.symbols.function_at(target)
    if name := next(filter(None, names), None):
        return name
    if function:
        return function.name
    return None if call.transfer is Transfer.CALL and not elf.needed else ""


def _is_prctl(analysis: ProgramAnalysis, sites: CallSites, call: Instruction) -> bool:
    """Return whether a call is to prctl, judging by the callee's name or else by the system call that it makes."""
    name = _callee(analysis, call)
    if name is None and isinstance(call.target, int):
        code = analysis.elf.read_up_to(call.target, _WRAPPER_SIZE)
        return any(
            re.search(CALL_SITES[isa.name].number_load_regex(sites.watched["prctl"]), code, re.DOTALL)
            for isa in analysis.elf.architecture.instruction_sets
        )
    return "prctl" in (name or "")
