"""Writes events as lines of text, and has what the other formats share with that."""

import codecs
import ctypes
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TextIO

from markpatch.layouts.drain import CHARACTERS_IN_PAGE, PRINTED, PRINTING_NEEDS_PAGE
from markpatch.names import printable
from markpatch.native.drain import PrintingStruct, address_of, drain, output_buffer
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event import StackFrame
from markpatch.tracing.events.event_types import EventTypes
from markpatch.tracing.events.frame_texts import FrameTexts
from markpatch.tracing.events.text import ERRNO_NAMES

if TYPE_CHECKING:
    from markpatch.tracing.output.background import BackgroundWork

_FLOOD = 64 << 10  # Once this many bytes of events have come together, other threads write them to a file.
_CHUNK = 256 << 10  # This many bytes are written at once. They are then still in the processor's cache.


class Writer:
    """The base class of the output formats. It takes events in time order, and never closes its stream."""

    def __init__(self, stream: TextIO, has_stacks: bool = False) -> None:
        self._stream, self._has_stacks = stream, has_stacks

    def write(self, batch: Batch) -> None:
        """Write the events and flush. After a flood of them, that may go on after this has returned."""
        raise NotImplementedError

    def rest(self) -> None:
        """Write what has been waiting for the next event, as there is none for now."""

    def close(self, dropped: int) -> None:
        """Finish the output. Only a timeline has a place for the number of events that were lost."""
        self._stream.flush()

    def leave_stream(self) -> None:
        """Stop using the stream. Call this if an error keeps you from calling `close`."""

    def _send(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()


class PrintingWriter(Writer):
    """The base class of the formats whose lines the drain writes (c_src/drain/printing.h)."""

    def __init__(self, stream: TextIO, has_stacks: bool, frame_text: Callable[[StackFrame], bytes]) -> None:
        """`frame_text` says how the format shows one frame of a stack."""
        super().__init__(stream, has_stacks)
        self._encoding = codecs.lookup(getattr(stream, "encoding", None) or "utf-8").name
        self._frames = FrameTexts(frame_text) if has_stacks else None
        self._job = PrintingStruct(error_names=ctypes.addressof(ERRNO_NAMES), capacity=_CHUNK)
        self._job.frames = self._frames.address if self._frames else 0
        self._event_types: EventTypes | None = None
        self._is_file = stream.seekable()  # Nothing could interrupt another thread that waited for a pipe's reader.
        self._background: BackgroundWork | None = None  # formats the lines of a flood
        self._sender: BackgroundWork | None = None  # writes those, which takes the kernel longer than that

    def rest(self) -> None:
        self._wait()

    def close(self, dropped: int) -> None:
        self._wait()
        self.leave_stream()
        super().close(dropped)

    def leave_stream(self) -> None:
        if self._background and self._sender:
            self._background.close()
            self._sender.close()
            self._background = self._sender = None

    def _wait(self) -> None:
        """Wait until all is written. Until then the job may learn of new event types, but nothing else may change."""
        if self._background and self._sender:
            self._background.wait()
            self._sender.wait()

    def _learn(self, batch: Batch) -> None:
        """Tell the drain what it needs to know for the events of a batch."""
        self._event_types = batch.event_types  # This keeps them for as long as the drain has their address.
        self._job.types = ctypes.addressof(batch.event_types.packed)
        if self._frames:
            self._wait()
            self._frames.learn(batch)

    def _print(self, print_some: Callable[[object], int], items: bytes) -> None:
        """Have a function of the drain write the lines of some events or rows, and flush."""
        if self._background is None and self._is_file and len(items) >= _FLOOD:
            from markpatch.tracing.output.background import BackgroundWork

            self._background, self._sender = BackgroundWork(), BackgroundWork()
        if self._background:
            self._background.add(functools.partial(self._print_now, print_some, items))
        else:
            self._print_now(print_some, items)

    def _print_now(self, print_some: Callable[[object], int], items: bytes) -> None:
        job = self._job
        job.next = address_of(items)
        job.end = job.next + len(items)
        while job.next != job.end:
            output = output_buffer(job.capacity)
            job.out, job.written = ctypes.addressof(output), 0
            while (outcome := print_some(job)) == PRINTING_NEEDS_PAGE:
                page = job.printable.missing_page
                job.printable.pages[page] = address_of(_printable_page(page))
            if outcome != PRINTED and not job.written:  # One event alone takes more than there is.
                job.capacity *= 2
            lines = memoryview(output).cast("B")[: job.written]
            if self._sender:
                self._sender.add(functools.partial(self._send_lines, memoryview(bytes(lines))))
            else:
                self._send_lines(lines)

    def _send_lines(self, lines: memoryview) -> None:
        """Write lines that are in UTF-8, with escapes for the characters that the stream's encoding lacks."""
        binary = getattr(self._stream, "buffer", None)
        if binary is None or self._encoding != "utf-8":
            self._send(str(lines, "utf-8").encode(self._encoding, "backslashreplace").decode(self._encoding))
            return
        self._stream.flush()
        while lines:  # Under `python -u` a stream may take only a part.
            lines = lines[binary.write(lines) or 0 :]
        binary.flush()


@functools.cache
def _printable_page(page: int) -> bytes:
    """Return a byte for each character of a page, which is set if it is printable. The cache keeps it for the drain."""
    points = range(page * CHARACTERS_IN_PAGE, (page + 1) * CHARACTERS_IN_PAGE)
    return bytes(map(str.isprintable, map(chr, points)))


class TextWriter(PrintingWriter):
    """Writes a line for each event, and then one for each function on its stack."""

    def __init__(self, stream: TextIO, has_stacks: bool = False) -> None:
        super().__init__(stream, has_stacks, frame_line)

    def write(self, batch: Batch) -> None:
        self._learn(batch)
        self._print(drain().drain_print_text, batch.data)


def frame_line(frame: StackFrame) -> bytes:
    """Return the indented line that shows a frame, without its newline."""
    place = f"{os.path.basename(frame.module)}+{frame.address:#x}" if frame.module else hex(frame.address)
    source = f" at {frame.file}:{frame.line}" if frame.file else ""
    return printable(f"    {frame.function or '?'} ({place}){source}").encode()
