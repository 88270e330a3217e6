"""Loads the code index (c_src/index), the library that decodes and scans a file's code. index.h describes each call.

Python takes over ten microseconds to lift an instruction, and a large program has millions.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import struct
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from typing import TYPE_CHECKING

from markpatch.arch import ISAS, capstone_library
from markpatch.arch.decoder import Block
from markpatch.classes import NamedTuple
from markpatch.elf.file import address_of_bytes
from markpatch.elf.unwind import RuleProgram
from markpatch.layouts.index import DEPTH_UNKNOWN, INDEX_NO_MEMORY, NO_ISA, CapstoneCallsStruct, ModuleFactsStruct
from markpatch.model import IsaName
from markpatch.native.compiler import Compiler, run_tool
from markpatch.native.host_libraries import load_library
from markpatch.resources import c_files

if TYPE_CHECKING:
    from pathlib import Path

INDEX = "index.so"

# The index names no library. It takes a few functions from the C library that Python has, and is handed capstone's.
_FLAGS = (
    *("-std=gnu11", "-O2", "-Wall", "-Wextra", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    *("-fno-stack-protector", "-U_FORTIFY_SOURCE", "-shared", "-nostdlib"),
)
_FIRST_OUTPUT_SIZE = 1 << 16
_OUTLINES_AT_ONCE = 1000
_OUTLINE_SIZE = 512  # bytes, which is about twice the average
_WORD, _WORD_MASK = 8, (1 << 64) - 1
_RANGE, _TARGETS_HEAD = struct.Struct("<QQ"), struct.Struct("<QII")  # struct address_range and struct targets_head

_ARRAY = c_char_p, c_size_t
_CODE = c_uint, c_char_p, c_size_t, c_uint64
_PARAMETERS: dict[str, tuple[type, ...]] = {  # of the functions that give an answer, after the index itself
    "index_set_mappings": _ARRAY,
    "index_list": (*_CODE, c_uint64),
    "index_mentions": (*_CODE, *_ARRAY, *_ARRAY),
    "index_branch_guesses": (*_CODE, c_uint64),
    "index_got_guesses": _CODE,
    "index_describe": (c_char_p, *_ARRAY, *_ARRAY),
    "index_targets": (c_uint, c_uint64, *_ARRAY),
    "index_outline": (c_uint, c_char_p, *_ARRAY),
    "index_outline_each": (c_uint, c_char_p, *_ARRAY, *_ARRAY, c_void_p),
    "index_branches_to": (c_uint, c_uint64),
    "index_guesses": (c_uint, c_uint64, c_uint64),
    "index_raw_targets": (c_uint, c_uint64, c_uint64),
    "index_raw_constant": (c_uint, c_uint64),
    "index_raw_takes_label": (c_uint, c_uint64),
    "index_raw_starts": (c_uint, c_uint64, c_uint64, *_ARRAY),
}
_FUNCTIONS: dict[str, tuple[type | None, tuple[type, ...]]] = {  # the result, and the parameters
    "index_isa": (c_uint, (c_char_p,)),
    "index_scans_raw": (c_int, (c_uint,)),
    "index_find": (c_size_t, (c_void_p, c_size_t, *_ARRAY, c_void_p, c_size_t)),
    "index_new": (c_void_p, (c_char_p,)),
    "index_free": (None, (c_void_p,)),
    "index_set_output": (None, (c_void_p, c_void_p, c_size_t)),
    "index_add_starts": (None, (c_void_p, *_ARRAY)),
    "index_add_table_starts": (None, (c_void_p, *_ARRAY, c_uint64)),
    "index_stack_depth": (c_int64, (*_ARRAY, c_uint64, c_int64, c_uint64, c_uint64)),
    "index_pin": (None, (c_void_p, *_ARRAY)),
    "index_pin_words": (None, (c_void_p, c_uint64, c_uint64, c_uint, c_uint64)),
    "index_pin_words_at": (None, (c_void_p, *_ARRAY, c_uint)),
    **{name: (c_int64, (c_void_p, *parameters)) for name, parameters in _PARAMETERS.items()},
}


def index_sources() -> list[Path]:
    """Return the C files of the code index."""
    return c_files("index", "index/arch")


def compile_index(compiler: Compiler, output: Path) -> None:
    """Compile the code index into a shared library. Raises CompilerError."""
    command = *compiler.program, *compiler.flags, *_FLAGS, *capstone_library.header_flags()
    run_tool("the code index", *command, *index_sources(), "-lgcc", "-o", output)


@functools.cache
def index_library() -> ctypes.CDLL:
    """Return the package's copy of the library, or else one that is compiled once and cached. Raises RefusedError."""
    library = load_library(INDEX, "analysing programs", compile_index, _FLAGS)
    for name, (result, parameters) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


_scans: list[threading.Thread] = []  # those that may be under way in the background


def _finish_scans() -> None:
    for scan in list(_scans):
        scan.join()
        with contextlib.suppress(ValueError):  # Another thread may have waited too.
            _scans.remove(scan)


os.register_at_fork(before=_finish_scans)  # A child would take a scan that was cut short for a whole one.


class SegmentBytes(NamedTuple):
    """The contents of a loaded segment, as a part of some bytes. The index reads them in place."""

    address: int
    data: bytes | mmap.mmap
    offset: int
    size: int


class IndexedTargets(NamedTuple):
    """What the index finds of the branch targets in and near a function."""

    packed: bytes  # 64-bit addresses
    pinned_count: int  # Something other than a direct jump may lead to this many, which come first.
    takes_label: bool  # whether the function forms an address in itself
    has_other_jump: bool  # whether it may have an indirect jump other than through a table that follows the jump


class CodeIndex:
    """The index of one file. One thread at a time may use it."""

    def __init__(self) -> None:
        """Raises RefusedError if the index or capstone cannot be loaded."""
        self._library = library = index_library()
        capstone = capstone_library.library()
        functions = (getattr(capstone, f"cs_{field[0]}") for field in CapstoneCallsStruct._fields_)
        calls = CapstoneCallsStruct(*(ctypes.cast(function, c_void_p).value for function in functions))
        self._pointer: int = library.index_new(bytes(calls))
        if not self._pointer:
            raise MemoryError
        self._handle = self._pointer
        weakref.finalize(self, library.index_free, self._pointer).atexit = False
        self._numbers: dict[IsaName, int] = {name: library.index_isa(name.encode()) for name in ISAS}
        self._segments: list[SegmentBytes] = []
        self.is_described = False
        self._set_output(_FIRST_OUTPUT_SIZE)

    @functools.cached_property
    def _handle(self) -> int:
        """The C object. This attribute is removed while a thread works with it, so that any other use waits here."""
        _finish_scans()
        return self._pointer

    def scan_in_background(self, isa: IsaName) -> None:
        """Have a thread scan the module's raw bytes, as the first question about branch targets would have to."""
        self._in_background(lambda: self._library.index_guesses(self._pointer, self._numbers[isa], 0, 0))

    def outline_in_background(
        self, isa: IsaName, terms: bytes, functions: Sequence[tuple[int, int]]
    ) -> Iterator[tuple[tuple[int, int], bytes]]:
        """Have a thread do as `outline` for some functions, each of which is one range of (start, end).

        The result gives each function with its answer as soon as that is ready. It may leave out any.
        """
        import queue

        _finish_scans()  # One may be using the output buffer.
        self._set_output(_OUTLINE_SIZE * _OUTLINES_AT_ONCE)
        ready: queue.SimpleQueue[dict[tuple[int, int], bytes] | None] = queue.SimpleQueue()

        def outline_all() -> None:
            try:
                for at in range(0, len(functions), _OUTLINES_AT_ONCE):
                    ready.put(self._outline_each(isa, terms, functions[at : at + _OUTLINES_AT_ONCE]))
            finally:
                ready.put(None)

        if not self._in_background(outline_all):
            ready.put(None)
        return (outlined for answers in iter(ready.get, None) for outlined in answers.items())

    def _outline_each(
        self, isa: IsaName, terms: bytes, functions: Sequence[tuple[int, int]]
    ) -> dict[tuple[int, int], bytes]:
        """In the background: return the answer for each of some functions, as far as the output buffer has space."""
        ends = array.array("Q", bytes(_WORD * len(functions)))
        arguments = self._numbers[isa], terms, *_records(functions), None, 0, ends.buffer_info()[0]
        if self._library.index_outline_each(self._pointer, *arguments) == INDEX_NO_MEMORY:
            return {}
        output, places = self._output, zip(functions, [0, *ends], ends, strict=False)
        return {function: output[start:end].tobytes() for function, start, end in places if end <= len(output)}

    def _in_background(self, work: Callable[[], object]) -> bool:
        """Start a thread for some work that only saves time later. Returns False if threads are short."""
        _finish_scans()
        vars(self).pop("_handle", None)
        scan = threading.Thread(target=work, name="markpatch-scan")
        try:
            scan.start()
        except RuntimeError:
            return False
        _scans.append(scan)
        return True

    def _set_output(self, size: int) -> None:
        self._words = array.array("Q", bytes(size))
        self._output = memoryview(self._words).cast("B")
        self._library.index_set_output(self._handle, self._words.buffer_info()[0], size)

    def _answer_size(self, function: Callable[..., int], *arguments: object) -> int:
        """Call a function that gives an answer, and return how many bytes of the output buffer hold that."""
        while (size := function(self._handle, *arguments)) > len(self._output):
            self._set_output(1 << size.bit_length())
        if size == INDEX_NO_MEMORY:
            raise MemoryError
        return size

    def addresses(self, name: str, isa: IsaName, *arguments: object) -> list[int]:
        """Call the function of this name, whose answer is 64-bit numbers."""
        size = self._answer_size(getattr(self._library, name), self._numbers[isa], *arguments)
        return self._words[: size // _WORD].tolist()

    def set_mappings(self, mappings: Iterable[tuple[int, IsaName | None]]) -> None:
        """Say, in order, at which addresses code of each instruction set begins, or with None data."""
        rows = ((address, self._numbers[isa] if isa else NO_ISA) for address, isa in mappings)
        self._answer_size(self._library.index_set_mappings, *_records(rows))

    def rows(self, isa: IsaName, code: bytes, start: int, end: int) -> bytes:
        """Decode a range, given the bytes from its start on. Returns a `struct listing_head` and its rows."""
        length = end - start if start < end else 0
        size = self._answer_size(self._library.index_list, self._numbers[isa], code, len(code), start, length)
        return self._output[:size].tobytes()

    def mentions(self, isa: IsaName, block: Block, addresses: Iterable[int], origins: Iterable[int]) -> list[int]:
        """Return the places in a block that may form an address near any of `addresses`, erring toward too many.

        `origins` are the addresses that a field may count from: 0 in a fixed-address file, and the GOT.
        """
        wanted = *_array(sorted(address & _WORD_MASK for address in addresses)), *_array(origins)
        return self.addresses("index_mentions", isa, block.code, len(block.code), block.start, *wanted)

    def branch_guesses(self, isa: IsaName, block: Block, target: int) -> list[int]:
        """Return the start of everything in a block that looks like a direct call or jump to an address."""
        return self.addresses("index_branch_guesses", isa, block.code, len(block.code), block.start, target)

    def got_guesses(self, isa: IsaName, block: Block) -> list[int]:
        """Return the value from each piece of code in a block that may be loading the GOT's address."""
        return self.addresses("index_got_guesses", isa, block.code, len(block.code), block.start)

    def describe(
        self, facts: ModuleFactsStruct, segments: Iterable[SegmentBytes], code: Iterable[tuple[int, int]]
    ) -> None:
        """Give the index the whole file and the (start, end) of its code, once. All the methods below need that."""
        self.is_described = True
        self._segments = sorted(segments, key=lambda segment: segment.address)  # This keeps their bytes alive.
        contents = ((address, size, address_of_bytes(data) + offset) for address, data, offset, size in self._segments)
        self._answer_size(self._library.index_describe, bytes(facts), *_records(contents), *_records(sorted(code)))

    def add_starts(self, pointers: Iterable[int]) -> None:
        """Note where functions start."""
        self._library.index_add_starts(self._handle, *_array(pointers))

    def add_table_starts(self, table: bytes, origin: int) -> None:
        """Note where functions start, given the rows of .eh_frame_hdr and the address that they count from."""
        self._library.index_add_table_starts(self._handle, table, len(table), origin)

    def pin(self, pointers: Iterable[int]) -> None:
        """Note that something other than a direct branch may lead to some addresses."""
        self._library.index_pin(self._handle, *_array(pointers))

    def pin_words(self, start: int, end: int, word_size: int, origin: int = 0) -> None:
        """Pin the value of each aligned word in a range, plus `origin`."""
        self._library.index_pin_words(self._handle, start, end, word_size, origin)

    def pin_words_at(self, addresses: Iterable[int], word_size: int) -> None:
        """Pin the value of the word at each of some addresses."""
        self._library.index_pin_words_at(self._handle, *_array(addresses), word_size)

    def targets(self, isa: IsaName, entry: int, parts: Collection[tuple[int, int]]) -> IndexedTargets:
        """Return the branch targets in and near a function's parts, other than those that only data flow shows."""
        ranges = b"".join([_RANGE.pack(start, end & _WORD_MASK) for start, end in parts])
        size = self._answer_size(self._library.index_targets, self._numbers[isa], entry, ranges, len(parts))
        pinned_count, takes_label, has_other_jump = _TARGETS_HEAD.unpack_from(self._output)
        packed = self._output[_TARGETS_HEAD.size : size].tobytes()
        return IndexedTargets(packed, pinned_count, takes_label != 0, has_other_jump != 0)

    def outline(self, isa: IsaName, terms: bytes, parts: Sequence[tuple[int, int]]) -> bytes:
        """Return a function's `struct outline_point` items, or nothing. `terms` is a `struct outline_terms`."""
        ranges = b"".join([_RANGE.pack(start, end & _WORD_MASK) for start, end in parts])
        size = self._answer_size(self._library.index_outline, self._numbers[isa], terms, ranges, len(parts))
        return self._output[:size].tobytes()

    def outlines_around(
        self, isa: IsaName, terms: bytes, functions: Sequence[tuple[int, int]], chosen: Iterable[int]
    ) -> list[bytes]:
        """Do as `outline` for some functions of one range each, with runs around some chosen instructions instead.

        Both must be in order of address, and the functions must not overlap.
        """
        ends, size = array.array("Q", bytes(_WORD * len(functions))), _OUTLINE_SIZE * len(functions)
        if size > len(self._output):
            self._set_output(size)
        arguments = self._numbers[isa], terms, *_records(functions), *_array(chosen), ends.buffer_info()[0]
        size = self._answer_size(self._library.index_outline_each, *arguments)
        answers = self._output[:size].tobytes()
        return [answers[start:end] for start, end in itertools.pairwise([0, *ends])]

    def branches_to(self, isa: IsaName, target: int) -> list[int]:
        """Return the end of each possible direct branch to an address in a function whose `targets` were asked for."""
        return self.addresses("index_branches_to", isa, target)

    def guesses(self, isa: IsaName, around: range) -> list[int]:
        """Return the addresses in a range that are pinned, or that bytes which look like a long branch lead to."""
        return self.addresses("index_guesses", isa, max(around.start, 0), max(around.stop, 0))

    def raw_scan(self, isa: IsaName) -> RawScan | None:
        """Return a scanner for the file's code, if this set needs one to displace instructions without symbols."""
        return RawScan(self, isa) if self._library.index_scans_raw(self._numbers[isa]) else None


class RawScan:
    """Finds everything that could lead to an instruction, in code that cannot be told from data."""

    def __init__(self, index: CodeIndex, isa: IsaName) -> None:
        self._index, self._isa = index, isa

    def branch_targets(self, around: range) -> set[int]:
        """Return the addresses in a short range that a branch, a table or a computed address may lead to."""
        found = self._index.addresses("index_raw_targets", self._isa, max(around.start, 0), max(around.stop, 0))
        return {address for address in found if address in around}

    def may_be_constant(self, address: int) -> bool:
        """Return whether an instruction may load a constant that starts at an address."""
        return bool(self._index.addresses("index_raw_constant", self._isa, address))

    def takes_label(self, address: int) -> bool:
        """Return whether the function at an address may form the address of one of its labels, and so any address."""
        return bool(self._index.addresses("index_raw_takes_label", self._isa, address))

    def starts_before(self, around: range, branch_targets: set[int]) -> list[int]:
        """Return the start addresses of the last instructions in a range, if they run on into one at its end.

        Data may end at any of the `branch_targets`. The first result is sure to be outside any conditional block.
        """
        bounds = max(around.start, 0), max(around.stop, 0)
        return self._index.addresses("index_raw_starts", self._isa, *bounds, *_array(branch_targets))


def stack_depth(rules: RuleProgram, stack_register: int, offset: int) -> int | None:
    """Return the distance from the stack pointer up to the caller's, at an offset in the code that some rules cover.

    The result is -1 if the frame is found through another register, and None if the rules do not say.
    """
    code, units = rules.instructions, (rules.code_unit, rules.data_unit)
    depth: int = index_library().index_stack_depth(code, len(code), *units, stack_register, offset)
    return None if depth == DEPTH_UNKNOWN else depth


def _array(numbers: Iterable[int]) -> tuple[bytes, int]:
    """Return some numbers as a C array of 64-bit words, and its length. A damaged file can make them too large."""
    if isinstance(numbers, memoryview) and numbers.format == "Q":
        return numbers.tobytes(), len(numbers)
    listed = list(numbers)
    try:
        return array.array("Q", listed).tobytes(), len(listed)
    except OverflowError:
        return struct.pack(f"<{len(listed)}Q", *(number & _WORD_MASK for number in listed)), len(listed)


def _records(rows: Iterable[tuple[int, ...]]) -> tuple[bytes, int]:
    """Return some rows of numbers as a C array of structures of 64-bit fields, and its length."""
    listed = list(rows)
    return _array(itertools.chain.from_iterable(listed))[0], len(listed)
