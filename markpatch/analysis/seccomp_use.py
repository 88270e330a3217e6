"""Tells from a linked file's code whether it installs a seccomp filter."""

import re
from collections.abc import Iterator

from markpatch.analysis.go_code import PR_SET_SECCOMP, go_installs_filter, is_go
from markpatch.analysis.plt import import_behind
from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.call_sites import CallSites
from markpatch.arch.code import CALL_SITES
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.elf.file import ElfFile

_LIBRARY_FUNCTIONS = ("seccomp_load", "minijail_enter")
_MOST_INSTRUCTIONS = 48  # from loading a call's first argument to the call; the filter may be built in between
_WRAPPER_SIZE = 128  # bytes of prctl, in which it loads the number of its system call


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
        if any(
            _is_prctl(analysis, sites, call)
            for call in _calls_after(analysis, sites, sites.first_argument_regex(PR_SET_SECCOMP))
        ):
            return True
        for call in _calls_after(
            analysis, sites, sites.first_argument_regex(seccomp) + b"|" + sites.number_load_regex(seccomp)
        ):
            if call.traits & Trait.SYSTEM_CALL or _callee(analysis, call) in ("syscall", None):
                return True
    return False


def _calls_after(analysis: ProgramAnalysis, sites: CallSites, pattern: bytes) -> Iterator[Instruction]:
    """Yield the call, tail jump or system call that each match of a pattern runs into."""
    for block in analysis.program.blocks:
        for match in re.finditer(pattern, block.code, re.DOTALL):
            address = block.start + match.start()
            load = analysis.program.instruction(sites.isa.name, address)
            for _ in range(_MOST_INSTRUCTIONS):
                instruction = analysis.program.instruction(sites.isa.name, address)
                if instruction is None or load is None or _replaces_number(sites, load, instruction):
                    break
                leaves = instruction.transfer is not Transfer.NEXT or instruction.traits & Trait.SYSTEM_CALL
                if leaves and instruction.condition is None:
                    yield instruction
                    break
                address = instruction.end


def _replaces_number(sites: CallSites, load: Instruction, later: Instruction) -> bool:
    """Return whether an instruction surely puts another constant in the register that `load` has put one in.

    The first constant was then meant for something else, unless the convention passes even a first argument on the
    stack, where it may have been pushed meanwhile.
    """
    if sites.isa.stack_arguments or later.condition is not None or later.transfer is not Transfer.NEXT:
        return False
    loaded = {register: value for register, value in load.sets if isinstance(value, int)}
    return any(isinstance(value, int) and loaded.get(register, value) != value for register, value in later.sets)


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
