"""Declares probes at the C library's functions through which every unwinder finds the tables for an address.

Those functions, _dl_find_object and dl_iterate_phdr, are called the lookups.
"""

from markpatch.elf.file import ElfFile
from markpatch.layouts.lookups import LOOKUP_CONTROL_SIZE, LOOKUP_STATE_OFFSET, LOOKUP_STATE_STRUCTS
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import ProbeKind
from markpatch.targets.process.lifecycle_hooks import function_named

# A probe's two operands are the function's arguments. No marker or USDT probe has a space in its name.
FIND_OBJECT = ProbeKey(ProbeKind.HOOK, "call of _dl_find_object", "%p%p")
ITERATE = ProbeKey(ProbeKind.HOOK, "call of dl_iterate_phdr", "%p%p")
HOOKS = {FIND_OBJECT: "find_object_hook", ITERATE: "iterate_hook"}  # in c_src/dispatcher/lookups.c
DEBUGGER_HOOK = "debugger_hook"

# A struct lookup_state follows the marker of each probe. It starts as gdb's descriptor, whose version is 1.
STATE_OFFSET, CONTROL_SIZE = LOOKUP_STATE_OFFSET, LOOKUP_CONTROL_SIZE
DESCRIPTOR_START = (1).to_bytes(LOOKUP_STATE_STRUCTS[8].version.size, "little")


def first_entry_of(control: int, pointer_size: int) -> int:
    """Return the address of the word that leads to the list of added code, for the lookup with this marker."""
    return control + STATE_OFFSET + LOOKUP_STATE_STRUCTS[pointer_size].first.offset


def lookup_functions(file: ElfFile) -> dict[ProbeKey, int]:
    """Return a pointer to each lookup that a C library or a static program defines. A mere wrapper has none."""
    is_static = file.is_program and not file.needed and file.interpreter is None
    if not is_static and not function_named(file, "__libc_start_main"):
        return {}
    pointers = {key: function_named(file, key.name.removeprefix("call of ")) for key in HOOKS}
    return {key: pointer for key, pointer in pointers.items() if pointer}
