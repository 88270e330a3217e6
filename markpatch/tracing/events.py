"""One hit of a marker."""

from typing import NamedTuple

from markpatch.tracing.text import CutString, renderer


class Event(NamedTuple):
    """`args` has an item for each value that the format consumes, `*` included, in argument order.

    Integers are narrowed and signed as their conversion says. A string is bytes (UTF-8 for `%ls`), or None for a
    null pointer. `%p` and `%c` are integers, and so is the errno of `%m`, which follows any numbered arguments.
    """

    time_ns: int
    pid: int
    tid: int
    marker: str
    format: str
    args: tuple[int | float | bytes | None, ...]

    @property
    def text(self) -> str:
        """What printf would print, with bytes that are not UTF-8 as `\\xNN`."""
        return renderer(self.format)(self.args)

    @property
    def cut(self) -> tuple[int, ...]:
        """The indexes of the strings in `args` that were too long to record whole."""
        return tuple(index for index, value in enumerate(self.args) if isinstance(value, CutString))
