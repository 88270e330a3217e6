"""The parsed condition of --where, which the tool evaluates and the recorder gets as a list of steps.

Its logic has three values. A test of a field that a subject lacks is neither true nor false, and nor is its opposite.
A test that depends on the missing part of a cut string comes out as the caller's `doubt` says.
"""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from markpatch.classes import NamedTuple
from markpatch.globs import matcher
from markpatch.layouts.buffers import (
    FIELD_ARGUMENT,
    FIELD_DURATION,
    FIELD_PID,
    FIELD_RESULT,
    FIELD_TID,
    FIELD_VALUE,
    IF_EQUAL,
    IF_GREATER,
    IF_LESS,
    STEP_AND,
    STEP_NOT,
    STEP_OR,
    STEP_TEST,
    STEP_UNTESTABLE,
    TraceStepStruct,
)
from markpatch.tracing.events.fields import Address, CutText, Enumerator, EventField, Subject


class _Comparison(NamedTuple):
    """A comparison operator, for Python and for the recorder."""

    holds: Callable[[Any, Any], bool]
    passes: int  # the outcomes for which it holds, as IF_ bits


COMPARISONS = {
    "==": _Comparison(operator.eq, IF_EQUAL),
    "!=": _Comparison(operator.ne, IF_LESS | IF_GREATER),
    "<": _Comparison(operator.lt, IF_LESS),
    "<=": _Comparison(operator.le, IF_LESS | IF_EQUAL),
    ">": _Comparison(operator.gt, IF_GREATER),
    ">=": _Comparison(operator.ge, IF_GREATER | IF_EQUAL),
}
_FIELDS_AT_THE_HIT = {"ret": FIELD_RESULT, "duration": FIELD_DURATION, "pid": FIELD_PID, "tid": FIELD_TID}


class FieldTest(NamedTuple):
    """Compares a field with a value, or with `~` matches it with a glob. A stack passes if any function on it does."""

    field: EventField
    sign: str
    value: int | float | str

    def verdict(self, subject: Subject, doubt: bool = True) -> bool | None:
        """Return whether the test holds, or None if the field is missing or a number is compared with text."""
        found = self.field.read(subject)
        if subject.running_ns is not None and self.field.name == "duration":
            is_past = not isinstance(self.value, str) and self.sign != "~" and subject.running_ns > self.value
            found = subject.running_ns if is_past else None  # Any longer time would give the same verdict.
        if isinstance(found, CutText) and self._depends_on_rest(found):
            return doubt
        if isinstance(found, tuple):
            return (all if self.sign == "!=" else any)(map(self._holds, found))
        if isinstance(found, Enumerator) and not isinstance(self.value, str):
            found = found.number
        elif isinstance(found, Address) and not isinstance(self.value, str) and self.value < 0:
            found = int.from_bytes(found.to_bytes(found.size, "little"), "little", signed=True)
        if found is None or (self.sign != "~" and isinstance(found, str) != isinstance(self.value, str)):
            return None
        return self._holds(found)

    def _depends_on_rest(self, start: str) -> bool:
        """Return whether the test may come out differently for longer strings with the same start."""
        if self.sign != "~":
            return isinstance(self.value, str) and self.value.startswith(start)
        pattern = str(self.value)
        if pattern.endswith("*") and self._holds(start):
            return False
        plain = re.split(r"[*?[]", pattern)[0]
        return start.startswith(plain) or plain.startswith(start)

    def _holds(self, found: object) -> bool:
        if self.sign == "~":
            return matcher(str(self.value))(str(found))
        return COMPARISONS[self.sign].holds(found, self.value)

    def tests(self) -> Iterator["FieldTest"]:
        """Yield this test, which is the only one that it consists of."""
        yield self

    def steps(self, numbers: Mapping[str, int]) -> Iterator[TraceStepStruct]:
        """Yield the recorder's step for this test, given the number of each VALUE. It compares only whole numbers."""
        field = _FIELDS_AT_THE_HIT.get(self.field.name) if self.field.argument is None else FIELD_ARGUMENT
        field = FIELD_VALUE if self.field.is_value else field
        if field is None or self.sign == "~" or not isinstance(self.value, int) or not -(2**63) <= self.value < 2**64:
            yield TraceStepStruct(kind=STEP_UNTESTABLE)
        else:
            yield TraceStepStruct(
                kind=STEP_TEST,
                field=field,
                argument=numbers[self.field.name] if self.field.is_value else self.field.argument or 0,
                passes=COMPARISONS[self.sign].passes,
                is_negative=self.value < 0,
                number=self.value % 2**64,
            )


class Combination(NamedTuple):
    """The `not` of one condition, or the `and` or `or` of several."""

    word: str
    parts: tuple["Condition", ...]

    def verdict(self, subject: Subject, doubt: bool = True) -> bool | None:
        """Return whether the condition holds, or None if that depends on a test that has no verdict."""
        verdicts = [part.verdict(subject, doubt != (self.word == "not")) for part in self.parts]
        if self.word == "not":
            return None if verdicts[0] is None else not verdicts[0]
        deciding = self.word == "or"  # One true part decides an `or`, and one false part an `and`.
        if deciding in verdicts:
            return deciding
        return None if None in verdicts else not deciding

    def tests(self) -> Iterator[FieldTest]:
        """Yield all the tests in the condition."""
        for part in self.parts:
            yield from part.tests()

    def steps(self, numbers: Mapping[str, int]) -> Iterator[TraceStepStruct]:
        """Yield the recorder's steps, in postfix order."""
        kind = {"not": STEP_NOT, "and": STEP_AND, "or": STEP_OR}[self.word]
        for index, part in enumerate(self.parts):
            yield from part.steps(numbers)
            if index or kind == STEP_NOT:
                yield TraceStepStruct(kind=kind)


Condition = FieldTest | Combination
