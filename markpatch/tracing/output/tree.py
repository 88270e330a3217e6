"""Writes events as a tree of calls, for `trace --tree`. c_src/drain/tree.c nests them, and tree_lines.c draws them."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import TextIO

from markpatch.layouts.buffers import TRACE_MAX_ENTRIES
from markpatch.names import printable
from markpatch.native.drain import GrowingBuffer, check_memory, drain
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.spans import SpanPairer
from markpatch.tracing.output.lines import PrintingWriter, frame_line

MOST_WAITING = 100_000  # events that wait to be sorted


class TreeWriter(PrintingWriter):
    """Indents each thread's events by the spans that they are in. A span with nothing inside it takes one line."""

    def __init__(
        self, stream: TextIO, has_stacks: bool, traced_names: Callable[[], Sequence[str]], is_in_order: bool = True
    ) -> None:
        """Unless the events come in order, they wait until the end, or until there are many, and are then sorted."""
        super().__init__(stream, has_stacks, frame_line)
        self._pairer, self._is_in_order = SpanPairer(traced_names), is_in_order
        self._span_names = (ctypes.c_char_p * TRACE_MAX_ENTRIES)()
        self._job.layouts = ctypes.addressof(self._span_names)
        self._waiting_count = 0
        self._rows = GrowingBuffer()
        self._tree: int = drain().drain_new_tree(self._pairer.address, self._rows.struct, has_stacks)
        check_memory(self._tree)
        weakref.finalize(self, drain().drain_free_tree, self._tree)

    def write(self, batch: Batch) -> None:
        self._learn(batch)
        for entry, name in self._pairer.learn_roles(batch.event_types):
            self._wait()  # This may replace a name that is being written.
            self._span_names[entry] = printable(name).encode()
        check_memory(drain().drain_queue_steps(self._tree, batch.event_types.packed, batch.data, len(batch)))
        self._waiting_count += len(batch)
        if self._is_in_order or self._waiting_count >= MOST_WAITING:
            self._waiting_count = 0
            check_memory(drain().drain_take_steps(self._tree))
            self._print_rows()

    def rest(self) -> None:
        check_memory(drain().drain_show_opening(self._tree))  # So a call that hangs is seen.
        self._print_rows()
        super().rest()

    def close(self, dropped: int) -> None:
        check_memory(drain().drain_end_tree(self._tree))
        self._print_rows()
        super().close(dropped)

    def _print_rows(self) -> None:
        rows, _ = self._rows.take()
        self._print(drain().drain_print_tree, rows)
