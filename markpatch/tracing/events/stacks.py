"""Finds the functions and source lines of a stack. A recording carries those, as its reader may not have the files."""

import bisect
import functools
import zlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from markpatch.classes import NamedTuple
from markpatch.elf.debug_files import function_symbols
from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import FunctionSymbol
from markpatch.names import traced_name
from markpatch.tracing.events.event import StackFrame
from markpatch.tracing.events.event_types import FRAME

if TYPE_CHECKING:
    from markpatch.dwarf.lines import LineTable
    from markpatch.targets.process.modules import Module

_HEADER_FUNCTION_PREFIX = "__markpatch1_"  # Functions of markpatch.h are left out at the top of a stack.


FrameLine = tuple[str, int]  # a source file and a line
RawFrame = tuple[int, int]  # a module's number and an address, as a record has them


class ModuleNames(NamedTuple):
    """The functions of one module, in order of address."""

    path: str
    starts: list[int]
    ends: list[int]
    symbols: list[str]

    def frame(self, address: int, source: FrameLine | None) -> StackFrame:
        """Return the stack frame for a link-time address."""
        position = bisect.bisect(self.starts, address) - 1
        is_named = position >= 0 and address < self.ends[position]
        name = traced_name(self.symbols[position]) if is_named else None
        return StackFrame(address, name, self.path, *(source or (None, None)))


class _ModuleLines:
    """Looks up the source lines of one file's frames. Its debug information is opened for the first of them."""

    def __init__(self, file: ElfFile, notify: Callable[[str], object]) -> None:
        self._file, self._notify = file, notify
        self._table: LineTable | None = None
        self._has_complained = False

    def find(self, address: int) -> FrameLine | None:
        """Return a frame's line. The recorder gives an address inside the call, so this is the call's line."""
        if not self._file.dwarf_file.has_debug_information:
            return None
        from markpatch.dwarf.debug_info import debug_info_of, unread_notice
        from markpatch.dwarf.frame_lines import frame_line
        from markpatch.dwarf.libdw import DebugInfoError
        from markpatch.dwarf.lines import LineTable

        try:
            self._table = self._table or LineTable(debug_info_of(self._file))
            return frame_line(self._table, address)
        except DebugInfoError as why:
            if not self._has_complained:
                self._notify(unread_notice(self._file, why, "the source lines of its stack frames"))
            self._has_complained = True
            return None


def number_of(module: "Module") -> int:
    """Return the number by which a stack frame names its module. It is never 0, and is the same in every trace."""
    text = repr((module.version, module.pointer_size)).encode()
    return zlib.crc32(text) << 32 | zlib.crc32(text[::-1]) or 1


def names_in(module: "Module") -> ModuleNames:
    """Read the functions of a module."""
    file = module.file
    functions = list(function_symbols(file).functions()) if file else []
    if file and file.added_header:  # The records of its patches still have the names that `strip` takes.
        from markpatch.elf.patched_view import added_functions

        functions += added_functions(file)
    return names_of(module.path, functions)


def names_of(path: str, functions: Iterable[FunctionSymbol]) -> ModuleNames:
    """Return the names of some functions. Of several for one, the plainest is kept."""
    plainest_last = sorted(functions, key=lambda function: plainness(function.name or ""), reverse=True)
    by_start = {function.start: function for function in plainest_last}
    starts = sorted(by_start)
    ends = [by_start[start].end for start in starts]
    symbols = [(by_start[start].name or "").partition("@")[0] for start in starts]
    return ModuleNames(path, starts, ends, symbols)


def plainness(name: str) -> tuple[int, int, str]:
    """Return a sort key that puts the name which a programmer would use before its aliases."""
    return len(name) - len(name.lstrip("_")), len(name), name


class StackNames:
    """Turns the frames of an event into names and source lines, for all the modules of a trace."""

    def __init__(self, finds_lines: bool = False) -> None:
        """Without `finds_lines`, no debug information is opened, and a frame has only a line that is put in `lines`."""
        self.notify: Callable[[str], object] = lambda _: None  # is told of debug information that cannot be read
        self.lines: dict[RawFrame, FrameLine | None] = {}
        self._finds_lines = finds_lines
        self._module_lines: dict[int, _ModuleLines] = {}
        self.modules: dict[int, Callable[[], ModuleNames]] = {}  # by number; another thread may add to this
        self.stack = functools.lru_cache(maxsize=4096)(self._stack)

    def add(self, module: "Module") -> None:
        """Add a module. Its symbols are read when a stack first needs them."""
        if (number := number_of(module)) not in self.modules:
            file = module.file  # This opens it while the process is there.
            if file and self._finds_lines:
                self._module_lines[number] = _ModuleLines(file, self.notify)
            self.modules[number] = functools.cache(functools.partial(names_in, module))

    def add_names(self, number: int, names: ModuleNames) -> None:
        """Add some code that has no file."""
        self.modules.setdefault(number, lambda: names)

    def line_of(self, frame: RawFrame) -> FrameLine | None:
        """Return a frame's source line, if that is known."""
        number, address = frame
        if frame not in self.lines and number in self.modules and number in self._module_lines:
            self.modules[number]()  # This brings in any separate debug file.
            self.lines[frame] = self._module_lines[number].find(address)
        return self.lines.get(frame)

    def _frame(self, number: int, address: int) -> StackFrame:
        if number not in self.modules:
            return StackFrame(address, None, None)
        return self.modules[number]().frame(address, self.line_of((number, address)))

    def _stack(self, packed: bytes) -> tuple[StackFrame, ...]:
        frames = [self._frame(*frame) for frame in FRAME.iter_unpack(packed)]
        while frames and (frames[0].function or "").startswith(_HEADER_FUNCTION_PREFIX):
            del frames[0]
        return tuple(frames)
