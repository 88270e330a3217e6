"""Tells which calls a compiler must take to read and write any variable.

Calling the C library is not enough. Its headers declare most functions as leaves, which cannot reach a file's statics.
"""

from collections.abc import Iterator

from markpatch.analysis.calls import retpoline_register
from markpatch.analysis.clobbers import Clobbers, CodeEntry, callee_of
from markpatch.analysis.listing import Role
from markpatch.analysis.no_return import NoReturnAnalysis
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.elf.versions import needed_versions, version_of
from markpatch.regexes import regex

_MOST_CALLEES = 100  # that are followed from one function
# The common functions of the C library that are no leaves: they may call back, or be cancelled.
_CALLING_BACK_NAMES = """
    printf fprintf dprintf vprintf vfprintf vdprintf scanf fscanf vscanf vfscanf putc puts fputc fputs putchar getc gets
    fgetc fgets getchar getline getdelim perror syslog vsyslog fopen fclose fread fwrite fflush fseek fsync open openat
    close read readv pread preadv write writev pwrite pwritev accept accept4 connect send sendto sendmsg recv
    recvfrom recvmsg poll ppoll select pselect epoll_wait epoll_pwait sleep usleep nanosleep pause wait waitpid
    system qsort dlopen dlclose pthread_create pthread_join pthread_once pthread_cond_wait pthread_cond_timedwait
    pthread_mutex_lock pthread_mutex_unlock
"""
_CALLING_BACK = frozenset(_CALLING_BACK_NAMES.split())
_VARIANT = regex(r"(?:__isoc\d\d_|__|_IO_)?(.*?)(?:64)?(?:_chk)?")


def _may_call_back(name: str) -> bool:
    """Return whether a name is that of one of those functions, or of a variant such as __pread64_chk."""
    variant = _VARIANT.fullmatch(name)
    return variant is not None and variant[1] in _CALLING_BACK


class OpaqueCalls:
    """Answers for the calls in one file. In doubt, a call is not opaque."""

    def __init__(self, analysis: ProgramAnalysis, clobbers: Clobbers) -> None:
        self._elf, self._clobbers, self._no_return = analysis.elf, clobbers, NoReturnAnalysis(analysis)
        self._verdicts: dict[CodeEntry, bool] = {}

    def exits_of(self, function: CodeEntry) -> Iterator[Instruction]:
        """Yield a function's calls and tail calls, but for those that never return, which compilers overlook."""
        body = self._clobbers.function_of(function)
        for branch in self._clobbers.instructions(function, Role.CALL | Role.JUMP_OUT | Role.INDIRECT_JUMP):
            if branch.transfer is Transfer.JUMP:
                is_inside = body is None or branch.target in body or not isinstance(branch.target, int)
                if is_inside and not self._clobbers.leads_outside(branch):
                    continue
            if branch.transfer in (Transfer.CALL, Transfer.JUMP) and not self._no_return.never_returns(branch):
                yield branch

    def own_callee(self, branch: Instruction) -> CodeEntry | None:
        """Return the code of the file itself that a branch leads to directly, if it does."""
        is_own = isinstance(branch.target, int) and self._clobbers.is_own_code(branch.target)
        return callee_of(branch) if is_own else None

    def is_opaque(self, branch: Instruction) -> bool:
        """Return whether a call is opaque, or leads to one that is."""
        callee = self.own_callee(branch)
        return self._is_opaque_itself(branch) or (callee is not None and self.makes_any(callee))

    def makes_any(self, function: CodeEntry) -> bool:
        """Return whether a function makes an opaque call, at any depth."""
        if function not in self._verdicts:
            self._verdicts[function] = self._search(function)
        return self._verdicts[function]

    def _search(self, root: CodeEntry) -> bool:
        members = [root]
        for member in members:  # The list grows as it is walked.
            for branch in self.exits_of(member):
                if self._is_opaque_itself(branch):
                    return True
                callee = self.own_callee(branch)
                if callee and callee not in members and len(members) < _MOST_CALLEES:
                    members.append(callee)
        return False

    def _is_opaque_itself(self, branch: Instruction) -> bool:
        if name := self._clobbers.import_of(branch):
            return _may_call_back(name) or self._is_from_another_library(name)
        if not isinstance(branch.target, int) or retpoline_register(self._clobbers.program, branch):
            return self._clobbers.leads_outside(branch)
        symbol = self._elf.symbols.function_at(branch.target) if not self._elf.dynamic else None
        return bool(symbol and _may_call_back(symbol.name or ""))  # A static file has its own C library.

    def _is_from_another_library(self, name: str) -> bool:
        """Return whether an import is known not to be the C library's, as all of those have versions."""
        elf = self._elf
        imported = next((symbol for symbol in elf.dynamic_symbols.named(name) if not symbol.is_defined), None)
        if imported is None or (version_of(elf, imported) or "").startswith(("GLIBC_", "GCC_")):
            return False
        return any(needed.version.startswith("GLIBC_") for needed in needed_versions(elf))
