"""Gives the drain a text for each frame of a stack, once for each address. c_src/drain/frames.c keeps them."""

import abc
import ctypes
import weakref
from collections.abc import Callable

from markpatch.native.drain import address_of, check_memory, drain
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event import StackFrame
from markpatch.tracing.events.event_types import FRAME, EventTypes

_NAMELESS = bytes(FRAME.size)  # a frame in no module


class FrameTable(abc.ABC):
    """Owns the drain's table of frames. Show it each batch before the drain reads the stacks of that."""

    def __init__(self) -> None:
        self.address: int = drain().drain_new_frames()  # of the table
        check_memory(self.address)
        weakref.finalize(self, drain().drain_free_frames, self.address)

    def learn(self, batch: Batch) -> None:
        """Add the frames that no earlier event has had."""
        start = address_of(batch.data)
        next_event = ctypes.c_void_p(start)
        while address := drain().drain_next_new_frame(self.address, next_event, start + len(batch.data)):
            is_hidden_at_top, text = self._describe(batch.event_types, ctypes.string_at(address, FRAME.size))
            check_memory(drain().drain_add_frame(self.address, address, is_hidden_at_top, text, len(text)))

    @abc.abstractmethod
    def _describe(self, event_types: EventTypes, frame: bytes) -> tuple[bool, bytes]:
        """Return whether a new struct trace_frame is hidden at the top of a stack, and its text."""


class FrameTexts(FrameTable):
    """A table whose texts are made from the frames' functions and source lines."""

    def __init__(self, text_of: Callable[[StackFrame], bytes]) -> None:
        super().__init__()
        self._text_of = text_of

    def _describe(self, event_types: EventTypes, frame: bytes) -> tuple[bool, bytes]:
        named = event_types.stack(_NAMELESS + frame)[-1]  # Below another, none is hidden.
        return not event_types.stack(frame), self._text_of(named)
