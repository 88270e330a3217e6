"""Puts back the code and the relocations that a named patch has changed in an object file."""

from markpatch.elf.crel import with_expanded_relocations
from markpatch.elf.file import Contents, ElfFile
from markpatch.elf.headers import ET_REL, read_header
from markpatch.elf.objects import ObjectFile, ObjectRelocation
from markpatch.elf.patch_records import PatchRecord, RecordNote, SavedRelocation
from markpatch.elf.symbols import STT_SECTION
from markpatch.errors import RefusedError
from markpatch.model import Edit
from markpatch.patching.steps import SetBytes
from markpatch.targets.file.edits import edited
from markpatch.targets.objects.editor import ObjectEditor, Rewriter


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
    return edits


def _relocation(elf: ObjectFile, record: PatchRecord, saved: SavedRelocation) -> ObjectRelocation:
    """Return a saved relocation with the index that its symbol has now, which `strip` may have changed."""
    address, type, name, home, addend = saved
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
