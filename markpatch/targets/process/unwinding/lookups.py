"""The C library's functions through which every unwinder finds the tables for an address, as probes to be hooked."""

import struct

from markpatch.elf.file import ElfFile
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import ProbeKind
from markpatch.targets.process.lifecycle_hooks import function_named

# A probe's two operands are the function's arguments. No marker or USDT probe has a space in its name.
FIND_OBJECT = ProbeKey(ProbeKind.HOOK, "call of _dl_find_object", "%p%p")
ITERATE = ProbeKey(ProbeKind.HOOK, "call of dl_iterate_phdr", "%p%p")
HOOKS = {FIND_OBJECT: "find_object_hook", ITERATE: "iterate_hook"}  # in c_src/dispatcher/lookups.c
DEBUGGER_HOOK = "debugger_hook"

# A struct lookup_state follows the marker of each. It starts with gdb's descriptor: a version, and two fields more.
STATE_OFFSET, CONTROL_SIZE = 64, 256
DESCRIPTOR_START = struct.pack("<II", 1, 0)


def first_entry_of(control: int, pointer_size: int) -> int:
    """Return the address of the word that leads to the list of added code, for the lookup with this marker."""
    return control + STATE_OFFSET + len(DESCRIPTOR_START) + pointer_size


def lookup_functions(file: ElfFile) -> dict[ProbeKey, int]:
    """Return a pointer to each that a C library or a static program defines. One that only wraps them has none."""
    is_static = file.is_program and not file.needed and file.interpreter is None
    if not is_static and not function_named(file, "__libc_start_main"):
        return {}
    pointers = {key: function_named(file, key.name.removeprefix("call of ")) for key in HOOKS}
    return {key: pointer for key, pointer in pointers.items() if pointer}
