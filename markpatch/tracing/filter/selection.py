"""Applies --where in the tool, to the events that the recorder has let through. c_src/drain/selection.c does it."""

import ctypes
from collections.abc import Callable, Sequence

from markpatch.layouts.buffers import TRACE_MAX_ENTRIES
from markpatch.layouts.condition import SELECTION_STRUCTS
from markpatch.native.drain import GrowingBuffer, address_of, check_memory, drain
from markpatch.regexes import regex
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import EventTypes
from markpatch.tracing.events.frame_texts import FrameTexts
from markpatch.tracing.events.spans import SpanPairer
from markpatch.tracing.filter.conditions import Condition
from markpatch.tracing.filter.packing import function_name, packed_condition, packed_operands

_KNOWN_AT_THE_END = regex(r"\b(duration|ret|errno)\b")


class Selection:
    """Keeps the spans for which a condition holds, and likewise the events that are not part of a span.

    If the verdict on a span depends on its result or its duration, both of its events are given when it ends. If it
    never does, `unfinished` gives its first.
    """

    def __init__(self, condition: Condition, traced_names: Callable[[], Sequence[str]]) -> None:
        self._condition, self._packed = condition, packed_condition(condition)
        self._pairer, self._kept = SpanPairer(traced_names), GrowingBuffer()
        self._operands = (ctypes.c_char_p * TRACE_MAX_ENTRIES)()
        reads_stacks = any(test.field.name == "stack" for test in condition.tests())
        self._frames = FrameTexts(function_name) if reads_stacks else None
        self._job = SELECTION_STRUCTS[ctypes.sizeof(ctypes.c_void_p)](
            pairing=self._pairer.address,
            operands=ctypes.addressof(self._operands),
            condition=address_of(self._packed),
            frames=self._frames.address if self._frames else 0,
            kept=ctypes.addressof(self._kept.struct),
        )

    @property
    def forgotten(self) -> int:
        """How many spans were given up because too many were open."""
        return self._pairer.forgotten

    @property
    def has_doubted(self) -> bool:
        """Whether it has kept an event only because the rest of a cut string may pass."""
        return bool(self._job.has_doubted)

    @property
    def may_hold_back(self) -> bool:
        """Whether the condition tests something that only the end of a span may have."""
        return any(_KNOWN_AT_THE_END.search(test.field.name) for test in self._condition.tests())

    def keep(self, batch: Batch) -> Batch:
        """Return the events that pass, of the next batch of a trace."""
        event_types = batch.event_types
        for entry, name in self._pairer.learn_roles(event_types):
            self._operands[entry] = packed_operands(self._condition, event_types.by_entry[entry], name)
        if self._frames:
            self._frames.learn(batch)
        self._job.types = ctypes.addressof(event_types.packed)
        check_memory(drain().drain_select(ctypes.addressof(self._job), batch.data, len(batch)))
        return Batch(event_types, *self._kept.take())

    def unfinished(self, event_types: EventTypes, ended_ns: int) -> Batch:
        """At the end of a trace, return the first events that are held back and pass by the time taken so far."""
        check_memory(drain().drain_select_unfinished(ctypes.addressof(self._job), ended_ns))
        return Batch(event_types, *self._kept.take())
