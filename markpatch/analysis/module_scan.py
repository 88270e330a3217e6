"""Tells the code index of everything in a file that may lead into its code, other than the code itself."""

from collections.abc import Iterator

from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.elf.code_references import referred_code
from markpatch.elf.file import ElfFile
from markpatch.elf.objects import ObjectFile
from markpatch.elf.pointers import data_ranges
from markpatch.errors import BadFileError
from markpatch.layouts.index import ModuleFactsStruct
from markpatch.native.code_index import CodeIndex, SegmentBytes

_GOT_OFFSET_SIZE = 4
_FRAME_ROW_SIZE = 8
_WORTH_A_THREAD = 1 << 20  # bytes of code


def scanned_index(analysis: ProgramAnalysis) -> CodeIndex:
    """Return a file's code index, after giving it the file's bytes, functions, pointers, symbols and marker sites."""
    elf, program = analysis.elf, analysis.program
    if (index := program.index).is_described:
        return index
    got = (analysis.got or 0) if ISAS[elf.isa_at(0)].got_register else 0
    frames = program.dwarf_frames
    facts = ModuleFactsStruct(got, elf.architecture.mode_mask, elf.is_position_independent)
    facts.frame_origin, facts.frame_count = frames.origin, len(frames.table) // _FRAME_ROW_SIZE
    index.describe(facts, _segments(elf), [*elf.code_ranges, *elf.added_ranges])
    program.add_function_starts()
    index.pin(elf.symbols.addresses())
    index.pin(target for targets in analysis.switches.values() for target in targets)
    index.pin(referred_code(elf) if isinstance(elf, ObjectFile) else [elf.header.entry])
    _pin_relocated_pointers(index, elf)
    if not elf.is_position_independent:  # Any aligned word may be a pointer.
        for start, end in data_ranges(elf, with_code=True):
            index.pin_words(start, end, elf.pointer_size)
    if got:
        for start, end in data_ranges(elf):
            index.pin_words(start, end, _GOT_OFFSET_SIZE, got)
    return index


def start_scanning(analysis: ProgramAnalysis) -> None:
    """Begin the scan of a large file on another processor, for a caller that will ask for branch targets later."""
    elf, program = analysis.elf, analysis.program
    if sum(end - start for start, end in elf.code_ranges) >= _WORTH_A_THREAD and not program.index.is_described:
        try:
            scanned_index(analysis).scan_in_background(elf.isa_at(elf.header.entry))
        except BadFileError:  # That caller is to meet the error.
            program.release_index()


def _segments(elf: ElfFile) -> Iterator[SegmentBytes]:
    """Yield the loaded bytes of a file. Only an object file's are copied, as they have to be relocated."""
    for segment in elf.loads:
        if isinstance(elf, ObjectFile):
            contents = elf.read_up_to(segment.address, segment.file_size)
            yield SegmentBytes(segment.address, contents, 0, len(contents))
        elif segment.offset + segment.file_size <= len(elf.data):
            yield SegmentBytes(segment.address, elf.data, segment.offset, segment.file_size)


def _pin_relocated_pointers(index: CodeIndex, elf: ElfFile) -> None:
    """Pin the pointers that the dynamic linker writes. There may be a million, so few become objects."""
    relative = elf.architecture.relocations.relative
    if elf.dynamic_symbols is not elf.symbols:
        index.pin(elf.dynamic_symbols.addresses())
    for table in elf.relocations.tables:
        if table.has_addends:
            index.pin(table.relative_values(relative))
        else:
            index.pin_words_at(table.relative_values(relative), elf.pointer_size)
        others = (entry for entry in table.with_own_addends(relative) if entry.type and elf.segment_at(entry.address))
        index.pin(pointer for pointer in map(elf.resolve, others) if isinstance(pointer, int))
    index.pin_words_at(elf.relocations.packed(), elf.pointer_size)
