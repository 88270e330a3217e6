"""Locates a function's arguments and its result by the calling convention alone, which needs no debug information."""

import functools
from collections.abc import Sequence

from markpatch.arch.calling_convention import ArgumentKind
from markpatch.arch.code import STUBS
from markpatch.model import IsaName, Operand, Place, Register
from markpatch.probes.fields import FRAME, RESULT, UNKNOWN, Field, FieldType, Location, TypeKind, argument_name
from markpatch.probes.formats import TypedFormat
from markpatch.probes.locations import Locator
from markpatch.probes.probe import Report


@functools.cache
def untyped(count: int, pointer_size: int) -> TypedFormat:
    """Return how to report some values whose types are not known."""
    return TypedFormat(" ".join(["%ld"] * count), (FieldType(TypeKind.UNTYPED, pointer_size),) * count)


class Convention:
    """Makes the reports of one file's functions. Most functions share theirs, so each is made once."""

    def __init__(self, locator: Locator) -> None:
        self._locator, self._pointer_size = locator, locator.elf.pointer_size
        self.at_entry = functools.cache(self._at_entry)
        self.at_return = functools.cache(self._at_return)

    def _at_entry(self, isa: IsaName, arguments: TypedFormat, pushed: int, are_known: bool = True) -> Report:
        """Return the report of an entry, after `pushed` bytes have been pushed."""
        locations = self.argument_locations(isa, arguments.types, pushed) if are_known else {}
        fields = [_field(argument_name(at), kind, locations.get(at)) for at, kind in enumerate(arguments.types)]
        return Report((*fields, self.frame(isa, pushed)), arguments.text)

    def _at_return(self, isa: IsaName, result: TypedFormat, pushed: int, is_known: bool = True) -> Report:
        """Return the report of a return or a tail jump, which has `pushed` bytes still to pop."""
        location = self._located(isa, _operand(Register(STUBS[isa].convention.result), result.types[0].size))
        field = _field(RESULT, result.types[0], location if is_known else None)
        return Report((field, self.frame(isa, pushed)), result.text)

    def frame(self, isa: IsaName, pushed: int) -> Field:
        """Return the last field of a function's probe, where the stack pointer is `pushed` bytes below the frame."""
        location = self._located(isa, _operand(Register(STUBS[isa].convention.stack, pushed), self._pointer_size))
        return Field(FRAME, FieldType(TypeKind.POINTER, self._pointer_size), location)

    def argument_locations(self, isa: IsaName, types: tuple[FieldType, ...], pushed: int) -> dict[int, Location]:
        """Return where a function finds arguments of some types, by index. One of unknown type is like a pointer."""
        kinds = list(map(self.kind_of, types))
        located = enumerate(self.part_locations(isa, kinds, pushed))
        return {index: location for index, (location,) in located if location}

    def kind_of(self, field_type: FieldType) -> ArgumentKind:
        """Return how a value of some type is passed."""
        return ArgumentKind(field_type.size or self._pointer_size, field_type.kind == TypeKind.DOUBLE)

    def part_locations(self, isa: IsaName, kinds: Sequence[ArgumentKind], pushed: int) -> list[list[Location | None]]:
        """Return the location of each argument, or of its parts. A record on the stack has that of its first word."""
        found = []
        for kind, places in zip(kinds, STUBS[isa].convention.places(kinds, pushed), strict=True):
            parts = [kind] if kind.parts is None else kind.parts or [ArgumentKind(self._pointer_size)]
            operands = (_operand(place, part.size, part.is_float) for place, part in zip(places, parts, strict=False))
            found.append([self._located(isa, operand) for operand in operands])
        return found

    def _located(self, isa: IsaName, operand: Operand) -> Location | None:
        return self._locator.locate_all("", 0, isa, [operand]).locations.get(0)


def _field(name: str, field_type: FieldType, location: Location | None) -> Field:
    return Field(name, UNKNOWN) if location is None or field_type == UNKNOWN else Field(name, field_type, location)


def _operand(place: Place, size: int, is_float: bool = False) -> Operand:
    return Operand("", size, False, is_float, place)
