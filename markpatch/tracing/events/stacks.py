"""The names of the functions on a stack. A recording carries these, as its reader may not have the files."""

import bisect
import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple

from markpatch.elf.debug_files import attach_debug_file
from markpatch.names import traced_name
from markpatch.targets.process.modules import Module
from markpatch.tracing.events.event import StackFrame
from markpatch.tracing.events.event_types import FRAME

_HEADERS_OWN = "__markpatch1_"


class ModuleNames(NamedTuple):
    """One file's functions, in order of address."""

    path: str
    starts: list[int]
    ends: list[int]
    symbols: list[str]

    def frame(self, address: int) -> StackFrame:
        """The one at a link-time address."""
        position = bisect.bisect(self.starts, address) - 1
        is_named = position >= 0 and address < self.ends[position]
        return StackFrame(address, traced_name(self.symbols[position]) if is_named else None, self.path)


def number_of(module: Module) -> int:
    """What a frame names its file by. It is the same in every process and every trace."""
    return (
        int.from_bytes(
            hashlib.blake2b(repr((module.version, module.pointer_size)).encode(), digest_size=8).digest(), "little"
        )
        or 1
    )


def names_in(module: Module) -> ModuleNames:
    """Among aliases, the one with the fewest underscores in front."""
    if module.file:
        attach_debug_file(module.file)
    functions = module.file.symbols.functions() if module.file else ()
    by_start = {it.start: it for it in sorted(functions, key=lambda it: plainness(it.name or ""), reverse=True)}
    kept = [by_start[start] for start in sorted(by_start)]
    symbols = [(it.name or "").partition("@")[0] for it in kept]
    return ModuleNames(module.path, [it.start for it in kept], [it.end for it in kept], symbols)


def plainness(name: str) -> tuple[int, int, str]:
    """Sorts the name that a programmer would use before its aliases."""
    return len(name) - len(name.lstrip("_")), len(name), name


class StackNames:
    """Those of all the modules of a trace."""

    def __init__(self) -> None:
        self.modules: dict[int, Callable[[], ModuleNames]] = {}  # by number; another thread may add to this
        self.stack = functools.lru_cache(maxsize=4096)(self._stack)

    def add(self, module: Module) -> None:
        """Its symbols are read once they are needed."""
        if (number := number_of(module)) not in self.modules:
            module.file  # noqa: B018 - opens it while the process is there
            self.modules[number] = functools.cache(functools.partial(names_in, module))

    def _stack(self, packed: bytes) -> tuple[StackFrame, ...]:
        frames = [
            self.modules[number]().frame(address) if number in self.modules else StackFrame(address, None, None)
            for number, address in FRAME.iter_unpack(packed)
        ]
        while frames and (frames[0].function or "").startswith(_HEADERS_OWN):
            del frames[0]
        return tuple(frames)
