"""Reads a rewritten object file back with pyelftools, and checks that only the intended changes were made."""

import io
import itertools
import struct
from collections import Counter
from collections.abc import Iterator
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from markpatch.classes import NamedTuple
from markpatch.errors import RefusedError
from markpatch.targets.objects.changes import ObjectChanges
from markpatch.targets.objects.tables import SHT_LLVM_ADDRSIG, significant_symbols

_KEPT_FIELDS = ("sh_type", "sh_flags", "sh_addr", "sh_link", "sh_addralign", "sh_entsize")
_RELOCATIONS = ("SHT_REL", "SHT_RELA")
_WORDS = 8  # no table needs more alignment in the file


class _SymbolMeaning(NamedTuple):
    """A symbol, in a form that does not depend on its index or on the string table."""

    name: str
    section: int | str
    value: int
    size: int
    kind: tuple[str, ...]  # its binding, type and visibility


class _RelocationMeaning(NamedTuple):
    """A relocation, with its symbol spelled out so that it does not depend on symbol indexes."""

    offset: int
    type: int
    symbol: _SymbolMeaning
    addend: int | None


class _ParsedFile:
    """A file as pyelftools sees it."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.elf = ELFFile(io.BytesIO(data))
        self.sections: list[Any] = list(self.elf.iter_sections())
        self.table = next(section for section in self.sections if section["sh_type"] == "SHT_SYMTAB")
        self.symbols = [_meaning_of(symbol) for symbol in self.table.iter_symbols()]

    def contents(self, section: Any) -> bytes:
        """Return the bytes that the file stores for a section."""
        size = 0 if section["sh_type"] in ("SHT_NOBITS", "SHT_NULL") else section["sh_size"]
        return self.data[section["sh_offset"] :][:size]


def _meaning_of(symbol: Any) -> _SymbolMeaning:
    kind = symbol["st_info"]["bind"], symbol["st_info"]["type"], symbol["st_other"]["visibility"]
    return _SymbolMeaning(symbol.name, symbol["st_shndx"], symbol["st_value"], symbol["st_size"], kind)


def check_rewritten(changes: ObjectChanges, before: bytes, after: bytes) -> None:
    """Raise RefusedError unless `after` differs from `before` by just these changes."""
    try:
        old, new = _ParsedFile(before), _ParsedFile(after)
        checks = _layout_faults(new), _symbol_faults(changes, old, new), _section_faults(changes, old, new)
        fault = next(itertools.chain(*checks), None)
    except (ELFError, struct.error, IndexError, StopIteration) as error:
        fault = f"it cannot be read back ({error})"
    if fault:
        raise RefusedError(f"{changes.elf.path}: the rewritten file failed its check and was not written: {fault}")


def _layout_faults(new: _ParsedFile) -> Iterator[str]:
    """Yield a description of each misaligned or overlapping part of the new file."""
    header = new.elf.header
    spans = [(0, header["e_ehsize"]), (header["e_shoff"], len(new.sections) * header["e_shentsize"])]
    for section in new.sections:
        if new.contents(section):
            spans.append((section["sh_offset"], section["sh_size"]))
        if section["sh_entsize"] and section["sh_offset"] % min(max(section["sh_addralign"], 1), _WORDS):
            yield f"section {section.name} is misaligned"
    for (start, size), (following, _) in itertools.pairwise([*sorted(spans), (len(new.data), 0)]):
        if start + size > following:
            yield f"its parts overlap at offset {following:#x}"


def _symbol_faults(changes: ObjectChanges, old: _ParsedFile, new: _ParsedFile) -> Iterator[str]:
    """Yield a description of each way in which the new symbols differ from the intended ones."""
    local_count, first_global = old.table["sh_info"], new.table["sh_info"]
    added, end = new.symbols[local_count:first_global], len(new.symbols) - len(changes.imports)
    if new.symbols[:local_count] + new.symbols[first_global:end] != old.symbols:
        yield "a symbol has changed"
    are_local = all(symbol.kind[0] == "STB_LOCAL" for symbol in added)
    if not are_local or [symbol[:4] for symbol in added] != [symbol[:4] for symbol in changes.symbols]:
        yield "a new symbol is not as it was meant"
    imports = [(symbol.name, symbol.section) for symbol in new.symbols[end:]]
    if imports != [(name, "SHN_UNDEF") for name in changes.imports]:
        yield "a new import is not as it was meant"


def _section_faults(changes: ObjectChanges, old: _ParsedFile, new: _ParsedFile) -> Iterator[str]:
    """Yield a description of each way in which sections and relocations differ from the intended ones."""
    if len(new.sections) < len(old.sections):
        yield "a section was lost"
    for index, (before, after) in enumerate(zip(old.sections, new.sections, strict=False)):
        if before.name != after.name or any(before[field] != after[field] for field in _KEPT_FIELDS):
            yield f"the header of section {before.name} has changed"
        if not _means_the_same(changes, index, old, new):
            yield f"section {before.name} has changed"
    meant, found = _relocations_meant(changes, old, new), _relocations(new, set())
    for target in meant.keys() | found.keys():
        added = meant.get(target, [])[len(meant.get(target, [])) - len(changes.relocations.get(target, ())) :]
        kept, written = ([row for row in table.get(target, []) if row not in added] for table in (meant, found))
        if kept != written or Counter(meant.get(target, [])) != Counter(found.get(target, [])):
            yield f"a relocation of section {new.sections[target].name} has changed"


def _means_the_same(changes: ObjectChanges, index: int, old: _ParsedFile, new: _ParsedFile) -> bool:
    """Return whether a section has its intended contents. Symbols and relocations are compared elsewhere."""
    before, after = old.sections[index], new.sections[index]
    stored, written, kind = old.contents(before), new.contents(after), before["sh_type"]
    if kind == "SHT_GROUP":
        return written.startswith(stored) and old.symbols[before["sh_info"]] == new.symbols[after["sh_info"]]
    if kind in (SHT_LLVM_ADDRSIG, "SHT_LLVM_ADDRSIG") and before["sh_link"]:
        named = [old.symbols[number] for number in significant_symbols(stored)]
        return named == [new.symbols[number] for number in significant_symbols(written)]
    if kind == "SHT_SYMTAB":
        return True
    if before["sh_info"] != after["sh_info"] or (kind == "SHT_NOBITS" and before["sh_size"] != after["sh_size"]):
        return False
    if kind == "SHT_STRTAB":
        return written.startswith(stored)
    return kind in _RELOCATIONS or written == changes.contents.get(index, stored)


def _relocations(file: _ParsedFile, dropped: set[int | None]) -> dict[int, list[_RelocationMeaning]]:
    """Return a file's relocations in order, without the dropped ones, by the section that they apply to."""
    found: dict[int, list[_RelocationMeaning]] = {}
    for section in file.sections:
        if section["sh_type"] not in _RELOCATIONS:
            continue
        rows = found.setdefault(section["sh_info"], [])
        for number, relocation in enumerate(section.iter_relocations()):
            if section["sh_offset"] + number * section.entry_size not in dropped:
                entry = relocation.entry
                symbol = file.symbols[entry["r_info_sym"]]
                rows.append(_RelocationMeaning(entry["r_offset"], entry["r_info_type"], symbol, entry.get("r_addend")))
    return found


def _relocations_meant(
    changes: ObjectChanges, old: _ParsedFile, new: _ParsedFile
) -> dict[int, list[_RelocationMeaning]]:
    """Return the relocations that the new file should have: those that stay, and then the new ones."""
    old.symbols += new.symbols[len(new.symbols) - len(changes.imports) :]  # a pointer may name one of these already
    meant, elf = _relocations(old, changes.dropped), changes.elf
    for target, relocations in changes.relocations.items():
        for relocation in relocations:
            addend = relocation.addend if elf.architecture.linking.has_addends else None
            offset = relocation.address - elf.sections[target].address
            meant.setdefault(target, []).append(
                _RelocationMeaning(offset, relocation.type, old.symbols[relocation.symbol], addend)
            )
    return meant
