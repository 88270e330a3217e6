"""Writes the `struct site` of a probe point, which tells the dispatcher and the recorder what a hit there reports."""

import ctypes
import functools

from markpatch.arch.code import STUBS
from markpatch.layouts import dispatcher
from markpatch.layouts.dispatcher import OperandStruct, SiteStruct
from markpatch.patching.target import ScratchRegion
from markpatch.probes.fields import Field, Location
from markpatch.probes.probe import ProbeKind, ProbePoint

_ZERO = Location(size=8)  # for a field that has no location; printf takes it for a null string


class SiteWriter:
    """Adds site descriptors to one scratch region. Equal formats and lists of field names are stored once."""

    def __init__(self, region: ScratchRegion, is_in_process: bool) -> None:
        self._region, self._is_in_process = region, is_in_process
        self._add_text = functools.cache(lambda text: region.add_code(text.encode(errors="surrogateescape") + b"\0", 1))

    def write(self, kind: ProbeKind, point: ProbePoint, control: int) -> int:
        """Add a point's descriptor, and return its address. `control` is the probe's struct markpatch_marker."""
        format_at = self._add_text(point.format)
        names_at = self._add_text("\n".join(field.name for field in point.fields))
        at = self._region.next_address(8)
        site = SiteStruct(kind=kind, is_followed_jump=point.is_followed_jump, count=len(point.fields))
        site.marker = control - at - SiteStruct.marker.offset
        site.format = format_at - at - SiteStruct.format.offset
        site.field_names = names_at - at - SiteStruct.field_names.offset
        site.point = point.address - at - SiteStruct.point.offset
        site.stack_pointer = STUBS[point.isa].stack_pointer
        if all(map(_is_plain, point.fields)):
            site.access = dispatcher.SITE_QUICK if self._is_in_process else dispatcher.SITE_PLAIN
        first, size = at + ctypes.sizeof(SiteStruct), ctypes.sizeof(OperandStruct)
        operands = [_operand(field, first + index * size) for index, field in enumerate(point.fields)]
        return self._region.add_code(b"".join(map(bytes, [site, *operands])), 8)


def _operand(field: Field, at: int) -> OperandStruct:
    """Return the struct operand of a field, for the address at which it will be."""
    location = field.location or _ZERO
    operand = OperandStruct(base=location.base, index=location.scaled, scale=location.scale, size=location.size)
    operand.displacement = location.displacement - (at if location.flags & dispatcher.OPERAND_RELATIVE else 0)
    operand.flags = location.flags
    if _is_plain(field) and location.base >= 0 and not location.displacement and location.size == 8:
        operand.flags |= dispatcher.OPERAND_WHOLE
    operand.type.kind, operand.type.size = field.type.kind, field.type.size
    operand.limit = field.type.limit
    operand.limiters = sum(1 << index for index in field.type.limiters)
    return operand


def _is_plain(field: Field) -> bool:
    """Return whether a field is an integer that the general registers give, so that a hit may take the fast path."""
    if field.location is None:
        return True
    is_in_memory = field.location.flags & dispatcher.OPERAND_MEMORY
    return field.type.is_integer and not is_in_memory and field.location.base < dispatcher.FIRST_VECTOR
