"""What the resident is told of a module, so that it can unwind through that."""

import struct

from markpatch.elf.headers import PT_GNU_EH_FRAME
from markpatch.elf.unwind import USUAL_TABLE
from markpatch.targets.process.modules import Module

MODULE = struct.Struct("<7Q")  # a struct trace_module


def unwind_facts(module: Module, number: int) -> bytes:
    """A static program has no search table, so there it gets the bounds of the entries."""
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
    words = module.span.start, module.span.stop, module.bias, number, index, entries, entries_end
    return MODULE.pack(*(word % 2**64 for word in words))
