"""Writes the `struct jump_check` that ends the site descriptor of an indirect jump."""

import ctypes

from markpatch.layouts.dispatcher import OPERAND_RELATIVE, CodePartStruct, JumpCheckStruct, OperandStruct
from markpatch.probes.probe import JumpCheck


def pack_jump_check(check: JumpCheck, at: int) -> bytes:
    """Return the bytes of a check, for the address at which they will be."""
    location = check.target
    target = OperandStruct(base=location.base, index=location.scaled, scale=location.scale, flags=location.flags)
    target.displacement = location.displacement - (at if location.flags & OPERAND_RELATIVE else 0)
    first, size = at + ctypes.sizeof(JumpCheckStruct), ctypes.sizeof(CodePartStruct)
    parts = [
        CodePartStruct(start=part.start - (first + index * size), size=len(part))
        for index, part in enumerate(check.labels)
    ]
    return b"".join(map(bytes, [JumpCheckStruct(target=target), *parts]))
