"""What --where means. A test of a field that a subject lacks is neither true nor false, and nor is its opposite."""

import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from markpatch.globs import matcher
from markpatch.tracing.events.fields import EventField, Subject

STEP = struct.Struct("<4BIQ")  # a struct trace_step
MOST_STEPS = 64
STEP_TEST, STEP_UNTESTABLE, STEP_NOT, STEP_AND, STEP_OR = range(5)
FIELD_ARGUMENT, FIELD_RESULT, FIELD_DURATION, FIELD_PID, FIELD_TID = range(5)
IF_LESS, IF_EQUAL, IF_GREATER = 1, 2, 4


class _Comparison(NamedTuple):
    holds: Callable[[Any, Any], bool]
    passes: int


COMPARISONS = {
    "==": _Comparison(operator.eq, IF_EQUAL),
    "!=": _Comparison(operator.ne, IF_LESS | IF_GREATER),
    "<": _Comparison(operator.lt, IF_LESS),
    "<=": _Comparison(operator.le, IF_LESS | IF_EQUAL),
    ">": _Comparison(operator.gt, IF_GREATER),
    ">=": _Comparison(operator.ge, IF_GREATER | IF_EQUAL),
}
_AT_THE_HIT = {"ret": FIELD_RESULT, "duration": FIELD_DURATION, "pid": FIELD_PID, "tid": FIELD_TID}


class FieldTest(NamedTuple):
    """A comparison, or with `~` a glob. On a stack it holds if it does for any function."""

    field: EventField
    sign: str
    value: int | float | str

    def verdict(self, subject: Subject) -> bool | None:
        """None also for a number that is compared with text."""
        found = self.field.read(subject)
        if isinstance(found, tuple):
            return (all if self.sign == "!=" else any)(map(self._holds, found))
        if found is None or (self.sign != "~" and isinstance(found, str) != isinstance(self.value, str)):
            return None
        return self._holds(found)

    def _holds(self, found: object) -> bool:
        if self.sign == "~":
            return matcher(str(self.value))(str(found))
        return COMPARISONS[self.sign].holds(found, self.value)

    def tests(self) -> Iterator["FieldTest"]:
        """Itself."""
        yield self

    def steps(self) -> Iterator[bytes]:
        """For the recorder."""
        field = _AT_THE_HIT.get(self.field.name) if self.field.argument is None else FIELD_ARGUMENT
        if field is None or self.sign == "~" or not isinstance(self.value, int) or not -(2**63) <= self.value < 2**64:
            yield STEP.pack(STEP_UNTESTABLE, 0, 0, 0, 0, 0)
        else:
            passes = COMPARISONS[self.sign].passes
            yield STEP.pack(STEP_TEST, field, self.field.argument or 0, passes, self.value < 0, self.value % 2**64)


class Combination(NamedTuple):
    """`not` of one condition, or `and` or `or` of several."""

    word: str
    parts: tuple["Condition", ...]

    def verdict(self, subject: Subject) -> bool | None:
        """None if that depends on a test that has none."""
        verdicts = [part.verdict(subject) for part in self.parts]
        if self.word == "not":
            return None if verdicts[0] is None else not verdicts[0]
        deciding = self.word == "or"
        return deciding if deciding in verdicts else None if None in verdicts else not deciding

    def tests(self) -> Iterator[FieldTest]:
        """All that are in it."""
        for part in self.parts:
            yield from part.tests()

    def steps(self) -> Iterator[bytes]:
        """For the recorder, in postfix order."""
        kind = {"not": STEP_NOT, "and": STEP_AND, "or": STEP_OR}[self.word]
        for index, part in enumerate(self.parts):
            yield from part.steps()
            if index or kind == STEP_NOT:
                yield STEP.pack(kind, 0, 0, 0, 0, 0)


Condition = FieldTest | Combination
