"""The targets that take random events through the drain's filter and its outputs."""

import io
import json

from support.random_traces import NAMES, random_batches, random_condition
from support.tracing import WRITERS

from fuzzing.mutation import mutate
from markpatch.tracing.events.entry_values import EntryValues
from markpatch.tracing.events.event_types import HEADER
from markpatch.tracing.events.fields import field_named
from markpatch.tracing.events.text import EVENT
from markpatch.tracing.filter.parser import parse_where
from markpatch.tracing.filter.selection import Selection
from markpatch.tracing.output.tree import TreeWriter
from markpatch.tracing.recording.encoder import EventEncoder
from markpatch.tracing.statistics.tally import Tally


def _damaged(chance, batch):
    """Return what the reader makes of a batch's records, once they have been damaged."""
    records = b""
    for packed in batch.each_packed():
        size, entry, time_ns, _, _ = EVENT.unpack_from(packed)
        records += HEADER.pack(size - EVENT.size + HEADER.size, entry, time_ns) + packed[EVENT.size :]
    return batch.event_types.batch(mutate(chance, records)) if records else batch


def _write_each_format(batches, has_stacks, is_in_order):
    text, lines, tree = io.StringIO(), io.StringIO(), io.StringIO()
    writers = WRITERS["text"](text, has_stacks), WRITERS["json"](lines, has_stacks)
    tree_writer, entry_values = TreeWriter(tree, has_stacks, lambda: NAMES, is_in_order), EntryValues(lambda: NAMES)
    for batch in batches:
        joined = entry_values.added_to(batch)
        for writer in writers:
            writer.write(joined)
        tree_writer.write(batch)
        tree_writer.rest()
    for writer in *writers, tree_writer:
        writer.close(0)
    assert (text.getvalue() + tree.getvalue()).replace("\n", "").isprintable()
    assert len(list(map(json.loads, lines.getvalue().splitlines()))) == sum(map(len, batches))


def _count_and_encode(chance, batches, is_in_order):
    named = {field.name for it in batches[0].event_types.given.values() for field in it.fields if field.path}
    values = list(map(field_named, ["arg0", "arg1", "ret", "duration", *sorted(filter(str.isidentifier, named))]))
    by = chance.sample([*values, *map(field_named, ["pid", "tid", "name", "stack"])], chance.randrange(5))
    tally, encoder = Tally(by, lambda: NAMES, chance.choice(values), is_in_order), EventEncoder()
    for batch in batches:
        tally.add(batch)
        assert bool(list(encoder.blocks(batch, 0))) == bool(batch)
    tally.finish()
    assert all(len(row.key) == len(by) for row in tally.rows(None))


def filtered_events(_directory):
    """From events of every kind, some of them damaged, through --where to each kind of output and to `stat`."""

    def run(chance):
        has_stacks, selection = chance.random() < 0.5, Selection(parse_where(random_condition(chance)), lambda: NAMES)
        batches = random_batches(chance, 60, has_stacks, has_gaps=True)
        batches = [_damaged(chance, batch) if chance.random() < 0.5 else batch for batch in batches]
        kept = [*map(selection.keep, batches), selection.unfinished(batches[0].event_types, chance.getrandbits(64))]
        _write_each_format(batches, has_stacks, is_in_order=True)
        _write_each_format(kept, has_stacks, is_in_order=False)
        _count_and_encode(chance, batches, is_in_order=True)
        _count_and_encode(chance, kept, is_in_order=False)

    return lambda chance: [lambda: run(chance)]
