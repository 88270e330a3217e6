"""The records of a marker table, as the readers and writers of tables use them.

Everything here comes from c_src/include/markpatch/abi.h, through the generated `markpatch.layouts.abi`.
"""

import ctypes
import struct

from markpatch.layouts import abi

FORMAT = abi.MARKPATCH_FORMAT
SECTION = f"markpatch{FORMAT}"
NOTE_OWNER = abi.MARKPATCH_NOTE_OWNER
NOTE_MODULE, NOTE_RUNTIME = abi.MARKPATCH_NOTE_MODULE, abi.MARKPATCH_NOTE_RUNTIME
NOTE_REACH = abi.MARKPATCH_NOTE_REACH

# The kinds of record.
USE, NOP, SKIP = abi.MARKPATCH_USE, abi.MARKPATCH_NOP, abi.MARKPATCH_SKIP
SLOT, SEMAPHORE = abi.MARKPATCH_SLOT, abi.MARKPATCH_SEMAPHORE

# The flags of a record.
HAS_INLINE, HAS_USDT, WAS_USDT = abi.MARKPATCH_HAS_INLINE, abi.MARKPATCH_HAS_USDT, abi.MARKPATCH_WAS_USDT
NO_PRINT, CAREFUL_PRINT = abi.MARKPATCH_NO_PRINT, abi.MARKPATCH_CAREFUL_PRINT
OF_FLAG, KIND_UNIT = abi.MARKPATCH_OF_FLAG, abi.MARKPATCH_KIND_UNIT

FLAG_FORMAT = abi.MARKPATCH_FLAG_FORMAT

# The values of a marker's `wish` field, which holds the state that the user has asked for.
WISH_AS_SITES, WISH_OFF, WISH_ON = abi.MARKPATCH_WISH_AS_SITES, abi.MARKPATCH_WISH_OFF, abi.MARKPATCH_WISH_ON


def _as_struct(structure: type[ctypes.Structure]) -> struct.Struct:
    """Return the `struct` layout of a structure of integers, which unpacks a large table faster than ctypes."""
    codes = [str(field[1]._type_) for field in structure._fields_]  # type: ignore[union-attr]
    layout = struct.Struct("<" + "".join(codes))
    assert layout.size == ctypes.sizeof(structure)  # It has no padding.
    return layout


MODULE = _as_struct(abi.MarkpatchModuleStruct)
RECORD = _as_struct(abi.MarkpatchRecordStruct)


def marker_field(name: str, pointer_size: int) -> int:
    """Return the offset of a field of struct markpatch_marker."""
    offset: int = getattr(abi.MARKPATCH_MARKER_STRUCTS[pointer_size], name).offset
    return offset


def flag_field(name: str, pointer_size: int) -> slice:
    """Return where a field of struct markpatch_flag lies in it."""
    field = getattr(abi.MARKPATCH_FLAG_STRUCTS[pointer_size], name)
    return slice(field.offset, field.offset + field.size)


def slots_field(name: str, pointer_size: int) -> int:
    """Return the offset of a field of struct markpatch_slots."""
    offset: int = getattr(abi.MARKPATCH_SLOTS_STRUCTS[pointer_size], name).offset
    return offset
