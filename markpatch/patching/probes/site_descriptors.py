"""Writes the `struct site` of a probe point, which tells the dispatcher and the recorder what a hit there reports."""

import ctypes
import functools

from markpatch.arch.code import STUBS
from markpatch.layouts import dispatcher
from markpatch.layouts.dispatcher import OperandStruct, SiteStruct
from markpatch.patching.target import ScratchRegion
from markpatch.probes.fields import UNKNOWN, Field, Location, TypeKind
from markpatch.probes.probe import ProbeKind, ProbePoint

_ZERO = Location(size=8)  # for a field that has no location; printf takes it for a null string


class SiteWriter:
    """Adds site descriptors to one scratch region. They share their texts."""

    def __init__(self, region: ScratchRegion, is_in_process: bool) -> None:
        self._region, self._is_in_process = region, is_in_process
        self._add_text = functools.cache(lambda text: region.add_code(text.encode(errors="surrogateescape") + b"\0", 1))

    def write(self, kind: ProbeKind, point: ProbePoint, control: int) -> int:
        """Add a point's descriptor, and return its address. `control` is the probe's struct markpatch_marker."""
        format_at = self._add_text(_recorder_format(kind, point))
        at = self._region.next_address(8)
        site = SiteStruct(count=len(point.fields), stack_pointer=STUBS[point.isa].stack_pointer)
        site.marker = control - at - SiteStruct.marker.offset
        site.format = format_at - at - SiteStruct.format.offset
        site.point = point.address - at - SiteStruct.point.offset
        if all(map(_is_plain, point.fields)):
            site.kind = dispatcher.SITE_QUICK if self._is_in_process else dispatcher.SITE_PLAIN
        first, size = at + ctypes.sizeof(SiteStruct), ctypes.sizeof(OperandStruct)
        pointer_size = STUBS[point.isa].isa.pointer_size
        operands = [_operand(field, first + index * size, pointer_size) for index, field in enumerate(point.fields)]
        return self._region.add_code(b"".join(map(bytes, [site, *operands])), 8)


def _recorder_format(kind: ProbeKind, point: ProbePoint) -> str:
    """Return the format from which the recorder learns a function probe's kind and types."""
    if not point.boundary:
        return point.format
    if kind == ProbeKind.TAIL_TARGET_ENTRY:
        return "\x1f+\x1f%p"
    text = f"{point.format}\x1f%p"
    if "%1$" in point.format or any(f"%{number}$" in point.format for number in range(len(point.fields))):
        skipped = "".join(f"%{number}$.0s" for number, it in enumerate(point.fields, 1) if it.type == UNKNOWN)
        text = f"{point.format}\x1f%{len(point.fields)}$p{skipped}"
    if kind == ProbeKind.TAIL_TARGET_RETURN:
        return "\x1f=%p%p" if point.is_followed_jump else f"\x1f-{text}"
    return f"\x1f>{text}" if point.is_followed_jump else text


def _operand(field: Field, at: int, pointer_size: int) -> OperandStruct:
    """Return the struct operand of a field, for the address at which it will be."""
    location = field.location or _ZERO
    operand = OperandStruct(base=location.base, index=location.scaled, scale=location.scale, size=location.size)
    operand.displacement = location.displacement - (at if location.flags & dispatcher.OPERAND_RELATIVE else 0)
    operand.flags = location.flags
    if _is_plain(field) and location.base >= 0 and not location.displacement and location.size == 8:
        operand.flags |= dispatcher.OPERAND_WHOLE
    operand.flags |= dispatcher.OPERAND_STRING * (field.type.kind == TypeKind.STRING)
    operand.flags |= dispatcher.OPERAND_FLOAT * (field.type.kind == TypeKind.DOUBLE)
    operand.flags |= dispatcher.OPERAND_WIDE * (field.type.size > pointer_size)
    operand.limit = field.type.limit
    operand.limiters = sum(1 << index for index in field.type.limiters)
    return operand


def _is_plain(field: Field) -> bool:
    """Return whether a field is an integer that the general registers give, so that a hit may take the fast path."""
    if field.location is None:
        return True
    is_in_memory = field.location.flags & dispatcher.OPERAND_MEMORY
    return field.type.is_integer and not is_in_memory and field.location.base < dispatcher.FIRST_VECTOR
