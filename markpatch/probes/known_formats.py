"""The formats that markpatch ships for well-known USDT probes, in known_formats.json.

Each format takes all of its probe's operands. A `%d` stands for an integer of the size and sign in the note.
"""

import functools
import json
import os
from collections.abc import Sequence

from markpatch.model import Operand
from markpatch.printf import conversions
from markpatch.probes.formats import covering_conversion, fit_format
from markpatch.probes.probe import UnpatchableError


@functools.cache
def known_formats() -> dict[str, str]:
    """Return the shipped formats by the name of their probe."""
    with open(f"{os.path.dirname(__file__)}/known_formats.json", "rb") as file:
        formats: dict[str, str] = json.load(file)["formats"]
    return formats


def known_format(name: str, sites: Sequence[Sequence[Operand]], pointer_size: int) -> str | None:
    """Return the probe's format, if one ships. Raises UnpatchableError unless it fits the operands of every site."""
    text = known_formats().get(name)
    if text is None:
        return None
    found = list(conversions(text))
    count = 1 + max(argument.number for conversion in found for argument in conversion.arguments)
    if any(len(operands) != count for operands in sites):
        raise UnpatchableError(f"it takes {count} values")
    for conversion in reversed([candidate for candidate in found if candidate.letter == "d"]):
        column = [operands[conversion.value.number] for operands in sites]
        if any(operand.is_float for operand in column):
            raise UnpatchableError(f"it takes an integer as value {conversion.value.number + 1}")
        ending = (covering_conversion(column, pointer_size) or "%lld").removeprefix("%")
        text = text[: conversion.end - 1] + ending + text[conversion.end :]
    for operands in sites:
        fit_format(text, operands, pointer_size)
    return text
