"""Gives the drain a text for each frame of a stack, once for each address. c_src/drain/frames.c keeps them."""

import ctypes
import weakref
from collections.abc import Callable

from markpatch.native.drain import address_of, check_memory, drain
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event import StackFrame
from markpatch.tracing.events.event_types import FRAME

_NAMELESS = bytes(FRAME.size)  # a frame in no module


class FrameTexts:
    """Owns the drain's table of frames. Show it each batch before the drain reads the stacks of that."""

    def __init__(self, text_of: Callable[[StackFrame], bytes]) -> None:
        self._text_of = text_of
        self.address: int = drain().drain_new_frames()  # of the table
        check_memory(self.address)
        weakref.finalize(self, drain().drain_free_frames, self.address)

    def learn(self, batch: Batch) -> None:
        """Add the frames that no earlier event has had."""
        start = address_of(batch.data)
        next_event = ctypes.c_void_p(start)
        while address := drain().drain_next_new_frame(self.address, next_event, start + len(batch.data)):
            packed = ctypes.string_at(address, FRAME.size)
            is_hidden_at_top = not batch.event_types.stack(packed)
            text = self._text_of(batch.event_types.stack(_NAMELESS + packed)[-1])  # Below another, none is hidden.
            check_memory(drain().drain_add_frame(self.address, address, is_hidden_at_top, text, len(text)))
