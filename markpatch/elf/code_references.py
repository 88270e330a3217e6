"""Finds the code that other sections of an object file refer to, above all the Linux kernel's tables."""

from collections.abc import Iterator

from markpatch.arch import ISAS
from markpatch.arch.linking import Formula
from markpatch.classes import NamedTuple
from markpatch.elf.headers import SHF_ALLOC, SHF_EXECINSTR, Section
from markpatch.elf.objects import ObjectFile, ObjectRelocation

ORC_PLACES = ".orc_unwind_ip"
ENTRY_HOOKS = ("__mcount_loc", "__patchable_function_entries")  # where a tracer writes its call, as a function starts

# Whatever these point at may move if a jump takes its place. An unwind table gets rows for the new place.
_ORDINARY = (".data", ".rodata", ".ldata", ".lrodata", ".tdata", ".init.data", ".init.rodata", ".gcc_except_table")
_DESCRIPTIONS = (".eh_frame", ".sframe", ORC_PLACES, "markpatch1")  # nothing jumps to what these name
# The tables that may name a function's first instruction as one to rewrite, with the relocations in each entry.
_TABLES = {
    **dict.fromkeys(ENTRY_HOOKS, 1),
    **dict.fromkeys([".smp_locks", ".retpoline_sites", ".return_sites", ".call_sites", ".ibt_endbr_seal"], 1),
    **dict.fromkeys(["__bug_table", ".parainstructions", ".alt.smp.init", ".pv_table", ".altinstructions"], 1),
    "__ex_table": 2,
    ".static_call_sites": 2,
    "__jump_table": 3,
}


class PinnedCode(NamedTuple):
    """A range of code that must not move, because a table refers to it by its address."""

    start: int
    end: int
    table: str


def referred_code(elf: ObjectFile) -> Iterator[int]:
    """Yield each code address that a relocation refers to, and where control may therefore arrive."""
    linking = elf.architecture.linking
    for section, relocations in _loaded_relocations(elf):
        if section.name.startswith(_DESCRIPTIONS + linking.unwind_sections):
            continue
        for relocation in relocations:
            kind = linking.kinds[relocation.type]
            if section.flags & SHF_EXECINSTR:
                counts_from_end = kind.formula is Formula.RELATIVE and linking.counts_from_end
                yield elf.code_address(elf.target_of(relocation) + (kind.field.size if counts_from_end else -kind.bias))
            # A jump table's distances count from its start. Those are found from the code that uses it.
            elif not kind.is_distance or not section.name.startswith(_ORDINARY):
                yield elf.code_address(elf.target_of(relocation))


def claims(elf: ObjectFile) -> Iterator[PinnedCode]:
    """Yield the code that the file's tables pin in place.

    A table that markpatch does not know pins every address that it names, other than the start of a function.
    """
    harmless = _ORDINARY + _DESCRIPTIONS + elf.architecture.linking.unwind_sections
    for section, relocations in _loaded_relocations(elf):
        if section.flags & SHF_EXECINSTR or section.name.startswith(harmless):
            continue
        for relocation in relocations[:: _TABLES.get(section.name, 1)]:
            start = elf.code_address(elf.target_of(relocation))
            if elf.is_code(start) and (section.name in _TABLES or not _starts_function(elf, start)):
                yield PinnedCode(start, start + _claimed_size(elf, section, relocation, len(relocations)), section.name)


def _loaded_relocations(elf: ObjectFile) -> Iterator[tuple[Section, list[ObjectRelocation]]]:
    """Yield each loaded section that has relocations, with those of its relocations whose types are known."""
    kinds = elf.architecture.linking.kinds
    for index, section in enumerate(elf.sections):
        if section.flags & SHF_ALLOC and index in elf.relocation_sections:
            yield section, [relocation for relocation in elf.relocations_of(index) if relocation.type in kinds]


def _starts_function(elf: ObjectFile, address: int) -> bool:
    function = elf.symbols.function_at(address)
    return function is not None and function.start == address


def _claimed_size(elf: ObjectFile, section: Section, relocation: ObjectRelocation, count: int) -> int:
    """Return how many bytes of code a table entry pins, where 1 stands for a single instruction.

    `count` is the number of relocations in the table.
    """
    if section.name == ".altinstructions":  # two addresses, some flags, and the two sizes
        entry_size = max(2 * section.size // count, 1)
        field = (relocation.address - section.address) % entry_size
        return _byte_at(elf, relocation.address - field + entry_size - (1 if field else 2))
    if section.name == ".parainstructions":  # an address, a type, and the size
        return _byte_at(elf, relocation.address + elf.pointer_size + 1)
    if section.name == "__patchable_function_entries":
        return _nops_at(elf, elf.code_address(elf.target_of(relocation)))
    return 4 if section.name == ".alt.smp.init" else 1


def _byte_at(elf: ObjectFile, address: int) -> int:
    return int.from_bytes(elf.read_up_to(address, 1), "little")


def _nops_at(elf: ObjectFile, address: int) -> int:
    """Return the size of the run of nops at an address, or 1 if there is none."""
    nop, size = ISAS[elf.isa_at(address)].nop, 0
    while elf.read_up_to(address + size, len(nop)) == nop:
        size += len(nop)
    return size or 1
