"""Declares probes at the functions through which every unwinder finds the tables for an address.

Those functions are called the lookups. They are the C library's _dl_find_object and dl_iterate_phdr. A static program
with an unwind index asks neither, so there the lookup is libgcc's search of that index.
"""

from markpatch.elf.file import ElfFile
from markpatch.layouts.lookups import LOOKUP_CONTROL_SIZE, LOOKUP_STATE_OFFSET, LOOKUP_STATE_STRUCTS
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import ProbeKind
from markpatch.targets.process.lifecycle_hooks import function_named

# A probe's operands are the function's arguments. No marker or USDT probe has a space in its name.
FIND_OBJECT = ProbeKey(ProbeKind.HOOK, "call of _dl_find_object", "%p%p")
ITERATE = ProbeKey(ProbeKind.HOOK, "call of dl_iterate_phdr", "%p%p")
SEARCH_INDEX = ProbeKey(ProbeKind.HOOK, "call of search_EIT_table", "%p%p%p")
# The hooks are in c_src/dispatcher/lookups.c.
HOOKS = {FIND_OBJECT: "find_object_hook", ITERATE: "iterate_hook", SEARCH_INDEX: "search_index_hook"}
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
    keys = HOOKS if is_static else (FIND_OBJECT, ITERATE)
    pointers = {key: function_named(file, key.name.removeprefix("call of ")) for key in keys}
    if is_static and not any(pointers.values()):
        pointers = _recognized_lookups(file)
    return {key: pointer for key, pointer in pointers.items() if pointer}


def _recognized_lookups(file: ElfFile) -> dict[ProbeKey, int | None]:
    """Return the lookup of a stripped static program. It has one unwinder, so it needs only one."""
    from markpatch.analysis.unwinder_code import UnwinderCode

    code = UnwinderCode(file)
    if file.architecture.unwind_index:
        return {SEARCH_INDEX: code.index_search()}
    if pointer := code.find_object():
        return {FIND_OBJECT: pointer}
    return {ITERATE: code.iterate_phdr()}
