"""Tells which spans of a thread are inside which, for the timeline. c_src/drain/tree.c has the same rules."""

from collections.abc import Sequence

from markpatch.classes import dataclass


@dataclass(slots=True)
class Nested:
    """A span that is drawn as open in its thread."""

    number: int  # the pairer's
    name: str
    call: int  # for a function, the stack pointer that it began with; otherwise 0
    is_over: bool = False  # It is to be taken as left, unless it returns before the next call begins.


def depth_for(open_spans: Sequence[Nested], call: int) -> int:
    """Return how many of a thread's open spans a new one is inside. An exception or a longjmp has left the others.

    A call with the stack pointer of an open one is its tail call, unless there is a sign that the other was left.
    """
    depth = len(open_spans)
    while call and depth and 0 < (outer := open_spans[depth - 1]).call <= call:
        if outer.call == call and not outer.is_over and depth == len(open_spans):
            break
        depth -= 1
    return depth


def note_end(open_spans: Sequence[Nested], call: int) -> None:
    """After a call has ended, note that those which it was a tail call of must end too."""
    for outer in reversed(open_spans):
        if not call or outer.call != call:
            return
        outer.is_over = True
