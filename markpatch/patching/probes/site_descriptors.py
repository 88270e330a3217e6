"""Writes the `struct site` of a probe point, which tells the dispatcher and the recorder what a hit there reports."""

import ctypes
import functools
import json
import operator
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence

from markpatch.arch.code import STUBS
from markpatch.classes import NamedTuple
from markpatch.layouts import dispatcher
from markpatch.layouts.dispatcher import OperandStruct, SiteStruct, ValuePathStruct
from markpatch.model import IsaName
from markpatch.patching.probes.jump_checks import pack_jump_check
from markpatch.patching.target import ScratchRegion
from markpatch.probes.fields import Field, Location, TypeKind, describe_field
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import ProbeKind, ProbePoint
from markpatch.templates import set_column, wrapped_words

_ZERO = Location(size=8)  # for a field that has no location; printf takes it for a null string
_NOT_PLAIN = dispatcher.OPERAND_MEMORY | dispatcher.OPERAND_RELATIVE | dispatcher.OPERAND_THREAD
_ALIGNMENT = 8  # The sizes of the head and of an operand are multiples of this.
_HEAD_SIZE, _OPERAND_SIZE = ctypes.sizeof(SiteStruct), ctypes.sizeof(OperandStruct)
_MARKER, _FORMAT = SiteStruct.marker.offset, SiteStruct.format.offset
_POINT, _FIELD_NAMES = SiteStruct.point.offset, SiteStruct.field_names.offset
_STUB_STATE = SiteStruct.stub_state.offset


class _Template(NamedTuple):
    """What the descriptors of all points with the same fields share."""

    head: SiteStruct  # without the distances to what it refers to
    operands: bytes | None  # None if they depend on the descriptor's address
    paths: list[bytes]  # for each field its struct value_path, or nothing. It is empty if none has one.
    format: int  # the address of the text
    field_names: int


class SiteWriter:
    """Adds site descriptors to one scratch region. Equal formats and lists of field names are stored once."""

    def __init__(self, region: ScratchRegion, is_in_process: bool) -> None:
        self._region, self._is_in_process = region, is_in_process
        self._add_text = functools.cache(lambda text: region.add_code(text.encode(errors="surrogateescape") + b"\0", 1))
        self._template = functools.cache(self._new_template)

    def write(
        self,
        keys: Sequence[ProbeKey],
        points: Sequence[ProbePoint],
        markers: Mapping[ProbeKey, int],
        stub_states: Sequence[int] = (),
    ) -> list[int]:
        """Add the descriptor of each point, and return their addresses.

        `keys` are the points' probes, and `markers` has the address of each probe's struct markpatch_marker. If
        the points have recording stubs, `stub_states` has the address of each one's struct stub_state.
        """
        alike: dict[tuple[object, ...], list[int]] = defaultdict(list)  # the indexes of the points with each template
        for index, (key, point) in enumerate(zip(keys, points, strict=True)):
            check = point.boundary.check if point.boundary else None
            # Most points share their fields, and hashing those is slow.
            alike[key.kind, point.isa, id(point.fields), point.format, point.is_followed_jump, check].append(index)
        addresses = [0] * len(points)
        for indexes in alike.values():
            kind, point = keys[indexes[0]].kind, points[indexes[0]]
            form = kind, point.isa, point.fields, point.format, point.is_followed_jump, bool(stub_states)
            template = self._template(*form)
            targets = {
                _MARKER: [markers[keys[index]] for index in indexes],
                _POINT: [points[index].address for index in indexes],
                _FORMAT: [template.format] * len(indexes),
                _FIELD_NAMES: [template.field_names] * len(indexes),
            }
            if stub_states:
                targets[_STUB_STATE] = [stub_states[index] for index in indexes]
            for index, address in zip(indexes, self._add_alike(template, point, targets), strict=True):
                addresses[index] = address
        return addresses

    def _add_alike(self, template: _Template, point: ProbePoint, targets: Mapping[int, list[int]]) -> Sequence[int]:
        """Add descriptors like that of a point. `targets` has, by its offset, what a field of each head leads to."""
        first, count = self._region.next_address(_ALIGNMENT), len(targets[_POINT])
        data = _descriptor(template, point, first)
        starts = range(first, first + len(data) * count, len(data))
        if template.operands is None or (point.boundary and point.boundary.check):  # These hold distances too.
            descriptors = bytearray().join(_descriptor(template, point, start) for start in starts)
        else:
            descriptors = data * count
        for offset, addresses in targets.items():
            fields = range(starts.start + offset, starts.stop + offset, starts.step)
            set_column(descriptors, len(data), offset, wrapped_words(map(operator.sub, addresses, fields)))
        self._region.add_code(bytes(descriptors), _ALIGNMENT)
        return starts

    def _new_template(
        self,
        kind: ProbeKind,
        isa: IsaName,
        fields: tuple[Field, ...],
        format: str,
        is_followed_jump: bool,
        has_recording_stub: bool,
    ) -> _Template:
        head = SiteStruct(kind=kind, is_followed_jump=is_followed_jump, count=len(fields))
        head.stack_pointer = STUBS[isa].stack_pointer
        may_be_quick = self._is_in_process and not has_recording_stub  # What fails that stub's tests would fail again.
        if all(map(_is_plain, fields)):
            head.access = dispatcher.SITE_QUICK if may_be_quick else dispatcher.SITE_PLAIN
        elif may_be_quick and all(map(_is_integer_or_whole_string, fields)):
            head.access = dispatcher.SITE_QUICK
        is_relative = any(field.location and field.location.flags & dispatcher.OPERAND_RELATIVE for field in fields)
        operands, paths = None if is_relative else _operands(fields, 0), list(map(_path, fields))
        names = json.dumps(list(map(describe_field, fields)), separators=(",", ":"))
        return _Template(head, operands, paths if any(paths) else [], self._add_text(format), self._add_text(names))


def _descriptor(template: _Template, point: ProbePoint, at: int) -> bytearray:
    """Return a point's descriptor for an address, without the distances in its head."""
    check = point.boundary.check if point.boundary else None
    template.head.part_count = len(check.labels) if check else 0
    data = bytearray(template.head)
    data += _operands(point.fields, at + _HEAD_SIZE) if template.operands is None else template.operands
    if check:
        data += pack_jump_check(check, at + len(data))
        data += bytes(-len(data) % _ALIGNMENT)
    _append_paths(data, _HEAD_SIZE, template.paths)
    return data


def _path(field: Field) -> bytes:
    """Return the struct value_path of a field, or nothing if it needs none."""
    location = field.location or _ZERO
    if not field.path and not location.has_path:
        return b""
    head = ValuePathStruct(
        len(location.offsets), location.bit_offset, location.bit_size, bool(field.path), field.number
    )
    return bytes(head) + struct.pack(f"<{len(location.offsets)}q", *location.offsets)


def _append_paths(data: bytearray, operands_at: int, paths: list[bytes]) -> None:
    """Append the paths of the operands that start at an offset of `data`, and point each operand at its own."""
    for index, path in enumerate(paths):
        if path:
            at = operands_at + index * _OPERAND_SIZE
            struct.pack_into("<H", data, at + OperandStruct.path_at.offset, len(data) - at)
            data += path


def _operands(fields: tuple[Field, ...], at: int) -> bytes:
    """Return the array of struct operand for some fields, for the address at which it will be."""
    return b"".join(bytes(_operand(field, at + index * _OPERAND_SIZE)) for index, field in enumerate(fields))


def _operand(field: Field, at: int) -> OperandStruct:
    """Return the struct operand of a field, for the address at which it will be."""
    location = field.location or _ZERO
    operand = OperandStruct(base=location.base, index=location.scaled, scale=location.scale, size=location.size)
    operand.displacement = location.displacement - (at if location.flags & dispatcher.OPERAND_RELATIVE else 0)
    operand.flags = location.flags
    if _is_integer_or_whole_string(field) and location.base >= 0 and not location.displacement and location.size == 8:
        operand.flags |= dispatcher.OPERAND_WHOLE
    operand.type.kind, operand.type.size = field.type.kind, field.type.size
    operand.limit = field.type.limit
    operand.limiters = sum(1 << index for index in field.type.limiters)
    return operand


def _is_plain(field: Field) -> bool:
    """Return whether a field is an integer that the general registers give, so that a hit may take the fast path."""
    if field.location is None:
        return field.type.kind != TypeKind.ERRNO
    return field.type.is_integer and _is_from_registers(field.location)


def _is_integer_or_whole_string(field: Field) -> bool:
    """Return whether the general registers give a field, which is an integer or a string with no limit."""
    is_whole_string = (
        field.type.kind == TypeKind.STRING and field.type.limit == dispatcher.NO_LIMIT and not field.type.limiters
    )
    return (
        field.location is not None and _is_from_registers(field.location) and (field.type.is_integer or is_whole_string)
    )


def _is_from_registers(location: Location) -> bool:
    is_sum = not location.flags & _NOT_PLAIN and not location.has_path and location.scaled == dispatcher.NO_REGISTER
    return is_sum and location.base < dispatcher.FIRST_VECTOR
