"""Walks the stack of another process's thread by the unwind tables of its modules, from a copy of that stack."""

import contextlib
import functools
from collections.abc import Sequence

from markpatch.arch.code import lift
from markpatch.arch.neutral import Trait
from markpatch.arch.threads import Registers
from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.unwind import DamagedFramesError
from markpatch.elf.unwind_rows import UnwindRow
from markpatch.errors import BadFileError
from markpatch.layouts.lookups import ADDED_CODE_STRUCTS
from markpatch.targets.process.live_patches.frame_finder import FrameFinder
from markpatch.targets.process.modules import Module, Process
from markpatch.targets.process.ptrace.positions import SavedContext, is_stack, signal_frames, stack_above
from markpatch.targets.process.rebuilt_files import rebuilt_file
from markpatch.targets.process.scratch_regions import read_regions

_MOST_FRAMES = 10_000


class StackCopy(NamedTuple):
    """A thread's registers and stacks at one moment. It has several stacks while a handler runs on one of its own."""

    thread: int
    registers: Registers  # at least "pc" and "sp"
    stacks: dict[int, bytes]  # by the address of the part that is in use
    signal_frames: list[SavedContext]  # stale ones may be among them
    is_whole: bool  # False if a stack lies in a larger mapping, so that its end is not known


class CallFrame(NamedTuple):
    """One call that is in progress."""

    pc: int  # with no mode bit
    is_interrupted: bool  # `pc` is the next instruction to run, and not a return address
    registers: dict[int, int]  # those that are known, by their DWARF numbers


class Backtrace(NamedTuple):
    """A thread's frames, the innermost first."""

    frames: list[CallFrame]
    is_complete: bool  # False if the last frame may have callers


class CodeOwner(NamedTuple):
    """A module, or an addition to a scratch region, with the file that describes its code."""

    file: ElfFile
    bias: int


def copy_stack(process: Process, thread: int, registers: Registers) -> StackCopy:
    """Copy the stacks of a thread that is not running."""
    stacks: dict[int, bytes] = {}
    frames: list[SavedContext] = []
    pointers, is_whole = [registers["sp"]], True
    for sp in pointers:  # A handler on a stack of its own leads to the stack that it has interrupted.
        if not any(0 <= sp - start < len(data) for start, data in stacks.items()):
            span = stack_above(process, sp - sp % process.architecture.pointer_size)
            data = stacks[span.start] = process.read(span.start, len(span))
            found = list(signal_frames(process, span, data))
            frames += found
            pointers += (frame.sp for frame in found)
            mapping = process.mapping_at(span.start)
            is_whole &= mapping is None or span.stop == mapping.end or is_stack(process, mapping)
    return StackCopy(thread, registers, stacks, frames, is_whole)


class StackUnwinder:
    """Unwinds the stacks of one process. It keeps the rules that it has read, so the second walk is far quicker."""

    def __init__(self, process: Process, modules: Sequence[Module]) -> None:
        self._process, self._modules = process, modules
        self._file_of = functools.cache(lambda module: module.file or rebuilt_file(module, {}))
        self._architecture = architecture = process.architecture
        # Pointer authentication keeps its signature in the bits above those of any address.
        top = max((it.end for it in process.mappings if it.path == "[stack]"), default=1 << 64)
        bits = (top - 1).bit_length() if architecture.pointer_size > 4 else 32
        self.address_mask = (1 << bits) - 1 & ~architecture.mode_mask
        self._finder = functools.cache(FrameFinder)
        self._row = functools.cache(self._read_row)

    def backtrace(self, copy: StackCopy) -> Backtrace:
        """Return the frames of a thread, as far as the tables lead."""
        architecture, size = self._architecture, self._architecture.pointer_size
        columns, names = architecture.columns, architecture.threads.dwarf_registers
        known = {number: copy.registers[name] for number, name in enumerate(names) if name in copy.registers}

        def read(address: int) -> int:
            for start, data in copy.stacks.items():
                if 0 <= address - start <= len(data) - size:
                    return int.from_bytes(data[address - start : address - start + size], "little")
            raise KeyError(address)

        frames = [CallFrame(copy.registers["pc"], True, known)]
        while len(frames) < _MOST_FRAMES:
            frame = frames[-1]
            row = self._row(frame.pc, frame.is_interrupted)
            if row is None or row.is_outermost:
                return Backtrace(frames, is_complete=row is not None)
            try:
                caller = row.caller(frame.registers, read, columns.stack, size)
            except DamagedFramesError:
                break
            if row.return_column not in caller or columns.stack not in caller:
                break
            pc = caller[columns.pc] = caller[row.return_column] & self.address_mask
            is_unsaved = row.return_column not in row.rules and pc == frame.pc  # Its own call has set that register.
            is_stuck = (pc, caller[columns.stack]) == (frame.pc, frame.registers[columns.stack])
            if is_unsaved or is_stuck or not self._is_code(pc):
                break
            frames.append(CallFrame(pc, row.is_signal_frame, caller))
        return Backtrace(frames, is_complete=False)

    def _is_code(self, address: int) -> bool:
        mapping = self._process.mapping_at(address)
        return mapping is not None and "x" in mapping.permissions

    def _read_row(self, pc: int, is_interrupted: bool) -> UnwindRow | None:
        """Return the rules for a frame that is to go on at a run-time address."""
        with contextlib.suppress(DamagedFramesError, BadFileError):
            owner = self.owner_of(pc if is_interrupted else pc - 1)
            if owner is None:
                return None
            finder, address = self._finder(owner.file), pc - owner.bias
            if is_interrupted:
                return finder.row_at(address, is_in_body=self._is_in_system_call(pc))
            if row := finder.row_at(address - 1, is_in_body=True):
                return row
            row = finder.row_at(address, is_in_body=False)  # A handler returns to the first byte of the kernel's code.
            return row if row and row.is_signal_frame else None
        return None

    def _is_in_system_call(self, pc: int) -> bool:
        """Return whether a thread is just before or just after a system call, where an unwind index holds for it."""
        for isa in self._architecture.instruction_sets if self._architecture.unwind_index else ():
            for start in (pc, pc - isa.alignment):
                decoded = lift(isa.name, self._process.read(start, isa.alignment), start)
                if decoded and decoded[0].traits & Trait.SYSTEM_CALL and decoded[0].condition is None:
                    return True
        return False

    def owner_of(self, address: int) -> CodeOwner | None:
        """Return what describes the code at a run-time address, if anything does."""
        for module in self._modules:
            if address in module.span:
                return CodeOwner(self._file_of(module), module.bias)
        mapping = self._process.mapping_at(address)
        if mapping and mapping.path == "[vdso]" and self._process.vdso:
            return CodeOwner(self._process.vdso, mapping.start - self._process.vdso.loads[0].address)
        return next((CodeOwner(image, 0) for code, image in self._added_code if address in code), None)

    @functools.cached_property
    def _added_code(self) -> list[tuple[range, ElfFile]]:
        """The code that markpatch has added, with the images that describe it (unwinding/code_image.py)."""
        process, found = self._process, []
        layout = ADDED_CODE_STRUCTS[self._architecture.pointer_size]
        for address in {entry for region in read_regions(process) for entry in region.unwind_entries if entry}:
            entry = layout.from_buffer_copy(process.read(address, len(bytes(layout()))))
            start = entry.for_debuggers[1]
            image = ElfFile("[markpatch]", process.read(start, address - start))
            # Its loaded segment stands for the code. The tables are read from the image's own bytes.
            size = address - start
            image.segments[0] = headers.Segment(headers.PT_LOAD, headers.PF_R, 0, start, start, size, size, 1)
            found.append((range(entry.start, entry.end), image))
        return found
