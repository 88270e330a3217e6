"""Names the functions on a stack. A recording carries the names, as its reader may not have the files."""

import bisect
import functools
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from markpatch.classes import NamedTuple
from markpatch.elf.debug_files import attach_debug_file
from markpatch.names import traced_name
from markpatch.tracing.events.event import StackFrame
from markpatch.tracing.events.event_types import FRAME

if TYPE_CHECKING:
    from markpatch.targets.process.modules import Module

_HEADER_FUNCTION_PREFIX = "__markpatch1_"  # Functions of markpatch.h are left out at the top of a stack.


class ModuleNames(NamedTuple):
    """The functions of one module, in order of address."""

    path: str
    starts: list[int]
    ends: list[int]
    symbols: list[str]

    def frame(self, address: int) -> StackFrame:
        """Return the stack frame for a link-time address."""
        position = bisect.bisect(self.starts, address) - 1
        is_named = position >= 0 and address < self.ends[position]
        return StackFrame(address, traced_name(self.symbols[position]) if is_named else None, self.path)


def number_of(module: "Module") -> int:
    """Return the number by which a stack frame names its module. It is never 0, and is the same in every trace."""
    text = repr((module.version, module.pointer_size)).encode()
    return zlib.crc32(text) << 32 | zlib.crc32(text[::-1]) or 1


def names_in(module: "Module") -> ModuleNames:
    """Read the functions of a module. Of several names for one, the plainest is kept."""
    if module.file:
        attach_debug_file(module.file)
    functions = module.file.symbols.functions() if module.file else ()
    plainest_last = sorted(functions, key=lambda function: plainness(function.name or ""), reverse=True)
    by_start = {function.start: function for function in plainest_last}
    starts = sorted(by_start)
    ends = [by_start[start].end for start in starts]
    symbols = [(by_start[start].name or "").partition("@")[0] for start in starts]
    return ModuleNames(module.path, starts, ends, symbols)


def plainness(name: str) -> tuple[int, int, str]:
    """Return a sort key that puts the name which a programmer would use before its aliases."""
    return len(name) - len(name.lstrip("_")), len(name), name


class StackNames:
    """Turns the frames of an event into names, for all the modules of a trace."""

    def __init__(self) -> None:
        self.modules: dict[int, Callable[[], ModuleNames]] = {}  # by number; another thread may add to this
        self.stack = functools.lru_cache(maxsize=4096)(self._stack)

    def add(self, module: "Module") -> None:
        """Add a module. Its symbols are read when a stack first needs them."""
        if (number := number_of(module)) not in self.modules:
            module.file  # noqa: B018 - opens it while the process is there
            self.modules[number] = functools.cache(functools.partial(names_in, module))

    def _stack(self, packed: bytes) -> tuple[StackFrame, ...]:
        frames = [
            self.modules[number]().frame(address) if number in self.modules else StackFrame(address, None, None)
            for number, address in FRAME.iter_unpack(packed)
        ]
        while frames and (frames[0].function or "").startswith(_HEADER_FUNCTION_PREFIX):
            del frames[0]
        return tuple(frames)
