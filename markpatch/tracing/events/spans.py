"""Spans: a function's entry and return, or two events of one thread whose names differ only in a last word.

c_src/shared/spans.h pairs the events and times the spans. This module tells it which names begin and end them.
"""

import ctypes
import functools
import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence

from markpatch.classes import NamedTuple
from markpatch.layouts.drain import (
    MOST_SPANS_AT_ONCE,
    ROLE_BEGINS,
    ROLE_ENDS,
    GivenUpStruct,
    PairingStateStruct,
    SpanRoleStruct,
    SpanWordStruct,
)
from markpatch.native.drain import drain, output_buffer, struct_of
from markpatch.regexes import regex
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import EventTypes

_STEM_AND_WORD = regex(r"(.*[_:])([a-z]+)", re.DOTALL)
_GIVEN_UP = struct_of(GivenUpStruct)  # the index of an event, and the number of a span


class SpanRole(NamedTuple):
    """The part that the events of one name play in a span."""

    span: str  # the name of the span
    stem: str  # what the names of its two events share
    begins: bool  # False if they end it


class SpanRoles(dict[str, SpanRole | None]):
    """Maps an event's name to its role, or to None. It has a role only if the span's other name is traced too."""

    def __init__(self, traced_names: Callable[[], Sequence[str]]) -> None:
        super().__init__()
        self._traced_names, self._name_count = traced_names, 0
        self._known_names: set[str] = set()
        self._unpaired: dict[str, list[str]] = {}  # by stem, the names that lack only another name to have a role

    def refresh(self) -> list[str]:
        """Take in the names that have been traced since the previous call. Return those that may have a role now."""
        new = self._traced_names()[self._name_count :]
        self._name_count += len(new)
        self._known_names.update(new)
        stems = [match[1] for match in map(_STEM_AND_WORD.fullmatch, new) if match] if self._unpaired else []
        changed = [name for stem in stems for name in self._unpaired.pop(stem, ())]
        for name in changed:
            del self[name]
        return changed

    def __missing__(self, name: str) -> SpanRole | None:
        role = self[name] = self._find_role(name)
        return role

    def _find_role(self, name: str) -> SpanRole | None:
        words, match = _span_words(), _STEM_AND_WORD.fullmatch(name)
        if not match or match[2] not in words:
            return None
        stem, word = match.groups()
        own, others = words[word], [other for text, other in words.items() if stem + text in self._known_names]
        if not any(own.begins & other.ends or own.ends & other.begins for other in others):
            self._unpaired.setdefault(stem, []).append(name)
            return None
        # A function keeps its whole name, even if that ends in an underscore.
        span = stem[:-1] if word in ("entry", "return") and stem.endswith(":") else stem.rstrip("_:")
        return SpanRole(span or stem, stem, bool(own.begins))


class SpanPairer:
    """Owns the drain's table of open spans. Give each batch of a trace to `pair`, or else to the tally of `stat`."""

    def __init__(self, traced_names: Callable[[], Sequence[str]], is_in_order: bool = True) -> None:
        """`is_in_order` is as in Trace. Only the tally depends on it."""
        self.roles = SpanRoles(traced_names)
        self.address: int = drain().drain_new_pairing()  # of the struct pairing
        if not self.address:
            raise MemoryError
        weakref.finalize(self, drain().drain_free_pairing, self.address)
        self._state = PairingStateStruct.from_address(self.address)
        self._state.most_open, self._state.is_out_of_order = MOST_SPANS_AT_ONCE, not is_in_order
        self._stem_numbers: dict[str, int] = {}
        self._type_count = 0  # how many event types have been looked at
        self._entries: dict[str, list[int]] = {}  # of those types, by name

    @property
    def forgotten(self) -> int:
        """How many spans were given up because too many were open."""
        return self._state.forgotten

    def learn_roles(self, event_types: EventTypes) -> list[tuple[int, str]]:
        """Tell the drain the roles of new event types, and of earlier ones whose span has now got its other name.

        Return the entries of all those, each with the name of its span or else its own.
        """
        changed = [(entry, name) for name in self.roles.refresh() for entry in self._entries.get(name, ())]
        for entry, event_type in event_types.learned_since(self._type_count):
            self._entries.setdefault(event_type.name, []).append(entry)
            self._type_count += 1
            changed.append((entry, event_type.name))
        for entry, name in changed:
            if role := self.roles[name]:
                stem = self._stem_numbers.setdefault(role.stem, len(self._stem_numbers))
                self._state.roles[entry] = SpanRoleStruct(kind=ROLE_BEGINS if role.begins else ROLE_ENDS, stem=stem)
        return [(entry, role.span if (role := self.roles[name]) else name) for entry, name in changed]

    def pair(self, batch: Batch) -> Iterator[tuple[int, Sequence[int]]]:
        """Yield for each event the number of the span that it begins or ends, and those of the spans given up at it.

        A span is given up if its call can no longer return, if its end may be in a gap, or if too many are open.
        Spans are numbered from 1, and 0 means none.
        """
        self.learn_roles(batch.event_types)
        spans = (ctypes.c_uint64 * (1 << len(batch).bit_length()))()  # ctypes keeps a class for each length
        output = output_buffer((len(batch) + self._state.open_count) * _GIVEN_UP.size)
        count = drain().drain_pair(self.address, batch.event_types.packed, batch.data, len(batch), spans, output)
        if count < 0:
            raise MemoryError
        given_up: list[Sequence[int]] = [()] * len(batch)
        reported = _GIVEN_UP.iter_unpack(ctypes.string_at(output, count * _GIVEN_UP.size))
        for index, own in itertools.groupby(reported, lambda pair: pair[0]):
            given_up[index] = [number for _, number in own]
        return zip(spans[: len(batch)], given_up, strict=True)


@functools.cache
def _span_words() -> dict[str, SpanWordStruct]:
    """Return the last words that c_src/shared/span_names.h lists, by their text."""
    addresses = itertools.takewhile(bool, map(drain().drain_span_word, itertools.count()))
    return {bytes(word.text).rstrip(b"\0").decode(): word for word in map(SpanWordStruct.from_address, addresses)}
