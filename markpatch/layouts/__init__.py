"""The structures and constants that Python shares with our C code.

The C headers are the one definition. tools/generate_layouts.py writes the other modules of this package from them,
and a test fails if those are out of date. `struct trace_ring` becomes the ctypes structure `TraceRingStruct`:

    ring = TraceRingStruct.from_buffer(memory, start)    # a view: `ring.tail = 0` writes to the memory
    ring = TraceRingStruct.from_buffer_copy(data, start)
    data = bytes(TraceRingStruct(pid=1, tid=2))
    TraceRingStruct.tail.offset, ctypes.sizeof(TraceRingStruct)

A structure that holds pointers has a class for each pointer size, and a table of the two: `ORDER_STRUCTS[8]` is
`OrderStruct64`. Pointers are unsigned integers, since they point into another process. An array of `char` is an array
of bytes, and a flexible array has length 0.
"""

from typing import Protocol, Self, TypeVar, overload

Value = TypeVar("Value")


class StructField(Protocol[Value]):
    """Tells the type checker what a field of a ctypes structure is: a place on the class, a value on an instance."""

    offset: int
    size: int

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type) -> Value: ...

    def __set__(self, instance: object, value: Value) -> None: ...
