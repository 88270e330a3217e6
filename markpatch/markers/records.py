"""Python's view of c_src/include/markpatch/abi.h. A test holds the two together."""

import struct

FORMAT = 1
SECTION = "markpatch1"
NOTE_OWNER = b"markpatch"
NOTE_MODULE, NOTE_RUNTIME = 1, 2
NOTE_REACH = 8 << 20
USE, NOP, SKIP, SLOT, SEMAPHORE = 1, 2, 3, 4, 5
HAS_INLINE, HAS_USDT, WAS_USDT, NO_PRINT, CAREFUL_PRINT = 1, 2, 4, 8, 16
WISH_AS_SITES, WISH_OFF, WISH_ON = 0, 1, 2

MODULE = struct.Struct("<I3i")  # format, records, records_end, phase
RECORD = struct.Struct("<4BI4i")  # kind, flags, width, reserved, line, marker, code, target, detail


def marker_field(name: str, pointer_size: int) -> int:
    """The offset of a field of struct markpatch_marker."""
    pointers = {"call": 0, "idle": pointer_size, "hook": 2 * pointer_size, "hook_data": 3 * pointer_size}
    others = {"name": 0, "wish": 4, "run_inline": 5, "traces": 6, "attached": 7}
    return pointers[name] if name in pointers else 4 * pointer_size + others[name]


def slots_field(name: str, pointer_size: int) -> int:
    """The offset of a field of struct markpatch_slots."""
    return ("jump_over", "jump_call", "jump_inline", "jump_off").index(name) * pointer_size
