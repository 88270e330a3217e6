"""Calls capstone's C library, which its Python package brings.

That package's own binding is not imported. It loads the constants of 18 architectures, which takes twice as long as
Python's whole start, and markpatch needs only eight of the library's functions.
"""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char, c_char_p, c_int, c_size_t, c_uint, c_uint8, c_uint16, c_uint64, c_void_p

from markpatch.errors import RefusedError

_MAJOR_VERSION = 5  # `_CsInsn` has the layout of this version.
_OPT_DETAIL, _OPT_ON = 2, 3
LOADING_MODE = os.RTLD_NOW | getattr(os, "RTLD_DEEPBIND", 0)
_RegisterList = c_uint16 * 64


class _CsInsn(ctypes.Structure):
    """This is `cs_insn` of capstone.h."""

    _fields_ = (
        ("id", c_uint),
        ("address", c_uint64),
        ("size", c_uint16),
        ("bytes", c_uint8 * 24),
        ("mnemonic", c_char * 32),
        ("op_str", c_char * 160),
        ("detail", c_void_p),
    )


_FUNCTIONS: dict[str, tuple[type | None, tuple[type, ...]]] = {  # the result, and the parameters
    "cs_open": (c_int, (c_int, c_int, POINTER(c_size_t))),
    "cs_close": (c_int, (POINTER(c_size_t),)),
    "cs_option": (c_int, (c_size_t, c_int, c_size_t)),
    "cs_disasm": (c_size_t, (c_size_t, c_char_p, c_size_t, c_uint64, c_size_t, POINTER(POINTER(_CsInsn)))),
    "cs_free": (None, (c_void_p, c_size_t)),
    "cs_reg_name": (c_char_p, (c_size_t, c_uint)),
    "cs_regs_access": (c_int, (c_size_t, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p)),
}


def _packaged(*parts: str) -> str | None:
    """Return the path of something in capstone's package, if it is there."""
    package = importlib.util.find_spec("capstone")
    folders = (package.submodule_search_locations or []) if package else []
    return next(filter(os.path.exists, (os.path.join(folder, *parts) for folder in folders)), None)


@functools.cache
def library_path() -> str:
    """Return the path of the library in capstone's package. A distribution's package uses the system's library."""
    return _packaged("lib", "libcapstone.so") or f"libcapstone.so.{_MAJOR_VERSION}"


def header_flags() -> list[str]:
    """Return the compiler flags that find <capstone/capstone.h>. A distribution's package uses the system's headers."""
    folder = _packaged("include")
    return ["-isystem", folder] if folder else []


@functools.cache
def library() -> ctypes.CDLL:
    """Load the library. Raises RefusedError if it is missing, or is of another version."""
    path, major, minor = library_path(), c_int(), c_int()
    try:
        loaded = ctypes.CDLL(path, mode=LOADING_MODE)
    except OSError as error:
        raise RefusedError(f"cannot load the disassembler: {error}; install capstone {_MAJOR_VERSION}") from error
    loaded.cs_version(byref(major), byref(minor))
    if major.value != _MAJOR_VERSION:
        raise RefusedError(f"{path}: is capstone {major.value}.{minor.value}; install capstone {_MAJOR_VERSION}")
    for name, (result, parameters) in _FUNCTIONS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, parameters
    return loaded


class Engine:
    """A capstone handle, which disassembles one instruction set."""

    def __init__(self, family: int, mode: int, has_details: bool = False) -> None:
        """`family` and `mode` are a `cs_arch` and a `cs_mode`. Details are slow, and `written_registers` needs them."""
        self._handle = c_size_t()
        self._library = library()
        if error := self._library.cs_open(family, mode, byref(self._handle)):
            raise RefusedError(f"capstone cannot disassemble this instruction set (error {error}); install it again")
        if has_details:
            self._library.cs_option(self._handle, _OPT_DETAIL, _OPT_ON)

    def __del__(self) -> None:
        if self._handle:
            self._library.cs_close(self._handle)  # ctypes takes its address. `byref` may be gone as Python exits.

    def disasm_lite(self, code: bytes, address: int, count: int = 0) -> Iterator[tuple[int, int, str, str]]:
        """Yield the address, size, mnemonic and operands of each instruction, up to the first unknown one.

        A `count` other than 0 is the most instructions to decode.
        """
        rows = POINTER(_CsInsn)()
        found = self._library.cs_disasm(self._handle, bytes(code), len(code), address, count, byref(rows))
        if not found:
            return
        try:
            for row in rows[:found]:
                yield row.address, row.size, row.mnemonic.decode(), row.op_str.decode()
        finally:
            self._library.cs_free(rows, found)

    def register_name(self, number: int) -> str | None:
        """Return the name of a register, or None if no register has that number."""
        name: bytes | None = self._library.cs_reg_name(self._handle, number)
        return name.decode() if name else None

    def written_registers(self, code: bytes, address: int) -> list[str] | None:
        """Return the names of the registers that the first instruction writes, or None if it is unknown."""
        row = POINTER(_CsInsn)()
        if not self._library.cs_disasm(self._handle, bytes(code), len(code), address, 1, byref(row)):
            return None
        read, written, read_count, written_count = _RegisterList(), _RegisterList(), c_uint8(), c_uint8()
        error = self._library.cs_regs_access(self._handle, row, read, byref(read_count), written, byref(written_count))
        self._library.cs_free(row, 1)
        return None if error else [self.register_name(number) or "" for number in written[: written_count.value]]
