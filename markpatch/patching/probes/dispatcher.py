"""Copies the probe dispatcher, which is c_src/dispatcher as compiled for the image, into a scratch region.

A block is the dispatcher or the tracing agent as compiled: position-independent code that starts with a struct file.
"""

import functools

from markpatch.arch.cfi import FrameRules
from markpatch.arch.code import STUBS
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PT_TLS
from markpatch.elf.relocations import DT_NEEDED, DT_PLTGOT
from markpatch.elf.symbols import STT_FUNC, STT_TLS
from markpatch.elf.unwind import debug_frames
from markpatch.layouts.dispatcher import FileStruct
from markpatch.native.blocks import DISPATCHER, block_for
from markpatch.patching.target import ScratchRegion

_PAGE = 4096  # code may count addresses in pages of this size, so a block keeps its place within one


class ErrnoPlace(NamedTuple):
    """How an image finds errno, in one of three ways or in none."""

    function: int | None = None  # its own __errno_location
    slot: int | None = None  # a GOT word for __errno_location
    got: int | None = None  # the start of the GOT that the word is in
    offset: int = 0  # errno's distance from the thread pointer


class FileFacts(NamedTuple):
    """The struct file of c_src/dispatcher/dispatcher.h, with addresses for its offsets. None is for an absent one."""

    phase: int | None
    state_cache: int
    errno_function: int | None = None
    errno_slot: int | None = None
    got: int | None = None
    errno_offset: int = 0
    iterate_slot: int | None = None
    next_init: int | None = None
    next_fini: int | None = None
    errno_pointer: int = 0  # This one is a run-time address.


def find_errno(elf: ElfFile) -> ErrnoPlace:
    """Find how a file reaches errno, so that the dispatcher can save and restore it around a probe function."""
    for symbol in elf.symbols.named("__errno_location"):
        if symbol.is_defined and symbol.type == STT_FUNC:
            return ErrnoPlace(function=symbol.value)
    types = elf.architecture.relocations
    if imports := {symbol.position for symbol in elf.dynamic_symbols.named("__errno_location")}:
        for relocation in elf.relocations:
            if relocation.symbol in imports and relocation.type in (types.got, types.plt):
                return ErrnoPlace(slot=relocation.address, got=elf.dynamic.get(DT_PLTGOT))
    block = elf.segment_of_type(PT_TLS)
    if block is None or DT_NEEDED in elf.dynamic:
        return ErrnoPlace()
    for symbol in elf.symbols.named("errno"):
        if symbol.is_defined and symbol.type == STT_TLS:
            return ErrnoPlace(offset=STUBS[elf.isa_at(0)].thread_offset(symbol.value, block.size, block.align or 1))
    return ErrnoPlace()


def copy_block(block: ElfFile, region: ScratchRegion, facts: FileFacts) -> int:
    """Add the dispatcher or the tracing agent to a region, with its unwind rules and symbols. Return its address."""
    base = region.add_code(block.contents_named(".text"), _PAGE)
    region.rewrite_code(base, pack_facts(facts, base))
    functions = block_functions(block, base)
    for frame in block_frames(block):
        is_entry = base + frame.start == functions["enter"].start
        region.add_frame(frame._replace(start=base + frame.start, end=base + frame.end, is_dispatcher_entry=is_entry))
    for name, code in functions.items():
        region.add_symbol(f"markpatch_{name}", code.start, len(code))
    return base


def block_functions(block: ElfFile, base: int) -> dict[str, range]:
    """Return where each function of a block's copy at `base` is, by its name without `markpatch_`."""
    return {name: range(base + code.start, base + code.stop) for name, code in _functions_of(block).items()}


@functools.lru_cache(maxsize=8)  # Every module of every process gets a copy of the same few blocks.
def _functions_of(block: ElfFile) -> dict[str, range]:
    return {
        (function.name or "").removeprefix("markpatch_"): range(function.start, function.end)
        for function in block.symbols.functions()
    }


@functools.lru_cache(maxsize=8)
def block_frames(block: ElfFile) -> list[FrameRules]:
    """Return the unwind rules of each function of a block, as if that were at address 0."""
    return [
        FrameRules(entry.start, entry.end, entry.rules, entry.return_column, entry.code_unit, entry.data_unit)
        for entry in debug_frames(block)
    ]


def pack_facts(facts: FileFacts, base: int) -> bytes:
    """Return the struct file with which the block at `base` starts."""
    packed = FileStruct(errno_offset=facts.errno_offset, errno_pointer=facts.errno_pointer)
    for name, address in facts._asdict().items():
        if address is not None and name not in ("errno_offset", "errno_pointer"):
            setattr(packed, name, address - base - getattr(FileStruct, name).offset)
    return bytes(packed)


def add_dispatcher(elf: ElfFile, region: ScratchRegion, phase: int, state_cache: int) -> int:
    """Add the dispatcher to a file, and return the address of its markpatch_enter.

    `phase` and `state_cache` are addresses in the region's data, for the fields of those names in a struct file.
    """
    block, announcement = block_for(DISPATCHER, elf.architecture, elf.path), region.announcement()
    errno = find_errno(elf)
    if not any(errno):  # The file's callers may use errno, though it does not.
        errno = ErrnoPlace(slot=region.import_function("__errno_location"))
    facts = FileFacts(phase, state_cache, *errno, *(announcement or (None, None, None)))
    functions = block_functions(block, copy_block(block, region, facts))
    if announcement:
        region.run_at_load(functions["init"].start, functions["fini"].start)
    return functions["enter"].start
