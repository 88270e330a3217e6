"""Loads elfutils' libdw, which parses DWARF, and declares the functions of libdw.h that markpatch calls.

The library is the system's. It is opened only for a file that has debug information.
"""

import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ssize_t, c_uint, c_uint8, c_uint64, c_void_p

_NAME = "libdw.so.1"


class DebugInfoError(Exception):
    """Debug information cannot be read. The message says why, and does not name the file."""


class DwarfDie(ctypes.Structure):
    """Dwarf_Die. `place` is where the entry's bytes are in memory, which tells it from every other."""

    _fields_ = (("place", c_void_p), ("unit", c_void_p), ("abbreviation", c_void_p), ("padding", c_void_p))


class DwarfAttribute(ctypes.Structure):
    """Dwarf_Attribute."""

    _fields_ = (("name", c_uint), ("form", c_uint), ("value", c_void_p), ("unit", c_void_p))


class DwarfOp(ctypes.Structure):
    """Dwarf_Op, one operation of an expression."""

    _fields_ = (("code", c_uint8), ("first", c_uint64), ("second", c_uint64), ("offset", c_uint64))


class DwarfBlock(ctypes.Structure):
    """Dwarf_Block."""

    _fields_ = (("size", c_uint64), ("bytes", c_void_p))


FunctionVisitor = ctypes.CFUNCTYPE(c_int, POINTER(DwarfDie), c_void_p)

# The result and the parameters of each function. Any pointer is passed as a `void *`.
_ANY = c_void_p
_FUNCTIONS: dict[str, tuple[type | None, tuple[type, ...]]] = {
    "elf_version": (c_uint, (c_uint,)),
    "elf_memory": (c_void_p, (_ANY, c_size_t)),
    "elf_end": (c_int, (_ANY,)),
    "dwarf_begin_elf": (c_void_p, (_ANY, c_int, _ANY)),
    "dwarf_end": (c_int, (_ANY,)),
    "dwarf_setalt": (None, (_ANY, _ANY)),
    "dwarf_errmsg": (c_char_p, (c_int,)),
    "dwarf_get_units": (c_int, (_ANY,) * 7),
    "dwarf_cu_info": (c_int, (_ANY,) * 8),
    "dwarf_cu_die": (c_void_p, (_ANY,) * 8),
    "dwarf_addrdie": (c_void_p, (_ANY, c_uint64, _ANY)),
    "dwarf_diecu": (c_void_p, (_ANY,) * 4),
    "dwarf_dieoffset": (c_uint64, (_ANY,)),
    "dwarf_tag": (c_int, (_ANY,)),
    "dwarf_child": (c_int, (_ANY, _ANY)),
    "dwarf_siblingof": (c_int, (_ANY, _ANY)),
    "dwarf_getscopes_die": (c_int, (_ANY, _ANY)),
    "dwarf_getfuncs": (c_ssize_t, (_ANY, FunctionVisitor, _ANY, c_ssize_t)),
    "dwarf_func_inline_instances": (c_int, (_ANY, FunctionVisitor, _ANY)),
    "dwarf_ranges": (c_ssize_t, (_ANY, c_ssize_t, _ANY, _ANY, _ANY)),
    "dwarf_entrypc": (c_int, (_ANY, _ANY)),
    "dwarf_aggregate_size": (c_int, (_ANY, _ANY)),
    "dwarf_attr": (c_void_p, (_ANY, c_uint, _ANY)),
    "dwarf_attr_integrate": (c_void_p, (_ANY, c_uint, _ANY)),
    "dwarf_formstring": (c_char_p, (_ANY,)),
    "dwarf_formudata": (c_int, (_ANY, _ANY)),
    "dwarf_formaddr": (c_int, (_ANY, _ANY)),
    "dwarf_formflag": (c_int, (_ANY, _ANY)),
    "dwarf_formblock": (c_int, (_ANY, _ANY)),
    "dwarf_formref_die": (c_void_p, (_ANY, _ANY)),
    "dwarf_getlocation": (c_int, (_ANY,) * 3),
    "dwarf_getlocations": (c_ssize_t, (_ANY, c_ssize_t, *(_ANY,) * 5)),
    "dwarf_getlocation_attr": (c_int, (_ANY,) * 3),
    "dwarf_getlocation_die": (c_int, (_ANY,) * 3),
    "dwarf_getsrcfiles": (c_int, (_ANY,) * 3),
    "dwarf_filesrc": (c_char_p, (_ANY, c_size_t, _ANY, _ANY)),
    "dwarf_getsrclines": (c_int, (_ANY,) * 3),
    "dwarf_onesrcline": (c_void_p, (_ANY, c_size_t)),
    "dwarf_linesrc": (c_char_p, (_ANY,) * 3),
    **dict.fromkeys(["dwarf_lineaddr", "dwarf_lineno", "dwarf_linebeginstatement"], (c_int, (_ANY, _ANY))),
    **dict.fromkeys(["dwarf_lineendsequence", "dwarf_lineprologueend", "dwarf_linecol"], (c_int, (_ANY, _ANY))),
    "dwarf_getcfi": (c_void_p, (_ANY,)),
    "dwarf_getcfi_elf": (c_void_p, (_ANY,)),
    "dwarf_cfi_end": (c_int, (_ANY,)),
    "dwarf_cfi_addrframe": (c_int, (_ANY, c_uint64, _ANY)),
    "dwarf_frame_cfa": (c_int, (_ANY,) * 3),
    "free": (None, (_ANY,)),
}
_CURRENT_ELF_VERSION = 1


@functools.cache
def libdw() -> ctypes.CDLL:
    """Return the library, through which libelf's functions are found too. Raises DebugInfoError."""
    try:
        library = ctypes.PyDLL(_NAME)  # Its calls keep the GIL, as libdw is not safe for two threads at once.
        for name, (result, parameters) in _FUNCTIONS.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, parameters
    except (OSError, AttributeError):
        raise DebugInfoError(
            f"this host has no usable {_NAME}; install elfutils' library (libdw1 on Debian, elfutils-libs on Fedora)"
        ) from None
    library.elf_version(_CURRENT_ELF_VERSION)
    return library


def damage() -> DebugInfoError:
    """Return the error for the call of libdw that has just failed."""
    return DebugInfoError(f"it is damaged: {(libdw().dwarf_errmsg(-1) or b'').decode(errors='replace')}")


def checked(status: int) -> int:
    """Return the result of a function that gives a negative one on failure. Raises DebugInfoError."""
    if status < 0:
        raise damage()
    return status


def number_from(function: "ctypes._NamedFuncPointer", subject: object) -> int:
    """Call a function that stores a number or a flag of at most 64 bits through its second parameter."""
    result = c_uint64()  # Every host is little-endian, so this takes a narrower number too.
    checked(function(subject, byref(result)))
    return result.value


def text_of(stored: bytes) -> str:
    """Return a name from debug information as text."""
    return stored.decode(errors="replace")
