"""Lets gdb find the list of added code, through its JIT interface.

gdb looks for two symbols in the files that a process has loaded, and we load none. But it reads the vDSO from the
process's memory, or from its core. So while there is added code, the vDSO gets a symbol table with those two, in
the unused bytes after its section headers.
"""

from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import Section
from markpatch.elf.symbols import ENTRY, GLOBAL, STT_FUNC, STT_OBJECT, pack_symbol
from markpatch.patching.steps import SetBytes
from markpatch.targets.process.modules import Process

_FUNCTION, _DESCRIPTOR = b"__jit_debug_register_code\0", b"__jit_debug_descriptor\0"
_NAMES = b"\0" + _FUNCTION + _DESCRIPTOR
_LEFT_FREE = 512  # bytes at the vDSO's end, where the stub for remote calls goes
_SUBJECT = "symbols for debuggers"


class JitInterface(NamedTuple):
    """The run-time addresses that the two symbols stand for."""

    function: int
    descriptor: int


def symbol_steps(process: Process, interface: JitInterface | None) -> list[SetBytes]:
    """Return the steps that add the symbols, or with None take them out. Their addresses are run-time addresses."""
    mapping = next((mapping for mapping in process.mappings if mapping.path == "[vdso]"), None)
    if mapping is None or process.vdso is None:
        return []
    vdso = ElfFile(mapping.path, process.read(mapping.start, mapping.end - mapping.start))
    has_ours = bool(vdso.sections) and vdso.contents(vdso.sections[-1]) == _NAMES
    own = vdso.sections[:-2] if has_ours else vdso.sections
    end = vdso.header.shoff + len(own) * vdso.header.shentsize
    added = _added_bytes(vdso, own, end, interface or JitInterface(0, 0), mapping.start)
    if not has_ours and not (interface and added and _is_unused(vdso, end, len(added) + _LEFT_FREE)):
        return []
    header = vdso.header._replace(shnum=len(own) + (2 if interface else 0))
    writes = [(end, added if interface else bytes(len(added))), (0, headers.HEADER[vdso.pointer_size].pack(*header))]
    steps = []
    for offset, new in writes if interface else reversed(writes):
        if (old := bytes(vdso.data[offset : offset + len(new)])) != new:
            before, after = ("absent", "present") if interface else ("present", "absent")
            steps.append(SetBytes(_SUBJECT, mapping.start + offset, old, new, before, after))
    return steps


def _is_unused(vdso: ElfFile, start: int, size: int) -> bool:
    """Return whether some bytes of the vDSO are free for a symbol table, and it has none of its own."""
    is_past_all = all(section.offset + section.size <= start for section in vdso.sections)
    has_symbols = any(section.type == headers.SHT_SYMTAB for section in vdso.sections)
    return is_past_all and not has_symbols and vdso.data[start : start + size] == bytes(size)


def _added_bytes(vdso: ElfFile, own: list[Section], start: int, interface: JitInterface, base: int) -> bytes:
    """Return two section headers and their contents. gdb takes a symbol's kind from its section, wherever it points."""
    pointer_size, span = vdso.pointer_size, 1 << 8 * vdso.pointer_size
    code = next((index for index, section in enumerate(own) if section.flags & headers.SHF_EXECINSTR), None)
    data = next((index for index, section in enumerate(own) if section.type == headers.SHT_DYNSYM), None)
    if code is None or data is None:
        return b""
    symbols = bytes(ENTRY[pointer_size].size)
    symbols += pack_symbol(
        pointer_size, _NAMES.index(_FUNCTION), GLOBAL | STT_FUNC, code, (interface.function - base) % span, 1
    )
    symbols += pack_symbol(
        pointer_size,
        _NAMES.index(_DESCRIPTOR),
        GLOBAL | STT_OBJECT,
        data,
        (interface.descriptor - base) % span,
        8 + 2 * pointer_size,
    )
    at = start + 2 * headers.SECTION[pointer_size].size
    sections = [
        Section(0, headers.SHT_SYMTAB, 0, 0, at, len(symbols), len(own) + 1, 1, pointer_size, ENTRY[pointer_size].size),
        Section(0, headers.SHT_STRTAB, 0, 0, at + len(symbols), len(_NAMES), 0, 0, 1, 0),
    ]
    return b"".join(headers.SECTION[pointer_size].pack(*section[:-1]) for section in sections) + symbols + _NAMES
