"""Finds a file's lifecycle hooks: the places at which a process is about to change in a way that a trace follows."""

import re
from collections.abc import Iterator

from markpatch.analysis.go_code import is_go
from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import STT_FUNC
from markpatch.native.byte_search import contains
from markpatch.probes.probe import ProbeKind
from markpatch.probes.usdt import Declaration, DeclaredSite
from markpatch.targets.process.confinement_calls import calls_in_function, watched_calls

# These are the kinds of hook, and the names of their probes. No marker or USDT probe has a space in its name.
LIBRARIES, EXEC, VFORK = "loading of libraries", "exec call", "vfork call"
USER_CHANGE, ID_CHANGE = "change of user", "change of effective user or of group"
# Each place of these two kinds has its address in its name, so that each is patched or refused on its own.
SYSTEM_CALL = "system call"
SYSCALL_FUNCTION = "call of syscall"  # This is the system call in the C library's function `syscall`.

_FUNCTIONS = {
    LIBRARIES: ["_dl_debug_state"],
    EXEC: ["execve", "execveat", "fexecve"],
    VFORK: ["vfork"],
    # In a program with threads, these have every thread make the call. So the hook is at their start.
    USER_CHANGE: ["setuid", "setreuid", "setresuid"],
    ID_CHANGE: ["seteuid", "setgid", "setregid", "setresgid"],
}
_WRAPPERS = (
    *("prctl", "__prctl_time64", "syscall", "mlockall", "capset", "setfsuid"),
    *("setrlimit", "setrlimit64", "prlimit", "prlimit64"),
)


def kind_of(name: str) -> str | None:
    """Return the kind of lifecycle hook, such as EXEC, that a probe's name stands for, or None if it is no hook."""
    kind = name.partition(" at ")[0]
    return kind if kind in (*_FUNCTIONS, SYSTEM_CALL, SYSCALL_FUNCTION) else None


def function_named(file: ElfFile, name: str) -> int | None:
    """Return the pointer to a function of the file: any version of a public one, or else its only static one."""
    # Most names are in no table, which is far quicker to find out in C.
    stored, functions = name.encode() + b"\0", []
    for table in [file.symbols] if file.symbols is file.dynamic_symbols else [file.symbols, file.dynamic_symbols]:
        if contains(table.strings, stored):
            functions += [symbol for symbol in table.named(name) if symbol.is_defined and symbol.type == STT_FUNC]
    if not functions:
        return None
    if public := [symbol.value for symbol in functions if not symbol.is_local]:
        return min(public)
    return functions[0].value if len(functions) == 1 else None


def lifecycle_hooks(file: ElfFile) -> Iterator[Declaration]:
    """Yield a file's hooks. A library that only wraps the C library's functions gets none in those."""
    is_static = file.is_program and not file.needed and file.interpreter is None
    is_system = any(function_named(file, name) for name in ("__libc_start_main", "_dl_debug_state"))
    if is_static or is_system:
        yield from _functions(file, is_static)
    if not is_go(file):  # Go's stacks are too small for a hit.
        yield from _system_calls(file, is_searched=is_static or not is_system)


def _system_calls(file: ElfFile, is_searched: bool) -> Iterator[Declaration]:
    """Yield the hooks at system calls. A shared C library has them only in its wrappers, so it is not searched."""
    found = {point.address: (SYSTEM_CALL, point) for point in watched_calls(file)} if is_searched else {}
    for name in _WRAPPERS:
        if pointer := function_named(file, name):
            kind = SYSCALL_FUNCTION if name == "syscall" else SYSTEM_CALL
            found |= {point.address: (kind, point) for point in calls_in_function(file, pointer)}
    for address, (kind, point) in found.items():
        yield Declaration(f"{kind} at {address:#x}", [point], kind=ProbeKind.HOOK)


def _functions(file: ElfFile, is_static: bool) -> Iterator[Declaration]:
    """Yield the hooks at the starts of the functions of a C library or a dynamic linker."""
    for name, functions in _FUNCTIONS.items():
        pointers = sorted({pointer for function in functions if (pointer := function_named(file, function))})
        points = [
            DeclaredSite(file.code_address(each), file.architecture.isa_of_pointer(each).name) for each in pointers
        ]
        if name == EXEC and not points and is_static:
            points = list(_exec_instructions(file))
        if points:
            yield Declaration(name, points, kind=ProbeKind.HOOK)


def has_own_exec(file: ElfFile) -> bool:
    """Return whether a file has Go code that can start a program, which it does without passing any hook."""
    return bool(is_go(file) and re.search(rb"syscall\.(forkExec|Exec)\0", file.data))


def _exec_instructions(file: ElfFile) -> Iterator[DeclaredSite]:
    """Yield the exec system calls of a stripped program. The planner refuses bytes that only look like one."""
    for isa, pattern in zip(file.architecture.instruction_sets, file.architecture.threads.exec_code, strict=True):
        for start, end in file.code_ranges:
            for match in re.finditer(pattern, file.read_up_to(start, end - start), re.DOTALL):
                if (start + match.start()) % isa.alignment == 0:
                    yield DeclaredSite(start + match.start(), isa.name)
