"""Lets --stack pass through the code of a process's live patches, and name its functions.

To the tracing agent and to a recording, each part of a patch is a module of its own.
"""

import zlib
from collections.abc import Iterator

from markpatch.elf.symbols import FunctionSymbol
from markpatch.layouts.recorder import TraceModuleStruct
from markpatch.targets.process.live_patches.records import read_parts
from markpatch.targets.process.live_patches.views import layout_of_part, search_table_of
from markpatch.targets.process.target import ProcessTarget
from markpatch.tracing.events.stacks import StackNames, names_of


def patch_tables(target: ProcessTarget, stack_names: StackNames) -> Iterator[TraceModuleStruct]:
    """Yield how to unwind through each part that a thread may be in, and add its functions to `stack_names`."""
    for part in read_parts(target.process, target.modules, target.regions):
        if (module := part.module) is None or not part.may_be_in_use:
            continue
        code, text = part.added_code, part.record.contents.encode()
        number = zlib.crc32(text) << 32 | zlib.crc32(text[::-1]) or 1
        functions = []
        for name, pointer, size in layout_of_part(module, part).functions:
            start = module.bias + module.unwrapped(module.code_address(pointer)) - code.start
            functions.append(FunctionSymbol(name, start, start + size, 0))
        stack_names.add_names(number, names_of(f"[{part.record.name}]", functions))
        yield TraceModuleStruct(code.start, code.stop, code.start, number, search_table_of(module, part), 0, 0)
