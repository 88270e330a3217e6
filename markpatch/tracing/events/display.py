"""Works out how the events of one type are shown, from the types and the names of their fields."""

from collections.abc import Iterable, Sequence
from typing import Any

from markpatch.printf import conversions
from markpatch.probes.fields import UNKNOWN, Field, Path, TypeKind

_INTEGER_LETTERS = {TypeKind.UNSIGNED: "llu", TypeKind.POINTER: "p"}


def with_unknowns(format: str, fields: Sequence[Field]) -> str:
    """Return a format that shows `?` for each conversion that takes an unknown field."""
    unknown = {index for index, field in enumerate(fields) if field.type == UNKNOWN}
    for conversion in reversed(list(conversions(format))) if unknown else ():
        if conversion.precision != 0 and any(argument.number in unknown for argument in conversion.arguments):
            skipped = "" if conversion.value.is_numbered else "%.0s" * len(conversion.arguments)
            format = f"{format[: conversion.start]}?{skipped}{format[conversion.end :]}"
    return format


def named_format(fields: Sequence[Field]) -> str:
    """Return a format with numbered conversions that shows the named fields, as in `id=7 at={x=1, y=2}`."""
    tree = nested((field.path, _conversion(field, index)) for index, field in enumerate(fields) if field.path)
    return " ".join(f"{_escaped(name)}={_text(part)}" for name, part in tree.items())


def nested(leaves: Iterable[tuple[Path, object]]) -> dict[str, Any]:
    """Put values into dictionaries and lists, where their paths say. A number in a path stands for the next item."""
    tree: dict[Any, Any] = {}
    for path, value in leaves:
        branch = tree
        for step in path[:-1]:
            if not isinstance(branch.get(step), dict):
                branch[step] = {}
            branch = branch[step]
        branch[path[-1]] = value
    return {name: _with_lists(part) for name, part in tree.items()}


def _with_lists(part: object) -> object:
    if not isinstance(part, dict):
        return part
    items = {step: _with_lists(inner) for step, inner in part.items()}
    return list(items.values()) if all(isinstance(step, int) for step in items) else items


def _text(part: object) -> str:
    if isinstance(part, dict):
        return "{" + ", ".join(f"{_escaped(str(name))}={_text(inner)}" for name, inner in part.items()) + "}"
    return "[" + ", ".join(map(_text, part)) + "]" if isinstance(part, list) else str(part)


def _conversion(field: Field, index: int) -> str:
    kind, start = field.type.kind, f"%{index + 1}$"
    if kind is TypeKind.UNKNOWN:
        return "?"
    if kind is TypeKind.STRING:
        return f'"{start}s"'
    if kind is TypeKind.DOUBLE:
        return start + (".7g" if field.type.size == 4 else ".15g")
    return start + _INTEGER_LETTERS.get(kind, "lld")


def _escaped(text: str) -> str:
    return text.replace("%", "%%")
