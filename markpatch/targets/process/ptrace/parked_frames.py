"""Finds parked frames: the signal frames that are on no running thread's stack.

A signal handler may switch to another stack, as a scheduler of coroutines does, and leave its frame, or a copy of
that, anywhere in the process's memory. The interrupted code goes on from there at any later time.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.maps import MemoryMapping, blocked_call, threads_of
from markpatch.targets.process.ptrace.positions import SavedContext, is_stack, signal_frames

_PAGE = os.sysconf("SC_PAGE_SIZE")
_CHUNK, _OVERLAP = 1 << 20, 256  # the overlap holds all of a frame that is looked at
_PAGES_AT_ONCE = 1 << 16
# By the last byte of an entry in /proc/PID/pagemap: 1 if the page is present or swapped, and is not a file's.
_IS_PRIVATE = bytes(bool(byte & 0xC0) and not byte & 0x20 for byte in range(256))
_SHADOW_SIZE = 256 << 30  # a larger mapping that is nearly empty is a sanitizer's shadow memory
_SMALL = 4 << 20  # this much can be searched in a few milliseconds
_LARGE = 256 << 20  # this much can be searched in a fraction of a second
_NEAR_FRAME = 16 << 10  # the most that lies between a frame and the stack pointer that it has saved
_NEIGHBOURHOOD = 256 << 10


class ParkedFrames:
    """The signal frames, on no thread's stack, that lead into code which is about to be overwritten.

    All the memory is searched while the process runs, since that can take seconds. Once it is stopped, a small process
    is searched again, and a large one wherever it has had any signal frame.
    """

    def __init__(self, process: Process, moves: Mapping[int, int]) -> None:
        self._process, self._moves = process, moves
        used = written_memory(process)
        self._is_small = sum(map(len, used)) <= _SMALL
        self._seen = [] if self._is_small else [frame.saved_at for frame in _frames_in(process, used)]

    def look_ahead(self) -> None:
        """Search a small process now, while it runs. If it has had no signal frame, `move` need not search it."""
        if self._is_small and not switches_contexts(self._process):
            process = self._process
            spans = (span for span in _writable_memory(process) if not _is_first_stack(process, span))
            self._is_small = any(_frames_in(process, _used_memory(process, spans)))

    def move(self) -> None:
        """Make each frame that would go on at a key of `moves` go on at its value. The process must be stopped."""
        process = self._process
        if not self._is_small and not self._seen:
            return
        if self._is_small:
            process.read_mappings()
            spans = _writable_memory(process)
        else:
            spans = _merged(self._around(address) for address in self._seen)
        for frame in _frames_in(process, _used_memory(process, spans)):
            if frame.pc in self._moves:
                process.write(
                    frame.saved_at, self._moves[frame.pc].to_bytes(process.architecture.pointer_size, "little")
                )

    def _around(self, address: int) -> range:
        mapping, page = self._process.mapping_at(address), address & -_PAGE
        if mapping is None:
            return range(0)
        return range(max(page - _NEIGHBOURHOOD, mapping.start), min(page + _NEIGHBOURHOOD, mapping.end))


def has_parked_frame(process: Process, code: Sequence[range], stack_pointers: Iterable[int]) -> bool:
    """Return whether a frame that leads into some code is on none of the threads' stacks.

    `stack_pointers` are those of the threads that were stopped just now. Frames that are no longer in use stay behind
    on every stack, so those on the threads' own, and on alternate stacks, do not count.
    """
    process.read_mappings()
    used = written_memory(process)
    if sum(map(len, used)) > _LARGE and not switches_contexts(process):
        return False
    calls = (blocked_call(process.pid, thread) for thread in threads_of(process.pid))
    stacks = [_stack_around(process, sp) for sp in {*stack_pointers, *(call.sp for call in calls if call)}]
    for frame in _frames_in(process, used):
        is_in_place = 0 < frame.sp - frame.saved_at < _NEAR_FRAME
        leads_there = any(frame.pc in span for span in code)
        if leads_there and is_in_place and not any(frame.saved_at in stack for stack in stacks):
            return True
    return False


def written_memory(process: Process) -> list[range]:
    """Return the private memory that a process has written to."""
    return list(_used_memory(process, _writable_memory(process)))


def switches_contexts(process: Process) -> bool:
    """Return whether the process has the C library's way to leave a signal handler for another stack.

    OpenSSL does not count. It has coroutines in every process that uses it, and never leaves a handler for one.
    """
    files = (module.file for module in process.modules() if module.file and "/libcrypto." not in module.path)
    return any(file.imports("swapcontext") or (file.is_program and file.symbols.named("swapcontext")) for file in files)


def _is_first_stack(process: Process, span: range) -> bool:
    mapping = process.mapping_at(span.start)
    return mapping is not None and mapping.path == "[stack]"


def _stack_around(process: Process, sp: int) -> range:
    mapping = process.mapping_at(sp)
    if mapping and is_stack(process, mapping):
        return range(mapping.start, mapping.end)
    return range(sp - _NEAR_FRAME, sp + 1)


def _writable_memory(process: Process) -> list[range]:
    private = (mapping for mapping in process.mappings if re.fullmatch("rw.p", mapping.permissions))
    return [range(mapping.start, mapping.end) for mapping in private if not _is_shadow(process, mapping)]


def _is_shadow(process: Process, mapping: MemoryMapping) -> bool:
    """Return whether a mapping is so large and so empty that it must be a sanitizer's shadow memory."""
    if mapping.end - mapping.start <= _SHADOW_SIZE:
        return False
    with contextlib.suppress(OSError), open(f"{process.directory}/smaps", errors="replace") as file:
        if in_use := re.search(rf"^{mapping.start:08x}-.*?^Rss: *(\d+)", file.read(), re.DOTALL | re.MULTILINE):
            return int(in_use[1]) << 10 < (mapping.end - mapping.start) >> 10
    return True


def _merged(spans: Iterable[range]) -> list[range]:
    """Return the same addresses in order, with the spans that touch or overlap joined."""
    merged: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(span.stop, merged[-1].stop))
        else:
            merged.append(span)
    return merged


def _used_memory(process: Process, spans: Iterable[range]) -> Iterator[range]:
    """Yield the runs of pages that the process has written to. Reading any other would make the kernel map it."""
    with contextlib.suppress(OSError), open(f"{process.directory}/pagemap", "rb", buffering=0) as pagemap:
        for span in spans:
            for start in span[:: _PAGES_AT_ONCE * _PAGE]:
                count = min(_PAGES_AT_ONCE, (span.stop - start) // _PAGE)
                entries = os.pread(pagemap.fileno(), 8 * count, 8 * (start // _PAGE))
                for run in re.finditer(rb"\x01+", entries[7::8].translate(_IS_PRIVATE)):
                    yield range(start + run.start() * _PAGE, start + run.end() * _PAGE)


def _frames_in(process: Process, spans: Iterable[range]) -> Iterator[SavedContext]:
    for span in _merged(spans):
        for start in span[::_CHUNK]:
            yield from signal_frames(process, range(start, min(start + _CHUNK + _OVERLAP, span.stop)))
