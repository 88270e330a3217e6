"""The drain, c_src/drain: the loops over events, as a library in our own process.

Python takes over a microsecond for an event, and a program can make one every twenty nanoseconds.
"""

import ctypes
import functools
import sys
import tempfile
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

from markpatch.elf.headers import read_header
from markpatch.errors import BadFileError, RefusedError, WriteError
from markpatch.native.cache import UnsafeCacheError, cached, identity
from markpatch.native.compiler import Compiler, CompilerError, compilers_for, run_tool
from markpatch.resources import c_files, packaged_file

DRAIN = "drain.so"
TAKEN, TAKING_UNKNOWN_ENTRY, TAKING_DAMAGED = range(3)
TALLIED, TALLY_ASKS, TALLY_NO_MEMORY = range(3)
BITS = 6  # of a duration that its bucket keeps, so the middle of one is within 1.6% of all that is in it
PER_OCTAVE, OCTAVES = 1 << BITS - 1, 64 - BITS + 2
_LARGEST_KEPT = 16 << 20
_scratch = threading.local()

# It names no C library, and so takes its few functions from whichever one Python has.
_FLAGS = (
    *("-std=gnu11", "-O2", "-Wall", "-Wextra", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    *("-fno-stack-protector", "-U_FORTIFY_SOURCE", "-shared", "-nostdlib"),
)


class RingTaking(ctypes.Structure):
    """A struct taking."""

    _fields_ = (
        *((name, c_uint64) for name in ("earliest", "latest")),
        *((name, c_uint32) for name in ("size", "starts_before", "pid", "tid", "taken", "written", "entry", "count")),
    )


class LaneSpan(ctypes.Structure):
    """A struct lane."""

    _fields_ = ("next", c_void_p), ("end", c_void_p)


class Sieve(ctypes.Structure):
    """A struct sieve."""

    _fields_ = ("until_ns", c_uint64), ("most", c_uint64), ("count", c_uint32), ("is_late", c_uint32)


class Rendering(ctypes.Structure):
    """A struct rendering."""

    _fields_ = (
        *(("error_names", POINTER(c_char_p)), ("next", c_char_p)),
        *((name, c_uint32) for name in ("left", "has_heads", "room", "written", "lines", "odd_lines")),
        *(("ends", POINTER(c_uint32)), ("odd", POINTER(c_uint32))),
    )


class RoleCodes(ctypes.Structure):
    """A struct role."""

    _fields_ = ("kind", c_uint32), ("stem", c_uint32)


class RowSums(ctypes.Structure):
    """A struct sums."""

    _fields_ = (
        *((name, c_uint64) for name in ("count", "unfinished", "total", "least", "most")),
        ("octaves", POINTER(c_uint64) * OCTAVES),
    )


class TallyState(ctypes.Structure):
    """A struct tally_state."""

    _fields_ = (
        *((name, c_uint64) for name in ("by_arguments", "unbegun", "forgotten")),
        *(("by", c_uint32), ("most_open", c_uint32), ("shapes", POINTER(c_char_p)), ("roles", POINTER(RoleCodes))),
        *(("next", c_char_p), ("left", c_size_t), ("first", POINTER(c_uint32)), ("last", POINTER(c_uint32))),
    )


_TALLY = POINTER(TallyState)
_FUNCTIONS: dict[str, tuple[type | None, tuple[type, ...]]] = {  # the result, and the parameters
    "drain_take": (c_int, (POINTER(RingTaking), c_void_p, c_void_p, c_void_p)),
    "drain_merge": (c_size_t, (POINTER(LaneSpan), c_void_p, c_size_t, c_uint64, POINTER(c_uint64), c_void_p)),
    "drain_sift": (c_size_t, (POINTER(Sieve), c_void_p, c_void_p, c_size_t, c_void_p)),
    "drain_render": (None, (POINTER(Rendering), c_void_p, c_void_p)),
    "drain_pack": (c_size_t, (c_void_p, c_size_t, c_void_p)),
    "drain_unpack": (c_size_t, (c_void_p, c_size_t, c_size_t, c_void_p)),
    "drain_new_tally": (_TALLY, ()),
    "drain_tally": (c_int, (_TALLY,)),
    "drain_finish": (c_int, (_TALLY,)),
    "drain_answer": (c_int, (_TALLY, POINTER(RowSums))),
    "drain_forget_keys": (None, (_TALLY,)),
    "drain_free_tally": (None, (_TALLY,)),
    "drain_free_sums": (None, (POINTER(RowSums),)),
}


def compile_drain(compiler: Compiler, output: Path) -> None:
    """Raises CompilerError."""
    command = *compiler.program, *compiler.flags, *_FLAGS
    run_tool("the reader of events", *command, *c_files("drain"), "-lgcc", "-o", output)


@functools.cache
def drain() -> ctypes.CDLL:
    """From the package, or else compiled once and cached. Raises RefusedError."""
    library = _loaded()
    # glibc then keeps freed memory up to this size (mallopt(3)). That spares most of the tool's page faults.
    bytes(_LARGEST_KEPT)
    for name, (result, parameters) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def _loaded() -> ctypes.CDLL:
    try:
        with open(sys.executable, "rb") as python:  # which may be for another architecture than the kernel
            architecture = read_header(sys.executable, python.read(4096)).architecture
    except (OSError, BadFileError):
        architecture = None
    packaged = architecture and packaged_file(architecture.name, DRAIN)
    why = ["this installation has no compiled code for reading events, and there is no C compiler; install cc"]
    try:
        if packaged:
            return ctypes.CDLL(str(packaged))
        for compiler in compilers_for(architecture) if architecture else [Compiler(("cc",))]:
            try:
                return _compiled(compiler)
            except CompilerError as error:
                why = error.lines()
    except OSError as error:
        why = [f"cannot load the code for reading events: {error}"]
    raise RefusedError(*why)


def _compiled(compiler: Compiler) -> ctypes.CDLL:
    build = functools.partial(compile_drain, compiler)
    try:
        return ctypes.CDLL(str(cached(DRAIN, [_FLAGS, identity(compiler)], build)))
    except (UnsafeCacheError, WriteError):  # tracing must not depend on having a home directory
        with tempfile.TemporaryDirectory(prefix="markpatch-") as directory:
            build(Path(directory, DRAIN))
            return ctypes.CDLL(str(Path(directory, DRAIN)))


def room_for(size: int) -> "ctypes.Array[ctypes.c_char]":
    """At least that many bytes, which are the calling thread's until it next asks. Copy out what is to be kept."""
    room: ctypes.Array[ctypes.c_char] | None = getattr(_scratch, "room", None)
    if room is None or len(room) < size:
        room = _scratch.room = ctypes.create_string_buffer(1 << size.bit_length())
    return room


def address_of(data: bytes) -> int:
    """It holds for as long as they are kept."""
    return ctypes.cast(c_char_p(data), c_void_p).value or 0
