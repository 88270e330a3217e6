"""Reads and writes the memory of a running process, and finds the executable and the libraries in it."""

import bisect
import contextlib
import fcntl
import functools
import os
import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, Self, TypeVar

from markpatch.arch.interface import Architecture
from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.file import ElfFile, map_file
from markpatch.elf.headers import Segment
from markpatch.elf.image import Image
from markpatch.elf.relocations import word_code
from markpatch.elf.symbols import SymbolTable
from markpatch.errors import BadFileError, RefusedError
from markpatch.model import ExternalPointer, Import, Pointer
from markpatch.targets.process.open_files import FileVersion, OpenFiles
from markpatch.targets.process.procfs.maps import (
    DeniedError,
    MemoryMapping,
    directory_of,
    has_ended,
    read_mappings,
    read_text,
    stat_fields,
    status_of,
    why_denied,
)
from markpatch.targets.process.ptrace.tracee import OutOfDateError, traced_thread, while_tracing

NO_EXECUTABLE = (
    "its executable is left out, as it is not in memory as its file lays it out; "
    "it may be starting, or have moved its code to huge pages"
)

_BLOCK = 4096
_HEADER_SIZE = 64
_LARGEST_NUMBER = 0xFF  # under clang's -mretpoline, a jump slot holds a number up to this in place of an address
_LARGEST_READ = 1 << 28
_AT_RANDOM, _RANDOM_SIZE = 25, 16
_START_BRK = 44  # among the fields of /proc/PID/stat that follow the name


class PendingWrite(Protocol):
    """A write to a process. Its data is asked for just before it is made."""

    @property
    def address(self) -> int: ...

    @property
    def data(self) -> bytes | bytearray: ...


Pending = TypeVar("Pending", bound=PendingWrite)


class MemoryWrite(NamedTuple):
    """Bytes to be written at a run-time address."""

    address: int
    data: bytes | bytearray


class Process:
    """A process's open memory, and a snapshot of its mappings.

    While one that is `writable` is open, other markpatches wait for the process.
    """

    def __init__(self, pid: int, writable: bool = False, files: OpenFiles | None = None) -> None:
        """`files` is a cache of the files that modules open, which several processes can share."""
        self.files = OpenFiles() if files is None else files
        self.directory = directory_of(pid)
        self.pid = int(status_of(pid).get("Tgid", pid))
        try:
            self._memory = os.open(f"{self.directory}/mem", os.O_RDWR if writable else os.O_RDONLY)
            if writable:
                fcntl.flock(self._memory, fcntl.LOCK_EX)
            self.read_mappings()
        except PermissionError:
            raise why_denied(pid) from None
        except (FileNotFoundError, ProcessLookupError):
            raise RefusedError(f"process {pid}: has exited, or is a kernel thread") from None

    def read_mappings(self) -> None:
        """Look again at what is mapped."""
        self.mappings = read_mappings(self.directory)

    @functools.cached_property
    def has_shadow_stack(self) -> bool:
        """Whether the process has a shadow stack, or its C library is going to force one on it as it starts."""
        signs = self.architecture.shadow_stack
        if signs is None:
            return False
        if signs.status and signs.status[1] in status_of(self.pid).get(signs.status[0], "").split():
            return True
        with contextlib.suppress(OSError):
            return signs.tunable in read_text(f"{self.directory}/environ")
        return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        os.close(self._memory)

    def read(self, address: int, size: int) -> bytes:
        """Read at a run-time address. This returns fewer bytes than asked for if some are not mapped."""
        try:
            return os.pread(self._memory, min(size, _LARGEST_READ), address)
        except (OSError, OverflowError):
            return b""

    def write(self, address: int, data: bytes | bytearray) -> None:
        """Write at a run-time address, even to code. The kernel copies the page, and updates the instruction cache."""
        self.write_all(deque([MemoryWrite(address, data)]))

    def write_all(self, pending: deque[Pending]) -> None:
        """Make the writes in order, taking each off the queue once it is made. Raises OSError.

        With CONFIG_PROC_MEM_FORCE_PTRACE, a read-only page can be written through /proc/N/mem only by the
        thread that traces the very thread N. So a write that fails is tried again in that way.
        """
        try:
            _write_through(self._memory, pending)
        except OSError:
            if traced_thread(self.pid):
                self._write_as_tracer(pending)
            else:
                while_tracing(self.pid, lambda: self._write_as_tracer(pending))

    def _write_as_tracer(self, pending: deque[Pending]) -> None:
        with open(f"/proc/{traced_thread(self.pid)}/mem", "r+b", buffering=0) as memory:
            # The thread may have run another program since we read its memory. Each has its own random bytes.
            seed = self._random_bytes_address
            if os.pread(memory.fileno(), _RANDOM_SIZE, seed) != self.read(seed, _RANDOM_SIZE):
                raise OutOfDateError
            _write_through(memory.fileno(), pending)

    @functools.cached_property
    def _random_bytes_address(self) -> int:
        """The address of the AT_RANDOM bytes, which differ after each exec."""
        return self.auxiliary_vector().get(_AT_RANDOM, self.mappings[0].start)

    @contextlib.contextmanager
    def writing(self, subject: str) -> Iterator[None]:
        """Turn a failed write of code in the block into an error that names `subject` and the way out."""
        try:
            yield
        except OSError as error:
            self.check_unchanged()
            raise DeniedError(
                f"process {self.pid}: {subject} cannot be written ({error.strerror}); where the system forbids "
                "writing to code, build with MARK_SLOTS, and start the program with `markpatch run`"
            ) from error

    def check_unchanged(self) -> None:
        """Raise OutOfDateError if the process has ended, or runs another program."""
        try:
            if not self.mappings or not os.pread(self._memory, 1, self.mappings[0].start):
                raise OutOfDateError
        except OSError:
            pass  # the memory is there, though that page is not

    def loaded_files(self) -> set[tuple[tuple[str, int], int]]:
        """Return the identity and the start address of each file with code, as of the last `read_mappings`."""
        with_code = {mapping.file for mapping in self.mappings if mapping.inode and "x" in mapping.permissions}
        return {(it.file, it.start) for it in self.mappings if it.file in with_code and not it.offset}

    def modules(self, is_wanted: Callable[[FileVersion], bool] = lambda _: True) -> list["Module"]:
        """Return the loaded modules: the executable first, and then the libraries by name."""
        with_code = {mapping.file for mapping in self.mappings if mapping.inode and "x" in mapping.permissions}
        found = []
        for mapping in self.mappings:
            is_start = mapping.offset == 0 and mapping.file in with_code and mapping.permissions[::3] == "rp"
            if is_start and is_wanted(version := self._version(mapping)):
                with contextlib.suppress(BadFileError):
                    found.append(Module(self, mapping, version))
        return sorted(
            (module for module in found if module.is_loaded()),
            key=lambda module: (not module.is_executable, module.path),
        )

    def _version(self, mapping: MemoryMapping) -> FileVersion:
        try:
            return FileVersion(mapping.file, mapping.path, os.stat(f"{self.directory}/root{mapping.path}").st_mtime_ns)
        except OSError:
            return FileVersion(mapping.file, mapping.path, 0)

    @functools.cached_property
    def architecture(self) -> Architecture:
        """The architecture of the process's program."""
        try:
            with open(f"{self.directory}/exe", "rb") as file:
                return headers.read_header(f"process {self.pid}", file.read(64)).architecture
        except OSError:
            self.check_unchanged()
            raise why_denied(self.pid) from None

    @functools.cached_property
    def vdso(self) -> ElfFile | None:
        """The kernel's own library, or None. Its address 0 is at the start of its mapping."""
        for mapping in self.mappings:
            if mapping.path == "[vdso]":
                with contextlib.suppress(BadFileError):
                    return ElfFile(mapping.path, self.read(mapping.start, mapping.end - mapping.start))
        return None

    def vdso_modules(self) -> Iterator["Module"]:
        """Yield the vDSO as a module, if there is one. It has no file."""
        for mapping in self.mappings:
            if mapping.path == "[vdso]":
                with contextlib.suppress(BadFileError):
                    yield Module(self, mapping, FileVersion(mapping.file, mapping.path, 0))

    def auxiliary_vector(self) -> dict[int, int]:
        """Return the AT_ values that the kernel gave the program at its start."""
        try:
            with open(f"{self.directory}/auxv", "rb") as file:
                return dict(struct.iter_unpack("<" + 2 * word_code(self.architecture.pointer_size), file.read()))
        except OSError:
            raise OutOfDateError from None

    def heap_start(self) -> int:
        """Return the address from which brk grows the heap."""
        fields = stat_fields(int(self.directory.removeprefix("/proc/")))
        return int(fields[_START_BRK]) if fields else 0

    def mapping_at(self, address: int) -> MemoryMapping | None:
        """Return the mapping that holds a run-time address, or None."""
        position = bisect.bisect(self.mappings, address, key=lambda mapping: mapping.start) - 1
        return self.mappings[position] if position >= 0 and address < self.mappings[position].end else None


def _write_through(descriptor: int, pending: deque[Pending]) -> None:
    while pending:
        address, data = pending[0].address, pending[0].data
        if os.pwrite(descriptor, data, address) != len(data):
            raise OSError(0, "the memory has gone")
        pending.popleft()


class Module(Image):
    """An executable or a library in a process's memory. Memory is read once and kept, so this is a snapshot.

    A library may be closed while we read it. From then on it reads as its file, like one that was just opened, so that
    a job which has nothing to do with it can go on. Edits that are planned for it fail their check.
    """

    def __init__(self, process: Process, first: MemoryMapping, version: FileVersion) -> None:
        self.path, self.version = first.path, version
        self._process, self._first = process, first
        self._blocks: dict[int, bytes] = {}
        self._extent = range(first.start, first.end)  # until the program headers have been read
        self._header_bytes = process.read(first.start, _HEADER_SIZE)
        self._header = headers.read_header(self.path, self._header_bytes)
        self.architecture = self._header.architecture
        self.segments = headers.read_segments(self.path, self._header, self._read_at_offset)
        if not self.loads:
            raise self.corrupt("it has no loadable segment")
        self.bias = first.start - (self.loads[0].address - self.loads[0].offset)
        self._extent = self.span

    @property
    def process(self) -> Process:
        """The process that has loaded the module."""
        return self._process

    @property
    def has_shadow_stack(self) -> bool:
        """Whether the module's code runs with a shadow stack, whatever its file is marked for."""
        return self._process.has_shadow_stack

    def _read_at_offset(self, offset: int, size: int, what: str) -> bytes:
        """Read bytes of the file from wherever they are mapped. patchelf can move the program headers far away."""
        mappings = self._process.mappings
        first = bisect.bisect_left(mappings, self._first.start, key=lambda mapping: mapping.start)
        for mapping in mappings[first:]:
            is_ours = mapping.file == self._first.file
            if is_ours and mapping.offset <= offset < mapping.offset + mapping.end - mapping.start:
                data = self._read(mapping.start + offset - mapping.offset, size)
                if len(data) == size:
                    return data
        raise BadFileError(f"{self.path}: {what} are not in the memory of process {self._process.pid}")

    def is_loaded(self) -> bool:
        """Return whether every segment is in its place, mapped from its own part of the file.

        A file's first page can be in memory for other reasons: lld and mold map it for several segments, and a program
        may map a whole file as data.
        """
        if self._header.type == headers.ET_EXEC and self.bias:
            return False
        return all(self._is_mapped(load) for load in self.loads)

    def _is_mapped(self, load: Segment) -> bool:
        start = address = self.bias + load.address
        while address < start + load.file_size:
            mapping = self._process.mapping_at(address)
            if mapping is None or mapping.file != self._first.file or not mapping.permissions.endswith("p"):
                return False
            if mapping.offset - mapping.start != load.offset - start:
                return False
            if address == start and load.flags & headers.PF_X and "x" not in mapping.permissions:
                return False
            address = mapping.end
        return True

    @functools.cached_property
    def is_executable(self) -> bool:
        """Whether this is the process's program, as opposed to a library."""
        with contextlib.suppress(OSError):
            return os.readlink(f"{self._process.directory}/exe") == self.path
        return False

    def _read(self, address: int, size: int) -> bytes:
        """Read at a run-time address. This returns fewer bytes if they are not mapped, or the module has gone."""
        offset = address % _BLOCK
        if offset + size > _BLOCK:
            return self._read_now(address, size)
        if (block := self._blocks.get(address - offset)) is None:
            block = self._blocks[address - offset] = self._read_now(address - offset, _BLOCK)
        return block[offset : offset + size]

    def _read_now(self, address: int, size: int) -> bytes:
        data = self._process.read(address, size)
        is_replaced = self._process.read(self._first.start, _HEADER_SIZE) != self._header_bytes
        return b"" if is_replaced and address in self._extent else data

    def read(self, address: int, size: int) -> bytes:
        data = self._read(self.bias + address, size)
        if len(data) == size:
            return data
        if has_ended(self._process.pid):
            raise BadFileError(f"process {self._process.pid}: it has ended")
        segment = self.segment_at(address)
        if segment and address + size <= segment.address + segment.size and not self.is_executable and self.file:
            self._process.check_unchanged()
            return self.file.read_up_to(address, size).ljust(size, b"\0")
        raise BadFileError(
            f"{self.path}: the memory at {self.bias + address:#x} of process {self._process.pid} cannot be read"
        )

    def pointer(self, address: int) -> Pointer:
        """Return the pointer that is stored at an address. One that leads out of the module is an ExternalPointer."""
        value = int.from_bytes(self.read(address, self.pointer_size), "little")
        if value > _LARGEST_NUMBER and self.segment_at(value - self.bias):
            return value - self.bias
        if (seed := self.seed_of(address)) is not None:
            return int.from_bytes(self.read(seed, self.pointer_size), "little")
        return value if value <= _LARGEST_NUMBER else ExternalPointer.at(value)

    def seed_of(self, address: int) -> int | None:
        """For a pointer that is not relocated yet, return the address of the word that the bias will be added to."""
        value, file = int.from_bytes(self.read(address, self.pointer_size), "little"), self.file
        if not self.bias or file is None or self.segment_at(value - self.bias) or not file.is_relocated(address):
            return None
        relocation = file.relocations.at(address)
        if relocation and relocation.type != self.architecture.relocations.relative:
            return None
        if relocation is None or relocation.addend is None:
            return address if self.segment_at(value) else None
        return relocation.entry + 2 * self.pointer_size if value == file.word_at(address) else None

    @property
    def span(self) -> range:
        """The module's run-time addresses."""
        return range(self._first.start, self.bias + max(load.address + load.size for load in self.loads))

    def wrapped(self, address: int) -> int:
        """Return an address as a view has it, in which one below 0 wraps around (elf/patched_view.py)."""
        return address % (1 << 8 * self.pointer_size)

    def unwrapped(self, address: int) -> int:
        """Return an address of a view as its distance from the bias, which may be negative."""
        return self.wrapped(self.bias + address) - self.bias

    def neighbours(self) -> list["Module"]:
        """Return all the modules of its process."""
        return self._process.modules()

    def run_time_value(self, pointer: Pointer) -> int | None:
        """Return the word that stands for a pointer in memory, or None for a symbol of another module."""
        if isinstance(pointer, Import):
            return pointer.run_time_address if isinstance(pointer, ExternalPointer) else None
        return pointer if pointer <= _LARGEST_NUMBER else pointer + self.bias

    @functools.cached_property
    def file(self) -> ElfFile | None:
        """The file that was loaded, or None if it is deleted, replaced or otherwise out of our reach."""
        files = self._process.files
        if known := files.by_version.get(self.version):
            return known
        for path in self._paths():
            with contextlib.suppress(BadFileError):
                data, status = map_file(path)
                if status.st_ino != self._first.inode:
                    continue
                if (elf := files.open(self.path, data, status)).segments == self.segments:
                    return files.by_version.setdefault(self.version, elf)
        return None

    def _paths(self) -> Iterator[str]:
        """Yield the paths under which the loaded file may be found, the surest first."""
        directory, first = self._process.directory, self._first
        yield f"{directory}/map_files/{first.start:x}-{first.end:x}"
        yield from (f"{directory}/exe", f"{directory}/root{first.path}", first.path)

    @property
    def stored(self) -> Image | None:
        return self.file

    @functools.cached_property
    def symbols(self) -> SymbolTable:
        return self.file.symbols if self.file else SymbolTable(self.architecture)

    def stored_pointer(self, address: int) -> Pointer | None:
        return self.file.pointer(address) if self.file else None

    def symbol_pointer(self, index: int) -> Pointer | None:
        return self.file.symbol_pointer(index) if self.file else None


def mapped_files(pid: int) -> list[ElfFile]:
    """Return those of a process's executable and libraries that can be opened by name. This needs no ptrace."""
    files = []
    with contextlib.suppress(RefusedError, OSError):
        directory = directory_of(pid)
        mappings = read_mappings(directory)
        for path in {mapping.path for mapping in mappings if mapping.inode and "x" in mapping.permissions}:
            with contextlib.suppress(BadFileError):
                files.append(ElfFile(path, map_file(f"{directory}/root{path}")[0]))
    return files


def left_out(process: Process, modules: Sequence[Module]) -> list[str]:
    """Return a notice if the process's executable is not among the modules, and else none."""
    return [] if modules and modules[0].is_executable else [f"process {process.pid}: {NO_EXECUTABLE}"]
