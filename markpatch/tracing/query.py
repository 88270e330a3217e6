"""What the user asks of a trace, whether its events come from processes or from a recording."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

from markpatch.classes import dataclass
from markpatch.dwarf.line_names import source_line
from markpatch.errors import MarkpatchError
from markpatch.patching.selectors import Selector, parse_selector
from markpatch.probes.keys import MOST_NAMED, ValueRequest
from markpatch.tracing.events.fields import EventField
from markpatch.tracing.function_selector import FunctionSelector, parse_function

if TYPE_CHECKING:
    from markpatch.tracing.filter.conditions import Condition
    from markpatch.tracing.filter.selection import Selection


@dataclass(frozen=True)
class Query:
    """The parsed options that say which events are wanted."""

    selectors: list[Selector]  # These come from -e.
    functions: list[FunctionSelector]  # These come from -f, and some may be source lines.
    where: str | None
    condition: "Condition | None"  # This is `where`, parsed.
    stack: bool
    request: ValueRequest  # This is what a function's probes are to read, for --show, --args, --where and --by.
    value_numbers: dict[str, int]  # The recorder knows each VALUE by its number.
    count: int | None
    duration: float | None
    shows_lines: bool = True  # Stacks have their source lines. `stat` groups by names, and so does without.
    shows_durations: bool = False  # `stat` sets this.

    @classmethod
    def of(
        cls,
        patterns: Sequence[str],
        functions: Sequence[str],
        where: str | None,
        stack: bool,
        count: int | None,
        duration: float | None,
        by: Sequence[EventField] = (),
        show: Sequence[str] = (),
        args: bool = False,
    ) -> Self:
        """Parse and check the options. `by` are the fields of `stat --by`. Raises MarkpatchError."""
        selectors = list(map(parse_selector, patterns))
        if not all(selector.pattern for selector in selectors) or any("\0" in pattern for pattern in patterns):
            raise MarkpatchError("a pattern cannot be empty or hold a zero byte")
        if count is not None and count < 1:
            raise MarkpatchError(f"the count must be at least 1, not {count}")
        if duration is not None and not 0 < duration < math.inf:
            raise MarkpatchError(f"the duration must be a positive number of seconds, not {duration:g}")
        chosen = list(map(parse_function, [functions] if isinstance(functions, str) else functions))
        if with_format := [each.word for each in chosen if each.format is not None and source_line(each.pattern)]:
            raise MarkpatchError(f"{with_format[0]!r}: a line has no arguments to format; use --show")
        condition = None
        if where is not None:
            from markpatch.tracing.filter.parser import parse_where

            condition = parse_where(where)
        fields = [*by, *(test.field for test in (condition.tests() if condition else ()))]
        argument_count = max((field.argument + 1 for field in fields if field.argument is not None), default=0)
        shown = [text.strip() for text in ([show] if isinstance(show, str) else show)]
        values, numbers = _distinct([*shown, *(field.name for field in fields if field.is_value)])
        request = ValueRequest(argument_count, args, values)
        stack = stack or any(field.name == "stack" for field in fields)
        return cls(selectors, chosen, where, condition, stack, request, numbers, count, duration)

    @property
    def patterns(self) -> list[str]:
        """The patterns of -e, without their formats."""
        return [selector.pattern for selector in self.selectors]

    @property
    def needs_agent(self) -> bool:
        """Whether it asks for what only the tracing agent can record, and the runtime cannot."""
        return bool(self.functions) or self.stack

    @property
    def uses_durations(self) -> bool:
        """Whether the length of calls is shown, or tested by --where."""
        tests = self.condition.tests() if self.condition else ()
        return self.shows_durations or any(test.field.name == "duration" for test in tests)

    def selection(self, names: Callable[[], Sequence[str]]) -> "Selection | None":
        """Return the filter for --where, or None. `names` returns the names of the events that are being recorded."""
        if self.condition is None:
            return None
        from markpatch.tracing.filter.selection import Selection

        return Selection(self.condition, names)


def _distinct(texts: list[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the first spelling of each VALUE, and for every spelling the number of that. Raises MarkpatchError."""
    if not texts:
        return (), {}
    from markpatch.probes.values.syntax import parse_value, spelling_of

    first: dict[str, str] = {}
    for text in texts:
        parse_value(text)
        first.setdefault(spelling_of(text), text)
    if len(first) > MOST_NAMED:
        raise MarkpatchError(f"a trace can read at most {MOST_NAMED} values by name, not {len(first)}")
    return tuple(first.values()), {text: 1 + list(first).index(spelling_of(text)) for text in texts}
