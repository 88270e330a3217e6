"""Finds the system call instructions with which a file's code may confine its process or drop its privileges."""

import functools
import re
from collections.abc import Iterable, Iterator

from markpatch.analysis.program import Program
from markpatch.analysis.system_call_numbers import may_make
from markpatch.arch.call_sites import CallForm, CallSites
from markpatch.arch.code import CALL_SITES, disassemble, lift
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.classes import replace
from markpatch.elf.file import ElfFile
from markpatch.model import Immediate, IsaName, Operand, Register
from markpatch.native.byte_search import find_in_code
from markpatch.probes.usdt import DeclaredSite

_LOOK_BACK = 160  # In the usual forms, the number is loaded at most this many bytes before the call.
_LONGEST_CALL = 8  # A pattern may look ahead to this many bytes of the call's own instruction.


def calls_in_function(file: ElfFile, pointer: int) -> list[DeclaredSite]:
    """Return a point for each system call of a small wrapper, such as the C library's prctl."""
    function = file.symbols.function_at(file.code_address(pointer))
    if function is None:
        return []
    sites = CALL_SITES[file.architecture.isa_of_pointer(pointer).name]
    code = file.read_up_to(function.start, function.end - function.start)
    points = []
    for form, at in _matches(sites, code, function.start):
        before = at - len(sites.zeroing)
        # Moving a short instruction, as setrlimit has here, takes a search of the whole file for branches to it.
        if sites.zeroing and code[before:at] == sites.zeroing and _leads_to(sites.isa.name, code, 0, before):
            point = _point(sites, form, function.start + before)
            number, first, *others = point.operands
            points.append(point._replace(operands=(number, replace(first, place=Immediate(0)), *others)))
        elif _leads_to(sites.isa.name, code, 0, at):
            points.append(_point(sites, form, function.start + at))
    return points


def watched_calls(file: ElfFile) -> Iterator[DeclaredSite]:
    """Yield a point for each instruction that may make a call which the tracing agent watches.

    The usual forms are known by their bytes, even where no function's bounds are. For any other instruction, the
    number is traced back to its source.
    """
    program = Program(file)
    for isa in file.architecture.instruction_sets:
        sites = CALL_SITES[isa.name]
        for form in sites.forms:
            for address in _addresses_of(file, form):
                if address % isa.alignment or any(low <= address < high for low, high in file.added_ranges):
                    continue
                code, at = _code_around(file, address)
                if _has_usual_form(sites, code, at) or may_make(program, sites, form, address, sites.watched.values()):
                    yield _point(sites, form, address)


def _addresses_of(file: ElfFile, form: CallForm) -> Iterator[int]:
    """Yield the address of all that looks like one form of system call in a file's code."""
    if form.fixed_bytes:
        yield from find_in_code(file, form.fixed_bytes)
        return
    for start, end in file.code_ranges:
        for match in re.finditer(form.pattern, file.read_up_to(start, end - start), re.DOTALL):
            yield start + match.start(1)


def _code_around(file: ElfFile, address: int) -> tuple[bytes, int]:
    """Return the bytes in which the usual forms of a system call may lie, and the call's offset among them."""
    start, end = next((start, end) for start, end in file.code_ranges if start <= address < end)
    start, end = max(start, address - _LOOK_BACK), min(end, address + _LONGEST_CALL)
    return file.read_up_to(start, end - start), address - start


def _matches(sites: CallSites, code: bytes, address: int) -> Iterable[tuple[CallForm, int]]:
    """Yield the offset of all that looks like a system call. Most of it is part of some other instruction."""
    for form in sites.forms:
        for match in re.finditer(form.pattern, code, re.DOTALL):
            if (address + match.start(1)) % sites.isa.alignment == 0:
                yield form, match.start(1)


@functools.cache
def _watched_loads(isa: IsaName) -> bytes:
    """Return a regular expression for a load of any watched call's number."""
    sites = CALL_SITES[isa]
    return b"|".join(map(sites.number_load_regex, sites.watched.values()))


def _has_usual_form(sites: CallSites, code: bytes, at: int) -> bool:
    """Return whether a call closely follows a load of a watched number, or a wrapper's load of its first argument."""
    isa = sites.isa.name
    if any(_run_between(isa, code, start, at) for start in _starts(sites, _watched_loads(isa), code, at)):
        return True
    passings = _starts(sites, sites.wrapper_number_regex, code, at)
    return any(_keeps_number(_run_between(isa, code, start, at)) for start in passings)


def _starts(sites: CallSites, pattern: bytes, code: bytes, before: int) -> list[int]:
    """Return where a pattern matches closely before an offset, nearest first."""
    matches = re.compile(pattern, re.DOTALL).finditer(code, max(before - _LOOK_BACK, 0), before + _LONGEST_CALL)
    starts = [match.start() for match in matches if match.start() < before]
    return [start for start in reversed(starts) if (before - start) % sites.isa.alignment == 0]


def _leads_to(isa: IsaName, code: bytes, start: int, end: int) -> bool:
    """Return whether the instructions from one offset end exactly at another."""
    return start + sum(line.size for line in disassemble(isa, code[start:end], start)) == end


def _run_between(isa: IsaName, code: bytes, start: int, end: int) -> list[Instruction]:
    """Return the instructions from one offset to another, or none unless each can run on into the next."""
    if not _leads_to(isa, code, start, end):  # which is far quicker to find out
        return []
    run: list[Instruction] = []
    while (at := run[-1].end if run else start) < end:
        lifted = lift(isa, code[at:end], at)
        if not lifted or not lifted[-1].falls_through:
            return []
        run += lifted
    return run


def _keeps_number(run: list[Instruction]) -> bool:
    """Return whether the register that the first instruction sets is still the same after the last."""
    if not run or any(instruction.transfer is Transfer.CALL for instruction in run):
        return False
    return dict(run[0].sets).keys().isdisjoint(name for later in run[1:] for name, _ in later.sets)


def _point(sites: CallSites, form: CallForm, address: int) -> DeclaredSite:
    """Return the site of a hook, whose operands are a struct system_call of c_src/tracing_agent/confinement.c."""
    registers = form.number, *sites.arguments
    operands = tuple(Operand(name, sites.isa.pointer_size, False, False, Register(name)) for name in registers)
    return DeclaredSite(address, sites.isa.name, operands)
