"""Keeps Python's garbage collector away from the plans for many sites."""

import contextlib
import gc
from collections.abc import Iterator

_MANY_OBJECTS = 100_000  # With more, a collection would follow at once.


@contextlib.contextmanager
def making_lasting_objects() -> Iterator[None]:
    """Collect nothing during a block whose objects mostly live until the command ends, and if they are many, ever.

    Looking just once at the plan for 10,000 functions takes a third of a second.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS:
            gc.freeze()
        if was_collecting:
            gc.enable()
