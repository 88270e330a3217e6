"""The key by which a probe is asked for, and by which a process's scratch regions remember it."""

from typing import Any, Self

from markpatch.classes import NamedTuple
from markpatch.probes.probe import ProbeKind, refusal_of

MOST_NAMED = 20  # values in one request


class ValueRequest(NamedTuple):
    """What a trace wants to read at a function's entry and return, besides what a format asks for."""

    argument_count: int = 0  # the first so many arguments, by position
    has_all_parameters: bool = False  # every parameter and the result, by name
    values: tuple[str, ...] = ()  # Each is a VALUE. Their numbers count from 1.


class ProbeKey(NamedTuple):
    """Holds all that `ProbeSources` needs to describe a probe in a file.

    Two traces may ask for one name with different formats or values, and then get two probes.
    """

    kind: ProbeKind
    name: str
    format: str | None = None  # None shows a USDT probe's operands as numbers, and a function's values by their types
    place: str | int | None = None  # a function's name, a line, or a tail target's address; others are found by `name`
    request: ValueRequest | None = None  # for a traced function or line

    @property
    def function(self) -> str | None:
        """The function whose entry or return this is, or the line, as messages name it; None for other probes."""
        return hex(self.place) if isinstance(self.place, int) else self.place

    @property
    def is_import_mark(self) -> bool:
        """Whether it has no points, and only says that jumps to a PLT entry are followed; see tail_calls.py."""
        return self.kind is ProbeKind.TAIL_TARGET_RETURN and isinstance(self.place, str)

    def refusal(self, path: str, why: str) -> tuple[str, str]:
        """Return the name under which the probe is refused, and the message. A function's two probes share a name."""
        if self.function:
            what = "line" if self.kind is ProbeKind.SOURCE_LINE else "function"
            return self.function, f"{path}: cannot trace the {what} '{self.function}': {why}"
        return self.name, refusal_of(path, self.name, why)

    def stored(self) -> list[Any]:
        """Return the key as JSON data, for a scratch region's record."""
        return [self.name, self.format, self.kind, self.place, self.request]

    @classmethod
    def from_stored(cls, stored: list[Any]) -> Self:
        """Read what `stored` gave. Raises TypeError or ValueError if it is damaged.

        A scratch region of version 1 has only a name and a format. That is all of a USDT probe's key. Its other probes
        belong to traces that have ended, and are only ever taken out, for which any distinct key will do.
        """
        if len(stored) == 2:
            return cls(ProbeKind.USDT, *stored)
        name, format, kind, place, request = stored
        if request is not None:
            argument_count, has_all_parameters, values = request
            request = ValueRequest(argument_count, has_all_parameters, tuple(values))
        return cls(ProbeKind(kind), name, format, place, request)
