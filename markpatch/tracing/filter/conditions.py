"""The parsed condition of --where. The recorder gets it as a list of steps, and the drain as packing.py lays it out."""

from collections.abc import Iterator, Mapping

from markpatch.classes import NamedTuple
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
from markpatch.tracing.events.fields import EventField

COMPARISONS = {  # the outcomes for which each holds
    "==": IF_EQUAL,
    "!=": IF_LESS | IF_GREATER,
    "<": IF_LESS,
    "<=": IF_LESS | IF_EQUAL,
    ">": IF_GREATER,
    ">=": IF_GREATER | IF_EQUAL,
}
_FIELDS_AT_THE_HIT = {"ret": FIELD_RESULT, "duration": FIELD_DURATION, "pid": FIELD_PID, "tid": FIELD_TID}


class FieldTest(NamedTuple):
    """Compares a field with a value, or with `~` matches it with a glob. A stack passes if any function on it does."""

    field: EventField
    sign: str
    value: int | float | str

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
                passes=COMPARISONS[self.sign],
                is_negative=self.value < 0,
                number=self.value % 2**64,
            )


class Combination(NamedTuple):
    """The `not` of one condition, or the `and` or `or` of several."""

    word: str
    parts: tuple["Condition", ...]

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
