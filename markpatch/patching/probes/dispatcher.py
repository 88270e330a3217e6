"""Puts the agent, c_src/dispatcher as compiled for the image, in a room."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from markpatch.arch.cfi import FrameRules
from markpatch.arch.code import STUBS
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PT_TLS
from markpatch.elf.relocations import DT_NEEDED, DT_PLTGOT
from markpatch.elf.symbols import STT_FUNC, STT_TLS
from markpatch.elf.unwind import debug_frames
from markpatch.native.blocks import DISPATCHER, block_for
from markpatch.patching.target import ScratchRegion

_PAGE = 4096  # code may count addresses in pages of this size, so the agent keeps its place within one


class ErrnoPlace(NamedTuple):
    """How an image finds errno, in one of three ways or in none."""

    function: int | None = None  # its own __errno_location
    slot: int | None = None  # a GOT word for that
    got: int | None = None  # the start of the GOT that the word is in
    offset: int = 0  # from the thread pointer


class FileFacts(NamedTuple):
    """A struct file, with addresses for its offsets. None is what the file does not have."""

    phase: int | None
    state_cache: int
    errno_function: int | None = None
    errno_slot: int | None = None
    got: int | None = None
    errno_offset: int = 0
    iterate_slot: int | None = None
    next_init: int | None = None
    next_fini: int | None = None


def find_errno(elf: ElfFile) -> ErrnoPlace:
    """So that the agent can keep it around a probe."""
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


def copy_block(block: ElfFile, room: ScratchRegion, facts: FileFacts) -> int:
    """Put the agent or the resident in a room, with its unwind rules and its symbols. Returns its address."""
    base = room.add_code(block.contents_named(".text"), _PAGE)
    room.rewrite_code(base, pack_facts(facts, base))
    functions = block_functions(block, base)
    for it in debug_frames(block):
        frame = FrameRules(base + it.start, base + it.end, it.rules, it.return_column, it.code_unit, it.data_unit)
        room.add_frame(frame._replace(is_agent_entry=frame.start == functions["enter"].start))
    for name, code in functions.items():
        room.add_symbol(f"markpatch_{name}", code.start, len(code))
    return base


def block_functions(block: ElfFile, base: int) -> dict[str, range]:
    """Return where each function of a block's copy at `base` is, by its name without `markpatch_`."""
    return {
        (function.name or "").removeprefix("markpatch_"): range(base + function.start, base + function.end)
        for function in block.symbols.functions()
    }


def pack_facts(facts: FileFacts, base: int) -> bytes:
    """The struct file, with which the block at `base` starts."""
    return struct.pack(f"<{len(facts)}i", *_offsets(facts, base))


def add_dispatcher(elf: ElfFile, room: ScratchRegion, phase: int, state_cache: int, errno: ErrnoPlace) -> int:
    """`phase` and `state_cache` are words in the room's data. Returns the address of markpatch_enter."""
    agent, announcement = block_for(DISPATCHER, elf.architecture, elf.path), room.announcement()
    facts = FileFacts(phase, state_cache, *errno, *(announcement or (None, None, None)))
    functions = block_functions(agent, copy_block(agent, room, facts))
    if announcement:
        room.run_at_load(functions["init"].start, functions["fini"].start)
    return functions["enter"].start


def _offsets(facts: FileFacts, base: int) -> Iterator[int]:
    for index, (name, value) in enumerate(facts._asdict().items()):
        if value is None or name == "errno_offset":
            yield value or 0
        else:
            yield value - base - 4 * index
