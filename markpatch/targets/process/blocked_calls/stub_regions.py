"""The scratch regions in which threads finish their system calls, and how an unwinder gets out of a stub there."""

from collections.abc import Iterator

from markpatch.arch.cfi import frame_standing_for
from markpatch.classes import NamedTuple
from markpatch.targets.process.modules import Module, Process
from markpatch.targets.process.procfs.maps import status_of, threads_of
from markpatch.targets.process.procfs.sleeps import await_call
from markpatch.targets.process.scratch_regions import GRAIN, ProcessRegion, read_regions

CODE_SIZE = DATA_SIZE = max(32 << 10, GRAIN)  # of each such region

_THREAD, _UNWINDABLE = "resumed_call", "unwindable"  # the keys of a record
# An unwinder calls one of the first two. The others make the C library load one.
_UNWINDERS_IMPORTS = "dl_iterate_phdr", "_dl_find_object", "backtrace", "pthread_cancel", "pthread_exit", "thrd_exit"


class _UnwindableStubs(NamedTuple):
    """The stubs of one call, for which there is an unwind table. All the addresses are run-time addresses."""

    thread: int
    start: int
    end: int
    original: int  # the code pointer to the program's own system call instruction


def holds_stubs(region: ProcessRegion) -> bool:
    """Return whether a scratch region is one of those from which calls are finished."""
    return bool(region.records) and _THREAD in region.records[0]


def read_stub_regions(process: Process) -> list[ProcessRegion]:
    """Return the scratch regions from which calls are finished."""
    return [region for region in read_regions(process, CODE_SIZE) if holds_stubs(region)]


def record_stubs(process: Process, region: ProcessRegion, thread: int, code: range, original: int) -> None:
    """Finish an addition to a region. `code` has its stubs, which stand for the call that `original` points to.

    They get an unwind table unless nothing could unwind there.
    """
    if not code or not _may_unwind(process):
        region.add_record({_THREAD: thread})
        return
    earlier = (stubs.original for stubs in _unwindable_stubs(process) if stubs.start <= original < stubs.end)
    original = next(earlier, original)  # the thread may have been stopped in a stub already
    _add_unwind_table(process, region, code, original)
    region.add_record({_THREAD: thread, _UNWINDABLE: [code.start, code.stop, original]})


def _may_unwind(process: Process) -> bool:
    """Return whether a blocked thread could be unwound.

    That takes a signal handler or another thread to cancel it, and a module that has an unwinder or would load one.
    """
    if len(threads_of(process.pid)) == 1 and int(status_of(process.pid).get("SigCgt", "0"), 16) == 0:
        return False
    return any(_may_call(module, *_UNWINDERS_IMPORTS) for module in process.modules())


def may_miss_cancellation(process: Process) -> bool:
    """Return whether a thread could be cancelled while it is in a stub, and its C library not act on that.

    musl, and glibc since 2.41, act only if the thread is at their own system call instruction, or once it has returned.
    """
    modules = process.modules() if len(threads_of(process.pid)) > 1 else []
    return any(_may_call(module, "pthread_cancel") for module in modules) and not any(map(_is_older_glibc, modules))


def _is_older_glibc(module: Module) -> bool:
    file = module.file if module.path.endswith("/libc.so.6") else None
    return file is not None and b"GLIBC_2.41\0" not in file.dynamic_symbols.strings


def _may_call(module: Module, *functions: str) -> bool:
    """Return whether a module imports any of some functions, or its imports cannot tell."""
    file = module.file
    return file is None or (module.is_executable and file.interpreter is None) or file.imports(*functions)


def _add_unwind_table(process: Process, region: ProcessRegion, code: range, original: int) -> None:
    architecture, file = process.architecture, None
    if architecture.unwind_index:  # its rows are derived from those of the module that has made the call
        module = next((module for module in process.modules() if original in module.span), None)
        if module is None or module.file is None:
            return
        file, region.bias = module.file, module.bias
    isa, bias = architecture.isa_of_pointer(original), region.bias
    origin = (original & ~architecture.mode_mask) - bias
    region.add_frame(frame_standing_for(isa, range(code.start - bias, code.stop - bias), origin, bias))
    region.add_unwind_tables(file)
    region.bias = 0


def _unwindable_stubs(process: Process) -> Iterator[_UnwindableStubs]:
    for region in read_stub_regions(process):
        for record in region.records:
            if _UNWINDABLE in record:
                yield _UnwindableStubs(record[_THREAD], *record[_UNWINDABLE])


def needs_unwinder_hooks(process: Process) -> bool:
    """Return whether a thread waits in a stub from which it may be unwound. This reads the mappings again."""
    process.read_mappings()
    stubs = list(_unwindable_stubs(process))
    calls = (await_call(process.pid, thread) for thread in {each.thread for each in stubs})
    return any(each.start <= call.pc < each.end for call in calls if call for each in stubs)
