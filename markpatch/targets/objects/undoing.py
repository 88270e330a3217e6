"""Puts back the code and the relocations that a named patch has changed in an object file."""

from collections.abc import Iterator

from markpatch.elf.crel import with_expanded_relocations
from markpatch.elf.file import Contents, ElfFile
from markpatch.elf.headers import ET_REL, SHF_ALLOC, read_header
from markpatch.elf.objects import FIX_SECTION_MARK, ObjectFile, ObjectRelocation
from markpatch.elf.patch_records import (
    WRAP_PREFIX,
    PatchRecord,
    RecordNote,
    SavedRelocation,
    import_wrappers,
    patch_records,
)
from markpatch.elf.symbols import STT_SECTION
from markpatch.errors import RefusedError
from markpatch.model import Edit
from markpatch.patching.steps import SetBytes
from markpatch.targets.file.edits import edited
from markpatch.targets.objects.changes import ObjectChanges
from markpatch.targets.objects.editor import ObjectEditor, Rewriter

_FUNCTION_ARRAYS = (14, 15)  # SHT_INIT_ARRAY and SHT_FINI_ARRAY


def open_object(path: str, data: Contents) -> ObjectFile:
    """Parse an object file, and refuse any other."""
    if read_header(path, data[:64]).type != ET_REL:
        raise RefusedError(f"{path}: is a linked file; unpack it, and change it by itself")
    return with_expanded_relocations(ObjectFile(path, data))


def with_old_code(elf: ElfFile, note: RecordNote, rewrite: Rewriter) -> bytes:
    """Return a file in which a patch has no effect, and is no longer listed."""
    erasure = Edit(note.record.name, None, note.offset, b"", note.erased(elf), "", "")
    editor = ObjectEditor(ObjectFile(elf.path, edited(elf.data, [erasure])))
    _undo(editor, note.record)
    return editor.result(rewrite)


def undoing_edits(elf: ObjectFile, record: PatchRecord) -> list[Edit]:
    """Return what `with_old_code` does to the code, for the user to see."""
    return _undo(ObjectEditor(elf), record)


def _undo(editor: ObjectEditor, record: PatchRecord) -> list[Edit]:
    edits = []
    for address, old, new, saved in record.writes:
        relocations = tuple(_relocation(editor.elf, record, relocation) for relocation in saved)
        edits += editor.apply(SetBytes(record.name, address, new, old, "", "", relocations=relocations))
    _drop_constructors(editor.changes, record)
    return edits + list(_unwrap_imports(editor.changes, record))


def _drop_constructors(changes: ObjectChanges, record: PatchRecord) -> None:
    """Empty each array of constructors or destructors that is a patch's own."""
    elf, suffix = changes.elf, f"{FIX_SECTION_MARK}{record.number}"
    for index, section in enumerate(elf.sections):
        relocations = elf.relocations_of(index) if section.type in _FUNCTION_ARRAYS else []
        homes = [elf.sections[elf.section_at(elf.target_of(relocation)) or 0] for relocation in relocations]
        are_own = [home.name.endswith(suffix) for home in homes]
        if any(are_own) and not all(are_own):
            raise RefusedError(
                f"{elf.path}: its {section.name} has been joined with that of the patch '{record.name}', as `ld -r` "
                "does; start again from the original file"
            )
        if any(are_own):
            changes.dropped.update(relocation.entry for relocation in relocations)
            changes.section(index).clear()


def _unwrap_imports(changes: ObjectChanges, record: PatchRecord) -> Iterator[Edit]:
    """Have each relocation that leads to one of a patch's wrappers of imports name the import again."""
    elf = changes.elf
    names = {wrapper: name for name, wrapper in import_wrappers(elf, [record]).items()}
    if len(names) < len(record.wrapped_imports):
        raise RefusedError(f"{elf.path}: has lost a symbol of the patch '{record.name}'; start again from the original")
    for index, section in enumerate(elf.sections[: elf.section_count]):
        for relocation in elf.relocations_of(index) if names and section.flags & SHF_ALLOC else ():
            if (name := names.get(relocation.symbol)) and relocation.entry not in changes.dropped:
                changes.dropped.add(relocation.entry)
                changes.relocations[index].append(relocation._replace(symbol=changes.imported(name), entry=None))
                at, field = relocation.address - section.address, elf.read_stored(relocation.address, 4)
                subject = f"{name} (relocation in {section.name})"
                yield Edit(subject, at, section.offset + at, field, field, WRAP_PREFIX + name, name)


def _relocation(elf: ObjectFile, record: PatchRecord, saved: SavedRelocation) -> ObjectRelocation:
    """Return a saved relocation with the index that its symbol has now, which `strip` may have changed."""
    address, type, name, home, addend = saved
    others = [other for other in patch_records(elf) if other.name != record.name]
    if home is None and (wrapper := import_wrappers(elf, others).get(name)):
        return ObjectRelocation(address, type, wrapper, addend)
    if home is None:
        own = [symbol for symbol in elf.symbols.named(name) if not symbol.is_local]
        return ObjectRelocation(address, type, (own[0] if own else elf.imported(name)).position, addend)
    in_section = elf.symbols.in_section(elf.section_at(home) or elf.section_at(home - 1) or -1)
    for symbol in in_section:
        if symbol.value == home and (symbol.name == name or (symbol.type == STT_SECTION and not name)):
            return ObjectRelocation(address, type, symbol.position, addend)
    raise RefusedError(
        f"{elf.path}: has lost the symbol {name or hex(home)}, which the code under the patch '{record.name}' used; "
        "start again from the original file"
    )
