"""Judges whether a thread is inside some code: at its program counter, or in a call or a signal handler under it.

A stack that has no address of that code in it is not inside. That is quick to see, and is the usual case. Otherwise the
stack is unwound, since the address may be left from a call that has long returned. Wherever unwinding stops short,
every word that could be a return address counts as one.
"""

import functools
from collections.abc import Iterable, Iterator

from markpatch.arch.code import lift
from markpatch.arch.neutral import Transfer
from markpatch.classes import NamedTuple
from markpatch.names import function_name
from markpatch.targets.process.live_patches.unwinder import Backtrace, CallFrame, StackCopy, StackUnwinder
from markpatch.targets.process.modules import Process

_GRANULE_BITS = 16  # a stack is searched for the bytes of an address that lie above these bits
_NEEDLE_END = 4  # and below this byte, which every pointer has, and which no signature changes
_CALL_SIZES = range(2, 9)


class Sighting(NamedTuple):
    """A thread that is inside the watched code, or cannot be shown to be outside."""

    thread: int
    pc: int  # of the thread itself
    calls: list[int]  # an address in each call, from the innermost to the last one that is in the watched code
    caller: dict[str, int]  # what is known of the registers with which that last call will return
    is_certain: bool  # False if the stack could not be unwound so far; `calls` is empty if it was not even searched


class PointerSearch:
    """Finds the words in some memory that may point into some spans, without looking at each."""

    def __init__(self, pointer_size: int, spans: Iterable[range]) -> None:
        self._size = pointer_size
        granules = (range(span.start >> _GRANULE_BITS, (span.stop >> _GRANULE_BITS) + 1) for span in spans)
        numbers = {number for each in granules for number in each}
        self._needles = {number.to_bytes(8, "little")[: _NEEDLE_END - _GRANULE_BITS // 8] for number in numbers}

    def candidates(self, start: int, data: bytes) -> Iterator[tuple[int, int]]:
        """Yield the address and the value of each such word, and of some others. `start` must be aligned."""
        lead = _GRANULE_BITS // 8
        for needle in self._needles:
            at = data.find(needle, lead) - lead
            while at >= 0:
                if at % self._size == 0:
                    yield start + at, int.from_bytes(data[at : at + self._size], "little")
                at = data.find(needle, at + lead + 1) - lead


class StackJudge:
    """Looks for one set of run-time addresses in the stacks of one process."""

    def __init__(self, process: Process, unwinder: StackUnwinder, watched: Iterable[range]) -> None:
        self._process, self._unwinder, self._architecture = process, unwinder, process.architecture
        self.watched = [span for span in watched if span]
        self._search = PointerSearch(process.architecture.pointer_size, self.watched)
        self._follows_call = functools.cache(self._read_follows_call)
        columns = self._architecture.columns
        self._link_column = None if columns.return_address == columns.pc else columns.return_address

    @property
    def has_link_register(self) -> bool:
        """Whether a return address may be in a register alone, so that the stack does not tell all."""
        return self._link_column is not None

    def is_at(self, pc: int) -> bool:
        """Return whether a thread that goes on at an address is inside. The kernel may put it back at a system call."""
        return self._holds(pc) or self._holds(pc - 1)

    def _holds(self, address: int) -> bool:
        return any(address in span for span in self.watched)

    def may_be_inside(self, copy: StackCopy) -> bool:
        """Return whether anything at all in a thread's state leads into the watched code."""
        names = self._architecture.threads.dwarf_registers
        link = 0 if self._link_column is None else copy.registers.get(names[self._link_column], 0)
        if not copy.is_whole or self.is_at(copy.registers["pc"]) or self.is_at(link & self._unwinder.address_mask):
            return True
        return any(True for start, data in copy.stacks.items() for _ in self._words_inside(start, data))

    def sighting(self, copy: StackCopy) -> Sighting | None:
        """Return where a thread is inside the watched code, or None if it is sure to be outside."""
        if not self.may_be_inside(copy):
            return None
        trace, pc = self._unwinder.backtrace(copy), copy.registers["pc"]
        calls = [frame.pc if frame.is_interrupted else frame.pc - 1 for frame in trace.frames]
        inside = [depth for depth, frame in enumerate(trace.frames) if self._is_inside(frame)]
        if inside:
            callers = trace.frames[inside[-1] + 1 :]
            return Sighting(copy.thread, pc, calls[: inside[-1] + 1], self._kept_registers(callers), is_certain=True)
        if trace.is_complete:
            return None
        if (address := next(self._beyond(trace, copy), None)) is not None:
            return Sighting(copy.thread, pc, [*calls, address], {}, is_certain=False)
        return None if copy.is_whole else Sighting(copy.thread, pc, [], {}, is_certain=False)

    def _is_inside(self, frame: CallFrame) -> bool:
        return self.is_at(frame.pc) if frame.is_interrupted else self._holds(frame.pc - 1)

    def _kept_registers(self, callers: list[CallFrame]) -> dict[str, int]:
        """Return the registers of the first of some frames that cannot change until its callee has returned."""
        rules, known = self._architecture.threads, callers[0].registers if callers else {}
        values = {name: known[number] for number, name in enumerate(rules.dwarf_registers) if number in known}
        return {name: value for name, value in values.items() if name in ("pc", "sp", *rules.callee_saved)}

    def _beyond(self, trace: Backtrace, copy: StackCopy) -> Iterator[int]:
        """Yield each watched address at which the callers of a backtrace's last frame might go on."""
        last = trace.frames[-1]
        sp = last.registers[self._architecture.columns.stack]
        passed = range(next((start for start, data in copy.stacks.items() if 0 <= sp - start < len(data)), sp), sp)
        yield from (it.pc for it in copy.signal_frames if it.saved_at not in passed and self.is_at(it.pc))
        words = [
            word
            for start, data in copy.stacks.items()
            for at, word in self._words_inside(start, data)
            if at not in passed
        ]
        if self._link_column in last.registers:
            words.append(last.registers[self._link_column])
        for word in words:
            address = word & self._unwinder.address_mask
            if self._holds(address - 1) and self._follows_call(address | word & self._architecture.mode_mask):
                yield address - 1

    def _words_inside(self, start: int, data: bytes) -> Iterator[tuple[int, int]]:
        """Yield the address and the value of each word of a stack that points into the watched code."""
        mask = self._unwinder.address_mask
        return ((at, word) for at, word in self._search.candidates(start, data) if self.is_at(word & mask))

    def _read_follows_call(self, pointer: int) -> bool:
        """Return whether a code pointer could be a return address."""
        isa, end = self._architecture.isa_of_pointer(pointer).name, pointer & ~self._architecture.mode_mask
        decoded = (lift(isa, self._process.read(end - size, size), end - size) for size in _CALL_SIZES)
        return any(each.transfer is Transfer.CALL and each.end == end for found in decoded for each in found)

    def describe(self, sighting: Sighting) -> str:
        """Say where a thread is, for the user."""
        thread, innermost = f"thread {sighting.thread}", self._name_at(sighting.pc)
        if not sighting.calls:
            return f"{thread} is in {innermost}, on a stack that cannot be unwound"
        watched = self._name_at(sighting.calls[-1])
        if not sighting.is_certain:
            return f"{thread} is in {innermost}, which {watched} may have called; its stack cannot be unwound so far"
        return f"{thread} is in {watched}" + (f", which has called {innermost}" if len(sighting.calls) > 1 else "")

    def _name_at(self, address: int) -> str:
        owner = self._unwinder.owner_of(address)
        if owner is None:
            return f"the code at {address:#x}"
        if (symbol := owner.file.symbols.function_at(address - owner.bias)) and symbol.name:
            return function_name(symbol.name) or symbol.name
        return f"{owner.file.path.rpartition('/')[2]}+{address - owner.bias:#x}"
