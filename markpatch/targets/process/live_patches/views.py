"""Shows a module's live patches to a trace: as a view of its file, and as code to unwind through."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence

from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import Segment
from markpatch.elf.patch_layout import PatchLayout, read_layout
from markpatch.elf.patched_view import PatchedView, ViewedPatch, ViewedWrite
from markpatch.elf.relocations import word_code
from markpatch.errors import RefusedError
from markpatch.layouts.lookups import ADDED_CODE_STRUCTS
from markpatch.patching.planner import Plan
from markpatch.patching.steps import Write
from markpatch.targets.process.live_patches.records import LivePart, WriteKind
from markpatch.targets.process.modules import Module
from markpatch.targets.process.patch_sets import UNWIND_ENTRY, PatchSet
from markpatch.targets.process.scratch_regions import CODE_OFFSET


def view_of_module(module: Module, file: ElfFile, parts: Sequence[LivePart], traced: Mapping[int, int]) -> PatchedView:
    """Return the view of a module that has some parts. `traced` has the original of each byte under a probe."""
    return PatchedView(file, [_viewed(module, part, traced) for part in parts])


def _viewed(module: Module, part: LivePart, traced: Mapping[int, int]) -> ViewedPatch:
    writes = [
        ViewedWrite(write.address, write.old, write.new)
        for write in part.present_writes
        if write.kind is not WriteKind.VARIABLE and write.subject != UNWIND_ENTRY
    ]
    if not part.record.has_code:
        return ViewedPatch(part.record.name, writes, PatchLayout(), range(0))
    region = part.region
    start = region.start + CODE_OFFSET - module.bias
    code = bytearray(module.read(start, region.code_size - CODE_OFFSET))
    for address, byte in traced.items():
        if 0 <= address - start < len(code):
            code[address - start] = byte
    added = range(module.wrapped(start), module.wrapped(start) + len(code))
    data = module.read(region.span.start - module.bias, region.data_size)
    words = set(memoryview(data + code).cast(word_code(module.pointer_size)))  # type: ignore[call-overload]
    pointed_at = sorted(module.wrapped(word - module.bias) for word in words if word in part.added_code)
    segments = [_segment(module, headers.PT_LOAD, region.span.start, region.data_size), *_unwind_tables(module, part)]
    layout = layout_of_part(module, part)
    return ViewedPatch(part.record.name, writes, layout, added, bytes(code), segments, pointed_at)


def layout_of_part(module: Module, part: LivePart) -> PatchLayout:
    """Return the layout of a part's added code. Raises RefusedError."""
    try:
        return read_layout(part.record.layout, module.pointer_size) if part.record.layout else PatchLayout()
    except (LookupError, TypeError, ValueError, OverflowError):
        raise RefusedError(f"{module.path}: the record of its patch '{part.record.name}' is damaged") from None


def _segment(module: Module, type: int, start: int, size: int) -> Segment:
    """Return a program header for some run-time addresses. A loaded one is for variables, so it has no contents."""
    address, is_data = module.wrapped(start - module.bias), type == headers.PT_LOAD
    flags = headers.PF_R | headers.PF_W * is_data
    return Segment(type, flags, 0, address, address, 0 if is_data else size, size, 1)


def _unwind_tables(module: Module, part: LivePart) -> Iterator[Segment]:
    """Yield the program header of the search table for a part's unwind rules, if it has any."""
    index, layout = module.architecture.unwind_index, ADDED_CODE_STRUCTS[module.pointer_size]
    for entry in filter(None, part.region.unwind_entries):
        added = layout.from_buffer_copy(module.read(entry - module.bias, ctypes.sizeof(layout)))
        if index:
            yield _segment(module, index.segment_type, added.table, added.row_count * index.row_size)
        else:
            yield _segment(module, headers.PT_GNU_EH_FRAME, added.table, entry - added.table)


def search_table_of(module: Module, part: LivePart) -> int:
    """Return the run-time address of a part's .eh_frame_hdr, or 0 if it has none."""
    tables = (segment for segment in _unwind_tables(module, part) if segment.type == headers.PT_GNU_EH_FRAME)
    return next((module.bias + module.unwrapped(table.address) for table in tables), 0)


def as_in_module(patch_set: PatchSet, plan: Plan, module: Module, parts: Sequence[LivePart]) -> PatchSet:
    """Return a patch set that was planned for a view, with the addresses that the module's own records have."""
    own = module.unwrapped

    def moves(wrapped: Mapping[int, int]) -> dict[int, int]:
        return {own(old): own(new) for old, new in wrapped.items()}

    writes = [
        Write(it.subject, own(it.address), it.old, it.new, moves(it.moves_in), moves(it.moves_out))
        for it in patch_set.writes
    ]
    # Nothing comes back to the end of a patch's jump, which may be inside an instruction once that is reverted.
    dead_ends = {site.end for site in plan.claims.sites if not site.instructions[-1].falls_through}
    last_of_plain = (site.instructions()[-1] for site in plan.claims.plain.values())
    dead_ends.update(last.end for last in last_of_plain if not last.falls_through)
    patched = {address for part in parts for write in part.record.writes for address in write.span[1:]}
    points = set(map(own, patch_set.resume_points))
    return patch_set._replace(
        writes=writes,
        resume_points=frozenset(points - patched),
        points_in_patches=frozenset(points & patched - dead_ends),
    )
