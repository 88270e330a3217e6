"""Lays out the condition of --where for the drain, as c_src/drain/condition.h describes."""

import ctypes
import math
import re
import struct
from collections.abc import Iterator

from markpatch.layouts import condition as layout
from markpatch.layouts.buffers import IF_EQUAL, IF_GREATER, IF_LESS
from markpatch.layouts.condition import ConditionNodeStruct, OperandPlaceStruct, OperandsStruct
from markpatch.layouts.drain import NONE
from markpatch.probes.fields import TypeKind
from markpatch.tracing.events.event import StackFrame, labels_by_value
from markpatch.tracing.events.event_types import EventType
from markpatch.tracing.events.fields import EventField
from markpatch.tracing.events.text import Texts
from markpatch.tracing.filter.conditions import COMPARISONS, Condition, FieldTest

_KINDS = {"not": layout.NODE_NOT, "and": layout.NODE_AND, "or": layout.NODE_OR}
_READS = {
    "ret": layout.READS_LAST,
    "pid": layout.READS_PID,
    "tid": layout.READS_TID,
    "name": layout.READS_NAME,
    "duration": layout.READS_DURATION,
    "stack": layout.READS_STACK,
}
_NODE_SIZE = ctypes.sizeof(ConditionNodeStruct)


def packed_condition(condition: Condition) -> bytes:
    """Return a struct condition_node for each part of a condition, and then their texts."""
    parts = list(_in_prefix_order(condition))
    texts, nodes, test_count = Texts(_NODE_SIZE * len(parts)), list[bytes](), 0
    for part in parts:
        if isinstance(part, FieldTest):
            node, text = _test_node(part)
            node.test, node.text_at = test_count, texts.add(text + b"\0") - _NODE_SIZE * len(nodes)
            test_count += 1
        else:
            node = ConditionNodeStruct(kind=_KINDS[part.word], node_count=len(list(_in_prefix_order(part))))
        nodes.append(bytes(node))
    return b"".join([*nodes, texts.data])


def packed_operands(condition: Condition, event_type: EventType, name: str) -> bytes:
    """Return the struct operands of an event type. `name` is that of its span, or else its own."""
    fields = [test.field for test in condition.tests()]
    texts = Texts(ctypes.sizeof(OperandsStruct) + ctypes.sizeof(OperandPlaceStruct) * len(fields))
    header = OperandsStruct(name_at=texts.add(_utf8(name) + b"\0"), name_size=len(_utf8(name)))
    operands = [bytes(_operand(field, event_type, texts)) for field in fields]
    return b"".join([bytes(header), *operands, texts.data])


def function_name(frame: StackFrame) -> bytes:
    """Return what a test of `stack` sees of a frame."""
    return _utf8(frame.function or hex(frame.address))


def _utf8(text: str) -> bytes:
    """Encode any text so that it sorts as its code points do."""
    return text.encode(errors="surrogatepass")


def _in_prefix_order(condition: Condition) -> Iterator[Condition]:
    yield condition
    if not isinstance(condition, FieldTest):
        for part in condition.parts:
            yield from _in_prefix_order(part)


def _test_node(test: FieldTest) -> tuple[ConditionNodeStruct, bytes]:
    """Return the node of a test, and its text."""
    reads = layout.READS_EITHER if test.field.is_value else _READS.get(test.field.name, layout.READS_FIRST)
    node = ConditionNodeStruct(kind=layout.NODE_TEST, node_count=1, reads=reads, passes=COMPARISONS.get(test.sign, 0))
    if not isinstance(test.value, str):
        integer, real = min(max(math.floor(test.value), -(2**63)), 2**64 - 1), float(test.value)
        node.compares, node.is_negative = layout.WITH_NUMBER, integer < 0
        node.integer, node.integer_tie = integer % 2**64, _order(integer, test.value)
        node.real, node.real_tie = int.from_bytes(struct.pack("<d", real), "little"), _order(real, test.value)
        return node, b""
    text = _utf8(test.value)
    if test.sign == "~":
        text = text.replace(b"\0", b"\xc0\x80")  # A zero would end the pattern. No text has this other form of it.
    node.compares = layout.WITH_GLOB if test.sign == "~" else layout.WITH_TEXT
    node.text_size, node.plain_size = len(text), len(re.split(rb"[*?[]", text)[0])
    return node, text


def _order(one: float, other: float) -> int:
    return IF_LESS if one < other else IF_GREATER if one > other else IF_EQUAL


def _operand(field: EventField, event_type: EventType, texts: Texts) -> OperandPlaceStruct:
    if (index := field.index_in(event_type)) is None:
        return OperandPlaceStruct(value=NONE)
    operand, own = OperandPlaceStruct(value=index), event_type.fields[index]
    if event_type.is_function or event_type.named:  # The values of a marker are just what its format says.
        operand.pointer_size = own.type.size if own.type.kind is TypeKind.POINTER else 0
        operand.is_untyped = own.type.kind is TypeKind.UNTYPED
    if field.is_value:
        labels = labels_by_value(own, event_type.codes[index])
        operand.labels_at = texts.add_labels((value, _utf8(label)) for value, label in labels.items())
        operand.label_count = len(labels)
    return operand
