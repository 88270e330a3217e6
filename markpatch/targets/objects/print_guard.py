"""Gives an object file the print guard, and takes that out again.

Here the guard is today's built-in probe (c_src/print_guard), which replaces the one of an earlier release. It is added
after all other changes, with an undo record. The next change starts from the file without it.
"""

from markpatch.elf.file import ElfFile
from markpatch.elf.objects import ObjectFile
from markpatch.markers import find_markers
from markpatch.model import Edit
from markpatch.native.blocks import LINKED_GUARD, block_for
from markpatch.patching.builtin_probe import prints_unchecked
from markpatch.probes.print_guard import PRINT_GUARD, is_linked_with_guard
from markpatch.probes.probe import UnpatchableError
from markpatch.targets.file.undo_record import undo_record
from markpatch.targets.objects.merging import with_function_replaced

_EARLIER_PROBE, _GUARD = "__markpatch1_print", "__markpatch1_print_guard"


def guard_edit(elf: ObjectFile) -> Edit | None:
    """Return the edit that stands for adding the guard, or None if the file has it. Raises UnpatchableError."""
    if is_linked_with_guard(elf):
        return None
    probe = next((symbol for symbol in elf.symbols.named(_EARLIER_PROBE) if symbol.is_defined), None)
    if probe is None:
        raise UnpatchableError(f"it has lost the symbol {_EARLIER_PROBE}")
    address = elf.public_address(elf.code_address(probe.value))
    return Edit(f"{PRINT_GUARD.name}: replaced", address, -1, b"", b"", _EARLIER_PROBE, _GUARD)


def with_guard(path: str, data: bytes) -> bytes:
    """Return an object file with the guard, or as it is if all the markers that could need that are off."""
    elf = ObjectFile(path, data)
    if all(marker.state == "off" for marker in find_markers(elf) if prints_unchecked(marker)):
        return data
    guarded = with_function_replaced(elf, _EARLIER_PROBE, block_for(LINKED_GUARD, elf.architecture, path), _GUARD)
    return guarded + undo_record(ElfFile(path, data), ElfFile(path, guarded))
