"""What the recorders have published: the shape of each kind of record, and what they could not attach to."""

from markpatch.tracing.buffers import FORMAT, Buffers
from markpatch.tracing.formats import refusal
from markpatch.tracing.records import Shape, shape_of

_MOST_TEXT = 8 << 20  # more than honest entries can add up to


class Catalog(dict[int, Shape | None]):
    """Shapes by entry number. Each entry is read once."""

    def __init__(self, buffers: Buffers) -> None:
        super().__init__()
        self._buffers = buffers
        self._text = 0
        self.names: set[str] = set()
        self.problems: list[str] = []

    def __missing__(self, index: int) -> Shape | None:
        if self._text > _MOST_TEXT or (entry := self._buffers.entry(index)) is None:
            return None
        kind, marker, text = entry
        self._text += len(marker) + len(text)
        self.names.add(marker)
        if kind == FORMAT:
            problem = refusal(marker, text)
        else:
            problem = f"cannot switch on '{marker}': {text}; where code cannot be written, use MARK_SLOTS"
        if problem:
            self.problems.append(problem)
        self[index] = shape = None if problem else shape_of(marker, text)
        return shape

    def refresh(self) -> None:
        """Read the entries that no record has led to."""
        if len(self) < (count := self._buffers.entry_count()):
            for index in range(count):
                if index not in self:
                    self.__missing__(index)
