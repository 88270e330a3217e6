"""Describes a module to the tracing agent, so that it can unwind stacks through that module's code."""

from markpatch.elf.headers import PT_GNU_EH_FRAME
from markpatch.elf.unwind import USUAL_TABLE
from markpatch.layouts.recorder import TraceModuleStruct
from markpatch.targets.process.modules import Module


def unwind_tables(module: Module, number: int) -> TraceModuleStruct:
    """Return where a module's unwind tables are. A static program has no index, so it gets the bounds of .eh_frame."""
    index = entries = entries_end = 0
    table = module.segment_of_type(PT_GNU_EH_FRAME)
    if (
        table
        and module.holds(table.address, len(USUAL_TABLE))
        and module.read(table.address, len(USUAL_TABLE)) == USUAL_TABLE
    ):
        index = module.bias + table.address
    elif section := module.file and module.file.section_named(".eh_frame"):
        entries = module.bias + section.address
        entries_end = entries + section.size
    return TraceModuleStruct(module.span.start, module.span.stop, module.bias, number, index, entries, entries_end)
