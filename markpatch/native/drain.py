"""Loads the drain (c_src/drain), the library with the tool's own loops over events.

Python takes over a microsecond for an event, and a program can make one every twenty nanoseconds.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING

from markpatch.layouts.drain import (
    ENCODING_STRUCTS,
    GROWING_STRUCTS,
    JOINING_STRUCTS,
    LANE_STRUCTS,
    MERGING_STRUCTS,
    PRINTING_STRUCTS,
    ROW_STRUCTS,
    TALLY_STATE_STRUCTS,
    SieveStruct,
    TakingStruct,
)
from markpatch.native.compiler import Compiler, run_tool
from markpatch.native.host_libraries import load_library
from markpatch.resources import c_files

if TYPE_CHECKING:
    from pathlib import Path

DRAIN = "drain.so"

# The drain's structures that hold pointers, as they are laid out in this process.
EncodingStruct = ENCODING_STRUCTS[ctypes.sizeof(c_void_p)]
LaneStruct = LANE_STRUCTS[ctypes.sizeof(c_void_p)]
MergingStruct = MERGING_STRUCTS[ctypes.sizeof(c_void_p)]
RowStruct = ROW_STRUCTS[ctypes.sizeof(c_void_p)]
GrowingStruct = GROWING_STRUCTS[ctypes.sizeof(c_void_p)]
JoiningStruct = JOINING_STRUCTS[ctypes.sizeof(c_void_p)]
PrintingStruct = PRINTING_STRUCTS[ctypes.sizeof(c_void_p)]
TallyStateStruct = TALLY_STATE_STRUCTS[ctypes.sizeof(c_void_p)]

_LARGEST_KEPT = 16 << 20
_scratch = threading.local()

# The drain names no C library, and so takes its few functions from whichever one Python has.
_FLAGS = (
    *("-std=gnu11", "-O2", "-Wall", "-Wextra", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    *("-fno-stack-protector", "-U_FORTIFY_SOURCE", "-shared", "-nostdlib"),
)

_FUNCTIONS: dict[str, tuple[type | None, tuple[type, ...]]] = {  # the result, and the parameters
    "drain_take": (c_int, (POINTER(TakingStruct), c_void_p, c_void_p, c_void_p)),
    "drain_add_lane": (None, (POINTER(MergingStruct), c_void_p, c_size_t)),
    "drain_merge": (c_int, (POINTER(MergingStruct), c_uint64, c_void_p)),
    "drain_sift": (c_size_t, (POINTER(SieveStruct), c_void_p, c_void_p, c_size_t, c_void_p)),
    "drain_encode": (c_bool, (POINTER(EncodingStruct), c_void_p, c_void_p)),
    "drain_format": (c_size_t, (c_void_p, POINTER(c_void_p), c_size_t, c_void_p, c_void_p, c_size_t, c_void_p)),
    "drain_print_text": (c_int, (POINTER(PrintingStruct),)),
    "drain_print_json": (c_int, (POINTER(PrintingStruct),)),
    "drain_print_tree": (c_int, (POINTER(PrintingStruct),)),
    "drain_new_frames": (c_void_p, ()),
    "drain_next_new_frame": (c_void_p, (c_void_p, POINTER(c_void_p), c_void_p)),
    "drain_add_frame": (c_bool, (c_void_p, c_void_p, c_bool, c_char_p, c_size_t)),
    "drain_free_frames": (None, (c_void_p,)),
    "drain_new_tree": (c_void_p, (c_void_p, POINTER(GrowingStruct), c_bool)),
    "drain_queue_steps": (c_bool, (c_void_p, c_void_p, c_void_p, c_size_t)),
    "drain_take_steps": (c_bool, (c_void_p,)),
    "drain_show_opening": (c_bool, (c_void_p,)),
    "drain_end_tree": (c_bool, (c_void_p,)),
    "drain_free_tree": (None, (c_void_p,)),
    "drain_select": (c_bool, (c_void_p, c_void_p, c_size_t)),
    "drain_select_unfinished": (c_bool, (c_void_p, c_uint64)),
    "drain_join": (c_int, (POINTER(JoiningStruct),)),
    "drain_free_growing": (None, (POINTER(GrowingStruct),)),
    "drain_pack": (c_size_t, (c_void_p, c_size_t, c_void_p)),
    "drain_unpack": (c_size_t, (c_void_p, c_size_t, c_size_t, c_void_p)),
    "drain_span_word": (c_void_p, (c_size_t,)),
    "drain_new_pairing": (c_void_p, ()),
    "drain_pair": (c_int, (c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p)),
    "drain_free_pairing": (None, (c_void_p,)),
    "drain_new_tally": (c_void_p, (c_void_p,)),
    "drain_tally": (c_int, (c_void_p,)),
    "drain_finish": (c_int, (c_void_p,)),
    "drain_add_plan": (c_int, (c_void_p, c_void_p)),
    "drain_free_tally": (None, (c_void_p,)),
    "drain_keep_pulse": (None, (c_void_p, c_int, c_int)),
}


def compile_drain(compiler: Compiler, output: Path) -> None:
    """Compile the drain into a shared library. Raises CompilerError."""
    command = *compiler.program, *compiler.flags, *_FLAGS
    run_tool("the reader of events", *command, *c_files("drain"), "-lgcc", "-o", output)


@functools.cache
def drain() -> ctypes.CDLL:
    """Return the drain: the package's copy, or else one that is compiled once and cached. Raises RefusedError."""
    library = load_library(DRAIN, "reading events", compile_drain, _FLAGS)
    # Once a block of this size has been freed, glibc keeps freed memory up to it (mallopt(3)). That spares most of
    # the tool's page faults.
    bytes(_LARGEST_KEPT)
    for name, (result, parameters) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def output_buffer(size: int) -> ctypes.Array[ctypes.c_char]:
    """Return a buffer of at least this size for the drain's output. The thread's next call reuses it."""
    buffer: ctypes.Array[ctypes.c_char] | None = getattr(_scratch, "buffer", None)
    if buffer is None or len(buffer) < size:
        buffer = _scratch.buffer = ctypes.create_string_buffer(1 << size.bit_length())
    return buffer


class GrowingBuffer:
    """Owns a struct growing, to which the drain adds events or other items."""

    def __init__(self) -> None:
        self.struct = GrowingStruct()
        weakref.finalize(self, drain().drain_free_growing, self.struct)

    def take(self) -> tuple[bytes, int]:
        """Empty the buffer, and return its bytes and how many items they are."""
        taken = ctypes.string_at(self.struct.data, self.struct.size), self.struct.count
        self.struct.size = self.struct.count = 0
        return taken


def check_memory(has_memory: object) -> None:
    """Raise MemoryError if a function of the drain has returned false or null."""
    if not has_memory:
        raise MemoryError


def address_of(data: bytes) -> int:
    """Return the address of some bytes. It is valid for as long as the caller keeps them."""
    return ctypes.cast(c_char_p(data), c_void_p).value or 0


def struct_of(layout: type[ctypes.Structure]) -> struct.Struct:
    """Return a Struct for a generated layout of unsigned integers. It unpacks an event far faster than ctypes does."""
    sizes = (ctypes.sizeof(field[1]) for field in layout._fields_)
    return struct.Struct("<" + "".join({0: "", 4: "I", 8: "Q"}[size] for size in sizes))
