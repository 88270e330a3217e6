"""Slow and plain models of what the drain does for each event. They start from the API's Event objects."""

import json
import math
import operator
import os
import re

from markpatch.globs import matcher
from markpatch.names import printable
from markpatch.probes.fields import TypeKind
from markpatch.tracing.events.durations import duration_text
from markpatch.tracing.events.spans import SpanPairer
from markpatch.tracing.events.text import EVENT, CutString
from markpatch.tracing.filter.conditions import FieldTest
from markpatch.tracing.output.nesting import Nested, depth_for, note_end


def _stack_lines(event, indent=""):
    for frame in event.stack:
        place = f"{os.path.basename(frame.module)}+{frame.address:#x}" if frame.module else hex(frame.address)
        source = f" at {frame.file}:{frame.line}" if frame.file else ""
        yield printable(f"{indent}    {frame.function or '?'} ({place}){source}")


def text_lines(event):
    """Return the lines of an event in the text format."""
    seconds, ns = divmod(event.time_ns, 10**9)
    return [printable(f"{seconds}.{ns:09} {event.pid}/{event.tid} {event.marker}: {event.text}"), *_stack_lines(event)]


def _as_json(value, cut_mark=""):
    if isinstance(value, dict):
        return {name: _as_json(part, cut_mark) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(part, cut_mark) for part in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace") + cut_mark * isinstance(value, CutString)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def json_line(event, has_stacks):
    """Return an event's line of JSON, as the standard library writes it."""
    record = {"schema": 1, "time_ns": event.time_ns, "pid": event.pid, "tid": event.tid, "marker": event.marker}
    record |= {"args": _as_json(event.args), "text": event.text}
    record |= {"fields": _as_json(event.fields, "...(cut)")} if event.fields else {}
    record |= {"cut": event.cut} if event.cut else {}
    record |= {"stack": [frame._asdict() for frame in event.stack]} if has_stacks else {}
    return json.dumps(record, separators=(",", ":"), allow_nan=False)


def paired(batches, names):
    """Yield each event with its thread, its role, its span's number, and the numbers of the spans given up at it."""
    pairer = SpanPairer(lambda: names)
    for batch in batches:
        for event, packed, numbers in zip(batch.events(), batch.each_packed(), pairer.pair(batch), strict=True):
            yield event, EVENT.unpack_from(packed)[3:], pairer.roles[event.marker], *numbers


class ModelTree:
    """Draws the tree with two lines for each span, and joins them if the second comes right after the first."""

    def __init__(self, batches, names, has_stacks):
        self.lines, self._has_stacks = [], has_stacks
        self._threads, self._begun, self._opened_last = {}, {}, None
        for event, ids, role, span, given_up in sorted(paired(batches, names), key=lambda step: step[0].time_ns):
            for number in filter(self._begun.__contains__, given_up):
                self._end(number, None)
            if role and role.begins:
                self._begin(ids, Nested(span, role.span, getattr(event, "call", 0)), event)
            elif span in self._begun:
                self._end(span, event)
            elif event.marker:
                self._add(ids, "", len(self._threads.get(ids, ())), f"{event.marker}: {event.text}", event)
        for spans in list(self._threads.values()):
            while spans:
                self._close(spans[-1], None)

    def _add(self, ids, duration, depth, text, event=None):
        head = f"{duration:>8}  {ids[0] % (1 << 22)}/{ids[1]}  {'  ' * min(depth, 64)}"
        self.lines += [head + printable(text), *(_stack_lines(event, " " * len(head)) if event else ())]
        self._opened_last = None

    def _begin(self, ids, new, event):
        spans = self._threads.get(ids, [])
        for left in reversed(spans[depth_for(spans, new.call) :]):
            self._close(left, None)
        self._add(ids, "", len(spans), f"{new.name}({event.text}) {{", event)
        self._threads.setdefault(ids, []).append(new)
        self._begun[new.number], self._opened_last = (ids, new, event), None if self._has_stacks else new

    def _end(self, number, last):
        ids, span, _ = self._begun[number]
        while (inner := self._threads[ids][-1]) is not span and 0 < inner.call <= span.call:
            self._close(inner, None)
        self._close(span, last)

    def _close(self, span, last):
        ids, _, first = self._begun.pop(span.number)
        spans, start = self._threads[ids], f"}} {span.name}"
        if self._opened_last is span:
            start = f"{span.name}({first.text})"
            self.lines.pop()
        duration = duration_text(last.time_ns - first.time_ns) if last else "?"
        result = " unfinished" if not last else f" = {last.text.removeprefix('ret=')}" if last.text else ""
        self._add(ids, duration, spans.index(span), start + result)
        spans.remove(span)
        note_end(spans, span.call if last else 0)
        if not spans:
            del self._threads[ids]


_SIGNS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


def _holds(test, found):
    if test.sign == "~":
        return matcher(test.value)(str(found))
    if isinstance(found, str) != isinstance(test.value, str):
        return None
    return getattr(operator, _SIGNS[test.sign])(found, test.value)


def _value_and_field(field, first, last):
    """Return the value that a field names, or None; and the probe's field, if the event has typed ones."""
    for event in filter(None, [first, last] if field.is_value else [last if field.name == "ret" else first]):
        event_type = getattr(event, "event_type", None)
        if not field.is_value:
            indexes = range(len(event.args))[field.argument or 0 :]
        else:
            indexes = [at for at in getattr(event_type, "named", ()) if event_type.fields[at].name == field.name]
        for index in indexes:
            return (event.values[index], event_type.fields[index]) if event_type else (event.args[index], None)
    return None, None


def _test_value(test, found, field, doubt, takes_ints):
    if isinstance(found, bytes):
        start = found.decode(errors="backslashreplace")
        if not isinstance(found, CutString) or not isinstance(test.value, str):
            return _holds(test, start)
        plain = re.split(r"[*?[]", test.value)[0]
        is_settled = test.value.endswith("*") and _holds(test, start)
        may_match = not is_settled and (start.startswith(plain) or plain.startswith(start))
        return doubt if (may_match if test.sign == "~" else test.value.startswith(start)) else _holds(test, start)
    if field and isinstance(found, int):
        bits, is_text = 8 * field.type.size, isinstance(test.value, str)
        if is_text and test.field.is_value:
            found = next((label for number, label in field.labels if number == found), found)
        if field.type.kind is TypeKind.POINTER and not is_text and test.value < 0 and found >> bits - 1:
            found -= 1 << bits
        if field.type.kind is TypeKind.UNTYPED and takes_ints and 2**31 <= found < 2**32:
            found -= 2**32
    return None if found is None else _holds(test, found)


def _evaluate(condition, subject, doubt, takes_ints):
    name, first, last, ended_ns = subject
    if not isinstance(condition, FieldTest):
        parts = [_evaluate(part, subject, doubt != (condition.word == "not"), takes_ints) for part in condition.parts]
        if condition.word == "not":
            return None if parts[0] is None else not parts[0]
        deciding = condition.word == "or"
        return deciding if deciding in parts else None if None in parts else not deciding
    if condition.field.name == "stack":
        verdicts = [_holds(condition, frame.function or hex(frame.address)) for frame in first.stack]
        return all(verdicts) if condition.sign == "!=" else any(verdicts)
    if condition.field.name == "duration":
        taken = (last.time_ns if last else ended_ns or 0) - first.time_ns
        is_known = last or (ended_ns is not None and condition.sign != "~" and taken > condition.value)
        return _holds(condition, taken) if is_known else None
    if condition.field.name in ("pid", "tid", "name"):
        return _holds(condition, {"pid": first.pid, "tid": first.tid, "name": name}[condition.field.name])
    return _test_value(condition, *_value_and_field(condition.field, first, last), doubt, takes_ints)


def _verdict(condition, name, first, last=None, ended_ns=None):
    subject = name, first, last, ended_ns
    verdicts = [_evaluate(condition, subject, True, takes_ints) for takes_ints in (False, True)]
    return True if True in verdicts else None if None in verdicts else False


def _with_true_time(event):
    if not getattr(event, "began_ns", 0):
        return event
    moved = event._replace(time_ns=event.began_ns)
    vars(moved).update(vars(event))
    return moved


def selected(condition, batches, names, ended_ns):
    """Yield the events that pass a condition, in the order in which they are known to."""
    waiting, passed = {}, set()
    for event, _, role, span, given_up in paired(batches, names):
        event = _with_true_time(event)
        for number in given_up:
            waiting.pop(number, None)
        if not event.marker:
            yield from [event] if passed.intersection(given_up) else []
        elif role is None or role.begins:
            verdict = _verdict(condition, role.span if role else event.marker, event)
            if verdict:
                passed.add(span)
                yield event
            elif role and verdict is None:
                waiting[span] = role.span, event
        elif span and span in passed:
            yield event
        elif (begun := waiting.pop(span, None)) and _verdict(condition, *begun, event):
            yield from (begun[1], event)
    for name, first in sorted(waiting.values(), key=lambda begun: begun[1].time_ns):
        if _verdict(condition, name, first, None, ended_ns):
            yield first
