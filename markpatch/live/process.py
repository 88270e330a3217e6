"""A running process, and the executable and libraries in its memory."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Self

from markpatch.elf import headers
from markpatch.elf.file import ElfFile, map_file
from markpatch.elf.headers import Machine
from markpatch.elf.image import Image
from markpatch.elf.symbols import SymbolTable
from markpatch.errors import BadFileError, RefusedError
from markpatch.live.maps import Mapping, directory_of, read_mappings, status_of, why_denied
from markpatch.model import Import, Pointer

_BLOCK = 4096
_LARGEST_NUMBER = 0xFF  # that a slot holds in place of an address, under clang's -mretpoline
_LARGEST_READ = 1 << 28


class Process:
    def __init__(self, pid: int, writable: bool = False) -> None:
        self.directory = directory_of(pid)
        self.pid = int(status_of(pid).get("Tgid", pid))
        try:
            self._memory = os.open(f"{self.directory}/mem", os.O_RDWR if writable else os.O_RDONLY)
            self.mappings = read_mappings(self.directory)
        except PermissionError:
            raise why_denied(pid) from None
        except (FileNotFoundError, ProcessLookupError):
            raise RefusedError(f"process {pid}: has exited, or is a kernel thread") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        os.close(self._memory)

    def read(self, address: int, size: int) -> bytes:
        """Fewer bytes than asked for if some are not mapped."""
        try:
            return os.pread(self._memory, min(size, _LARGEST_READ), address)
        except (OSError, OverflowError):
            return b""

    def write(self, address: int, data: bytes) -> None:
        """The kernel makes a private copy of a code page, and keeps the instruction cache in step."""
        if os.pwrite(self._memory, data, address) != len(data):
            raise OSError(0, "the memory has gone")

    def modules(self) -> list["Module"]:
        """The executable first, and then the libraries by name."""
        found = []
        for mapping in self.mappings:
            if (
                mapping.offset == 0
                and mapping.inode
                and mapping.permissions[::3] == "rp"
                and not mapping.path.startswith("/dev/")
            ):
                with contextlib.suppress(BadFileError):
                    found.append(Module(self, mapping))
        return sorted((module for module in found if module.is_loaded()), key=lambda m: (not m.is_executable, m.path))


class Module(Image):
    """Memory is read once and kept, so a module is a snapshot."""

    def __init__(self, process: Process, first: Mapping) -> None:
        self.path = first.path
        self._process, self._first = process, first
        self._blocks: dict[int, bytes] = {}
        self._header = headers.read_header(self.path, process.read(first.start, 64))
        self.machine = Machine(self._header.machine)
        self.segments = headers.read_segments(
            self.path, self._header, lambda at, size, _: self._read(first.start + at, size)
        )
        if not self.loads:
            raise self.corrupt("it has no loadable segment")
        self.bias = first.start - (self.loads[0].address - self.loads[0].offset)

    def is_loaded(self) -> bool:
        """Whether the file is mapped as a program, not just as data."""
        code = [self.bias + load.address for load in self.loads if load.flags & headers.PF_X]
        runs = (m for m in self._process.mappings if "x" in m.permissions)
        return any(m.start <= address < m.end for m in runs for address in code[:1])

    @functools.cached_property
    def is_executable(self) -> bool:
        with contextlib.suppress(OSError):
            return os.readlink(f"{self._process.directory}/exe") == self.path
        return False

    def _read(self, address: int, size: int) -> bytes:
        first, last = address // _BLOCK, (address + size - 1) // _BLOCK
        if first == last:
            if first not in self._blocks:
                self._blocks[first] = self._process.read(first * _BLOCK, _BLOCK)
            data = self._blocks[first][address % _BLOCK : address % _BLOCK + size]
        else:
            data = self._process.read(address, size)
        if len(data) != size:
            raise BadFileError(f"{self.path}: the memory at {address:#x} of process {self._process.pid} cannot be read")
        return data

    def read(self, address: int, size: int) -> bytes:
        return self._read(self.bias + address, size)

    def pointer(self, address: int) -> Pointer:
        """A pointer out of the module is an Import, named by its run-time address."""
        value = int.from_bytes(self.read(address, self.word), "little")
        if value <= _LARGEST_NUMBER:
            return value
        return value - self.bias if self.segment_at(value - self.bias) else Import(hex(value))

    def run_time_value(self, pointer: Pointer) -> int | None:
        """The reverse of `pointer`; None for another module's symbol."""
        if isinstance(pointer, Import):
            return int(pointer.name, 16) if pointer.name.startswith("0x") else None
        return pointer if pointer <= _LARGEST_NUMBER else pointer + self.bias

    @functools.cached_property
    def file(self) -> ElfFile | None:
        """The file that was loaded, if it can still be opened: it may be deleted, replaced, or in another namespace."""
        for path in self._paths():
            with contextlib.suppress(BadFileError):
                data, status = map_file(path)
                if status.st_ino == self._first.inode and (elf := ElfFile(self.path, data)).segments == self.segments:
                    return elf
        return None

    def _paths(self) -> Iterator[str]:
        directory, first = self._process.directory, self._first
        yield f"{directory}/map_files/{first.start:x}-{first.end:x}"
        yield from (f"{directory}/exe", f"{directory}/root{first.path}", first.path)

    @property
    def stored(self) -> Image | None:
        return self.file

    @functools.cached_property
    def symbols(self) -> SymbolTable:
        return self.file.symbols if self.file else SymbolTable(self.machine)

    def stored_pointer(self, address: int) -> Pointer | None:
        return self.file.pointer(address) if self.file else None

    def symbol_pointer(self, index: int) -> Pointer | None:
        return self.file.symbol_pointer(index) if self.file else None

    def source_line(self, address: int) -> tuple[str, int] | None:
        return self.file.source_line(address) if self.file else None
