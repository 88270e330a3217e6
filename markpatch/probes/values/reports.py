"""Makes what the points of a probe report, given a request for values. The fields come in a fixed order.

The arguments by position come first, or at a return the result. Then come the named values. One that is just the same
as an earlier field only gives that field its name.
"""

import itertools
from collections.abc import Callable, Sequence

from markpatch.dwarf.types import Type
from markpatch.probes.fields import MOST_VALUES, UNKNOWN, Field, FieldType, TypeKind
from markpatch.probes.probe import Report, UnpatchableError, ValueGap
from markpatch.probes.values.leaves import Leaf, leaves_of, scalar_leaf
from markpatch.probes.values.objects import Object
from markpatch.probes.values.syntax import spelling_of

_INTEGER_LENGTHS = {1: "hh", 2: "h", 4: "", 8: "ll"}


class ReportBuilder:
    """Collects the fields of one point."""

    def __init__(self, complete: Callable[[Type], Type], gaps: list[ValueGap]) -> None:
        """It adds to `gaps` why any value is unknown."""
        self._complete, self._gaps = complete, gaps
        self._fields: list[Field] = []

    def add_argument(self, name: str, found: Object, shown_as: FieldType | None = None, is_needed: bool = True) -> None:
        """Add an argument or the result, as one number or as the type that a format gives it."""
        leaf = Leaf(Field(name, UNKNOWN)) if shown_as == UNKNOWN else scalar_leaf(found, name, shown_as)
        self._fields.append(leaf.field._replace(labels=()))
        if leaf.why_unknown and is_needed:
            self._gaps.append(ValueGap(name, leaf.why_unknown))

    def add_named(self, text: str, found: Object, number: int = 0, most_parts: int | None = None) -> None:
        """Add a value by the text of its name. Raises UnpatchableError if it has too many parts.

        With `most_parts` it is the next parameter, and is unknown if it has more parts or does not fit.
        """
        name, left = spelling_of(text), MOST_VALUES - 1 - len(self._fields)
        for index, field in enumerate(self._fields):
            if field.path and spelling_of(str(field.path[0])) == name:  # It is there already, as a parameter.
                self._fields[index] = field._replace(number=number if len(field.path) == 1 else 0)
                return
        leaves = list(itertools.islice(leaves_of(found, name, (text,), self._complete), MOST_VALUES + 1))
        if len(leaves[0].field.path) == 1:
            leaves[0] = leaves[0]._replace(field=leaves[0].field._replace(number=number))
            keeps_order = most_parts is None or all(field.is_argument for field in self._fields)
            if keeps_order and self._give_name(leaves[0].field):
                return
        if most_parts is None and len(leaves) > left:
            raise UnpatchableError(f"with '{text}', it has over {MOST_VALUES - 1} numbers and strings to record")
        if most_parts is not None and len(leaves) > min(most_parts, left):
            leaves = [Leaf(Field(name, UNKNOWN, None, False, (text,)), "there is too much to record; use --show")]
        self._fields += [leaf.field for leaf in leaves[:left]]
        self._gaps += [ValueGap(leaf.field.name, leaf.why_unknown) for leaf in leaves if leaf.why_unknown]

    def add_missing(self, text: str, why: str) -> None:
        """Add a value that makes no sense here, as unknown."""
        if len(self._fields) < MOST_VALUES - 1:
            self._fields.append(Field(spelling_of(text), UNKNOWN, None, False, (text,)))
        self._gaps.append(ValueGap(text, why, is_missing=True))

    def _give_name(self, named: Field) -> bool:
        """Let an argument without a name stand for a named value, if it reads the same. Returns whether one does."""
        for index, field in enumerate(self._fields):
            is_same = (field.type, field.location) == (named.type, named.location) and field.location is not None
            if is_same and field.is_argument and not field.path:
                self._fields[index] = named._replace(is_argument=True)
                return True
        return False

    def finish(self, format: str | None, last: Sequence[Field] = ()) -> Report:
        """Return the report. Without a `format`, each argument that has no name is shown by its type."""
        if format is None:
            format = _format_for([field for field in self._fields if field.is_argument])
        return Report((*self._fields, *last), format)


def _format_for(arguments: Sequence[Field]) -> str:
    """Return a format for those of some arguments that have no name."""
    shown = {index: field.type for index, field in enumerate(arguments) if not field.path}
    if len(shown) == len(arguments):
        return " ".join("?%.0s" if kind == UNKNOWN else f"%{_conversion(kind)}" for kind in shown.values())
    return " ".join("?" if kind == UNKNOWN else f"%{index + 1}${_conversion(kind)}" for index, kind in shown.items())


def _conversion(field_type: FieldType) -> str:
    """Return the conversion for a type, without its percent sign."""
    if field_type.kind in (TypeKind.SIGNED, TypeKind.UNSIGNED):
        return _INTEGER_LENGTHS[field_type.size] + ("d" if field_type.kind is TypeKind.SIGNED else "u")
    return {TypeKind.POINTER: "p", TypeKind.DOUBLE: "g"}.get(field_type.kind, "ld")
