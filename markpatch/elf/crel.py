"""Reads clang's compact relocations (CREL) by converting them to ordinary REL or RELA tables.

The rest of markpatch then sees an ordinary object file. If the file is changed, it is written with the ordinary tables,
which every linker accepts.
"""

import struct
from collections.abc import Iterator

from markpatch.elf import headers
from markpatch.elf.headers import Section
from markpatch.elf.objects import ObjectFile
from markpatch.elf.relocations import Relocation, join_info, word_code
from markpatch.errors import BadFileError, RefusedError

SHT_CREL = 0x40000014

_HAS_ADDENDS = 4  # in a table's first number, below its count and above the shift of its offsets
_NEW_SYMBOL, _NEW_TYPE, _NEW_ADDEND = 1, 2, 4  # in an entry's first number, below the step of its offset
_LONGEST_NUMBER = 11  # bytes


def with_expanded_relocations(elf: ObjectFile) -> ObjectFile:
    """Return the object file itself, or an equivalent one with no CREL sections if it has any."""
    if not any(section.type == SHT_CREL for section in elf.sections):
        return elf
    data, table = bytearray(elf.data), bytearray()
    for section in headers.read_sections(elf.path, elf.header, elf.bytes_at):
        stored = _append_expanded(elf, section, data) if section.type == SHT_CREL else section
        table += headers.SECTION[elf.pointer_size].pack(*stored[:-1])
    # The section headers stay last, where LIEF expects them if the file has to grow.
    data += bytes(-len(data) % elf.pointer_size)
    headers.HEADER[elf.pointer_size].pack_into(data, 0, *elf.header._replace(shoff=len(data)))
    return ObjectFile(elf.path, bytes(data + table))


def _append_expanded(elf: ObjectFile, section: Section, data: bytearray) -> Section:
    """Append the ordinary table for a CREL section to the file's bytes, and return its header."""
    has_addends, code = elf.architecture.linking.has_addends, word_code(elf.pointer_size)
    layout = struct.Struct("<" + code * 2 + (code.lower() if has_addends else ""))
    data += bytes(-len(data) % elf.pointer_size)
    start = len(data)
    for relocation in _decode(elf, section):
        fields = [relocation.address, join_info(elf.pointer_size, relocation.type, relocation.symbol)]
        if relocation.addend is None:
            if has_addends:
                raise _refusal(elf, section, "it has no addends")
        elif has_addends:
            fields.append(relocation.addend)
        else:
            _store_addend(elf, section, relocation, data)
        try:
            data += layout.pack(*fields)
        except struct.error:
            raise _damage(elf, section) from None
    return section._replace(
        name_offset=_rename(elf, section, data),
        type=headers.SHT_RELA if has_addends else headers.SHT_REL,
        offset=start,
        size=len(data) - start,
        align=elf.pointer_size,
        entry_size=layout.size,
    )


def _decode(elf: ObjectFile, section: Section) -> Iterator[Relocation]:
    """Yield the relocations of a CREL section.

    Each entry holds only its differences from the one before, as LEB128 numbers that wrap around.
    """
    stream = iter(elf.contents(section))

    def number(is_signed: bool) -> int:
        value = 0
        for place, byte in zip(range(_LONGEST_NUMBER), stream, strict=False):
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return value - (1 << 7 * place + 7) if is_signed and byte & 0x40 else value
        raise _damage(elf, section)

    head, span = number(is_signed=False), 1 << 8 * elf.pointer_size
    count, has_addends, shift = head >> 3, head & _HAS_ADDENDS, head & 3
    offset = symbol = kind = addend = 0
    for _ in range(count):
        step, flags = divmod(number(is_signed=False), 8 if has_addends else 4)
        offset = (offset + (step << shift)) % span
        if flags & _NEW_SYMBOL:
            symbol = (symbol + number(is_signed=True)) % 2**32
        if flags & _NEW_TYPE:
            kind = (kind + number(is_signed=True)) % 2**32
        if flags & _NEW_ADDEND:
            addend = (addend + number(is_signed=True) + span // 2) % span - span // 2
        if elf.pointer_size == 4 and kind > 0xFF:
            raise _damage(elf, section)
        yield Relocation(offset, kind, symbol, addend if has_addends else None, -1)


def _store_addend(elf: ObjectFile, table: Section, relocation: Relocation, data: bytearray) -> None:
    """Put an addend into the field that it applies to, where this architecture's ordinary relocations keep it."""
    kinds, addend = elf.architecture.linking.kinds, relocation.addend or 0
    if not 0 < table.info < elf.section_count:
        raise _damage(elf, table)
    target = elf.sections[table.info]
    if target.flags & headers.SHF_COMPRESSED:
        raise _refusal(elf, table, f"{target.name} is compressed")
    if relocation.type not in kinds:
        if addend:
            raise _refusal(elf, table, f"relocations of type {relocation.type} are not known")
        return
    field, start = kinds[relocation.type].field, target.offset + relocation.address
    if target.type == headers.SHT_NOBITS or relocation.address + field.size > target.size:
        raise _damage(elf, table)
    stored = bytes(data[start : start + field.size])
    if field.read(stored) not in (0, addend):  # clang 19 leaves a branch's bias out of the table, and lld is misled.
        raise _refusal(elf, table, f"it and {target.name} disagree about the addend at {relocation.address:#x}")
    data[start : start + field.size] = code = field.write(stored, addend)
    if field.read(code) != addend:
        raise _refusal(elf, table, f"the addend {addend:#x} does not fit an ordinary relocation")


def _rename(elf: ObjectFile, section: Section, data: bytearray) -> int:
    """Turn .crel.text into .rela.text or .rel.text where the name is stored, and return its new offset."""
    names_index = elf.sections[0].link if elf.header.shstrndx == headers.SHN_XINDEX else elf.header.shstrndx
    if not section.name.startswith(".crel"):
        return section.name_offset
    prefix = b".rela" if elf.architecture.linking.has_addends else b".rel"
    name_offset = section.name_offset + len(".crel") - len(prefix)
    start = elf.sections[names_index].offset + name_offset
    data[start : start + len(prefix)] = prefix
    return name_offset


def _damage(elf: ObjectFile, section: Section) -> BadFileError:
    return elf.corrupt(f"its compact relocations (CREL) in {section.name} are invalid")


def _refusal(elf: ObjectFile, section: Section, why: str) -> RefusedError:
    return RefusedError(
        f"{elf.path}: its compact relocations (CREL) in {section.name} cannot be read, as {why}; "
        "build it without -Wa,--crel, or use the linked file"
    )
